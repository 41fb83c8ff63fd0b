"""Runs a request's constraint away from the scheduler's thread, so that a slow grammar delays only its own request."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from tandem.contracts.request import Constraint

TIMEOUT_SECONDS = 0.003
"""How long a batch waits for a mask before it leaves without that request."""
QUICK_SECONDS = 0.02
"""A grammar whose last masks took longer than this is not overlapped, since a whole step would wait for it."""
OVERLAP_TIMEOUT_SECONDS = 0.25
"""How long a running step waits for masks. The request is then preempted, and never overlapped again."""


@dataclass(frozen=True)
class GrammarMasks:
    length: int
    """How many of the sequence's tokens the constraint has taken."""
    free_until: int
    """The sequence may grow to this length without masks."""
    drafts: list[int]
    masks: list[bytes | None]
    forced: int = 0
    """How many tokens the grammar dictates from here."""
    seconds: float = 0.0


Executor = Callable[[Callable[[], GrammarMasks]], Future[GrammarMasks]]


class GrammarRunner:
    def __init__(self, constraint: Constraint, prompt_length: int) -> None:
        self.free_until = 0
        self.started = 0.0
        """When the latest masks were asked for."""
        self.forced_until = 0
        """The grammar dictates the sequence up to this length."""
        self.timed_out = False
        self._quick = False
        self._constraint = constraint
        self._taken = prompt_length
        self._job: Future[GrammarMasks] | None = None

    @property
    def overlaps(self) -> bool:
        """Whether a step may start before its masks are known."""
        return self._quick and not self.timed_out

    def get_masks(self, tokens: list[int], drafts: list[int], run: Executor, room: int = 0) -> GrammarMasks | None:
        """What may follow `tokens`, or None while that is worked out. Raises whatever the constraint raised.

        With `room`, up to that many tokens that the grammar forces replace drafts that differ or are fewer.
        """
        if self._job is None or (self._job.done() and self._job.result().length < len(tokens)):
            fresh, length = tokens[self._taken :], len(tokens)
            self._taken = length
            self.started = time.perf_counter()
            self._job = run(lambda: self._compute_masks(fresh, length, drafts, room))
        if not self._job.done():
            return None
        masks = self._job.result()
        self.free_until, self.forced_until = masks.free_until, masks.length + masks.forced
        self._quick = masks.seconds < QUICK_SECONDS
        return masks if masks.length == len(tokens) else self.get_masks(tokens, drafts, run, room)

    def _compute_masks(self, fresh: list[int], length: int, drafts: list[int], room: int) -> GrammarMasks:
        began = time.perf_counter()
        if fresh:
            self._constraint.advance(fresh)
        free = self._constraint.free_tokens()
        if free > len(drafts):
            return GrammarMasks(length, length + free, drafts, [])
        forced = self._constraint.forced_tokens()
        if drafts[: len(forced[:room])] != forced[:room]:
            drafts = forced[:room]
        masks = self._constraint.masks(drafts)
        seconds = time.perf_counter() - began
        return GrammarMasks(length, length + free, drafts[: len(masks) - 1], masks, len(forced), seconds)
