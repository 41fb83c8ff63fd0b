"""Builds Lark rules for the JSON values in a tool call.

llguidance's own JSON rules require an object's keys in the schema's order. These rules allow any order, because a model
that writes a later key first could otherwise never write the earlier keys.
"""

import json
from typing import Any

from tandem.chat.grammar.keywords import NUMBER_KEYWORDS, STRING_KEYWORDS
from tandem.chat.grammar.schema import Branch, ToolSchema, names, property_schemas, required, types

JSON_OPTIONS = {"coerce_one_of": True, "json_allow_general_unicode_escapes": True}
"""llguidance's options for all JSON. Without the second, a model that starts `\\u00e9` is forced to a control code."""
_ONE_LINE = JSON_OPTIONS | {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LEFT_TO_LLGUIDANCE = {"object": {"patternProperties", "minProperties", "maxProperties"}, "array": {"prefixItems"}}
_KEY = r'/"([^"\\\x00-\x1f]|\\["\\bfnrt])*"/'
_PARAMETER_BITS = 64


def literal(text: str) -> str:
    """Return `text` as a Lark string literal."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


class JsonRules:
    """Collects the Lark rules for one tool in `lines`.

    The methods return a Lark expression, or None where no value can match the schema.
    """

    def __init__(self, prefix: str, schema: ToolSchema) -> None:
        self.lines: list[str] = []
        self._prefix = prefix
        self._schema = schema
        self._count = 0
        self._known: dict[str, str | None] = {}

    def define(self, body: str, terminal: bool = False) -> str:
        """Add a rule or a terminal with this body, unless one exists, and return its name."""
        if body not in self._known:
            name = self._known[body] = self._name().upper() if terminal else self._name()
            self.lines.append(f"{name}: {body}")
        return str(self._known[body])

    def value(self, schemas: list[Any]) -> str | None:
        """Return the name of a rule for the JSON values that match all of `schemas`."""
        key = json.dumps(schemas)
        if key not in self._known:
            name = self._known[key] = self._name()  # named first, because a recursive body refers to the name
            if options := [each for branch in self._schema.branches(schemas) for each in self._options(branch)]:
                self.lines.append(f"{name}: {' | '.join(dict.fromkeys(options))}")
            else:
                self._known[key] = None
        return self._known[key]

    def any_order(self, members: dict[str, bool], other: str | None, separator: str, closing: str) -> str:
        """Return an expression for `members` in any order, followed by `closing`.

        Each member may come once, and must come if it maps to True. `other` may come any number of times.

        The rules take a 64-bit parameter, with one bit for each member that has come. Of the members past the 64th, the
        required ones come last and in order, and the optional ones may repeat.
        """
        ordered = sorted(members, key=lambda each: not members[each])
        tracked, rest = ordered[:_PARAMETER_BITS], ordered[_PARAMETER_BITS:]
        repeatable = [each for each in (*rest, other) if each and not members.get(each)]
        if not tracked and not repeatable:
            return closing
        required_count = len([each for each in tracked if members[each]])
        one, more = self._name(), self._name()  # `one` matches a member, and `more` matches what follows a member
        options = [f"{each} {more}::set_bit({bit}) %if bit_clear({bit})" for bit, each in enumerate(tracked)]
        options += [f"{each} {more}::_" for each in repeatable]
        self.lines.append(f"{one}::_: " + " | ".join(options))

        another = f"{separator} {one}::_"
        if not repeatable:
            another += f" %if not(is_ones([0:{len(tracked)}]))"
        ending = "".join(f"{separator} {each} " for each in rest if members[each]) + closing
        if required_count:
            ending += f" %if is_ones([0:{required_count}])"
        self.lines.append(f"{more}::_: {another} | {ending}")
        return f"{one}::0x0" if required_count else self.define(f"{one}::0x0 | {closing}")

    def _name(self) -> str:
        self._schema.count_steps(1)
        self._count += 1
        return f"{self._prefix}_{self._count}"

    def _by_llguidance(self, *schemas: Any) -> str:
        """Return a rule that leaves `schemas` to llguidance's own JSON compiler."""
        body = json.dumps(self._schema.standalone(*schemas) | {"x-guidance": _ONE_LINE})
        self._schema.count_steps(len(body) // 16)
        return self.define(f"%json {body}")

    def _options(self, branch: Branch) -> list[str]:
        """Return one expression for each kind of value that the branch allows."""
        if (values := self._schema.values(branch)) is not None:
            return [self._by_llguidance({"enum": values})] if values else []
        kinds = types(branch)
        options: list[str | None] = []
        if scalars := sorted(kinds - {"object", "array"}):
            limits = [
                {key: node[key] for key in (*STRING_KEYWORDS, *NUMBER_KEYWORDS) if key in node} for node in branch
            ]
            options.append(self._by_llguidance({"type": scalars}, *filter(None, limits)))
        for kind, build in (("object", self._object), ("array", self._array)):
            if kind in kinds and any(_LEFT_TO_LLGUIDANCE[kind] & node.keys() for node in branch):
                options.append(self._by_llguidance({"type": kind}, *branch))
            elif kind in kinds:
                options.append(build(branch))
        return [option for option in options if option]

    def _object(self, branch: Branch) -> str | None:
        keys = {name: literal(json.dumps(name, ensure_ascii=False)) for name in names(branch)}
        needed, members = required(branch), {}
        for name, key in keys.items():
            if value := self.value(property_schemas(branch, name)):
                members[f'{key} ": " {value}'] = name in needed
            elif name in needed:
                return None
        if other := self.value(property_schemas(branch, None)):
            key = self.define(f"{_KEY} & ~({' | '.join(keys.values())})" if keys else _KEY, terminal=True)
            other = f'{key} ": " {other}'
        return '"{" ' + self.any_order(members, other, '", "', '"}"')

    def _array(self, branch: Branch) -> str | None:
        item = self.value([node["items"] for node in branch if "items" in node])
        least, most = bounds(branch, "Items")
        if item is None:
            most = 0
        if most is not None and least > most:
            return None
        if most == 0:
            return '"[" "]"'
        repeat = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        items = item if most == 1 else f'{item} (", " {item}){repeat}'
        return f'"[" ({items}){"" if least else "?"} "]"'


def bounds(branch: Branch, of: str) -> tuple[int, int | None]:
    """Return the branch's tightest `minItems` and `maxItems`, or `minLength` and `maxLength`, as `of` says."""
    least = max((int(node.get(f"min{of}", 0)) for node in branch), default=0)
    return least, min((int(node[f"max{of}"]) for node in branch if f"max{of}" in node), default=None)
