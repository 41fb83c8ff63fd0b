"""Follows an output's think block a token at a time. The parser and the constraint share it, so they always agree."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from tandem.chat.prompt import Thinking
from tandem.chat.tokenizer import Tokenizer

Phase = Literal["possible", "open", "unsure", "gap", "closed"]
"""`Thinking`, and the moment after `</think>`: "gap" allows the template's blank line, and "unsure" needs it."""

BEFORE_QUOTED_TAG = " \t`'\"([{=*|/"
_LINE_BYTES = 256


@dataclass(frozen=True)
class ThinkingTokens:
    start: int | None
    end: int | None
    blank_line: int | None
    token_bytes: Callable[[int], bytes]

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "ThinkingTokens":
        blank_line, find = tokenizer.encode("\n\n"), tokenizer.control_ids.get
        return cls(
            find("<think>"), find("</think>"), blank_line[0] if len(blank_line) == 1 else None, tokenizer.token_bytes
        )


class ThinkingTracker:
    """A `</think>` that looks quoted ends the thinking only if a blank line follows it."""

    def __init__(self, tokens: ThinkingTokens, thinking: Thinking, budget: int | None) -> None:
        self.phase: Phase = thinking
        self.left = sys.maxsize if budget is None else budget
        """Of the budget."""
        self._tokens = tokens
        self._line = b""
        self._in_code_block = False

    @property
    def is_open(self) -> bool:
        return self.phase in ("open", "unsure")

    def take(self, token: int) -> bool:
        """True when the token belongs to the answer."""
        tokens, phase = self._tokens, self.phase
        if phase in ("unsure", "gap") and token == tokens.blank_line:
            self.phase = "closed"
        elif phase == "possible" and token == tokens.start:
            self.phase = "open"
        elif not self.is_open:
            self.phase = "closed"
            return True
        else:
            self.phase = "open" if token != tokens.end else "unsure" if self._quotes() else "gap"
            self.left -= 1
            self._follow(tokens.token_bytes(token))
        return False

    def _quotes(self) -> bool:
        if self.left <= 0 or self._tokens.blank_line is None:
            return False
        line = self._line.lstrip()
        return self._in_code_block or b"<think>" in line or (bool(line) and chr(line[-1]) in BEFORE_QUOTED_TAG)

    def _follow(self, text: bytes) -> None:
        *ended, line = (self._line + text).split(b"\n")
        for each in ended:
            self._in_code_block ^= each.lstrip().startswith(b"```") and each.count(b"```") == 1
        self._line = line[-_LINE_BYTES:]
