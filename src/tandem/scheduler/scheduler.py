"""Turns requests into step plans, and the plans' results into updates for the requests.

The scheduler works on integers alone: tokens, slots and pages. It never sees a tensor, so tests can run it against a
simulated rank. The engine calls `next_plan` until that returns None, sends the plans to the ranks, and gives each
result to `complete`, in order. Several plans are in flight at once, so that the ranks never wait for the host.

A request goes through three phases:

1. It waits in the run queue (`admission.py`) until a slot and pages are free. The prefix cache may then supply the
   start of its prompt.
2. Prefill steps (`prefill.py`) compute the rest of the prompt, in chunks.
3. Decode steps (`decode.py`) verify drafts and sample, until a stop token or the length limit.

A plan is a prefill step or a decode step. When there is work of both kinds, the two take turns (`turns.py`).
"""

import logging
import math
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from tandem.contracts.request import FinishReason, Update
from tandem.contracts.step import (
    GDN_BLOCK,
    OVERLAP_ROWS,
    Capacity,
    SeqOutput,
    StepMasks,
    StepOutput,
    StepPlan,
    StepTime,
)
from tandem.errors import RequestError
from tandem.scheduler.admission import ISOLATE_AT, DiskCache, RunQueue
from tandem.scheduler.decode import DecodePlanner, ScheduledDecode
from tandem.scheduler.grammar import Executor
from tandem.scheduler.mask_waits import MaskWaits
from tandem.scheduler.prefill import ChunkPlanner, ScheduledChunk
from tandem.scheduler.sequence import RunningSequence, Sequence
from tandem.scheduler.spec.draft_vocab import DraftVocab
from tandem.scheduler.spec.proposal import Proposal
from tandem.scheduler.turns import TIME_SHARED_CHUNK, Turns

log = logging.getLogger("tandem")
T = TypeVar("T")

_FAIL_AT = ISOLATE_AT + 2
"""A request that reaches this crash score has crashed the workers while isolated, and is failed."""
_CLEAR_AFTER_TOKENS = 4
"""A request's crash score is cleared once it is this many tokens past the position of the crash."""


@dataclass
class InFlightStep:
    """The scheduler's record of a plan whose result has not come back."""

    chunks: list[ScheduledChunk] = field(default_factory=list)
    decodes: list[ScheduledDecode] = field(default_factory=list)
    depth: int = 0
    awaits_masks: bool = False
    """The ranks cannot finish the step until `next_masks` has given its grammar masks."""

    @property
    def work(self) -> list[ScheduledChunk | ScheduledDecode]:
        """Return the chunks or the decodes, in the order of the step's outputs."""
        return [*self.chunks, *self.decodes]


