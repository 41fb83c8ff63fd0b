"""Compiles a request's output format and tool choice into one llguidance grammar."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from llguidance import LLMatcher, LLTokenizer, grammar_from

from tandem.chat.conversation import Tool, ToolChoice
from tandem.chat.grammar.constraint import ControlTokenIds
from tandem.chat.grammar.json_rules import JSON_OPTIONS, JsonRules
from tandem.chat.grammar.keywords import ReducedSchema
from tandem.chat.grammar.matcher import Matcher
from tandem.chat.grammar.patterns import check_repeats
from tandem.chat.grammar.precheck import LIMITS, TOO_DEEP, GrammarPrecheck
from tandem.chat.grammar.schema import ToolSchema
from tandem.chat.grammar.tools import CallGrammar, ConstrainedTool
from tandem.chat.grammar.vocabulary import GrammarVocabulary
from tandem.chat.lru import BoundedCache
from tandem.chat.template import CallFormat
from tandem.chat.thinking import ThinkingTokens
from tandem.chat.tokenizer import Tokenizer
from tandem.errors import RequestError

MAX_GRAMMAR_BYTES = 1 << 20
_CACHE_BYTES = 32 << 20
_BYTES_PER_MATCHER, _BYTES_PER_CHARACTER = 1 << 20, 200
"""The cache estimates a matcher's size from these two numbers and the length of its schemas."""
_REGEX_KEYWORDS = re.compile(r'"(?:pattern|patternProperties|multipleOf)"')
"""Finds the JSON Schema keywords that become regexes of any cost."""
# White space is bounded. Otherwise a model may write white space until it reaches the token limit.
_JSON_OPTIONS = JSON_OPTIONS | {"whitespace_pattern": r"( |\n[ \t]{0,40})"}
_MAX_ORDERED_PROPERTIES = 1000
"""llguidance's JSON compiler recurses once for each property of an object, so a wider object needs Tandem's rules."""


@dataclass(frozen=True)
class OutputFormat:
    """The format that a request demands of the answer: a JSON Schema, a regex, a list of choices or a grammar."""

    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any
    param: str
    """The request field that gave the format. Error messages name this field."""


