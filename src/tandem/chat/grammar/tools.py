"""Lark grammars, in llguidance's dialect, for tool calls."""

from dataclasses import dataclass

from tandem.chat.conversation import Tool
from tandem.chat.grammar.json_rules import literal
from tandem.chat.grammar.schema import ToolSchema
from tandem.chat.grammar.vocabulary import GrammarVocabulary
from tandem.chat.grammar.xml_rules import XmlRules
from tandem.chat.template import CallFormat

_FREE = "free"


@dataclass(frozen=True)
class HeldTool:
    """A tool whose arguments are held to its schema."""

    schema: ToolSchema
    rule: str
    lines: list[str]

    @property
    def grammar(self) -> str:
        return "\n".join([f"start: {self.rule}", *self.lines])


@dataclass(frozen=True)
class CallGrammar:
    form: CallFormat
    vocabulary: GrammarVocabulary

    def hold(self, tool: Tool, rule: str) -> HeldTool:
        """Raises ValueError or TypeError for a schema that cannot be used."""
        schema = ToolSchema(tool.parameters)
        rules = XmlRules(rule, schema, self.vocabulary)
        if self.form == "xml":
            body = rules.parameters()
        else:
            closed = {"additionalProperties": False} if tool.parameters is None else schema.schema
            body = rules.value([closed, {"type": ["object"]}])
        if body is None:
            raise ValueError("no arguments can match it")
        if tool.strict and schema.has_overlapping_one_of():
            raise ValueError("`oneOf` is enforced only when its options exclude each other. Use `anyOf`")
        if tool.strict and schema.unenforced:
            raise ValueError(f"`{min(schema.unenforced)}` cannot be enforced here. Remove it, or remove `strict`")
        return HeldTool(schema, rule, [f"{rule}: {body}", *rules.lines])

    def rules(self, names: list[str], held: dict[str, HeldTool]) -> list[str]:
        """Those that define `call`."""
        options = []
        for name in names:
            rule = held[name].rule if name in held else _FREE
            if self.form == "xml":
                opening, closing = f"<function={name}>\n", ""
            else:
                opening, closing = f'{{"name": {literal(name)}, "arguments": ', ' "}"'
            options.append(f"{literal(opening)} {rule}{closing}")
        start, end = self.vocabulary.call_start, self.vocabulary.call_end
        lines = [line for tool in [*held.values(), self.hold(Tool("", parameters={}), _FREE)] for line in tool.lines]
        return [f'call: <[{start}]> "\\n" ({" | ".join(options)}) "\\n" <[{end}]>', *lines]
