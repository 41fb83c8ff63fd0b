"""Wraps llguidance's matcher, and makes the decisions about a tool call that the grammar leaves open.

`Matcher` tells llguidance of each decision by feeding it a private token:

- `<tool_call>` opens a call, unless the token is in Markdown code or inside a value. There the token is text.
- A string in an XML call runs up to VALUE_END, unless that tag closes a parameter that the string itself opened. A
  grammar could end the string with a lazy lexeme, but then every mask must test the whole vocabulary.
"""

import copy
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from llguidance import LLMatcher

from tandem.chat.code_spans import CodeTracker
from tandem.chat.grammar.schema import ToolSchema
from tandem.chat.grammar.vocabulary import INNER_OPENING, VALUE_END, GrammarVocabulary
from tandem.chat.template import CallFormat
from tandem.errors import RequestError

_END = VALUE_END.encode()
_INNER_OPENING = re.compile(INNER_OPENING.encode())
_MAX_LINE_BYTES = 256
_MAX_UNTRACKED_BYTES = 512


class _InProse(NamedTuple):
    """The output is in the prose before its calls. `code` has seen all of the prose except `untracked`."""

    code: CodeTracker
    untracked: bytes = b""

    def tracked(self) -> CodeTracker:
        """Return a copy of `code` that has seen all of the prose. `code` stays as it is, for a rollback."""
        code = copy.copy(self.code)
        code.feed(self.untracked.decode(errors="ignore"))
        return code


class _InCall(NamedTuple):
    """The output is inside a call."""

    line: bytes = b""
    """The start of the current line."""
    open_parameters: int = 0
    """0 between the values of an XML call, 1 in a value, and more in a parameter that the value opened."""
    after_closing_tag: bool = False
    """The last token was a `</tool_call>` that was taken as text."""


Position = tuple[int, _InProse | _InCall | None]
"""All that a rollback restores: the number of tokens fed to llguidance, and where the output is."""


def allows(mask: bytes | bytearray | None, token: int) -> bool:
    """Tell whether a bit mask allows `token`. Without a mask, every token is allowed."""
    return mask is None or (token >> 3 < len(mask) and bool(mask[token >> 3] >> (token & 7) & 1))


def changed_mask(mask: bytes, allow: Iterable[int] = (), forbid: Iterable[int] = ()) -> bytes:
    """Return a copy of `mask` in which the given tokens are allowed or forbidden."""
    changed = bytearray(mask)
    for token in forbid:
        changed[token >> 3] &= ~(1 << (token & 7))
    for token in allow:
        changed[token >> 3] |= 1 << (token & 7)
    return bytes(changed)


