"""llguidance's matcher, and the end of a value in an XML call.

A string in such a call runs up to VALUE_END. A grammar can say so with a lazy lexeme, but then every mask walks the
whole vocabulary. So the lexeme is greedy, and this class ends it by feeding a token of its own after VALUE_END.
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
    return mask is None or (token >> 3 < len(mask) and bool(mask[token >> 3] >> (token & 7) & 1))


@dataclass
class Matcher:
    inner: LLMatcher
    vocabulary: GrammarVocabulary
    schemas: Mapping[str, ToolSchema]
    """Of the tools whose arguments are held to them."""
    xml_calls: bool = False
    _consumed: int = 0
    _tail: bytes | None = None
    """The last bytes of an open XML call."""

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
        self._consumed += self.inner.consume_token(token)
        if self.xml_calls and token in (vocabulary.call_start, vocabulary.call_end):
            self._tail = b"" if token == vocabulary.call_start else None
        elif self._tail is not None:
            self._tail = (self._tail + vocabulary.tokens[token])[-len(_END) :]
            if self._tail == _END:
                self._consumed += self.inner.consume_token(vocabulary.after_value)
                self._tail = b""

    def mask(self) -> bytes:
        mask = self.inner.compute_bitmask()[: self.vocabulary.mask_bytes]
        if self._tail is None or not (barred := self._barred(self._tail, mask)):
            return mask
        narrowed = bytearray(mask)
        for token in barred:
            narrowed[token >> 3] &= ~(1 << (token & 7))
        if narrowed.count(0) == len(narrowed):
            raise RequestError("The output grammar cannot go on: a value would have to hold `</parameter>`.")
        return bytes(narrowed)

    def forced_tokens(self) -> list[int]:
        return list(takewhile(lambda token: token != self.vocabulary.after_value, self.inner.compute_ff_tokens()))

    def check(self) -> None:
        if self.inner.is_error():
            cause = self.inner.get_error().partition("\n")[0]
            raise RequestError(f"The output grammar cannot go on: {cause}. Simplify the schema or grammar.")

    def _barred(self, tail: bytes, mask: bytes) -> list[int]:
        """The tokens that would run past VALUE_END, or complete it after a value that the schema does not admit."""
        vocabulary = self.vocabulary
        return [
            token
            for begun, tokens in vocabulary.completing.items()
            if tail.endswith(begun)
            for token in tokens
            if allows(mask, token)
            and (
                (begun + vocabulary.tokens[token]).partition(_END)[2]
                or self.inner.validate_tokens([token, vocabulary.after_value]) < 2
            )
        ]
