"""Converts between text and tokens.

A text is split at its control tokens, such as `<|im_start|>`, and each segment between them is tokenized alone. The
segments' tokens are cached. A chat sends its whole history with every turn, so only the new messages cost time.
"""

import itertools
import json
import re
import secrets
import sys
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tokenizers
from llguidance import LLTokenizer

from tandem.chat.escaping import ControlTokenEscaper
from tandem.chat.lru import BoundedCache
from tandem.chat.memory_budget import NO_CHARGE, Charge
from tandem.chat.scanning import find_all

SEGMENT_CACHE_BYTES = 128 << 20
TOKEN_BYTES = 56
"""The memory of one token in a Python list, and in one or two copies of that list."""
_SLICE_CHARACTERS = 1 << 14
_LIBRARY_BYTES_PER_BYTE = 200
"""The memory that the tokenizers library uses while it works, for each byte of UTF-8."""
_WORD_END = re.compile(r"\w[\s,.;:+/)\"，。、]")
_CUT_CONTEXT = 128
_CUT_TRIES = 8
_PURPOSE = "its text"
_TAG = re.compile(r"<.+>|\[.+\]")


class TooManyTokens(Exception):
    """Raised when tokenizing stops early, because the text holds at least `count` tokens."""

    def __init__(self, count: int) -> None:
        self.count = count


