"""Tells the sampler which tokens an output may have next.

The grammar applies only after the thinking has ended. During the thinking, the constraint enforces only the thinking
budget: when the budget is spent, the one token allowed is `</think>`.
"""

import copy
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from tandem.chat.grammar.matcher import Matcher, allows, changed_mask
from tandem.chat.prompt import Thinking
from tandem.chat.thinking import ThinkingTokens, ThinkingTracker


@dataclass(frozen=True)
class ControlTokenIds:
    """The ids of the tokens that end an output, frame its thinking, or open a tool call."""

    vocab_size: int
    ends: frozenset[int]
    thinking: ThinkingTokens
    call_start: int | None

    def mask(self, tokens: Iterable[int | None], allowed: bool = True) -> bytes:
        """Return a bit mask that allows only `tokens`. With `allowed=False`, the mask allows all other tokens."""
        bits = sum(1 << token for token in set(tokens) if token is not None and token < self.vocab_size)
        if not allowed:
            bits ^= (1 << self.vocab_size) - 1
        return bits.to_bytes(-(-self.vocab_size // 32) * 4, "little")


class AnswerConstraint:
    """Enforces one output's thinking budget and grammar. `contracts.request.Constraint` describes the methods."""

    def __init__(
        self, control_ids: ControlTokenIds, thinking: Thinking, budget: int | None, matcher: Matcher | None
    ) -> None:
        self._control_ids = control_ids
        self._start = (thinking, budget)
        self._matcher = matcher
        self._thinking = ThinkingTracker(control_ids.thinking, thinking, budget)
        self._only_think_end = control_ids.mask([control_ids.thinking.end])
        # A model that ended the output or made a call during its thinking would avoid the grammar.
        escapes = [*control_ids.ends, control_ids.call_start]
        self._while_thinking = control_ids.mask(escapes, allowed=False) if matcher else None

    def budget_after(self, output: Sequence[int]) -> "AnswerConstraint | None":
        """Return a constraint with the budget that is left after `output`, or None if the thinking has ended.

        The result is for a request that continues from `output`. This constraint cannot be reused, because the engine
        may already have advanced it past `output`.
        """
        rest = AnswerConstraint(self._control_ids, *self._start, None)
        rest.advance(output)
        return rest if rest._thinking.is_open else None

    def advance(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            self._take(token)
        if self._matcher:
            self._matcher.check()

    def masks(self, drafts: Sequence[int]) -> list[bytes | None]:
        thinking = copy.copy(self._thinking)
        position = self._matcher.position if self._matcher else None
        masks = [self._mask()]
        for draft in drafts:
            if not allows(masks[-1], draft):
                break
            self._take(draft)
            masks.append(self._mask())
        self._thinking = thinking
        if self._matcher and position:
            self._matcher.rollback(position)
            self._matcher.check()
        return masks

    def forced_tokens(self) -> list[int]:
        if self._matcher is None or self._thinking.phase != "closed":
            return []
        return list(takewhile(lambda token: token < self._control_ids.vocab_size, self._matcher.forced_tokens()))

    def free_tokens(self) -> int:
        if self._matcher:
            return 0
        thinking = self._thinking
        if thinking.phase == "possible":
            return thinking.left + 1
        return max(0, thinking.left) if thinking.is_open else sys.maxsize

    def _take(self, token: int) -> None:
        if self._thinking.take(token) and self._matcher and token not in self._control_ids.ends:
            self._matcher.consume(token)

    def _mask(self) -> bytes | None:
        thinking, tokens = self._thinking, self._control_ids.thinking
        if thinking.is_open:
            return self._only_think_end if thinking.left <= 0 else self._while_thinking
        if self._matcher is None:
            return None
        mask = self._matcher.mask()
        extra_token = {"possible": tokens.start, "gap": tokens.blank_line}.get(thinking.phase)
        if extra_token is None:
            return mask
        return changed_mask(mask, allow=[extra_token])
