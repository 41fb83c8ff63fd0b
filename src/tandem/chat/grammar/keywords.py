"""Reduces a JSON Schema to the keywords that a grammar enforces, with every `$ref` pointing into one `$defs`."""

import math
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from tandem.chat.grammar.patterns import whole_string_regex
from tandem.chat.tool_schema import follow_pointer, type_name

STRING_KEYWORDS = ("minLength", "maxLength", "pattern", "format")
NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
UNENFORCED = frozenset(
    {"not", "if", "contains", "uniqueItems", "propertyNames", "dependencies", "dependentRequired", "dependentSchemas"}
    | {"unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"}
)
_PLAIN = {*STRING_KEYWORDS, *NUMBER_KEYWORDS, "enum", "minItems", "maxItems"}
_NAMES = (("$id", ""), ("$anchor", "#"))
_FORMATS = ("date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_MAX_COUNT = 2**31 - 1
"""llguidance takes no larger count. No answer is this long, so a larger maximum is the same as none."""
_MAX_BOUND = 2**63 - 1024
"""The largest float that fits a 64-bit integer. llguidance reads a bound as a float and converts it to that type."""
_LEAP_YEAR = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00"
_EXISTING_DAY = (
    "^([0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    f"|({_LEAP_YEAR})-02-29)"
)


class ReducedSchema:
    """A JSON Schema in one draft's spelling, with only the keywords that a grammar can enforce.

    `unenforced` names the keywords that were dropped although they restrict values. The constructor raises ValueError
    for a reference that leads nowhere, and RecursionError for a very long chain of references.
    """

    def __init__(self, root: Any) -> None:
        self.unenforced: set[str] = set()
        self.definitions: dict[str, Any] = {}
        self.most_properties = 0
        """The number of properties of the widest object."""
        self._root = root
        self._names: dict[int, str] = {}
        self.schema = self._reduce(root)

    def standalone(self, *schemas: Any) -> dict[str, Any]:
        """Return one schema that requires all of `schemas`, with the definitions if the schemas refer to any."""
        return {"allOf": [True, *schemas]} | ({"$defs": self.definitions} if "'$ref'" in repr(schemas) else {})

    def _reduce(self, node: Any) -> Any:
        if not isinstance(node, dict):
            return node is not False
        kept: dict[str, Any] = {}
        for key, value in node.items():
            if key in _COUNTS:
                value = _count(key, value)
            if key == "const" or value is not None:
                kept |= self._keyword(key, value, node)
        for strict, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if isinstance(kept.get(strict), bool):  # draft 4 writes a flag beside the bound
                is_exclusive = kept.pop(strict)
                if is_exclusive and bound in kept:
                    kept[strict] = kept.pop(bound)
        for key in kept.keys() & {"minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"}:
            kept[key] = _exact_bound(kept[key], is_upper=key.endswith("aximum"))
        if kept.get("format") in ("date", "date-time"):
            kept["allOf"] = [*kept.get("allOf", []), {"pattern": _EXISTING_DAY}]
        return {"anyOf": [kept, {"type": ["null"]}]} if node.get("nullable") is True else kept

    def _keyword(self, key: str, value: Any, node: dict[str, Any]) -> dict[str, Any]:
        """Return the keywords that replace one keyword of `node`. A case that does not return is unenforced."""
        match key, value:
            case "$ref", str():
                return {key: f"#/$defs/{self._define(value)}"}
            case "type", _:
                return {key: list(dict.fromkeys(map(type_name, value if isinstance(value, list) else [value])))}
            case "properties" | "patternProperties", dict():
                self.most_properties = max(self.most_properties, len(value))
                return {key: {name: self._reduce(inner) for name, inner in value.items()}}
            case "anyOf" | "oneOf" | "allOf" | "prefixItems", list():
                return {key: list(map(self._reduce, value))}
            case "items", list():  # draft 7
                return {"prefixItems": list(map(self._reduce, value)), key: self._reduce(node.get("additionalItems"))}
            case "items" | "additionalProperties", _:
                return {key: self._reduce(value)}
            case "required", list():
                return {key: list(dict.fromkeys(name for name in value if isinstance(name, str)))}
            case "format", _:  # any other is an annotation
                name = "uuid" if str(value).startswith("uuid") else value
                return {key: name} if name in _FORMATS else {}
            case "pattern", str() if whole_string_regex(value) is None:
                pass
            case "minProperties" | "maxProperties", _:
                if all(name in (node.get("required") or ()) for name in node.get("properties") or ()):
                    return {key: value}
            case ("uniqueItems", False) | ("propertyNames", True):
                return {}
            case "propertyNames", _ if value in ({}, {"type": "string"}):
                return {}
            case _ if key not in UNENFORCED:
                return {key: value} if key in _PLAIN or key == "const" else {}
        self.unenforced.add(key)
        return {}

    def _define(self, reference: str) -> str:
        """Add the target of a `$ref` to the definitions, and return the target's name there."""
        target = self._find(reference)
        if not isinstance(target, dict | bool):
            raise ValueError(f"the $ref {reference[:100]} leads to no schema in it")
        if id(target) not in self._names:
            name = self._names[id(target)] = f"d{len(self._names)}"
            self.definitions[name] = self._reduce(target)
        return self._names[id(target)]

    def _find(self, reference: str) -> Any:
        resource, _, fragment = reference.partition("#")
        base = self._named.get(resource) if resource else self._root
        if fragment.startswith("/") or not fragment:
            return follow_pointer(unquote(fragment), base)
        return self._named.get(f"#{fragment}")

    @cached_property
    def _named(self) -> dict[str, Any]:
        """Return the schemas that have an `$id` or an `$anchor`, by that name."""
        named: dict[str, Any] = {}
        nodes = [self._root]
        for node in nodes:
            if isinstance(node, dict):
                named |= {mark + node[key]: node for key, mark in _NAMES if isinstance(node.get(key), str)}
                nodes += node.values()
            elif isinstance(node, list):
                nodes += node
        return named


def _count(key: str, value: Any) -> Any:
    """Return a count as an integer, even if it was written as `2.0`. Returns None for a maximum that limits nothing."""
    if not isinstance(value, int | float):
        return value
    if key.startswith("max") and value > _MAX_COUNT:
        return None
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _exact_bound(bound: Any, is_upper: bool) -> Any:
    """Narrow a very large bound to the nearest value that llguidance represents exactly."""
    if not isinstance(bound, int | float) or abs(bound) <= 2**53:
        return bound
    if not is_upper:
        return -_exact_bound(-bound, is_upper=True)
    if bound < -_MAX_BOUND:
        raise ValueError("a range of numbers lies outside the 64-bit integers")
    rounded = float(min(bound, _MAX_BOUND))
    return int(rounded if rounded <= bound else math.nextafter(rounded, -math.inf))
