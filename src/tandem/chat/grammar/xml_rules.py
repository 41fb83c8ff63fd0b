"""Builds Lark rules for the parameters of an XML call. There a string is raw text, and every other value is JSON."""

import json
from typing import Any

from tandem.chat.grammar.json_rules import JsonRules, bounds, literal
from tandem.chat.grammar.keywords import NUMBER_KEYWORDS
from tandem.chat.grammar.patterns import ANY_TEXT, whole_string_regex
from tandem.chat.grammar.schema import Branch, ToolSchema, names, property_schemas, required, types
from tandem.chat.grammar.vocabulary import VALUE_END, GrammarVocabulary

_ANY_STRING = f"/{ANY_TEXT}/"
_ANY_OPENING = r"/<parameter=[^<>\n]{1,64}>\n/"
_INTEGER = "-?(0|[1-9][0-9]*)"
_WORDS = {"null": '"null"', "boolean": '"true" | "false"'}
_NUMBERS = {"integer": f"/{_INTEGER}/", "number": rf"/{_INTEGER}(\.[0-9]+)?([eE][-+]?[0-9]{{1,2}})?/"}
_NUMBER_START = r"-?[0-9][-+.eE0-9]*(\n(?s:.*))?"
_JSON_STARTS = {"object": r"\{(?s:.*)", "array": r"\[(?s:.*)", "integer": _NUMBER_START, "number": _NUMBER_START}
_DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:([0-5][0-9]|60)(\.[0-9]+)?([zZ]|[-+]([01][0-9]|2[0-3]):[0-5][0-9])"
_UUID = "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
_FORMATS = {"date": _DATE, "time": _TIME, "date-time": f"{_DATE}[tT]{_TIME}", "uuid": _UUID}


class XmlRules(JsonRules):
    """Collects the Lark rules for one tool's XML parameters."""

    def __init__(self, prefix: str, schema: ToolSchema, vocabulary: GrammarVocabulary) -> None:
        super().__init__(prefix, schema)
        self._after_value, self._never = f"<[{vocabulary.after_value}]>", f"<[{vocabulary.never}]>"

    def parameters(self) -> str | None:
        """Return an expression for the call's parameters, up to and including `</function>`."""
        return " | ".join(filter(None, map(self._parameters, self._schema.arguments))) or None

    def _parameters(self, branch: Branch) -> str | None:
        openings = {name: literal(f"<parameter={name}>\n") for name in names(branch)}
        needed, members = required(branch), {}
        for name, opening in openings.items():
            if "\n" in name:
                raise ValueError("a parameter's name holds a line break")
            if value := self._raw_value(property_schemas(branch, name)):
                members[f"{opening} {value}"] = name in needed
            elif name in needed:
                return None
        keywords = {key for node in branch for key in node}
        self._schema.unenforced |= keywords & {"patternProperties", "minProperties", "maxProperties", "enum", "const"}
        other = None
        # A tool that lists its parameters gets only those, unless its schema explicitly allows others.
        is_open = "properties" not in keywords or keywords & {"additionalProperties", "patternProperties"}
        if is_open and (value := self._raw_value(property_schemas(branch, None))):
            unlisted = f"{_ANY_OPENING} & ~({' | '.join(openings.values())})" if openings else _ANY_OPENING
            other = f"{self.define(unlisted, terminal=True)} {value}"
        return self.any_order(members, other, "", '"</function>"')

    def _raw_value(self, schemas: list[Any]) -> str | None:
        """Return a rule for a value and its closing tag.

        llguidance's lexer never backtracks. So wherever possible, a value and its closing tag are one terminal.
        """
        words: list[str] = []
        strings: list[str] = []
        in_json: list[str | None] = []
        json_types: set[str] = set()
        for branch in self._schema.branches(schemas):
            if (values := self._schema.values(branch)) is not None:
                texts = [each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in values]
                words += [literal(text) for text in texts if VALUE_END not in f"\n{text}\n"]
                continue
            kinds = types(branch)
            plain = _WORDS if any(key in node for node in branch for key in NUMBER_KEYWORDS) else _WORDS | _NUMBERS
            words += [plain[kind] for kind in sorted(kinds & plain.keys())]
            if "string" in kinds:
                strings += _string(branch)
            if rest := kinds - plain.keys() - {"string"}:
                in_json.append(self.value([*branch, {"type": sorted(rest)}]))
                json_types |= rest
        if _ANY_STRING in strings:  # any string covers the other values too, and the call reader finds the type
            words, strings, in_json, json_types = [], [_ANY_STRING], [], set()
        end = literal(VALUE_END)
        options = [f"{rule} {end} {self._after_value}" for rule in in_json if rule]
        endings = [f"({' | '.join(words)}) {end}"] if words else []
        for text in strings:
            if json_types:
                text = f"({text} & ~/{'|'.join(_JSON_STARTS[kind] for kind in sorted(json_types))}/)"
            endings.append(f"{text} {end}")
            if text.startswith("/(?s:.{0,") or text == _ANY_STRING:
                endings.append(literal(VALUE_END[1:]))  # an empty string, with one newline instead of two
            # The next option never completes, so it allows no new text. It only makes masks faster: its terminal is
            # simple enough for llguidance to see when a whole slice of the vocabulary is allowed.
            is_unanchored = text.startswith(f"/(?:{ANY_TEXT}")
            options.append(f"{self.define(_ANY_STRING if is_unanchored else text, terminal=True)} {self._never}")
        options += [f"{self.define(ending, terminal=True)} {self._after_value}" for ending in endings]
        return self.define(" | ".join(options)) if options else None


def _string(branch: Branch) -> list[str]:
    """Return a list with one terminal for the branch's strings, or an empty list if no string fits its lengths."""
    limits = [f"/{whole_string_regex(node['pattern'])}/" for node in branch if "pattern" in node]
    limits += [f"/{_FORMATS[node['format']]}/" for node in branch if node.get("format") in _FORMATS]
    least, most = bounds(branch, "Length")
    if most is not None and least > most:
        return []
    if least or most is not None:
        limits.append(f"/(?s:.{{{least},{'' if most is None else most}}})/")
    return [f"({' & '.join(limits)})"] if len(limits) > 1 else limits or [_ANY_STRING]