class GrammarCompiler:
    """Builds a `Matcher` for each request that needs a grammar. One compiler serves all requests."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, ends: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = GrammarVocabulary(tokenizer, vocab_size, ends)
        thinking = ThinkingTokens.of(tokenizer)
        self.control_ids = ControlTokenIds(vocab_size, frozenset(ends), thinking, self._vocabulary.call_start)
        self._precheck = GrammarPrecheck()
        self._compiled: BoundedCache[str, Matcher] = BoundedCache(_CACHE_BYTES)
        """Matchers for tool calls are cached, because an agent sends the same tools with every turn."""

    def compile(
        self,
        output: OutputFormat | None,
        tools: Sequence[Tool],
        choice: ToolChoice,
        form: CallFormat | None,
        guide_all: bool,
    ) -> Matcher | None:
        """Return a new matcher for the request, or None if the answer needs no grammar.

        `guide_all` is --guided-tools: the arguments of every tool are constrained, not only those of strict tools.
        """
        required = choice.mode == "required"
        callable_tools = [tool for tool in tools if not choice.names or tool.name in choice.names]
        guided = required or guide_all or bool(choice.names) or any(tool.strict for tool in callable_tools)
        if not (callable_tools and (guided or output)):
            return self._format_matcher(output) if output else None
        if form is None or self._vocabulary.call_start is None or self._vocabulary.call_end is None:
            if required:
                raise RequestError("This model's chat template has no tool-call format.", param="tool_choice")
            return self._format_matcher(output) if output else None

        schemas = json.dumps([tool.parameters for tool in callable_tools])
        _check_size(schemas, "tools")
        outline = [(tool.name, tool.strict) for tool in callable_tools], output, choice, form, guide_all
        key = schemas + repr(outline)
        if (matcher := self._compiled.get(key)) is None:
            matcher = self._call_matcher(output, callable_tools, choice, form, guide_all)
            self._compiled.put(key, matcher, _BYTES_PER_CHARACTER * len(key) + _BYTES_PER_MATCHER)
        return matcher.deep_copy()

    def _call_matcher(
        self, output: OutputFormat | None, tools: list[Tool], choice: ToolChoice, form: CallFormat, guide_all: bool
    ) -> Matcher:
        """Compile a grammar that allows calls to `tools`, and whatever else the request allows beside the calls."""
        required = choice.mode == "required"
        calls = 'call ("\\n" call)*' if choice.parallel else "call"
        answer: list[dict[str, Any]] = []
        if required:
            start = [f"start: {calls}"]
        elif output:
            start = [f"start: {calls} | @answer"]
            answer = [_as_named(_output_grammar(output), "answer")]
        else:
            start = [f"start: PROSE? ({calls})?", "PROSE: /(?s:.+)/"]
        param = output.param if answer and output else "tools"
        by_name = {tool.name: tool for tool in tools}
        grammar = CallGrammar(form, self._vocabulary)
        constrained = _constrain_tools(
            grammar, [tool for tool in by_name.values() if tool.strict or required or guide_all]
        )

        def combined() -> str:
            lark = "\n".join(start + grammar.rules(list(by_name), constrained))
            return json.dumps({"grammars": [{"lark_grammar": lark}, *answer]})

        # llguidance reports only its first error. So each tool's grammar, and the answer's, is also checked alone.
        parts = [tool.grammar for tool in constrained.values()]
        if answer:
            parts.append(json.dumps({"grammars": answer}))
        whole, names = combined(), list(constrained)
        schemas_text = json.dumps([by_name[name].parameters for name in names])
        may_explode = bool(_REGEX_KEYWORDS.search(schemas_text)) or _may_explode(output, whole)
        errors = self._faulty_parts(whole, parts, param, may_explode)
        for index, problem in errors.items():
            if index < len(names):
                _refuse_if_strict(by_name[names[index]], problem)
                del constrained[names[index]]
        matcher = self._matcher(self._vocabulary.compiled, combined() if errors else whole, param)
        schemas = {name: tool.schema for name, tool in constrained.items()}
        return Matcher(matcher, self._vocabulary, schemas, form, allows_prose=not required and not output)

    def _format_matcher(self, output: OutputFormat) -> Matcher:
        grammar = _output_grammar(output)
        self._faulty_parts(grammar, [], output.param, _may_explode(output, grammar))
        names_tokens = output.kind == "grammar" and any(name in grammar for name in self._tokenizer.control_ids)
        vocabulary = self._tokenizer.vocabulary if names_tokens else self._vocabulary.compiled
        return Matcher(self._matcher(vocabulary, grammar, output.param), self._vocabulary, {})

    def _faulty_parts(self, grammar: str, parts: list[str], param: str, may_explode: bool) -> dict[int, str]:
        try:
            return self._precheck.faulty_parts(grammar, parts, may_explode=may_explode)
        except ValueError as error:
            raise _refusal(param, str(error)) from error

    @staticmethod
    def _matcher(vocabulary: LLTokenizer, grammar: str, param: str) -> LLMatcher:
        try:
            matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=LIMITS)
            _smoke_test(matcher)
            problem = re.split("\n<state>|\n<backtrace>", matcher.get_error())[0]
            problem = problem.replace("NoExtensionBias", "nothing can match it")
        except ValueError as error:
            problem = str(error)
        if problem:
            raise _refusal(param, problem)
        return matcher


def _constrain_tools(grammar: CallGrammar, tools: list[Tool]) -> dict[str, ConstrainedTool]:
    """Build the rules for each tool's arguments.

    A tool whose schema cannot be used is left out, unless it is strict.
    """
    constrained = {}
    for index, tool in enumerate(tools):
        try:
            constrained[tool.name] = grammar.constrain(tool, f"t{index}")
        except RecursionError as error:
            raise _refusal("tools", TOO_DEEP) from error
        except (ValueError, TypeError) as error:
            _refuse_if_strict(tool, str(error).partition("\n")[0])
    return constrained


def _may_explode(output: OutputFormat | None, grammar: str) -> bool:
    """Tell whether the grammar of an output format holds a regex or rules that the client wrote."""
    if output is None:
        return False
    return output.kind in ("regex", "grammar") or bool(_REGEX_KEYWORDS.search(grammar))


def _refuse_if_strict(tool: Tool, problem: str) -> None:
    """Refuse the request if a tool whose schema cannot be compiled is strict. Any other tool takes any arguments."""
    if tool.strict:
        raise _refusal("tools", f"in the strict tool `{tool.name}`, {problem}")


def _refusal(param: str, problem: str) -> RequestError:
    return RequestError(f"The schema or grammar in `{param}` cannot be used: {problem[:500]}.", param=param)


def _smoke_test(matcher: LLMatcher) -> None:
    """Compute one mask and roll back one token, as drafts do. Some grammars compile and fail only at these steps."""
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
            return _json_grammar(json.loads(text))
        if output.kind == "regex":
            check_repeats(text)
        return grammar_from(output.kind, text)
    except RecursionError as error:
        raise _refusal(output.param, TOO_DEEP) from error
    except (ValueError, TypeError) as error:
        message = f"The schema or grammar in `{output.param}` cannot be read: {str(error)[:500]}"
        raise RequestError(message, param=output.param) from error


def _json_grammar(schema: Any) -> str:
    if not isinstance(schema, dict):
        raise ValueError("it is not a JSON object")
    reduced = ReducedSchema(schema)
    if reduced.most_properties > _MAX_ORDERED_PROPERTIES:
        expanded = ToolSchema(schema)
        rules = JsonRules("value", expanded)
        start = rules.value([expanded.schema])
        if start is None:
            raise ValueError("nothing can match it")
        return "\n".join([f"start: {start}", *rules.lines])
    options = {key: schema[key] for key in ("x-guidance",) if key in schema}
    return LLMatcher.grammar_from_json_schema(reduced.standalone(reduced.schema) | options, defaults=_JSON_OPTIONS)


def _as_named(grammar: str, name: str) -> dict[str, Any]:
    definition = json.loads(grammar)["grammars"][0] if grammar.startswith("{") else {"lark_grammar": grammar}
    return {**definition, "name": name}
