"""Expands a tool's schema into branches, which have no references and no combinators.

A value matches the schema if it matches one branch. For example, `{type: integer, anyOf: [A, B]}` has the two branches
`[{type: integer}, A]` and `[{type: integer}, B]`. The grammar and the call reader use the same branches, so they agree
on each parameter's types.
"""

import itertools
import json
from typing import Any

import jsonschema_rs

from tandem.chat.grammar.keywords import ReducedSchema
from tandem.chat.tool_schema import JSON_TYPES, type_of

Branch = list[dict[str, Any]]
"""A list of schemas that a value must all match."""

_COMBINATORS = ("$ref", "allOf", "anyOf", "oneOf")
_STEPS_PER_BYTE = 20


class ToolSchema(ReducedSchema):
    """The schema of one tool's arguments. `arguments` holds the branches that allow an object."""

    def __init__(self, parameters: dict[str, Any] | None) -> None:
        super().__init__({"properties": {}} if parameters is None else parameters)
        self._steps = 10_000 + _STEPS_PER_BYTE * len(json.dumps(parameters))
        self._one_ofs: dict[int, list[list[Branch]]] = {}
        for definition in self.definitions.values():
            self.branches([definition])  # raises ValueError for a reference that leads back to itself
        self.arguments = [branch for branch in self.branches([self.schema]) if "object" in types(branch)]
        self._parameter_types: dict[str | None, frozenset[str]] = {}
        for name in [*dict.fromkeys(name for branch in self.arguments for name in names(branch)), None]:
            options = [each for branch in self.arguments for each in self.branches(property_schemas(branch, name))]
            self._parameter_types[name] = frozenset().union(*map(types, options))

    def parameter_types(self, name: str) -> frozenset[str]:
        """Return the JSON types that a parameter may have in any branch."""
        return self._parameter_types.get(name, self._parameter_types[None])

    def validator(self, *schemas: Any) -> Any:
        """Return a validator for all of `schemas`. The validator matches patterns in linear time."""
        options = jsonschema_rs.RegexOptions()
        return jsonschema_rs.Draft202012Validator(self.standalone(*schemas), pattern_options=options)

    def branches(self, schemas: list[Any], within: tuple[str, ...] = ()) -> list[Branch]:
        """Return the branches for the values that match all of `schemas`. `within` lists the open references."""
        found: list[Branch] = [[]]
        for schema in schemas:
            found = self._intersect(found, self._expand(schema, within))
        return found

    def values(self, branch: Branch) -> list[Any] | None:
        """Return every value that the branch allows, or None if no `enum` or `const` lists the values."""
        listed = _listed_values(branch)
        if not listed:
            return listed
        return list(filter(self.validator(*branch).is_valid, listed))

    def has_overlapping_one_of(self) -> bool:
        """Tell whether a value could match two options of a `oneOf` that has been expanded so far.

        A grammar allows such a value, but `oneOf` forbids it.
        """
        pairs = (pair for options in list(self._one_ofs.values()) for pair in itertools.combinations(options, 2))
        return not all(self._are_disjoint(first, second, depth=2) for first, second in pairs)

    def _expand(self, schema: Any, within: tuple[str, ...]) -> list[Branch]:
        if isinstance(schema, bool):
            return [[]] if schema else []
        own = {key: value for key, value in schema.items() if key not in _COMBINATORS}
        found = self._intersect([[own] if own else []], self.branches(schema.get("allOf", []), within))
        if reference := schema.get("$ref"):
            if reference in within:
                raise ValueError("a $ref leads back to itself")
            target = self.definitions[reference.rpartition("/")[2]]
            found = self._intersect(found, self._expand(target, (*within, reference)))
        for key in ("anyOf", "oneOf"):
            if key in schema:
                options = [self._intersect(found, self._expand(option, within)) for option in schema[key]]
                found = [branch for option in options for branch in option]
                if key == "oneOf":
                    self._one_ofs[id(schema)] = options
        return found

    def _intersect(self, left: list[Branch], right: list[Branch]) -> list[Branch]:
        """Join each left branch with each right branch. A joined branch that allows no type is dropped."""
        self.count_steps(1 + len(left) * len(right))
        joined = (first + [node for node in second if not _contains(first, node)] for first in left for second in right)
        return [branch for branch in joined if types(branch)]

    def count_steps(self, steps: int) -> None:
        """Count work against the schema's limit, and raise ValueError past the limit.

        The limit is needed because a short schema can expand to exponentially many branches.
        """
        self._steps -= steps
        if self._steps < 0:
            raise ValueError("it has too many alternatives")

    def _are_disjoint(self, left: list[Branch], right: list[Branch], depth: int) -> bool:
        return all(self._branches_are_disjoint(first, second, depth) for first in left for second in right)

    def _branches_are_disjoint(self, first: Branch, second: Branch, depth: int) -> bool:
        """Tell whether the two branches exclude each other. Objects are compared `depth` levels deep."""
        self.count_steps(1)
        common, listed, other = types(first) & types(second), _listed_values(first), _listed_values(second)
        if listed is not None and other is not None:
            self.count_steps(len(listed) * len(other) // 16)
            return not any(_contains(other, value) for value in listed)
        if listed is not None or other is not None:
            return not self.values(first + second)
        if common != {"object"} or not depth:
            return not common
        return any(
            self._are_disjoint(
                self.branches(property_schemas(first, name)), self.branches(property_schemas(second, name)), depth - 1
            )
            for name in {*names(first)} & {*names(second)} | required(first) | required(second)
        )


def _contains(values: list[Any], value: Any) -> bool:
    """Tell whether `value` is in `values`. Python's `in` would count True and 1 as equal."""
    return any(other == value and repr(other) == repr(value) for other in values)


def _listed_values(branch: Branch) -> list[Any] | None:
    lists = ([node["const"]] if "const" in node else node.get("enum") for node in branch)
    return next((each for each in lists if each is not None), None)


def types(branch: Branch) -> frozenset[str]:
    """Return the JSON types that the branch allows.

    "number" includes "integer". A branch that names no type is an object if it has `properties`, and an array if it has
    `items`.
    """
    found = JSON_TYPES
    for node in branch:
        if unknown := {*node.get("type", ())} - JSON_TYPES:
            raise ValueError(f"{min(unknown)[:64]} is not a type")
        if "type" in node:
            declared = set(node["type"])
            if "number" in declared:
                declared.add("integer")
            found &= declared
    if (listed := _listed_values(branch)) is not None:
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
    """Return the names of the properties that the branch declares or requires."""
    return list(
        dict.fromkeys(name for key in ("properties", "required") for node in branch for name in node.get(key, ()))
    )


def property_schemas(branch: Branch, name: str | None) -> list[Any]:
    """Return the schemas that a property must match. The name None means any property that is not declared."""
    schemas = []
    for node in branch:
        others = True if "patternProperties" in node else node.get("additionalProperties", True)
        schemas.append(node.get("properties", {}).get(name, others))
    return [schema for schema in schemas if schema is not True]
