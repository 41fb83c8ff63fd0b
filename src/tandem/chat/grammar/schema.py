"""A tool's schema as alternatives without references or combinators. The grammar and the parser both read it."""

import itertools
import json
from typing import Any

import jsonschema_rs

from tandem.chat.grammar.keywords import ReducedSchema
from tandem.chat.tool_schema import JSON_TYPES, type_of

Branch = list[dict[str, Any]]
"""Schemas that must all hold."""

_COMBINATORS = ("$ref", "allOf", "anyOf", "oneOf")
_STEPS_PER_BYTE = 20


class ToolSchema(ReducedSchema):
    def __init__(self, parameters: dict[str, Any] | None) -> None:
        super().__init__({"properties": {}} if parameters is None else parameters)
        self._steps = 10_000 + _STEPS_PER_BYTE * len(json.dumps(parameters))
        self._one_ofs: dict[int, list[list[Branch]]] = {}
        for definition in self.definitions.values():
            self.branches([definition])  # refuses loops
        self.arguments = [branch for branch in self.branches([self.schema]) if "object" in types(branch)]
        self._parameter_types: dict[str | None, frozenset[str]] = {}
        for name in [*dict.fromkeys(name for branch in self.arguments for name in names(branch)), None]:
            options = [each for branch in self.arguments for each in self.branches(member(branch, name))]
            self._parameter_types[name] = frozenset().union(*map(types, options))

    def parameter_types(self, name: str) -> frozenset[str]:
        return self._parameter_types.get(name, self._parameter_types[None])

    def validator(self, *schemas: Any) -> Any:
        """Its patterns run in linear time."""
        options = jsonschema_rs.RegexOptions()
        return jsonschema_rs.Draft202012Validator(self.standalone(*schemas), pattern_options=options)

    def branches(self, schemas: list[Any], within: tuple[str, ...] = ()) -> list[Branch]:
        found: list[Branch] = [[]]
        for schema in schemas:
            found = self._product(found, self._expand(schema, within))
        return found

    def values(self, branch: Branch) -> list[Any] | None:
        """All that the branch admits, if `enum` or `const` lists them."""
        listed = _listed(branch)
        return listed and list(filter(self.validator(*branch).is_valid, listed))

    def has_overlapping_one_of(self) -> bool:
        """Among those expanded so far. A grammar admits a value that fits two options, and `oneOf` does not."""
        pairs = (pair for options in list(self._one_ofs.values()) for pair in itertools.combinations(options, 2))
        return not all(self._apart(first, second, depth=2) for first, second in pairs)

    def _expand(self, schema: Any, within: tuple[str, ...]) -> list[Branch]:
        if isinstance(schema, bool):
            return [[]] * schema
        own = {key: value for key, value in schema.items() if key not in _COMBINATORS}
        found = self._product([[own] if own else []], self.branches(schema.get("allOf", []), within))
        if reference := schema.get("$ref"):
            if reference in within:
                raise ValueError("a $ref leads back to itself")
            target = self.definitions[reference.rpartition("/")[2]]
            found = self._product(found, self._expand(target, (*within, reference)))
        for key in ("anyOf", "oneOf"):
            if key in schema:
                options = [self._product(found, self._expand(option, within)) for option in schema[key]]
                found = [branch for option in options for branch in option]
                if key == "oneOf":
                    self._one_ofs[id(schema)] = options
        return found

    def _product(self, left: list[Branch], right: list[Branch]) -> list[Branch]:
        self.spend(1 + len(left) * len(right))
        joined = (first + [node for node in second if not _holds(first, node)] for first in left for second in right)
        return [branch for branch in joined if types(branch)]

    def spend(self, steps: int) -> None:
        """A short schema can stand for any number of alternatives."""
        self._steps -= steps
        if self._steps < 0:
            raise ValueError("it has too many alternatives")

    def _apart(self, left: list[Branch], right: list[Branch], depth: int) -> bool:
        return all(self._branches_apart(first, second, depth) for first in left for second in right)

    def _branches_apart(self, first: Branch, second: Branch, depth: int) -> bool:
        self.spend(1)
        common, listed, other = types(first) & types(second), _listed(first), _listed(second)
        if listed is not None and other is not None:
            self.spend(len(listed) * len(other) // 16)
            return not any(_holds(other, value) for value in listed)
        if listed is not None or other is not None:
            return not self.values(first + second)
        if common != {"object"} or not depth:
            return not common
        if required(first) - {*names(second)} and required(second) - {*names(first)}:
            return True
        return any(
            self._apart(self.branches(member(first, name)), self.branches(member(second, name)), depth - 1)
            for name in {*names(first)} & {*names(second)} | required(first) | required(second)
        )


def _holds(values: list[Any], value: Any) -> bool:
    """To Python, True equals 1."""
    return any(other == value and repr(other) == repr(value) for other in values)


def _listed(branch: Branch) -> list[Any] | None:
    lists = ([node["const"]] if "const" in node else node.get("enum") for node in branch)
    return next((each for each in lists if each is not None), None)


def types(branch: Branch) -> frozenset[str]:
    """With "number" comes "integer". A schema that names no type is taken to mean the one that it describes."""
    found = JSON_TYPES
    for node in branch:
        if unknown := {*node.get("type", ())} - JSON_TYPES:
            raise ValueError(f"{min(unknown)[:64]} is not a type")
        if "type" in node:
            found &= {*node["type"], *["integer"] * ("number" in node["type"])}
    if (listed := _listed(branch)) is not None:
        kinds = {*map(type_of, listed)}
        if "number" in kinds and "integer" in found:  # 1.0 is an integer
            return found & kinds | {"integer", "number"}
        return found & kinds
    if found is JSON_TYPES:
        described = {"properties": "object", "items": "array"}
        return frozenset(kind for key, kind in described.items() if any(key in node for node in branch)) or found
    return found


def required(branch: Branch) -> set[str]:
    return {name for node in branch for name in node.get("required", ())}


def names(branch: Branch) -> list[str]:
    """Of the properties that are declared or required."""
    return list(
        dict.fromkeys(name for key in ("properties", "required") for node in branch for name in node.get(key, ()))
    )


def member(branch: Branch, name: str | None) -> list[Any]:
    """The schemas of a property. None stands for any that is not declared."""
    schemas = []
    for node in branch:
        others = True if "patternProperties" in node else node.get("additionalProperties", True)
        schemas.append(node.get("properties", {}).get(name, others))
    return [schema for schema in schemas if schema is not True]
