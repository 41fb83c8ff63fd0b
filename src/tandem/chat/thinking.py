"""Tracks whether an output is inside its think block, one token at a time.

The detokenizer and the grammar's constraint use the same tracker class, so they agree on where the answer starts.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from tandem.chat.prompt import Thinking
from tandem.chat.tokenizer import Tokenizer

Phase = Literal["possible", "open", "unsure", "gap", "closed"]
"""Where the output is. `Thinking` explains "possible", "open" and "closed". The other two phases follow `</think>`:

- "gap": the thinking has ended, and the template's blank line may come before the answer.
- "unsure": the `</think>` looks quoted, so the thinking has ended only if a blank line comes next.
"""

BEFORE_QUOTED_TAG = " \t`'\"([{=*|/"
"""A control token that directly follows one of these characters is probably quoted."""
_LINE_BYTES = 256


@dataclass(frozen=True)
class ThinkingTokens:
    """The ids of `<think>`, `</think>` and a blank line. An id is None if the vocabulary has no such token."""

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
    """Tracks the phase of one output and counts its thinking tokens.

    Models sometimes quote `</think>` while they think. A `</think>` that looks quoted ends the thinking only if a blank
    line follows it.
    """

    def __init__(self, tokens: ThinkingTokens, thinking: Thinking, budget: int | None) -> None:
        self.phase: Phase = thinking
        self.left = sys.maxsize if budget is None else budget
        """The number of tokens that are left of the thinking budget."""
        self._tokens = tokens
        self._line = b""
        self._in_code_block = False

    @property
    def is_open(self) -> bool:
        return self.phase in ("open", "unsure")

    def take(self, token: int) -> bool:
        """Advance by one token. Returns True if the token belongs to the answer."""
        tokens, phase = self._tokens, self.phase
        if phase in ("unsure", "gap") and token == tokens.blank_line:
            self.phase = "closed"
        elif phase == "possible" and token == tokens.start:
            self.phase = "open"
        elif not self.is_open:
            self.phase = "closed"
            return True
        else:
            if token != tokens.end:
                self.phase = "open"
            elif self._end_looks_quoted():
                self.phase = "unsure"
            else:
                self.phase = "gap"
            self.left -= 1
            self._track_line(tokens.token_bytes(token))
        return False

    def _end_looks_quoted(self) -> bool:
        if self.left <= 0 or self._tokens.blank_line is None:
            return False
        line = self._line.lstrip()
        return self._in_code_block or b"<think>" in line or (bool(line) and chr(line[-1]) in BEFORE_QUOTED_TAG)

    def _track_line(self, text: bytes) -> None:
        *ended, line = (self._line + text).split(b"\n")
        for each in ended:
            if each.lstrip().startswith(b"```") and each.count(b"```") == 1:
                self._in_code_block = not self._in_code_block
        self._line = line[-_LINE_BYTES:]