@dataclass
class Matcher:
    """The state of one output in its grammar."""

    inner: LLMatcher
    vocabulary: GrammarVocabulary
    schemas: Mapping[str, ToolSchema]
    """The schemas of the tools whose arguments the grammar constrains, by tool name."""
    call_format: CallFormat | None = None
    """None if the grammar has no calls."""
    allows_prose: bool = False
    _consumed: int = 0
    _state: _InProse | _InCall | None = None
    """None between calls, and in an answer that has an output format."""

    def __post_init__(self) -> None:
        if self.allows_prose and self._consumed == 0 and self._state is None:
            self._state = _InProse(CodeTracker())

    def deep_copy(self) -> "Matcher":
        return replace(self, inner=self.inner.deep_copy())

    @property
    def position(self) -> Position:
        return self._consumed, self._state

    def rollback(self, position: Position) -> None:
        if self._consumed > position[0]:
            self.inner.rollback(self._consumed - position[0])
        self._consumed, self._state = position

    def consume(self, token: int) -> None:
        if isinstance(self._state, _InCall):
            self._consume_in_call(self._state, token)
        elif isinstance(self._state, _InProse):
            self._consume_in_prose(self._state, token)
        elif self.call_format and token == self.vocabulary.call_start:
            self._open_call()
        else:
            self._feed(token)

    def mask(self) -> bytes:
        """Return the bit mask of the tokens that may come next."""
        vocabulary, state = self.vocabulary, self._state
        with_private = self.inner.compute_bitmask()
        mask = with_private[: vocabulary.mask_bytes]
        if not self.call_format or isinstance(state, _InProse):
            return mask
        assert vocabulary.call_start is not None and vocabulary.call_end is not None
        if state is None:  # in an output format the tags are not text, so that the parser never finds a call there
            opening = [vocabulary.call_start] if allows(with_private, vocabulary.opens_call) else []
            return changed_mask(mask, allow=opening, forbid=[vocabulary.call_start, vocabulary.call_end])
        if allows(with_private, vocabulary.closes_call):
            return changed_mask(mask, allow=[vocabulary.call_end])
        if state.after_closing_tag:
            # The model may believe that the call is over. Forced to go on, it would write nonsense into the value.
            # If it ends the output here, the client gets an incomplete call instead.
            mask = changed_mask(mask, allow=vocabulary.ends)
        if state.open_parameters == 1 and (forbidden := self._forbidden_tokens(b"\n" + state.line, mask)):
            mask = changed_mask(mask, forbid=forbidden)
            if mask.count(0) == len(mask):
                raise RequestError("The output grammar cannot go on: a value would have to hold `</parameter>`.")
        return mask

    def forced_tokens(self) -> list[int]:
        """Return the next tokens, as far as the grammar leaves no choice."""
        vocabulary = self.vocabulary
        public = {vocabulary.opens_call: vocabulary.call_start, vocabulary.closes_call: vocabulary.call_end}
        forced: list[Any] = []
        for token in self.inner.compute_ff_tokens():
            if token == vocabulary.after_value:
                break
            forced.append(public.get(token, token))
        return forced

    def check(self) -> None:
        """Raise RequestError if llguidance has failed."""
        if self.inner.is_error():
            cause = self.inner.get_error().partition("\n")[0]
            raise RequestError(f"The output grammar cannot go on: {cause}. Simplify the schema or grammar.")

    def _feed(self, token: int) -> None:
        if self.inner.consume_token(token):
            self._consumed += 1

    def _open_call(self) -> None:
        self._feed(self.vocabulary.opens_call)
        self._state = _InCall()

    def _consume_in_prose(self, state: _InProse, token: int) -> None:
        text = self.vocabulary.tokens[token]
        if token == self.vocabulary.call_start:
            code = state.tracked()
            if code.meet_call() == "prose":
                self._open_call()
                return
            state = _InProse(code)
        elif len(state.untracked) > _MAX_UNTRACKED_BYTES and not state.untracked.endswith(b"`"):
            state = _InProse(state.tracked())
        self._feed(token)
        self._state = _InProse(state.code, state.untracked + text)

    def _consume_in_call(self, state: _InCall, token: int) -> None:
        vocabulary = self.vocabulary
        if token == vocabulary.call_end and self.inner.validate_tokens([vocabulary.closes_call]):
            self._feed(vocabulary.closes_call)
            self._state = None
            return
        self._feed(token)
        open_parameters, line = state.open_parameters, b""
        if self.call_format == "xml":
            *whole_lines, line = (state.line + vocabulary.tokens[token]).split(b"\n")
            for each in whole_lines:
                if open_parameters == 0:
                    open_parameters = 1 if each.startswith(b"<parameter=") else 0
                elif _INNER_OPENING.fullmatch(each):
                    open_parameters += 1
                elif each == b"</parameter>":
                    open_parameters -= 1
                    if open_parameters == 0:
                        self._feed(vocabulary.after_value)
        self._state = _InCall(line[:_MAX_LINE_BYTES], open_parameters, token == vocabulary.call_end)

    def _forbidden_tokens(self, tail: bytes, mask: bytes) -> list[int]:
        """Return the tokens that llguidance allows, but that would end a value wrongly.

        Such a token either runs past VALUE_END, or completes VALUE_END after a value that the schema does not allow.
        """
        vocabulary = self.vocabulary
        forbidden = []
        for begun, tokens in vocabulary.completing.items():
            if not tail.endswith(begun):
                continue
            for token in tokens:
                if not allows(mask, token):
                    continue
                past_end = (begun + vocabulary.tokens[token]).partition(_END)[2]
                if past_end or self.inner.validate_tokens([token, vocabulary.after_value]) < 2:
                    forbidden.append(token)
        return forbidden
