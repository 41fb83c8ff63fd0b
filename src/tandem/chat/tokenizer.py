"""Text to tokens, a segment between control tokens at a time, and tokens to bytes."""

import itertools
import json
import re
import secrets
import sys
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import tokenizers
from llguidance import LLTokenizer

from tandem.chat.escaping import ControlTokenEscaper
from tandem.chat.lru import BoundedCache
from tandem.chat.memory_budget import reserve, scratch
from tandem.chat.scanning import find_all

SEGMENT_CACHE_BYTES = 128 << 20
TOKEN_BYTES = 56
"""Of a token in a Python list, and in a copy or two of that list."""
_SLICE_CHARACTERS = 1 << 14
_SCRATCH_PER_BYTE = 200
"""What the library takes while it tokenizes, for each byte of UTF-8."""
_WORD_END = re.compile(r"\w[\s,.;:+/)\"，。、]")
_CUT_CONTEXT = 128
_CUT_TRIES = 8
_PURPOSE = "its text"
_TAG = re.compile(r"<.+>|\[.+\]")


class TooManyTokens(Exception):
    """Tokenizing was given up, because the text holds at least `count` tokens."""

    def __init__(self, count: int) -> None:
        self.count = count


class Tokenizer:
    def __init__(self, definition: dict[str, Any], vocab_size: int = 0, eos_token_ids: Sequence[int] = ()) -> None:
        """`definition` is the content of tokenizer.json. The model's `vocab_size` may be the larger."""
        added = definition.get("added_tokens") or []
        controls = [token for token in added if token["special"] or _TAG.fullmatch(token["content"])]
        self.control_ids: dict[str, int] = {token["content"]: token["id"] for token in controls}
        self.special_ids = frozenset(token["id"] for token in added if token["special"])
        self.escaper = ControlTokenEscaper(self.control_ids)
        self._strips_before = {token["content"] for token in controls if token.get("lstrip")}
        self._strips_after = {token["content"] for token in controls if token.get("rstrip")}
        longest_first = sorted(self.control_ids, key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._longest_control = max(map(len, longest_first), default=0)

        # The library is told to read control tokens as plain text: this class finds them itself.
        relabelled = [token | {"special": token["content"] in self.control_ids} for token in added]
        plain = definition | {"added_tokens": relabelled, "truncation": None, "padding": None}
        self._plain = tokenizers.Tokenizer.from_str(json.dumps(plain))
        self._plain.encode_special_tokens = True
        self.size: int = self._plain.get_vocab_size()
        # Stands for the control token before a segment: some tokenizers treat the start of the text differently.
        self._anchor = secrets.token_hex(16)
        self._plain.add_tokens([tokenizers.AddedToken(self._anchor, normalized=False)])
        [self._anchor_id] = self._run(self._anchor)
        framed = self._plain.encode(self._anchor).ids
        middle = framed.index(self._anchor_id)
        self._frame: tuple[list[int], list[int]] = (framed[:middle], framed[middle + 1 :])

        self.vocabulary = LLTokenizer(
            json.dumps(definition), n_vocab=max(vocab_size, self.size), eos_token=list(eos_token_ids) or None
        )
        """Every token's bytes, as grammars need them."""
        self.prepends_space = self.vocabulary.decode_bytes(self._run("a")).startswith(b" ")
        """SentencePiece spells a text's first word with a space that is not part of it."""
        self._bytes: dict[int, bytes] = {token["id"]: token["content"].encode() for token in added}
        self.segments: BoundedCache[tuple[str, bool, bool], array[int]] = BoundedCache(SEGMENT_CACHE_BYTES)

    def encode(self, text: str, *, add_special_tokens: bool = False, limit: int | None = None) -> list[int]:
        """Of raw text, in which control tokens count as such."""
        tokens, _ = self._encode(text, (), limit, escaped=False)
        return self.framed(tokens) if add_special_tokens else tokens

    def framed(self, tokens: list[int]) -> list[int]:
        return [*self._frame[0], *tokens, *self._frame[1]]

    def encode_rendered(self, text: str, offsets: Sequence[int], limit: int | None) -> tuple[list[int], list[int]]:
        """Of a template's output, and for each offset the index of the last control token to start at or before it."""
        return self._encode(text, offsets, limit, escaped=True)

    def _encode(
        self, text: str, offsets: Sequence[int], limit: int | None, escaped: bool
    ) -> tuple[list[int], list[int]]:
        """Gives up a little past `limit`, so that a text that only just overflows is told its exact length."""
        most = sys.maxsize if limit is None else limit + min(limit, 1 << 18) * (len(text) < 16 * limit)
        tokens = array("i")
        indices = [0] * len(offsets)
        start, previous = 0, ""
        for found in itertools.chain(find_all(self._control, text, self._longest_control), [None]):
            end, control = (found.start(), found[0]) if found else (len(text), "")
            if end > start:
                strips = previous in self._strips_after, control in self._strips_before
                # A cut, a strip and unescaping each copy a long segment.
                with _copies(text, end - start, (end - start < len(text)) + any(strips) + 2 * escaped):
                    segment = text[start:end].lstrip() if strips[0] else text[start:end]
                    self._add_segment(tokens, segment.rstrip() if strips[1] else segment, not start, escaped, most)
            if control:
                for which, wanted in enumerate(offsets):
                    if end <= wanted:
                        indices[which] = len(tokens)
                tokens.append(self.control_ids[control])
            if len(tokens) > most:
                raise TooManyTokens(len(tokens))
            start, previous = end + len(control), control
        reserve(TOKEN_BYTES * len(tokens), _PURPOSE)
        return tokens.tolist(), indices

    def _add_segment(self, tokens: "array[int]", segment: str, first: bool, escaped: bool, most: int) -> None:
        key = (segment, first, escaped)
        if (known := self.segments.get(key)) is not None:
            tokens += known
            return
        before = len(tokens)
        for piece in self._pieces(self.escaper.unescape(segment) if escaped else segment):
            if len(piece) > 4 * _SLICE_CHARACTERS:
                self.check_length([piece], most, len(tokens))
            with scratch(_SCRATCH_PER_BYTE * _utf8_length(piece), _PURPOSE):
                tokens.extend(self._run(piece) if first else self._run_within(piece))
            first = False
            if len(tokens) > most:
                raise TooManyTokens(len(tokens))
        self.segments.put(key, tokens[before:], sys.getsizeof(segment) + 4 * (len(tokens) - before) + 400)

    def _pieces(self, text: str) -> Iterator[str]:
        """Cuts a long text where that changes no token, so that the library's memory does not grow with it."""
        start = 0
        for window in range(_SLICE_CHARACTERS, len(text), _SLICE_CHARACTERS):
            word_ends = _WORD_END.finditer(text, window, window + _SLICE_CHARACTERS // 2)
            for cut in (found.start() + 1 for found in itertools.islice(word_ends, _CUT_TRIES)):
                left, right = text[cut - _CUT_CONTEXT : cut], text[cut : cut + _CUT_CONTEXT]
                if self._run_within(left + right) == self._run_within(left) + self._run_within(right):
                    yield text[start:cut]
                    start = cut
                    break
        if start < len(text):
            yield text[start:]

    def check_length(self, texts: Iterable[str], limit: int, count: int = 0) -> None:
        """Raises TooManyTokens for hopeless texts, in little memory. `count` tokens come before them."""
        for text in texts:
            for start in range(0, len(text), _SLICE_CHARACTERS):
                piece = text[start : start + _SLICE_CHARACTERS]
                with scratch(_SCRATCH_PER_BYTE * _utf8_length(piece), _PURPOSE):
                    count += max(len(self._run(piece)) - 8, 0)  # a cut adds a few tokens
                if count > limit:
                    raise TooManyTokens(count)

    def _run_within(self, text: str) -> list[int]:
        return self._run(self._anchor + text)[1:]

    def _run(self, text: str) -> list[int]:
        # Only the batch form lets go of the interpreter lock.
        return self._plain.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def token_bytes(self, token: int) -> bytes:
        """Empty for the padding ids past the vocabulary."""
        known = self._bytes.get(token)
        if known is None:
            known = self._bytes[token] = self.vocabulary.decode_bytes([token]) if token < self.size else b""
        return known

    def decode(self, tokens: Iterable[int]) -> str:
        pieces = list(map(self.token_bytes, tokens))
        reserve(10 * sum(map(len, pieces)), _PURPOSE)  # as bytes, as a string of the widest kind, and in a reply
        content = bytearray()
        for piece in pieces:
            content += piece
        text = content.decode(errors="replace")
        return text.removeprefix(" ") if self.prepends_space else text


def _utf8_length(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(len(text[at : at + _SLICE_CHARACTERS].encode()) for at in range(0, len(text), _SLICE_CHARACTERS))


def _copies(text: str, length: int, count: int) -> AbstractContextManager[None]:
    """Memory for `count` copies of `length` characters of `text`."""
    if length < _SLICE_CHARACTERS:
        return nullcontext()
    return scratch(count * length * (sys.getsizeof(text) // len(text)), _PURPOSE)
