"""Wraps llguidance's matcher, and ends the values of XML calls for it.

A string in an XML call runs up to VALUE_END. A grammar can say so with a lazy lexeme, but then every mask must test the
whole vocabulary. So the lexeme is greedy, and `Matcher` ends the lexeme by feeding llguidance a private token after
VALUE_END.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import takewhile

from llguidance import LLMatcher

from tandem.chat.grammar.schema import ToolSchema
from tandem.chat.grammar.vocabulary import VALUE_END, GrammarVocabulary
from tandem.errors import RequestError

_END = VALUE_END.encode()

Position = tuple[int, bytes | None]


def allows(mask: bytes | bytearray | None, token: int) -> bool:
    """Tell whether a bit mask allows `token`. No mask allows every token."""
    return mask is None or (token >> 3 < len(mask) and bool(mask[token >> 3] >> (token & 7) & 1))


@dataclass
class Matcher:
    """The state of one output in its grammar."""

    inner: LLMatcher
    vocabulary: GrammarVocabulary
    schemas: Mapping[str, ToolSchema]
    """The schemas of the tools whose arguments the grammar constrains, by tool name."""
    xml_calls: bool = False
    _consumed: int = 0
    _tail: bytes | None = None
    """The last bytes of the open XML call, or None outside a call."""

    def deep_copy(self) -> "Matcher":
        return replace(self, inner=self.inner.deep_copy())

    @property
    def position(self) -> Position:
        return self._consumed, self._tail

    def rollback(self, position: Position) -> None:
        if self._consumed > position[0]:
            self.inner.rollback(self._consumed - position[0])
        self._consumed, self._tail = position

    def consume(self, token: int) -> None:
        vocabulary = self.vocabulary
        self._feed(token)
        if self.xml_calls and token in (vocabulary.call_start, vocabulary.call_end):
            self._tail = b"" if token == vocabulary.call_start else None
        elif self._tail is not None:
            self._tail = (self._tail + vocabulary.tokens[token])[-len(_END) :]
            if self._tail == _END:
                self._feed(vocabulary.after_value)
                self._tail = b""

    def mask(self) -> bytes:
        """Return the bit mask of the tokens that may come next."""
        mask = self.inner.compute_bitmask()[: self.vocabulary.mask_bytes]
        if self._tail is None or not (forbidden := self._forbidden_tokens(self._tail, mask)):
            return mask
        narrowed = bytearray(mask)
        for token in forbidden:
            narrowed[token >> 3] &= ~(1 << (token & 7))
        if narrowed.count(0) == len(narrowed):
            raise RequestError("The output grammar cannot go on: a value would have to hold `</parameter>`.")
        return bytes(narrowed)

    def forced_tokens(self) -> list[int]:
        """Return the next tokens, as far as the grammar leaves no choice."""
        return list(takewhile(lambda token: token != self.vocabulary.after_value, self.inner.compute_ff_tokens()))

    def check(self) -> None:
        """Raise RequestError if llguidance has failed."""
        if self.inner.is_error():
            cause = self.inner.get_error().partition("\n")[0]
            raise RequestError(f"The output grammar cannot go on: {cause}. Simplify the schema or grammar.")

    def _feed(self, token: int) -> None:
        if self.inner.consume_token(token):
            self._consumed += 1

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
