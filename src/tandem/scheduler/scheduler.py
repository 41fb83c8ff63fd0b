"""Turns requests into plans, and the plans' results into updates. One thread uses it."""

import logging
import math
import time
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import TypeVar

from tandem.contracts.request import FinishReason, Update
from tandem.contracts.step import Capacity, Chunk, SeqOutput, StepMasks, StepOutput, StepPlan
from tandem.errors import RequestError
from tandem.scheduler.admission import ISOLATE_AT, DiskCache, RunQueue
from tandem.scheduler.decode import DecodePlanner, ScheduledDecode
from tandem.scheduler.grammar import Executor
from tandem.scheduler.prefill import ChunkPlanner
from tandem.scheduler.sequence import RunningSequence, Sequence
from tandem.scheduler.spec.draft_vocab import DraftVocab

log = logging.getLogger("tandem")
T = TypeVar("T")

_FAIL_AT = ISOLATE_AT + 2
_CLEAR_AFTER_TOKENS = 4
"""Tokens past the point where the workers died."""


@dataclass
class InFlightStep:
    chunks: list[tuple[RunningSequence, Chunk]] = field(default_factory=list)
    rows: list[ScheduledDecode] = field(default_factory=list)
    depth: int = 0
    awaits_masks: bool = False

    @property
    def seqs(self) -> list[RunningSequence]:
        return [seq for seq, _ in self.chunks] + [row.seq for row in self.rows]


