"""Chooses the next decode step: who is in it, with which drafts, and how deep it drafts."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from tandem.contracts.step import Capacity, Decode
from tandem.scheduler.admission import RunQueue
from tandem.scheduler.grammar import OVERLAP_TIMEOUT_SECONDS, TIMEOUT_SECONDS, Executor
from tandem.scheduler.sequence import RunningSequence, Sequence
from tandem.scheduler.spec.depth import DepthPolicy


@dataclass(slots=True)
class ScheduledDecode:
    seq: RunningSequence
    decode: Decode
    from_ngram: bool = False
    masks_follow: bool = False


class DecodePlanner:
    def __init__(
        self, capacity: Capacity, stages: int, run: Executor, refuse: Callable[[Sequence, Exception], None]
    ) -> None:
        self.depths = DepthPolicy(capacity.depths)
        self.wait_until: float | None = None
        """Set when the last `plan` held its batch back for masks that should be ready by then."""
        self.masks_due: float | None = None
        """Set while a running step waits for masks: when to give up on them."""
        self._stages = stages
        self._max_copy = capacity.max_copy_tokens
        self._drafting = bool(capacity.depths[-1] or capacity.max_copy_tokens)
        self._run = run
        self._refuse = refuse
        self._lockstep = False
        self._max_query_len = [capacity.widest_decode(count) for count in range(capacity.max_num_seqs + 1)]

    def plan(self, queue: RunQueue) -> tuple[list[ScheduledDecode], int]:
        """The rows, with their pages, and the plan's depth."""
        self.wait_until, self._lockstep = None, False
        seqs = [seq for seq in queue.running if not seq.prefilling]
        if not seqs:
            return [], 0
        group = math.ceil(len(seqs) / self._stages)
        query_len = self._max_query_len[group]
        depth = self.depths.choose(group, query_len)
        rows = [row for seq in seqs if (row := self._row(seq, query_len, depth))]
        if tails := [row for row in rows if row.decode.query_len > query_len]:
            rows, group, self.wait_until = tails, self._fitting(tails), None
        elif self._lockstep or self.wait_until:
            return [], 0
        elif len(rows) > group:
            rows.sort(key=lambda row: row.seq.last_step)
        reserved = list(
            islice((row for row in rows if not row.seq.released and _reserve_decode(queue, row, depth)), group)
        )
        rows = [row for row in reserved if not row.seq.released]  # A later row may have preempted an earlier one.
        if rows:
            self.depths.count_step()
        return rows, depth

    def late_masks(self, rows: list[ScheduledDecode], queue: RunQueue) -> list[list[bytes | None]] | None:
        """For a running step, once every earlier result is in. None while some are being worked out."""
        self.masks_due = None
        masks = [self._late_masks(row, queue) if row.masks_follow and not row.seq.released else [] for row in rows]
        return None if self.masks_due else masks

    def _late_masks(self, row: ScheduledDecode, queue: RunQueue) -> list[bytes | None]:
        """A sequence that gets none is released, so what it samples without them is never read."""
        seq, sequence = row.seq, row.seq.sequence
        assert sequence.grammar is not None
        try:
            allowed = sequence.grammar.get_masks(sequence.tokens, seq.drafts[: row.decode.drafts], self._run)
        except Exception as error:
            self._refuse(sequence, error)
            return []
        if allowed is not None:
            return allowed.masks
        if (deadline := sequence.grammar.started + OVERLAP_TIMEOUT_SECONDS) > time.perf_counter():
            self.masks_due = min(deadline, self.masks_due or math.inf)
        else:
            sequence.grammar.timed_out = True
            queue.release(seq)
            queue.enqueue(sequence)
        return []

    def _fitting(self, rows: list[ScheduledDecode]) -> int:
        count = 1
        while (
            count < len(rows)
            and max(row.decode.query_len for row in rows[: count + 1]) <= self._max_query_len[count + 1]
        ):
            count += 1
        return count

    def _row(self, seq: RunningSequence, query_len: int, depth: int) -> ScheduledDecode | None:
        sequence = seq.sequence
        length = len(sequence.tokens)
        if seq.decodes_in_flight and (self._stages > 1 or length + seq.decodes_in_flight >= sequence.max_len):
            return None
        room = min(query_len, sequence.max_len - length) - 1 if seq.decoding else 0
        copy = (
            sequence.ngram.propose(sequence.keys, min(room, self._max_copy)) if self._max_copy and room > depth else []
        )
        from_ngram = len(copy) > depth
        if not seq.decodes_in_flight:
            return self._host_fed(seq, copy if from_ngram else seq.drafts[:room], room, from_ngram)
        drafts = min(seq.depth, query_len - 1)
        grammar, reach = sequence.grammar, length + seq.tokens_in_flight + drafts
        if grammar and reach >= grammar.free_until and not grammar.overlaps:
            return None  # It sits this step out, and is host-fed in the next.
        if from_ngram or (grammar and room > drafts and grammar.forced_until > reach):
            self._lockstep = True  # The host has longer drafts for the next decode, so everyone waits for the result.
            return None
        return ScheduledDecode(
            seq, Decode(seq.slot, drafts), masks_follow=bool(grammar and reach >= grammar.free_until)
        )

    def _host_fed(self, seq: RunningSequence, drafts: list[int], room: int, from_ngram: bool) -> ScheduledDecode | None:
        sequence, grammar = seq.sequence, seq.sequence.grammar
        masks: list[bytes | None] = []
        if grammar:
            try:
                allowed = grammar.get_masks(sequence.tokens, drafts, self._run, room if self._drafting else 0)
            except Exception as error:
                self._refuse(sequence, error)
                return None
            if allowed is None:
                if (deadline := grammar.started + TIMEOUT_SECONDS) > time.perf_counter():
                    self.wait_until = min(deadline, self.wait_until or math.inf)
                return None
            drafts = allowed.drafts[:room]
            masks = allowed.masks[: len(drafts) + 1]
        start = seq.num_computed if seq.decoding else seq.tail_start
        decode = Decode(seq.slot, len(drafts), start, sequence.tokens[start:] + drafts, masks if any(masks) else [])
        return ScheduledDecode(seq, decode, from_ngram)


def _reserve_decode(queue: RunQueue, row: ScheduledDecode, depth: int) -> bool:
    seq, drafts = row.seq, row.decode.drafts
    if not queue.grow(seq, len(seq.sequence.tokens) + seq.tokens_in_flight + drafts + depth + 1):
        return False
    seq.decoding, seq.depth = True, depth
    seq.decodes_in_flight += 1
    seq.tokens_in_flight += drafts + 1
    return True
