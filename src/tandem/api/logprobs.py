"""Writes log probabilities in the three shapes that OpenAI and vLLM use: for chat, completions and prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from tandem.chat.tokenizer import Tokenizer
from tandem.contracts.request import Logprobs

_FLOOR = -9999.0
"""The lowest log probability in a reply. JSON cannot hold minus infinity."""


def _encoded(entry: dict[str, Any]) -> msgspec.Raw:
    """Encode one token's entry at once. As JSON, the entry takes far less memory than its Python objects."""
    return msgspec.Raw(msgspec.json.encode(entry))


@dataclass(frozen=True)
class LogprobWriter:
    """Formats tokens with their log probabilities. With `as_ids`, a token is named by its id and not its text."""

    tokenizer: Tokenizer | None
    as_ids: bool = False

    def name(self, token: int) -> str:
        if self.as_ids or self.tokenizer is None:
            return f"token_id:{token}"
        return self.tokenizer.token_bytes(token).decode(errors="replace")

    def for_chat(self, tokens: Sequence[int], scores: Sequence[Logprobs]) -> list[msgspec.Raw]:
        return [
            _encoded(self._entry(token, score.chosen) | {"top_logprobs": [self._entry(*other) for other in score.top]})
            for token, score in zip(tokens, scores, strict=False)
        ]

    def for_completion(self, tokens: Sequence[int], scores: Sequence[Logprobs | None], offset: int) -> dict[str, Any]:
        """Return the `logprobs` of a plain completion. `offset` is where the first of `tokens` starts in the text.

        The score of a prompt's first token is None.
        """
        names = [self.name(token) for token in tokens]
        offsets = []
        for token in tokens:
            offsets.append(offset)
            offset += self.characters(token)
        return {
            "tokens": names,
            "token_logprobs": [score and max(score.chosen, _FLOOR) for score in scores],
            "top_logprobs": [
                score and _encoded(self._by_name(token, score)) for token, score in zip(tokens, scores, strict=False)
            ],
            "text_offset": offsets,
        }

    def characters(self, token: int) -> int:
        """Return the number of characters that start in the token. UTF-8 continuation bytes start none."""
        if self.tokenizer is None:
            return 0
        return sum(1 for byte in self.tokenizer.token_bytes(token) if byte & 0xC0 != 0x80)

    def for_prompt(self, prompt: Sequence[int], scores: Sequence[Logprobs]) -> list[msgspec.Raw | None]:
        """Return vLLM's `prompt_logprobs`. The first token has no score, so its entry is None."""
        entries: list[msgspec.Raw | None] = [None]
        for token, score in zip(prompt[1:], scores, strict=False):
            ranked = {other: (value, rank) for rank, (other, value) in enumerate(score.top, 1)}
            entry = {
                str(other): {"logprob": max(value, _FLOOR), "rank": rank, "decoded_token": self.name(other)}
                for other, (value, rank) in ({token: (score.chosen, None)} | ranked).items()
            }
            entries.append(_encoded(entry))
        return entries

    def _entry(self, token: int, value: float) -> dict[str, Any]:
        raw = list(self.tokenizer.token_bytes(token)) if self.tokenizer else None
        return {"token": self.name(token), "logprob": max(value, _FLOOR), "bytes": raw}

    def _by_name(self, token: int, score: Logprobs) -> dict[str, float]:
        named: dict[str, float] = {}
        for other, value in (*score.top, (token, score.chosen)):  # If two tokens print alike, keep the likelier.
            named.setdefault(self.name(other), max(value, _FLOOR))
        return named
