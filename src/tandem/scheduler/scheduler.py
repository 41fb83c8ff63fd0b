"""Turns requests into plans, and the plans' results into updates. One thread uses it."""

import itertools
import logging
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import TypeVar

from tandem.contracts.request import FinishReason, Update
from tandem.contracts.step import Capacity, Chunk, Outcome, Plan, StepResult
from tandem.errors import RequestError
from tandem.scheduler.admission import SUSPECT, Roster
from tandem.scheduler.decode import DecodePlanner, Row
from tandem.scheduler.grammar import Runner
from tandem.scheduler.prefill import ChunkPlanner
from tandem.scheduler.sequence import Seat, Sequence
from tandem.scheduler.spec.draft_vocab import Shortlist

log = logging.getLogger("tandem")
T = TypeVar("T")

_GUILTY = SUSPECT + 2
_PROOF_OF_INNOCENCE = 4
"""Tokens past the point where the workers died."""


@dataclass
class _Flight:
    chunks: list[tuple[Seat, Chunk]] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    depth: int = 0

    @property
    def seats(self) -> list[Seat]:
        return [seat for seat, _ in self.chunks] + [row.seat for row in self.rows]


class Scheduler:
    def __init__(self, capacity: Capacity, vocab_size: int, stages: int, caching: bool, run: Runner) -> None:
        """`run` starts a constraint's work on another thread."""
        self.roster = Roster(capacity, caching)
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
        self._shortlist = Shortlist(vocab_size, capacity.shortlist_rows)
        self._flights: deque[_Flight] = deque()
        self._updates: list[tuple[Sequence, Update]] = []
        self._arrivals = itertools.count()
        self._decodes_turn = True

    @property
    def sequences(self) -> list[Sequence]:
        return [seat.sequence for seat in self.roster.running] + self.roster.waiting

    def add(self, sequence: Sequence) -> None:
        sequence.order = (sequence.request.priority, next(self._arrivals))
        self.roster.enqueue(sequence)

    def end(self, sequence: Sequence, reason: FinishReason, error: str | None = None) -> None:
        """Finish a request early. Harmless if it has finished."""
        if not sequence.finished:
            sequence.finished = True
            self.roster.withdraw(sequence)
            update = Update(
                cached_tokens=sequence.cached_tokens,
                scheduled_at=sequence.scheduled_at,
                finish_reason=reason,
                error=error,
            )
            self._updates.append((sequence, update))

    def abandon(self, error: str) -> None:
        """Fail every request. Does not lean on the pools, which may be what went wrong."""
        sequences, self.roster = self.sequences, Roster(self._capacity, self._caching)
        for sequence in sequences:
            if not sequence.finished:
                self.roster.enqueue(sequence)
                self.end(sequence, "error", error)

    def take_updates(self) -> list[tuple[Sequence, Update]]:
        return _drain(self._updates)

    def next_plan(self, step: int) -> Plan | None:
        """None: nothing can start before a result, a request or a mask arrives, or `decodes.wait_until` passes."""
        self.decodes.wait_until = None
        if len(self._flights) > self._stages:
            return None
        roster = self.roster
        for seat in roster.admit():
            self._shortlist.add_prompt(seat.sequence.keys)
        flight = self._choose_work()
        seats = flight.seats
        if not (seats or roster.admissions or (roster.cache.transfers and not self._flights)):
            # A preemption or a refusal just now may have made room, and no result may be coming to try again on.
            return self.next_plan(step) if roster.changed else None
        plan = Plan(
            step,
            transfers=_drain(roster.cache.transfers),
            admissions=_drain(roster.admissions),
            page_runs=_drain(roster.page_runs),
            shortlist=self._shortlist.take_changes(),
            chunks=[chunk for _, chunk in flight.chunks],
            decodes=[row.decode for row in flight.rows],
            depth=flight.depth,
        )
        self._flights.append(flight)
        for seat in seats:
            seat.last_step = step
        for seat, _ in flight.chunks:
            roster.reach_stop(seat)
        if tokens := sum(len(chunk.tokens) for chunk in plan.chunks) + sum(decode.width for decode in plan.decodes):
            self.step_tokens[1 << (tokens - 1).bit_length()] += 1
        return plan

    def complete(self, result: StepResult) -> None:
        """Take the result of the oldest plan in flight."""
        flight = self._flights.popleft()
        for index, (seat, outcome) in enumerate(zip(flight.seats, result.outcomes, strict=True)):
            if seat.spoilt:
                continue
            if not outcome.finite:
                self._spoil(seat)
            elif flight.chunks:
                seat.confirmed += len(flight.chunks[index][1].tokens)
                seat.prompt_logprobs += outcome.logprobs
            elif not seat.vacated:
                self._take_tokens(flight.rows[index], outcome)
            if seat.sequence.suspicion and seat.confirmed >= seat.sequence.cleared_at:
                seat.sequence.suspicion = 0
                self.roster.changed = True
        self.roster.settle()

    def restart(self, suspicion: int) -> bool:
        """The ranks have lost their state: queue everything again, to resume from its tokens.

        Requests that were in a step gain `suspicion`. Returns whether one is now failed as the cause.
        """
        seats = {seat for flight in self._flights for seat in flight.seats if not seat.vacated}
        guilty = []
        for seat in seats if suspicion else ():
            sequence = seat.sequence
            reach = len(sequence.tokens) if seat.decoding else seat.planned
            sequence.cleared_at = max(sequence.cleared_at, reach + seat.tokens_in_flight + _PROOF_OF_INNOCENCE)
            sequence.suspicion += suspicion
            if sequence.suspicion >= _GUILTY:
                guilty.append(sequence)
        sequences, preemptions = self.sequences, self.roster.preemptions
        self.roster = Roster(self._capacity, self._caching)
        self.roster.preemptions = preemptions
        self._shortlist = Shortlist(self._vocab_size, self._capacity.shortlist_rows)
        self._flights.clear()
        for sequence in sequences:
            self.roster.enqueue(sequence)
        for sequence in guilty:
            self.end(sequence, "error", "The workers failed each time they ran this request, so it was given up.")
        return bool(guilty)

    def _choose_work(self) -> _Flight:
        """Chunks and decodes take turns."""
        if not self._decodes_turn and (chunks := self._chunks.plan(self.roster.running)):
            self._decodes_turn = True
            return _Flight(chunks)
        # More groups than stages would only add passes over the weights.
        if self._stages == 1 or sum(bool(flight.rows) for flight in self._flights) < self._stages:
            rows, depth = self.decodes.plan(self.roster)
            if rows:
                self._decodes_turn = False
                return _Flight(rows=rows, depth=depth)
        return _Flight([] if self.decodes.wait_until else self._chunks.plan(self.roster.running))

    def _take_tokens(self, row: Row, outcome: Outcome) -> None:
        seat, decode, tokens = row.seat, row.decode, outcome.tokens
        sequence = seat.sequence
        seat.decodes_in_flight -= 1
        seat.tokens_in_flight -= decode.drafts + 1
        drafts = decode.tokens[len(decode.tokens) - decode.drafts :] if decode.tokens else seat.drafts[: decode.drafts]
        drafted = min(decode.drafts, sequence.limit - len(sequence.tokens) - 1)
        accepted = len(tokens) - 1
        stopped = tokens[-1] in sequence.stop_tokens
        if stopped:  # Drafts past the end token say nothing about acceptance.
            accepted += accepted < drafted and drafts[accepted : accepted + 1] == tokens[-1:]
        elif row.copied:
            sequence.copier.learn(paid=accepted == drafted or accepted > seat.depth)
        elif drafted:
            self.decodes.depths.observe(drafted, accepted)

        prompt_logprobs = tuple(_drain(seat.prompt_logprobs))
        sequence.extend(tokens)
        seat.confirmed, seat.drafts = len(sequence.tokens) - 1, outcome.drafts
        self._shortlist.add(tokens)
        self.tokens_produced += len(tokens)
        reason: FinishReason | None = (
            "stop" if stopped else "length" if len(sequence.tokens) >= sequence.limit else None
        )
        if reason:
            sequence.finished = True
            self.roster.vacate(seat, answered=True)
        update = Update(
            tokens=tuple(tokens),
            logprobs=tuple(outcome.logprobs),
            prompt_logprobs=prompt_logprobs,
            drafted=drafted,
            accepted=accepted,
            cached_tokens=sequence.cached_tokens,
            scheduled_at=sequence.scheduled_at,
            finish_reason=reason,
        )
        self._updates.append((sequence, update))

    def _spoil(self, seat: Seat) -> None:
        sequence = seat.sequence
        seat.spoilt = True
        self.non_finite_spans += 1
        self.roster.cache.forget(sequence)
        if seat.vacated:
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
        self.roster.vacate(seat)
        self.roster.enqueue(sequence)

    def _refuse(self, sequence: Sequence, error: Exception) -> None:
        if not isinstance(error, RequestError):
            log.error("A request's output constraint raised %s.", type(error).__name__)
        self.end(sequence, "error", str(error) or type(error).__name__)


def _drain(items: list[T]) -> list[T]:
    taken = items.copy()
    items.clear()
    return taken
