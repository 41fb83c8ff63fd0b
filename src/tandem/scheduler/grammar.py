"""Runs a request's constraint away from the scheduler's thread, so that a slow grammar delays only its own request."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from tandem.contracts.request import Constraint

TIMEOUT_SECONDS = 0.003
"""How long a batch waits for a mask before it leaves without that request."""


@dataclass(frozen=True)
class GrammarMasks:
    length: int
    """How many of the sequence's tokens the constraint has taken."""
    free_until: int
    """The sequence may grow to this length without masks."""
    drafts: list[int]
    masks: list[bytes | None]


Executor = Callable[[Callable[[], GrammarMasks]], Future[GrammarMasks]]


class GrammarRunner:
    def __init__(self, constraint: Constraint, prompt_length: int) -> None:
        self.free_until = 0
        self.deadline = 0.0
        self._constraint = constraint
        self._taken = prompt_length
        self._job: Future[GrammarMasks] | None = None

    def get_masks(self, tokens: list[int], drafts: list[int], run: Executor) -> GrammarMasks | None:
        """What may follow `tokens`, or None while that is worked out. Raises whatever the constraint raised."""
        if self._job is None or (self._job.done() and self._job.result().length < len(tokens)):
            fresh, length = tokens[self._taken :], len(tokens)
            self._taken = length
            self.deadline = time.perf_counter() + TIMEOUT_SECONDS
            self._job = run(lambda: self._compute_masks(fresh, length, drafts))
        if not self._job.done():
            return None
        masks = self._job.result()
        self.free_until = masks.free_until
        return masks if masks.length == len(tokens) else self.get_masks(tokens, drafts, run)

    def _compute_masks(self, fresh: list[int], length: int, drafts: list[int]) -> GrammarMasks:
        if fresh:
            self._constraint.advance(fresh)
        free = self._constraint.free_tokens()
        if free > len(drafts):
            return GrammarMasks(length, length + free, drafts, [])
        masks = self._constraint.masks(drafts)
        return GrammarMasks(length, length + free, drafts[: len(masks) - 1], masks)