class Scheduler:
    """Plans the steps of one replica. Only the engine's thread uses it."""

    def __init__(
        self,
        capacity: Capacity,
        vocab_size: int,
        stages: int,
        caching: bool,
        run: Executor,
        overlaps: bool = False,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """`run` starts a grammar's work on another thread. `overlaps`: a large prefill hides its exchanges."""
        self.queue = RunQueue(capacity, caching, clock)
        self.tokens_produced = 0
        self.non_finite_spans = 0
        """How many chunks and decodes have come back with NaN or infinity."""
        self.corrupted_requests = 0
        self.step_tokens: Counter[int] = Counter()
        """How many steps there were of each size, with sizes rounded up to a power of two."""
        self._capacity = capacity
        self._vocab_size = vocab_size
        self._stages = stages
        self._caching = caching
        self._masks = MaskWaits(run, self._fail_grammar)
        shares_by_time = overlaps and stages == 1 and capacity.max_chunk_tokens >= OVERLAP_ROWS
        self._chunks = ChunkPlanner(capacity, stages, min_tokens=TIME_SHARED_CHUNK if shares_by_time else GDN_BLOCK)
        self._turns = Turns(by_time=shares_by_time)
        self._decodes = DecodePlanner(capacity, stages, self._masks)
        self._draft_vocab = DraftVocab(vocab_size, capacity.draft_vocab_size)
        self._in_flight: deque[InFlightStep] = deque()
        self._updates: list[tuple[Sequence, Update]] = []
        self._clock = clock
        self._step_began = 0.0
        """About when the ranks began the oldest step in flight."""

    @property
    def sequences(self) -> list[Sequence]:
        """Return every unfinished request, the running ones first."""
        return [running.sequence for running in self.queue.running] + self.queue.waiting

    @property
    def plan_deadline(self) -> float:
        """Return when to call `next_plan` again, if a step waits for masks or a request for reserved pages."""
        return min(self._masks.plan_deadline, self.queue.retry_at)

    @property
    def masks_deadline(self) -> float:
        """Return when to call `next_masks` again, if the last call found masks that were not ready."""
        return self._masks.step_deadline

    @property
    def acceptance_collapses(self) -> int:
        return self._decodes.acceptance.collapses

    @property
    def recomputed_tokens(self) -> int:
        """Return how many tokens of earlier turns were computed again since the workers started, for lack of cache."""
        return self.queue.conversations.recomputed_tokens

    @property
    def active_conversation_tokens(self) -> int:
        return self.queue.conversations.active_tokens(self._clock())

    def add(self, sequence: Sequence) -> None:
        self.queue.enqueue(sequence)

    def withdraw(self, sequence: Sequence) -> None:
        """Remove a sequence without finishing it, so that another replica can take it."""
        self.queue.withdraw(sequence)

    def end(self, sequence: Sequence, reason: FinishReason, error: str | None = None) -> None:
        """Finish a request early. Does nothing if the request has finished already."""
        if sequence.finished:
            return
        sequence.finished = True
        self.queue.withdraw(sequence)
        update = Update(
            cached_tokens=sequence.cached_tokens, scheduled_at=sequence.scheduled_at, finish_reason=reason, error=error
        )
        self._updates.append((sequence, update))

    def abandon(self, error: str) -> None:
        """Fail every request after an internal error. The old pools are dropped, since they may be what is broken."""
        for sequence in self._reset_queue():
            if not sequence.finished:
                self.queue.enqueue(sequence)
                self.end(sequence, "error", error)

    def attach_disk(self, disk: DiskCache) -> None:
        """Put a disk cache under the prefix cache. Call this again after each `restart`."""
        self.queue.disk = disk

    def retry_admission(self) -> None:
        """Have the next plan try to admit waiting requests, because what they waited for has happened."""
        self.queue.changed = True

    def set_step_times(self, stages: list[list[StepTime]]) -> None:
        """Take the times of decode steps that each pipeline stage measured at start-up."""
        self._decodes.set_step_times(stages)

    def take_updates(self) -> list[tuple[Sequence, Update]]:
        return _drain(self._updates)

    def next_plan(self, step: int) -> StepPlan | None:
        """Return the plan with the number `step`, or None if nothing can start now.

        After None, call this again when a result, a request or a grammar's masks arrive, or at `plan_deadline`.
        """
        self._masks.begin_plan()
        self.queue.check_reservations()
        if len(self._in_flight) > self._stages:
            return None
        queue = self.queue
        for running in queue.admit():
            self._draft_vocab.add_prompt(running.sequence.keys)
        in_flight = self._choose_work()
        # Cache copies alone are worth a plan only if no later plan is certain to carry them.
        has_last_copies = bool(queue.cache.cache_copies) and not self._in_flight
        if not (in_flight.work or queue.admissions or has_last_copies):
            # Choosing may have freed a slot, by a preemption or a failure, and no result may come to prompt a retry.
            return self.next_plan(step) if queue.changed else None

        plan = StepPlan(
            step,
            cache_copies=_drain(queue.cache.cache_copies),
            admissions=_drain(queue.admissions),
            page_table_updates=_drain(queue.page_table_updates),
            draft_vocab=self._draft_vocab.take_changes(),
            chunks=[scheduled.chunk for scheduled in in_flight.chunks],
            decodes=[scheduled.decode for scheduled in in_flight.decodes],
            depth=in_flight.depth,
            masks_follow=in_flight.awaits_masks,
        )
        if not self._in_flight:
            self._step_began = self._clock()
        self._in_flight.append(in_flight)
        for scheduled in in_flight.work:
            scheduled.running.last_step = step
        for scheduled in in_flight.chunks:
            queue.save_at_point(scheduled.running)
        if tokens := sum(len(chunk.tokens) for chunk in plan.chunks) + sum(decode.query_len for decode in plan.decodes):
            self.step_tokens[1 << (tokens - 1).bit_length()] += 1
        return plan

    def next_masks(self) -> StepMasks | None:
        """Return the grammar masks that the oldest plan in flight waits for, or None if it needs none or they are late.

        After None, call this again when a grammar's masks arrive, or at `masks_deadline`.
        """
        self._masks.begin_step()
        if not (self._in_flight and self._in_flight[0].awaits_masks):
            return None
        masks = [self._late_masks(scheduled) for scheduled in self._in_flight[0].decodes]
        if self._masks.step_deadline < math.inf:
            return None
        self._in_flight[0].awaits_masks = False
        return StepMasks(masks)

    def complete(self, result: StepOutput) -> None:
        """Take the result of the oldest plan in flight."""
        step, began = self._in_flight.popleft(), self._step_began
        self._step_began = self._clock()
        any_decoding = any(running.decoding for running in self.queue.running)
        self._turns.completed(not step.chunks, self._step_began - began, any_decoding)
        for scheduled, output in zip(step.work, result.outputs, strict=True):
            running, sequence = scheduled.running, scheduled.running.sequence
            if running.non_finite:
                continue
            if not output.finite:
                self._recompute_non_finite(running)
            elif isinstance(scheduled, ScheduledChunk):
                _complete_chunk(scheduled, output)
            elif not running.released:
                self._complete_decode(scheduled, output)
            if sequence.crash_score and running.num_computed >= sequence.clear_crash_score_at:
                sequence.crash_score = 0
                self.queue.changed = True
        self.queue.commit_inserts()

    def restart(self, crash_score: int) -> bool:
        """Queue every request again, because the ranks have lost their state. Each will resume from its tokens.

        The requests that were in a step gain `crash_score`. Returns whether one of them is failed as the cause.
        """
        culprits = self._blame(crash_score) if crash_score else []
        for sequence in self._reset_queue():
            self.queue.enqueue(sequence)
        self._draft_vocab = DraftVocab(self._vocab_size, self._capacity.draft_vocab_size)
        self._in_flight.clear()
        self._masks.begin_plan()
        self._masks.begin_step()
        for sequence in culprits:
            self.end(sequence, "error", "The workers failed each time they ran this request, so it was given up.")
        return bool(culprits)

    def _blame(self, crash_score: int) -> list[Sequence]:
        """Add to the crash score of every request in flight, and return the requests that must now fail."""
        in_flight = {one.running for step in self._in_flight for one in step.work if not one.running.released}
        for running in in_flight:
            sequence = running.sequence
            position = len(sequence.tokens) if running.decoding else running.num_scheduled
            safe_at = position + running.tokens_in_flight + _CLEAR_AFTER_TOKENS
            sequence.clear_crash_score_at = max(sequence.clear_crash_score_at, safe_at)
            sequence.crash_score += crash_score
        return [running.sequence for running in in_flight if running.sequence.crash_score >= _FAIL_AT]

    def _reset_queue(self) -> list[Sequence]:
        """Replace the run queue and its cache with empty ones, and return the sequences that the old queue held."""
        sequences, old = self.sequences, self.queue
        for running in old.running:
            running.released = True
        self.queue = RunQueue(self._capacity, self._caching, self._clock)
        self.queue.preemptions = old.preemptions
        return sequences

    def _choose_work(self) -> InFlightStep:
        """Return the next step's chunks or decodes. The step is empty if neither can start."""
        if self._turns.prefill_goes_first and (chunks := self._chunks.plan(self.queue.running)):
            self._turns.planned(is_decode=False)
            return InFlightStep(chunks=chunks)
        if self._may_add_decode_step() and (step := self._decodes.plan(self.queue)):
            self._turns.planned(is_decode=True)
            awaits_masks = any(scheduled.masks_follow for scheduled in step.decodes)
            return InFlightStep(decodes=step.decodes, depth=step.depth, awaits_masks=awaits_masks)
        if self._masks.plan_deadline < math.inf:
            return InFlightStep()  # The decodes will be ready in a moment, and a chunk would delay them much longer.
        return InFlightStep(chunks=self._chunks.plan(self.queue.running))

    def _may_add_decode_step(self) -> bool:
        """Return whether another decode step may start.

        A pipeline keeps one in flight for each stage, since more would only add passes over the weights.
        """
        return self._stages == 1 or len([step for step in self._in_flight if step.decodes]) < self._stages

    def _late_masks(self, scheduled: ScheduledDecode) -> list[bytes | None]:
        """Return the masks of a device-fed decode, now that the previous result has told the host its drafts."""
        running = scheduled.running
        if not scheduled.masks_follow or running.released:
            return []
        proposal = Proposal.of("drafter", running.drafts[: scheduled.decode.num_drafts])
        allowed = self._masks.during_step(running, proposal, self.queue)
        if allowed is None:
            return []
        scheduled.proposal = Proposal.of("drafter", proposal.tokens, forced=allowed.proposal.forced)
        return allowed.masks

    def _complete_decode(self, scheduled: ScheduledDecode, output: SeqOutput) -> None:
        running, sequence, tokens = scheduled.running, scheduled.running.sequence, output.tokens
        running.decodes_in_flight -= 1
        running.tokens_in_flight -= scheduled.decode.num_drafts + 1

        proposal = scheduled.proposal
        if len(proposal.tokens) < proposal.length:  # The decode was device-fed, with the previous result's drafts.
            proposal = Proposal.of("drafter", running.drafts[: proposal.length])
        proposal = proposal.shortened(sequence.max_len - len(sequence.tokens) - 1)  # The ranks dropped the rest.
        forced = proposal.tokens[: proposal.forced]
        sequence.draft_policy.observe(tokens, running.drafts, forced, self._decodes.acceptance)

        sequence.extend(tokens)
        running.num_computed = len(sequence.tokens) - 1
        running.drafts = output.drafts
        self._draft_vocab.add(tokens)
        self.tokens_produced += len(tokens)
        if reason := _finish_reason(sequence):
            sequence.finished = True
            self.queue.release(running, answered=True)
        elif running.midway_is_due:
            self.queue.save_midway(running)
        update = Update(
            tokens=tuple(tokens),
            logprobs=tuple(output.logprobs),
            prompt_logprobs=tuple(_drain(running.prompt_logprobs)),
            draft_counts=proposal.count(tokens),
            cached_tokens=sequence.cached_tokens,
            scheduled_at=sequence.scheduled_at,
            finish_reason=reason,
        )
        self._updates.append((sequence, update))

    def _recompute_non_finite(self, running: RunningSequence) -> None:
        """Drop a sequence's state after NaN or infinity, and compute it again. The second time, fail the request."""
        sequence = running.sequence
        running.non_finite = True
        self.non_finite_spans += 1
        self.queue.cache.forget(sequence)
        if running.released:
            return
        if sequence.corrupted:
            log.error("A request met non-finite values again after being recomputed, and has failed.")
            self.end(
                sequence, "error", "The model produced non-finite values (NaN or infinity) twice for this request."
            )
            return
        log.warning("A request met non-finite values; recomputing it from clean state.")
        sequence.corrupted = True
        self.corrupted_requests += 1
        self.queue.requeue(running)

    def _fail_grammar(self, sequence: Sequence, error: Exception) -> None:
        if not isinstance(error, RequestError):
            log.error("A request's output constraint raised %s.", type(error).__name__)
        self.end(sequence, "error", str(error) or type(error).__name__)


def _complete_chunk(scheduled: ScheduledChunk, output: SeqOutput) -> None:
    running = scheduled.running
    running.num_computed += len(scheduled.chunk.tokens)
    running.prompt_logprobs += output.logprobs
    progress = running.sequence.request.progress
    progress.position, progress.updated_at = running.num_computed, time.perf_counter()


def _finish_reason(sequence: Sequence) -> FinishReason | None:
    if sequence.tokens[-1] in sequence.stop_tokens:
        return "stop"
    if len(sequence.tokens) >= sequence.max_len:
        return "length"
    return None


def _drain(items: list[T]) -> list[T]:
    """Return the items, and leave the list empty."""
    taken = items.copy()
    items.clear()
    return taken
