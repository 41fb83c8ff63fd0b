"""Converts the raw values of an XML tool call to JSON.

An XML call writes the number 12 and the string "12" alike, so the tool's schema decides each value's type. Clients send
all kinds of schemas, and no function here fails on a malformed one.
"""

import ast
import json
import warnings
from typing import Any
from urllib.parse import unquote

import msgspec

JSON_TYPES = frozenset({"string", "integer", "number", "boolean", "null", "object", "array"})
_TYPE_OF = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null", dict: "object"}
_ALIASES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object", "list": "array"}
_PYTHON_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_MAX_SCHEMA_NODES = 256


def type_of(value: Any) -> str:
    """Return JSON Schema's name for the type of a decoded JSON value."""
    return _TYPE_OF.get(type(value), "array")


def type_name(name: Any) -> str:
    """Return JSON Schema's name for a declared type. Some clients write `str` or `INTEGER`."""
    return _ALIASES.get(str(name).lower(), str(name).lower())


def alternatives(schema: Any, root: Any) -> list[dict[str, Any]]:
    """Return `schema` and every schema that it refers to or combines. A cycle of references is followed once."""
    found = [schema] if isinstance(schema, dict) else []
    for node in found:
        linked = [_follow_reference(node.get("$ref"), root)]
        for keyword in ("anyOf", "oneOf", "allOf"):
            if isinstance(node.get(keyword), list):
                linked += node[keyword][:_MAX_SCHEMA_NODES]
        for other in linked:
            if isinstance(other, dict) and len(found) < _MAX_SCHEMA_NODES and all(other is not old for old in found):
                found.append(other)
    return found


def _follow_reference(reference: Any, root: Any) -> Any:
    is_local = isinstance(reference, str) and reference.startswith("#")
    return follow_pointer(unquote(reference[1:]), root) if is_local else None


def follow_pointer(pointer: str, node: Any) -> Any:
    """Return the part of `node` that a JSON Pointer names, or None if there is no such part."""
    for step in pointer.split("/")[1:]:
        if isinstance(node, list) and step.isdecimal() and len(step) < 10:
            node = node[int(step)] if int(step) < len(node) else None
        else:
            node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
    return node


def properties(parameters: Any) -> dict[str, Any]:
    """Return the schema of each parameter. A parameter that several alternatives declare gets an `anyOf` of them."""
    found: dict[str, Any] = {}
    for node in alternatives(parameters, parameters):
        if not isinstance(node.get("properties"), dict):
            continue
        for name, schema in node["properties"].items():
            found.setdefault(name, {"anyOf": []})["anyOf"].append(schema)
    return found


def allowed_types(schema: Any, root: Any) -> frozenset[str]:
    """Return the JSON types that `schema` allows. A schema that names no type allows all types."""
    types: set[str] = set()
    for node in alternatives(schema, root):
        declared = node.get("type")
        if declared is not None:
            names = declared if isinstance(declared, list) else [declared]
            types.update(map(type_name, names))
        elif "const" in node:
            types.add(type_of(node["const"]))
        elif isinstance(node.get("enum"), list):
            types.update(map(type_of, node["enum"]))
        elif "properties" in node or "items" in node:
            types.add("object" if "properties" in node else "array")
        if node.get("nullable") is True:
            types.add("null")
    if "number" in types:
        types.add("integer")
    return JSON_TYPES & types or JSON_TYPES


def quote(text: str) -> str:
    """Return `text` as a JSON string."""
    return msgspec.json.encode(text).decode()


class ValueWriter:
    """Converts one raw value to JSON while the value arrives. `types` are the types that the schema allows.

    A string is passed on as it comes. Any other value is held until it is whole, because it may not parse.
    """

    def __init__(self, types: frozenset[str]) -> None:
        self._types = types
        self._held: list[str] = []
        self._head = ""
        self._streaming = False

    def write(self, text: str) -> str:
        """Add raw text, and return the JSON text that can be sent now."""
        if self._streaming:
            return quote(text)[1:-1]
        self._held.append(text)
        self._head = (self._head + text)[:8]
        if not self._head or "string" not in self._types or self._may_be_other_type():
            return ""
        self._streaming = True
        return quote("".join(self._held))[:-1]

    def close(self) -> str:
        """End the value, and return the rest of its JSON. A value that fits no allowed type becomes a string."""
        if self._streaming:
            return '"'
        text = "".join(self._held)
        if "string" not in self._types:
            return _as_json(text.strip()) or quote(text)
        try:
            if self._head and self._may_be_other_type() and type_of(msgspec.json.decode(text)) in self._types:
                return text.strip()
        except (ValueError, msgspec.DecodeError, RecursionError):
            pass
        return quote(text)

    def _may_be_other_type(self) -> bool:
        head, types = self._head, self._types
        return (
            (head[0] == "{" and "object" in types)
            or (head[0] == "[" and "array" in types)
            or (head[0] in "-0123456789" and "integer" in types)
            or ("null".startswith(head) and "null" in types)
            or (("true".startswith(head) or "false".startswith(head)) and "boolean" in types)
        )


def _as_json(text: str) -> str | None:
    """Return `text` as valid JSON, or None. Models also write Python literals, and raw line breaks in strings."""
    if text.lower() in _PYTHON_WORDS:
        return _PYTHON_WORDS[text.lower()]
    try:
        msgspec.json.decode(text)
        return text
    except (ValueError, msgspec.DecodeError, RecursionError):
        pass
    try:
        return json.dumps(json.loads(text, strict=False), allow_nan=False)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # a warning would quote the text in the log
            return json.dumps(ast.literal_eval(text), allow_nan=False)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError, OverflowError):
        return None
