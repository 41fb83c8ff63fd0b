"""Lark grammars, in llguidance's dialect, for tool calls."""

import json
from collections.abc import Sequence
from typing import Any

from tandem.chat.conversation import Tool
from tandem.chat.template import CallFormat
from tandem.chat.tool_schema import allowed_types, alternatives, properties

_VALUE_END = "\n</parameter>\n"
_SHARED_RULES = [
    f"any_value[lazy]: /(?s:.*)/ {json.dumps(_VALUE_END)}",
    'any_parameter: "<parameter=" /[^<>\\n]{1,64}/ ">\\n" any_value',
]
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _json_rule(schema: dict[str, Any]) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _ONE_LINE})


def call_rules(tools: Sequence[tuple[Tool, bool]], form: CallFormat, tag_ids: tuple[int, int]) -> list[str]:
    """Rules that define `call`. Each tool comes with whether its arguments are held to its schema."""
    names = [f"tool_{index}" for index in range(len(tools))]
    rules = [f'call: <[{tag_ids[0]}]> "\\n" ({" | ".join(names)}) "\\n" <[{tag_ids[1]}]>']
    for rule, (tool, exact) in zip(names, tools, strict=True):
        rules += _xml_tool(rule, tool, exact) if form == "xml" else _json_tool(rule, tool, exact)
    return rules + _SHARED_RULES


def _json_tool(rule: str, tool: Tool, exact: bool) -> list[str]:
    schema = (tool.parameters or {"additionalProperties": False}) if exact else {}
    opening = _literal(f'{{"name": {_literal(tool.name)}, "arguments": ')
    return [f'{rule}: {opening} {rule}_arguments "}}"', f"{rule}_arguments: {_json_rule(schema | {'type': 'object'})}"]


def _xml_tool(rule: str, tool: Tool, exact: bool) -> list[str]:
    root = tool.parameters or {}
    declared = properties(root)
    sequence = [_literal(f"<function={tool.name}>\n")]
    rules: list[str] = []
    if not exact or (not declared and root.get("additionalProperties")):
        sequence.append("any_parameter*")
    else:
        lists = [node.get("required") for node in alternatives(root, root)]
        required = {name for names in lists if isinstance(names, list) for name in names if isinstance(name, str)}
        for index, (key, schema) in enumerate(declared.items()):
            value = f"{rule}_value_{index}"
            opening = _literal(f"<parameter={key}>\n")
            sequence.append(f"({opening} {value})" + ("" if key in required else "?"))
            rules += _xml_value(value, schema, root)
    return [f'{rule}: {" ".join(sequence)} "</function>"', *rules]


def _xml_value(rule: str, schema: Any, root: dict[str, Any]) -> list[str]:
    """A value and its closing tag. Strings are raw text; every other type is JSON."""
    types = allowed_types(schema, root)
    end = _literal(_VALUE_END)
    definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
    if "string" not in types:
        return [f"{rule}: {rule}_json {end}", f"{rule}_json: {_json_rule(definitions | schema)}"]
    branches = [
        node
        for node in alternatives(schema, root)
        if {"type", "enum", "const"} & node.keys() and "string" in allowed_types(node, root)
    ]
    texts = [text for node in branches for text in _string_patterns(node)]
    if not texts or None in texts:
        return [f"{rule}: any_value"]
    options, rules = [f"{rule}_text"], [f"{rule}_text[lazy]: ({' | '.join(map(str, texts))}) {end}"]
    if others := sorted(types - {"string"}):
        options.append(f"{rule}_json {end}")
        rules.append(f"{rule}_json: {_json_rule(definitions | {'allOf': [schema, {'type': others}]})}")
    return [f"{rule}: {' | '.join(options)}", *rules]


def _string_patterns(node: dict[str, Any]) -> list[str | None]:
    """Lark terminals for the strings that a schema allows; None for any string."""
    values = [node["const"]] if "const" in node else node.get("enum")
    if isinstance(values, list):
        return [_literal(value) for value in values if isinstance(value, str)]
    limits = []
    if isinstance(pattern := node.get("pattern"), str):
        before = "" if pattern.startswith("^") else ".*"
        after = "" if pattern.endswith("$") else ".*"
        body = pattern.removeprefix("^").removesuffix("$").replace("\\/", "/").replace("/", "\\/").replace("\n", "\\n")
        limits.append(f"/{before}(?:{body}){after}/")
    shortest, longest = node.get("minLength"), node.get("maxLength")
    if isinstance(shortest, int) or isinstance(longest, int):
        bounds = [str(bound) if isinstance(bound, int) else "" for bound in (shortest, longest)]
        limits.append(f"/(?s:.{{{bounds[0] or 0},{bounds[1]}}})/")
    return [f"({' & '.join(limits)})" if limits else None]
