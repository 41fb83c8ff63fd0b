"""Compiles a request's output format and tool choice into one llguidance grammar."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from llguidance import LLMatcher, grammar_from

from tandem.chat.conversation import Tool, ToolChoice
from tandem.chat.grammar.constraint import ControlTokenIds
from tandem.chat.grammar.precheck import GrammarPrecheck
from tandem.chat.grammar.tools import call_rules
from tandem.chat.template import CallFormat
from tandem.chat.tokenizer import Tokenizer
from tandem.errors import RequestError

MAX_GRAMMAR_BYTES = 1 << 20
# Unbounded white space lets a model that dislikes its options pad until the token limit.
_JSON_OPTIONS = {"whitespace_pattern": r"( |\n[ \t]{0,40})", "coerce_one_of": True}


@dataclass(frozen=True)
class OutputFormat:
    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any
    param: str
    """The request field that it came from."""


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, ends: Sequence[int]) -> None:
        controls = {name: token for name, token in tokenizer.control_ids.items() if token < vocab_size}
        blank_line = tokenizer.encode("\n\n")
        self.control_ids = ControlTokenIds(
            vocab_size,
            frozenset(ends),
            controls.get("<think>"),
            controls.get("</think>"),
            controls.get("<tool_call>"),
            blank_line[0] if len(blank_line) == 1 else None,
        )
        self._call_end = controls.get("</tool_call>")
        self._vocabulary = tokenizer.vocabulary
        self._precheck = GrammarPrecheck()

    def compile(
        self,
        output: OutputFormat | None,
        tools: Sequence[Tool],
        choice: ToolChoice,
        form: CallFormat | None,
        guide_all: bool,
    ) -> LLMatcher | None:
        """None when the answer is free."""
        required = choice.mode == "required"
        callable_tools = [tool for tool in tools if not choice.names or tool.name in choice.names]
        guided = required or guide_all or bool(choice.names) or any(tool.strict for tool in callable_tools)
        if not (callable_tools and (guided or output)):
            return self._matcher(_output_grammar(output), output.param) if output else None
        if form is None or self.control_ids.call_start is None or self._call_end is None:
            if required:
                raise RequestError("This model's chat template has no tool-call format.", param="tool_choice")
            return self._matcher(_output_grammar(output), output.param) if output else None

        _check_size(json.dumps([tool.parameters for tool in callable_tools]), "tools")
        tag_ids = (self.control_ids.call_start, self._call_end)
        held = [(tool, self._holds(tool, form, tag_ids, required or guide_all)) for tool in callable_tools]
        calls = 'call ("\\n" call)*' if choice.parallel else "call"
        grammars: list[dict[str, Any]] = []
        if required:
            start = [f"start: {calls}"]
        elif output:
            start = [f"start: {calls} | @answer"]
            grammars = [_as_named(_output_grammar(output), "answer")]
        else:
            start = [f"start: PROSE? ({calls})?", "PROSE: /(?s:.+)/"]
        lark = "\n".join(start + call_rules(held, form, tag_ids))
        combined = json.dumps({"grammars": [{"lark_grammar": lark}, *grammars]})
        return self._matcher(combined, output.param if grammars and output else "tools")

    def _holds(self, tool: Tool, form: CallFormat, tag_ids: tuple[int, int], if_possible: bool) -> bool:
        """A strict tool must be held to its schema. For the others, a schema that cannot be compiled is let go."""
        if tool.strict or not if_possible:
            return tool.strict
        lark = "\n".join(["start: call", *call_rules([(tool, True)], form, tag_ids)])
        self._check_harmless(lark, "tools")
        return not LLMatcher.validate_grammar_with_warnings(lark)[0]

    def _check_harmless(self, grammar: str, param: str) -> None:
        _check_size(grammar, param)
        if problem := self._precheck.problem(grammar):
            raise RequestError(f"The schema or grammar in `{param}` cannot be used: {problem}.", param=param)

    def _matcher(self, grammar: str, param: str) -> LLMatcher:
        self._check_harmless(grammar, param)
        try:
            matcher = LLMatcher(self._vocabulary, grammar, log_level=0)
            _smoke_test(matcher)
            problem = matcher.get_error().partition("\n<state>")[0].replace("NoExtensionBias", "nothing can match it")
        except ValueError as error:
            problem = str(error)
        if problem:
            raise RequestError(f"The schema or grammar in `{param}` cannot be used: {problem[:500]}", param=param)
        return matcher


def _smoke_test(matcher: LLMatcher) -> None:
    """Some grammars only fail when a mask is asked for, or when a token is taken back, as drafts need."""
    allowed = int.from_bytes(matcher.compute_bitmask(), "little")
    if allowed and not matcher.is_accepting():
        matcher.consume_token(allowed.bit_length() - 1)
        matcher.rollback(1)


def _check_size(text: str, param: str) -> None:
    if len(text) > MAX_GRAMMAR_BYTES:
        raise RequestError(f"The schema or grammar in `{param}` is over {MAX_GRAMMAR_BYTES:,} bytes.", param=param)


def _output_grammar(output: OutputFormat) -> str:
    text = output.value if isinstance(output.value, str) else json.dumps(output.value)
    _check_size(text, output.param)
    try:
        if output.kind == "json":
            return LLMatcher.grammar_from_json_schema(text, defaults=_JSON_OPTIONS)
        return grammar_from(output.kind, text)
    except ValueError as error:
        message = f"The schema or grammar in `{output.param}` cannot be read: {str(error)[:500]}"
        raise RequestError(message, param=output.param) from error


def _as_named(grammar: str, name: str) -> dict[str, Any]:
    definition = json.loads(grammar)["grammars"][0] if grammar.startswith("{") else {"lark_grammar": grammar}
    return {**definition, "name": name}