class Tokenizer:
    """A model's tokenizer, with a cache of segments and a limit on the work that one text can cause."""

    def __init__(self, definition: dict[str, Any], vocab_size: int = 0, eos_token_ids: Sequence[int] = ()) -> None:
        """Load `definition`, the content of tokenizer.json. The model's `vocab_size` may exceed the tokenizer's."""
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
        # Some tokenizers treat the start of a text differently. So this added token is put before a later segment.
        self._anchor = secrets.token_hex(16)
        self._plain.add_tokens([tokenizers.AddedToken(self._anchor, normalized=False)])
        [self._anchor_id] = self._run(self._anchor)
        framed = self._plain.encode(self._anchor).ids
        middle = framed.index(self._anchor_id)
        self._frame: tuple[list[int], list[int]] = (framed[:middle], framed[middle + 1 :])

        self.vocabulary = LLTokenizer(
            json.dumps(definition), n_vocab=max(vocab_size, self.size), eos_token=list(eos_token_ids) or None
        )
        """The bytes of every token, in the form that grammars need."""
        self.prepends_space = self.vocabulary.decode_bytes(self._run("a")).startswith(b" ")
        """Whether the tokenizer adds a space before a text's first word, as SentencePiece does."""
        self._bytes: dict[int, bytes] = {token["id"]: token["content"].encode() for token in added}
        self.segments: BoundedCache[tuple[str, bool, bool], array[int]] = BoundedCache(SEGMENT_CACHE_BYTES)

    def encode(
        self, text: str, *, add_special_tokens: bool = False, limit: int | None = None, charge: Charge = NO_CHARGE
    ) -> list[int]:
        """Tokenize raw text. A control token that is spelled out in the text becomes that token."""
        with charge.borrow(2 * sys.getsizeof(text), _PURPOSE):  # Cutting out a segment and stripping it both copy it.
            tokens, _ = self._encode(text, (), limit, charge, escaped=False)
        return self.framed(tokens) if add_special_tokens else tokens

    def encode_fragment(self, text: str) -> list[int]:
        """Tokenize a short plain text from inside a message. This uses no cache, and never waits for the GIL."""
        return self._plain.encode(self._anchor + text, add_special_tokens=False).ids[1:]

    def framed(self, tokens: list[int]) -> list[int]:
        """Add the special tokens that the tokenizer puts around a text, such as BOS."""
        return [*self._frame[0], *tokens, *self._frame[1]]

    def encode_rendered(
        self, text: str, offsets: Sequence[int], limit: int | None, charge: Charge = NO_CHARGE
    ) -> tuple[list[int], list[int]]:
        """Tokenize a template's output, in which the user's text is escaped.

        Also returns, for each character offset, the index of the last control token that starts at or before it.
        """
        return self._encode(text, offsets, limit, charge, escaped=True)

    def _encode(
        self, text: str, offsets: Sequence[int], limit: int | None, charge: Charge, escaped: bool
    ) -> tuple[list[int], list[int]]:
        most = _most_tokens_to_count(text, limit)
        tokens = array("i")
        indices = [0] * len(offsets)
        start, previous = 0, ""
        # The final None stands for the end of the text, which ends the last segment.
        for found in itertools.chain(find_all(self._control, text, self._longest_control), [None]):
            end, control = (found.start(), found[0]) if found else (len(text), "")
            if end > start:
                segment = text[start:end]
                if previous in self._strips_after:
                    segment = segment.lstrip()
                if control in self._strips_before:
                    segment = segment.rstrip()
                self._add_segment(tokens, segment, most, charge, starts_text=start == 0, escaped=escaped)
            if control:
                for which, offset in enumerate(offsets):
                    if end <= offset:
                        indices[which] = len(tokens)
                tokens.append(self.control_ids[control])
            if len(tokens) > most:
                raise TooManyTokens(len(tokens))
            start, previous = end + len(control), control
        charge.add(TOKEN_BYTES * len(tokens), _PURPOSE)
        return tokens.tolist(), indices

    def _add_segment(
        self, tokens: "array[int]", segment: str, most: int, charge: Charge, *, starts_text: bool, escaped: bool
    ) -> None:
        """Append the tokens of a segment to `tokens`, from the cache if the segment was seen before."""
        key = (segment, starts_text, escaped)
        if (known := self.segments.get(key)) is not None:
            tokens += known
            return
        before = len(tokens)
        for piece in self._pieces(self.escaper.unescape(segment) if escaped else segment):
            if len(piece) > 4 * _SLICE_CHARACTERS:
                self.check_length([piece], most, charge, count=len(tokens))
            with charge.borrow(_library_bytes(piece), _PURPOSE):
                tokens.extend(self._run(piece) if starts_text else self._run_within(piece))
            starts_text = False
            if len(tokens) > most:
                raise TooManyTokens(len(tokens))
        self.segments.put(key, tokens[before:], sys.getsizeof(segment) + 4 * (len(tokens) - before) + 400)

    def _pieces(self, text: str) -> Iterator[str]:
        """Cut a long text into pieces, at word ends where a cut changes no token. This bounds the library's memory."""
        start = 0
        for window in range(_SLICE_CHARACTERS, len(text), _SLICE_CHARACTERS):
            word_ends = _WORD_END.finditer(text, window, window + _SLICE_CHARACTERS // 2)
            for word_end in itertools.islice(word_ends, _CUT_TRIES):
                cut = word_end.start() + 1
                left, right = text[cut - _CUT_CONTEXT : cut], text[cut : cut + _CUT_CONTEXT]
                if self._run_within(left + right) == self._run_within(left) + self._run_within(right):
                    yield text[start:cut]
                    start = cut
                    break
        if start < len(text):
            yield text[start:]

    def check_length(self, texts: Iterable[str], limit: int, charge: Charge, count: int = 0) -> None:
        """Raise TooManyTokens if `texts` are surely over `limit` tokens, with `count` tokens before them.

        The count is a lower bound. It is made from small slices, so it needs little memory.
        """
        for text in texts:
            for start in range(0, len(text), _SLICE_CHARACTERS):
                piece = text[start : start + _SLICE_CHARACTERS]
                with charge.borrow(_library_bytes(piece), _PURPOSE):
                    count += max(len(self._run(piece)) - 8, 0)  # A cut may add a few tokens.
                if count > limit:
                    raise TooManyTokens(count)

    def _run_within(self, text: str) -> list[int]:
        """Tokenize `text` as if it followed a control token."""
        return self._run(self._anchor + text)[1:]

    def _run(self, text: str) -> list[int]:
        # Only the batch method releases the GIL.
        return self._plain.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def token_bytes(self, token: int) -> bytes:
        """Return a token's bytes. The padding ids past the vocabulary have none."""
        known = self._bytes.get(token)
        if known is None:
            known = self._bytes[token] = self.vocabulary.decode_bytes([token]) if token < self.size else b""
        return known

    def decode(self, tokens: Iterable[int], charge: Charge = NO_CHARGE) -> str:
        pieces = list(map(self.token_bytes, tokens))
        # The text is held as bytes, as a string of up to 4 bytes a character, and again in the reply.
        charge.add(10 * sum(map(len, pieces)), _PURPOSE)
        content = bytearray()
        for piece in pieces:
            content += piece
        text = content.decode(errors="replace")
        return text.removeprefix(" ") if self.prepends_space else text


def _most_tokens_to_count(text: str, limit: int | None) -> int:
    """Return the count at which tokenizing stops. A text that is a little too long is counted whole, for its error."""
    if limit is None:
        return sys.maxsize
    if len(text) < 16 * limit:
        return limit + min(limit, 1 << 18)
    return limit


def _library_bytes(text: str) -> int:
    """Return the memory that the library needs to tokenize `text`."""
    starts = range(0, len(text), _SLICE_CHARACTERS)
    return _LIBRARY_BYTES_PER_BYTE * sum(len(text[start : start + _SLICE_CHARACTERS].encode()) for start in starts)
