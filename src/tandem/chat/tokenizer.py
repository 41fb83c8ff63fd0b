"""Text to tokens, a segment between control tokens at a time, and tokens to bytes."""

import json
import re
import secrets
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import tokenizers
from llguidance import LLTokenizer

from tandem.chat.escaping import ControlTokenEscaper
from tandem.chat.lru import BoundedCache

SEGMENT_CACHE_BYTES = 128 << 20
_SLICE_CHARACTERS = 1 << 16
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
        self._control = re.compile("(" + ("|".join(map(re.escape, longest_first)) or "(?!)") + ")")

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
        self._segments: BoundedCache[tuple[str, bool, bool], array[int]] = BoundedCache(SEGMENT_CACHE_BYTES)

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
        tokens: list[int] = []
        indices = [0] * len(offsets)
        parts = self._control.split(text)  # segment, control token, segment, ...
        offset = 0
        for at in range(0, len(parts), 2):
            segment = parts[at]
            offset += len(segment)
            control = parts[at + 1] if at + 1 < len(parts) else ""
            if at and parts[at - 1] in self._strips_after:
                segment = segment.lstrip()
            if control in self._strips_before:
                segment = segment.rstrip()
            if segment:
                tokens.extend(self._segment(segment, at == 0, escaped, limit))
            if control:
                for which, wanted in enumerate(offsets):
                    if offset <= wanted:
                        indices[which] = len(tokens)
                tokens.append(self.control_ids[control])
                offset += len(control)
                if limit is not None and len(tokens) > 2 * limit:
                    raise TooManyTokens(len(tokens))
        return tokens, indices

    def _segment(self, segment: str, first: bool, escaped: bool, limit: int | None) -> Sequence[int]:
        key = (segment, first, escaped)
        tokens = self._segments.get(key)
        if tokens is None:
            text = self.escaper.unescape(segment) if escaped else segment
            if limit is not None and len(text) > 4 * limit + _SLICE_CHARACTERS:
                self._count_in_slices(text, limit)
            tokens = array("i", self._run(text) if first else self._run(self._anchor + text)[1:])
            self._segments.put(key, tokens, 2 * len(segment) + 4 * len(tokens) + 400)
        return tokens

    def _count_in_slices(self, text: str, limit: int) -> None:
        """Refuses a hopeless text early: tokenizing it whole takes about 100 bytes of memory a character."""
        count = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            count += len(self._run(text[start : start + _SLICE_CHARACTERS])) - 8  # a cut adds a few tokens
            if count > limit:
                raise TooManyTokens(count)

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
        text = b"".join(map(self.token_bytes, tokens)).decode(errors="replace")
        return text.removeprefix(" ") if self.prepends_space else text
