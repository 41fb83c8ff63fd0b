"""Decides how long a step waits for grammar masks, and what happens to a request whose masks are late."""

import math
import time
from collections.abc import Callable

from tandem.scheduler.admission import RunQueue
from tandem.scheduler.grammar import Executor, GrammarMasks
from tandem.scheduler.sequence import RunningSequence, Sequence
from tandem.scheduler.spec.proposal import Proposal

PLAN_TIMEOUT_SECONDS = 0.003
"""How long the planning of a step waits for a request's masks. The step then runs without that request."""
STEP_TIMEOUT_SECONDS = 0.25
"""How long a running step waits for a request's masks. The request is then preempted, and from then on its steps are
planned only once its masks are known."""


class MaskWaits:
    """Asks sequences' grammars for masks, and keeps the deadlines for the masks that are not ready yet."""

    def __init__(self, run: Executor, fail: Callable[[Sequence, Exception], None]) -> None:
        """`fail` ends a request whose grammar has raised."""
        self.plan_deadline = math.inf
        """Finite while the planning of a decode step waits for masks: the time at which it stops waiting."""
        self.step_deadline = math.inf
        """Finite while a running step waits for masks: the time at which it stops waiting."""
        self._run = run
        self._fail = fail

    def begin_plan(self) -> None:
        self.plan_deadline = math.inf

    def begin_step(self) -> None:
        self.step_deadline = math.inf

    def before_plan(self, sequence: Sequence, proposal: Proposal, max_forced: int) -> GrammarMasks | None:
        """Return the masks for a host-fed decode, or None if the decode cannot be planned now."""
        assert sequence.grammar is not None
        try:
            masks = sequence.grammar.masks(sequence.tokens, proposal, self._run, max_forced)
        except Exception as error:
            self._fail(sequence, error)
            return None
        deadline = sequence.grammar.started_at + PLAN_TIMEOUT_SECONDS
        if masks is None and time.perf_counter() < deadline:
            self.plan_deadline = min(self.plan_deadline, deadline)
        return masks

    def during_step(self, running: RunningSequence, proposal: Proposal, queue: RunQueue) -> GrammarMasks | None:
        """Return the masks for a device-fed decode that is running, or None if there are none yet.

        If none will come, the sequence loses its slot. What the step samples for it without masks is then never read.
        """
        sequence = running.sequence
        assert sequence.grammar is not None
        try:
            masks = sequence.grammar.masks(sequence.tokens, proposal, self._run)
        except Exception as error:
            self._fail(sequence, error)
            return None
        if masks is not None:
            return masks
        deadline = sequence.grammar.started_at + STEP_TIMEOUT_SECONDS
        if time.perf_counter() < deadline:
            self.step_deadline = min(self.step_deadline, deadline)
        else:
            sequence.grammar.timed_out = True
            queue.requeue(running)
        return None
