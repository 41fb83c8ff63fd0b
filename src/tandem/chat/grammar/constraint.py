"""Holds an answer to a grammar once the thinking is over, and ends the thinking on budget."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from llguidance import LLMatcher

from tandem.chat.prompt import Thinking
from tandem.errors import RequestError

Phase = Literal["possible", "open", "gap", "closed"]
"""`Thinking`, and the moment after `</think>`, when the blank line that templates put there is still allowed."""


@dataclass(frozen=True)
class ControlTokenIds:
    """The tokens that steer a constraint."""

    vocab_size: int
    ends: frozenset[int]
    think_start: int | None
    think_end: int | None
    call_start: int | None
    blank_line: int | None

    def mask(self, tokens: Iterable[int | None], allowed: bool = True) -> bytes:
        """Just these tokens, or with `allowed` false all but these."""
        bits = sum(1 << token for token in set(tokens) if token is not None and token < self.vocab_size)
        if not allowed:
            bits ^= (1 << self.vocab_size) - 1
        return bits.to_bytes(-(-self.vocab_size // 32) * 4, "little")


def _allows(mask: bytes | None, token: int) -> bool:
    return mask is None or (token >> 3 < len(mask) and bool(mask[token >> 3] >> (token & 7) & 1))


class AnswerConstraint:
    """Implements `schedule.request.Constraint`."""

    def __init__(
        self, control_ids: ControlTokenIds, thinking: Thinking, budget: int | None, matcher: LLMatcher | None
    ) -> None:
        self._control_ids = control_ids
        self._budget = sys.maxsize if budget is None else budget
        self._matcher = matcher
        self._phase: Phase = thinking
        self._thought = 0
        self._only_think_end = control_ids.mask([control_ids.think_end])
        # The grammar would be dodged by ending the output, or making a call, before the thinking is over.
        escapes = [*control_ids.ends, control_ids.call_start]
        self._while_thinking = control_ids.mask(escapes, allowed=False) if matcher else None

    def advance(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            self._take(token)
        self._check()

    def masks(self, drafts: Sequence[int]) -> list[bytes | None]:
        saved = (self._phase, self._thought)
        masks = [self._mask()]
        consumed = 0
        for draft in drafts:
            if not _allows(masks[-1], draft):
                break
            consumed += self._take(draft)
            masks.append(self._mask())
        if self._matcher and consumed:
            self._matcher.rollback(consumed)
        self._phase, self._thought = saved
        self._check()
        return masks

    def free_tokens(self) -> int:
        if self._matcher:
            return 0
        if self._phase == "possible":
            return self._budget + 1
        return max(0, self._budget - self._thought) if self._phase == "open" else sys.maxsize

    def _take(self, token: int) -> bool:
        """True when the token went to the grammar."""
        control_ids = self._control_ids
        if self._phase == "open":
            self._thought += 1
            if token == control_ids.think_end:
                self._phase = "gap"
        elif self._phase == "possible" and token == control_ids.think_start:
            self._phase = "open"
        elif self._phase == "gap" and token == control_ids.blank_line:
            self._phase = "closed"
        else:
            self._phase = "closed"
            if self._matcher and token not in control_ids.ends:
                return bool(self._matcher.consume_token(token))
        return False

    def _mask(self) -> bytes | None:
        if self._phase == "open":
            return self._only_think_end if self._thought >= self._budget else self._while_thinking
        if self._matcher is None:
            return None
        mask = self._matcher.compute_bitmask()[: len(self._only_think_end)]
        also = {"possible": self._control_ids.think_start, "gap": self._control_ids.blank_line}.get(self._phase)
        if also is None:
            return mask
        widened = bytearray(mask)
        widened[also >> 3] |= 1 << (also & 7)
        return bytes(widened)

    def _check(self) -> None:
        if self._matcher and self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            raise RequestError(f"The output grammar cannot go on: {cause}. Simplify the schema or grammar.")
