"""Computes a request's grammar masks on another thread, so that a slow grammar delays only its own request."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace

from tandem.contracts.request import Constraint
from tandem.scheduler.spec.proposal import Proposal, matching_length

QUICK_SECONDS = 0.02
"""If a grammar's last masks took longer than this, its next masks are not computed beside a running step. The whole
step would wait for them."""


@dataclass(frozen=True)
class GrammarMasks:
    """The tokens that a grammar allows in each row of a sequence's next decode."""

    length: int
    """The length of the sequence for which the masks were computed."""
    free_until: int
    """The sequence may grow to this length without masks."""
    proposal: Proposal
    """The drafts that the masks follow. They end before the first draft that the grammar refuses."""
    masks: list[bytes | None]
    """One mask more than there are drafts, or no masks if every token is allowed."""
    forced_tokens: int = 0
    """How many tokens the grammar dictates from `length` on."""
    seconds: float = 0.0


Executor = Callable[[Callable[[], GrammarMasks]], Future[GrammarMasks]]
"""Starts a job on another thread, and wakes the scheduler's thread when the job is done."""


class GrammarRunner:
    """Keeps one sequence's constraint up to date with the sequence's tokens, with one job under way at a time."""

    def __init__(self, constraint: Constraint, prompt_length: int) -> None:
        self.free_until = 0
        """The sequence may grow to this length without masks."""
        self.forced_until = 0
        """The grammar dictates the sequence up to this length."""
        self.started_at = 0.0
        """When the latest job was started."""
        self.timed_out = False
        """A running step has once waited too long for this grammar's masks."""
        self._quick = False
        self._constraint = constraint
        self._length = prompt_length
        """How many of the sequence's tokens the constraint has been given."""
        self._job: Future[GrammarMasks] | None = None

    @property
    def overlaps(self) -> bool:
        """Return whether a step may start before this grammar's masks are known."""
        return self._quick and not self.timed_out

    def masks(self, tokens: list[int], proposal: Proposal, run: Executor, max_forced: int = 0) -> GrammarMasks | None:
        """Return the masks for the decode after `tokens`, or None while they are being computed.

        Up to `max_forced` tokens that the grammar dictates replace the proposal, unless it starts with them already.
        Raises whatever the constraint raised.
        """
        while True:
            if self._job is not None:
                if not self._job.done():
                    return None
                masks = self._job.result()
                self.free_until, self.forced_until = masks.free_until, masks.length + masks.forced_tokens
                self._quick = masks.seconds < QUICK_SECONDS
                if masks.length == len(tokens):
                    return masks
            self._start(tokens, proposal, run, max_forced)

    def _start(self, tokens: list[int], proposal: Proposal, run: Executor, max_forced: int) -> None:
        new_tokens, length = tokens[self._length :], len(tokens)
        self._length = length
        self.started_at = time.perf_counter()
        self._job = run(lambda: self._compute(new_tokens, length, proposal, max_forced))

    def _compute(self, new_tokens: list[int], length: int, proposal: Proposal, max_forced: int) -> GrammarMasks:
        began = time.perf_counter()
        if new_tokens:
            self._constraint.advance(new_tokens)
        free = self._constraint.free_tokens()
        if free > proposal.length:
            return GrammarMasks(length, length + free, proposal, masks=[])
        forced = self._constraint.forced_tokens()
        agreeing = matching_length(proposal.tokens, forced)
        if agreeing < min(len(forced), max_forced):
            drafts = forced[:max_forced]
            proposal = Proposal.of("grammar", drafts, forced=len(drafts))
        else:
            proposal = replace(proposal, forced=agreeing)
        masks = self._constraint.masks(proposal.tokens)
        seconds = time.perf_counter() - began
        return GrammarMasks(length, length + free, proposal.shortened(len(masks) - 1), masks, len(forced), seconds)