class Scheduler:
    def __init__(self, capacity: Capacity, vocab_size: int, stages: int, caching: bool, run: Executor) -> None:
        """`run` starts a constraint's work on another thread."""
        self.queue = RunQueue(capacity, caching)
        self.decodes = DecodePlanner(capacity, stages, run, self._refuse)
        self.tokens_produced = 0
        self.non_finite_spans = 0
        self.corrupted_requests = 0
        self.step_tokens: Counter[int] = Counter()
        self._capacity = capacity
        self._vocab_size = vocab_size
        self._stages = stages
        self._caching = caching
        self._chunks = ChunkPlanner(capacity, stages)
        self._draft_vocab = DraftVocab(vocab_size, capacity.draft_vocab_size)
        self._in_flight: deque[InFlightStep] = deque()
        self._updates: list[tuple[Sequence, Update]] = []
        self._decodes_turn = True

    @property
    def sequences(self) -> list[Sequence]:
        return [seq.sequence for seq in self.queue.running] + self.queue.waiting

    @property
    def plan_deadline(self) -> float:
        """When to call `next_plan` again, if the last call held a step back for a grammar's masks."""
        return self.decodes.wait_until or math.inf

    @property
    def masks_deadline(self) -> float:
        """When to call `next_masks` again, if the last call found masks that were not ready."""
        return self.decodes.masks_due or math.inf

    @property
    def acceptance_collapses(self) -> int:
        return self.decodes.depths.collapses

    def add(self, sequence: Sequence) -> None:
        self.queue.enqueue(sequence)

    def withdraw(self, sequence: Sequence) -> None:
        """Remove a sequence without finishing it, so that another replica can take it."""
        self.queue.withdraw(sequence)

    def attach_disk(self, disk: DiskCache) -> None:
        """Put a disk cache under the prefix cache. Call this again after each `restart`."""
        self.queue.disk = disk

    def retry_admission(self) -> None:
        """Have the next plan try to admit waiting requests, because what they waited for has happened."""
        self.queue.changed = True

    def set_step_times(self, stages: list[list[tuple[int, int, float]]]) -> None:
        """Take the decode steps' times that each pipeline stage measured at start-up."""
        total: dict[tuple[int, int], float] = {}
        for stage in stages:
            for sequences, depth, seconds in stage:
                total[sequences, depth] = total.get((sequences, depth), 0.0) + seconds
        self.decodes.depths.step_seconds = total

    def end(self, sequence: Sequence, reason: FinishReason, error: str | None = None) -> None:
        """Finish a request early. Harmless if it has finished."""
        if not sequence.finished:
            sequence.finished = True
            self.queue.withdraw(sequence)
            update = Update(
                cached_tokens=sequence.cached_tokens,
                scheduled_at=sequence.scheduled_at,
                finish_reason=reason,
                error=error,
            )
            self._updates.append((sequence, update))

    def abandon(self, error: str) -> None:
        """Fail every request. Does not lean on the pools, which may be what went wrong."""
        sequences, self.queue = self.sequences, RunQueue(self._capacity, self._caching)
        for sequence in sequences:
            if not sequence.finished:
                self.queue.enqueue(sequence)
                self.end(sequence, "error", error)

    def take_updates(self) -> list[tuple[Sequence, Update]]:
        return _drain(self._updates)

    def next_plan(self, step: int) -> StepPlan | None:
        """None: nothing can start before a result, a request or a mask arrives, or `decodes.wait_until` passes."""
        self.decodes.wait_until = None
        if len(self._in_flight) > self._stages:
            return None
        queue = self.queue
        for seq in queue.admit():
            self._draft_vocab.add_prompt(seq.sequence.keys)
        in_flight = self._choose_work()
        seqs = in_flight.seqs
        if not (seqs or queue.admissions or (queue.cache.cache_copies and not self._in_flight)):
            # A preemption or a refusal just now may have made room, and no result may be coming to try again on.
            return self.next_plan(step) if queue.changed else None
        plan = StepPlan(
            step,
            cache_copies=_drain(queue.cache.cache_copies),
            admissions=_drain(queue.admissions),
            page_table_updates=_drain(queue.page_table_updates),
            draft_vocab=self._draft_vocab.take_changes(),
            chunks=[chunk for _, chunk in in_flight.chunks],
            decodes=[row.decode for row in in_flight.rows],
            depth=in_flight.depth,
            masks_follow=in_flight.awaits_masks,
        )
        self._in_flight.append(in_flight)
        for seq in seqs:
            seq.last_step = step
        for seq, _ in in_flight.chunks:
            queue.save_at_point(seq)
        if tokens := sum(len(chunk.tokens) for chunk in plan.chunks) + sum(decode.query_len for decode in plan.decodes):
            self.step_tokens[1 << (tokens - 1).bit_length()] += 1
        return plan

    def next_masks(self) -> StepMasks | None:
        """For the oldest plan in flight, if its masks follow it and are ready. Ask again by `decodes.masks_due`."""
        self.decodes.masks_due = None
        if not (self._in_flight and self._in_flight[0].awaits_masks):
            return None
        if (masks := self.decodes.late_masks(self._in_flight[0].rows, self.queue)) is None:
            return None
        self._in_flight[0].awaits_masks = False
        return StepMasks(masks)

    def complete(self, result: StepOutput) -> None:
        """Take the result of the oldest plan in flight."""
        in_flight = self._in_flight.popleft()
        for index, (seq, output) in enumerate(zip(in_flight.seqs, result.outputs, strict=True)):
            if seq.non_finite:
                continue
            if not output.finite:
                self._recompute_non_finite(seq)
            elif in_flight.chunks:
                seq.num_computed += len(in_flight.chunks[index][1].tokens)
                seq.prompt_logprobs += output.logprobs
                progress = seq.sequence.request.progress
                progress.position, progress.updated_at = seq.num_computed, time.perf_counter()
            elif not seq.released:
                self._take_tokens(in_flight.rows[index], output)
            if seq.sequence.crash_score and seq.num_computed >= seq.sequence.cleared_at:
                seq.sequence.crash_score = 0
                self.queue.changed = True
        self.queue.commit_inserts()

    def restart(self, crash_score: int) -> bool:
        """The ranks have lost their state: queue everything again, to resume from its tokens.

        Requests that were in a step gain `crash_score`. Returns whether one is now failed as the cause.
        """
        seqs = {seq for in_flight in self._in_flight for seq in in_flight.seqs if not seq.released}
        culprits = []
        for seq in seqs if crash_score else ():
            sequence = seq.sequence
            reach = len(sequence.tokens) if seq.decoding else seq.num_scheduled
            sequence.cleared_at = max(sequence.cleared_at, reach + seq.tokens_in_flight + _CLEAR_AFTER_TOKENS)
            sequence.crash_score += crash_score
            if sequence.crash_score >= _FAIL_AT:
                culprits.append(sequence)
        sequences, preemptions = self.sequences, self.queue.preemptions
        self.queue = RunQueue(self._capacity, self._caching)
        self.queue.preemptions = preemptions
        self._draft_vocab = DraftVocab(self._vocab_size, self._capacity.draft_vocab_size)
        self._in_flight.clear()
        self.decodes.wait_until = self.decodes.masks_due = None
        for sequence in sequences:
            self.queue.enqueue(sequence)
        for sequence in culprits:
            self.end(sequence, "error", "The workers failed each time they ran this request, so it was given up.")
        return bool(culprits)

    def _choose_work(self) -> InFlightStep:
        """Chunks and decodes take turns."""
        if not self._decodes_turn and (chunks := self._chunks.plan(self.queue.running)):
            self._decodes_turn = True
            return InFlightStep(chunks)
        # More groups than stages would only add passes over the weights.
        if self._stages == 1 or sum(bool(in_flight.rows) for in_flight in self._in_flight) < self._stages:
            rows, depth = self.decodes.plan(self.queue)
            if rows:
                self._decodes_turn = False
                return InFlightStep(rows=rows, depth=depth, awaits_masks=any(row.masks_follow for row in rows))
        return InFlightStep([] if self.decodes.wait_until else self._chunks.plan(self.queue.running))

    def _take_tokens(self, row: ScheduledDecode, output: SeqOutput) -> None:
        seq, decode, tokens = row.seq, row.decode, output.tokens
        sequence = seq.sequence
        seq.decodes_in_flight -= 1
        seq.tokens_in_flight -= decode.drafts + 1
        drafts = decode.tokens[len(decode.tokens) - decode.drafts :] if decode.tokens else seq.drafts[: decode.drafts]
        drafted = min(decode.drafts, sequence.max_len - len(sequence.tokens) - 1)
        accepted = len(tokens) - 1
        stopped = tokens[-1] in sequence.stop_tokens
        if stopped:  # Drafts past the end token say nothing about acceptance.
            accepted += accepted < drafted and drafts[accepted : accepted + 1] == tokens[-1:]
        elif row.from_ngram:
            sequence.ngram.learn(paid=accepted == drafted or accepted > seq.depth)
        elif drafted:
            self.decodes.depths.observe(drafted, accepted)

        prompt_logprobs = tuple(_drain(seq.prompt_logprobs))
        sequence.extend(tokens)
        seq.num_computed, seq.drafts = len(sequence.tokens) - 1, output.drafts
        self._draft_vocab.add(tokens)
        self.tokens_produced += len(tokens)
        reason: FinishReason | None = (
            "stop" if stopped else "length" if len(sequence.tokens) >= sequence.max_len else None
        )
        if reason:
            sequence.finished = True
            self.queue.release(seq, answered=True)
        update = Update(
            tokens=tuple(tokens),
            logprobs=tuple(output.logprobs),
            prompt_logprobs=prompt_logprobs,
            drafted=drafted,
            accepted=accepted,
            cached_tokens=sequence.cached_tokens,
            scheduled_at=sequence.scheduled_at,
            finish_reason=reason,
        )
        self._updates.append((sequence, update))

    def _recompute_non_finite(self, seq: RunningSequence) -> None:
        sequence = seq.sequence
        seq.non_finite = True
        self.non_finite_spans += 1
        self.queue.cache.forget(sequence)
        if seq.released:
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
        self.queue.release(seq)
        self.queue.enqueue(sequence)

    def _refuse(self, sequence: Sequence, error: Exception) -> None:
        if not isinstance(error, RequestError):
            log.error("A request's output constraint raised %s.", type(error).__name__)
        self.end(sequence, "error", str(error) or type(error).__name__)


def _drain(items: list[T]) -> list[T]:
    taken = items.copy()
    items.clear()
    return taken
