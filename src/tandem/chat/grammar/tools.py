"""Builds the Lark rules for tool calls, in the XML or the JSON call format."""

from dataclasses import dataclass

from tandem.chat.conversation import Tool
from tandem.chat.grammar.json_rules import literal
from tandem.chat.grammar.schema import ToolSchema
from tandem.chat.grammar.vocabulary import GrammarVocabulary
from tandem.chat.grammar.xml_rules import XmlRules
from tandem.chat.template import CallFormat

_ANY_ARGUMENTS = "free"


@dataclass(frozen=True)
class ConstrainedTool:
    """The rules that constrain one tool's arguments to its schema. `rule` names the first rule in `lines`."""

    schema: ToolSchema
    rule: str
    lines: list[str]

    @property
    def grammar(self) -> str:
        """Return the rules as a grammar of their own, so that they can be checked without the other tools."""
        return "\n".join([f"start: {self.rule}", *self.lines])


@dataclass(frozen=True)
class CallGrammar:
    """Builds the rules for calls in one call format."""

    form: CallFormat
    vocabulary: GrammarVocabulary

    def constrain(self, tool: Tool, rule: str) -> ConstrainedTool:
        """Build the rules for a tool's arguments. Raises ValueError or TypeError for a schema that cannot be used."""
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
        return ConstrainedTool(schema, rule, [f"{rule}: {body}", *rules.lines])

    def rules(self, names: list[str], constrained: dict[str, ConstrainedTool]) -> list[str]:
        """Return the rules that define `call`. A tool that is not in `constrained` takes any arguments."""
        options = []
        for name in names:
            rule = constrained[name].rule if name in constrained else _ANY_ARGUMENTS
            if self.form == "xml":
                opening, closing = f"<function={name}>\n", ""
            else:
                opening, closing = f'{{"name": {literal(name)}, "arguments": ', ' "}"'
            options.append(f"{literal(opening)} {rule}{closing}")
        start, end = self.vocabulary.opens_call, self.vocabulary.closes_call
        unconstrained = self.constrain(Tool("", parameters={}), _ANY_ARGUMENTS)
        lines = [line for tool in [*constrained.values(), unconstrained] for line in tool.lines]
        return [f'call: <[{start}]> "\\n" ({" | ".join(options)}) "\\n" <[{end}]>', *lines]
