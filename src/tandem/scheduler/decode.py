"""Chooses the next decode step: who is in it, with which drafts, and how deep it drafts."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from tandem.contracts.step import Capacity, Decode
from tandem.scheduler.admission import Roster
from tandem.scheduler.grammar import Runner
from tandem.scheduler.sequence import Seat, Sequence
from tandem.scheduler.spec.depth import DepthPolicy


@dataclass(slots=True)
class Row:
    seat: Seat
    decode: Decode
    copied: bool = False


class DecodePlanner:
    def __init__(
        self, capacity: Capacity, stages: int, run: Runner, refuse: Callable[[Sequence, Exception], None]
    ) -> None:
        self.depths = DepthPolicy(capacity.depths)
        self.wait_until: float | None = None
        """Set when the last `plan` held its batch back for masks that should be ready by then."""
        self._stages = stages
        self._max_copy = capacity.max_copy_tokens
        self._run = run
        self._refuse = refuse
        self._lockstep = False
        self._widest = [
            max(width for sequences, width in capacity.decode_shapes if sequences >= count)
            for count in range(capacity.max_num_seqs + 1)
        ]

    def plan(self, roster: Roster) -> tuple[list[Row], int]:
        """The rows, with their pages, and the plan's depth."""
        self.wait_until, self._lockstep = None, False
        seats = [seat for seat in roster.running if not seat.prefilling]
        if not seats:
            return [], 0
        group = math.ceil(len(seats) / self._stages)
        width = self._widest[group]
        depth = self.depths.choose(group, width)
        rows = [row for seat in seats if (row := self._row(seat, width, depth))]
        if tails := [row for row in rows if row.decode.width > width]:
            rows, group, self.wait_until = tails, self._fitting(tails), None
        elif self._lockstep or self.wait_until:
            return [], 0
        elif len(rows) > group:
            rows.sort(key=lambda row: row.seat.last_step)
        boarded = list(islice((row for row in rows if not row.seat.vacated and _board(roster, row, depth)), group))
        rows = [row for row in boarded if not row.seat.vacated]  # A later row may have preempted an earlier one.
        if rows:
            self.depths.count_step()
        return rows, depth

    def _fitting(self, rows: list[Row]) -> int:
        count = 1
        while count < len(rows) and max(row.decode.width for row in rows[: count + 1]) <= self._widest[count + 1]:
            count += 1
        return count

    def _row(self, seat: Seat, width: int, depth: int) -> Row | None:
        sequence = seat.sequence
        length = len(sequence.tokens)
        if seat.decodes_in_flight and (self._stages > 1 or length + seat.decodes_in_flight >= sequence.limit):
            return None
        room = min(width, sequence.limit - length) - 1 if seat.decoding else 0
        copy = (
            sequence.copier.propose(sequence.keys, min(room, self._max_copy)) if self._max_copy and room > depth else []
        )
        copied = len(copy) > depth
        if not seat.decodes_in_flight:
            return self._given(seat, copy if copied else seat.drafts[:room], room, copied)
        drafts = min(seat.depth, width - 1)
        if copied or (sequence.guide and length + seat.tokens_in_flight + drafts >= sequence.guide.free_until):
            self._lockstep = True  # The next decode must be given, so everyone waits for the result.
            return None
        return Row(seat, Decode(seat.slot, drafts))

    def _given(self, seat: Seat, drafts: list[int], room: int, copied: bool) -> Row | None:
        sequence, guide = seat.sequence, seat.sequence.guide
        masks: list[bytes | None] = []
        if guide:
            try:
                ruling = guide.ruling(sequence.tokens, drafts, self._run)
            except Exception as error:
                self._refuse(sequence, error)
                return None
            if ruling is None:
                if guide.deadline > time.monotonic():
                    self.wait_until = min(guide.deadline, self.wait_until or math.inf)
                return None
            drafts = ruling.drafts[:room]
            masks = ruling.masks[: len(drafts) + 1]
        start = seat.confirmed if seat.decoding else seat.tail_start
        decode = Decode(seat.slot, len(drafts), start, sequence.tokens[start:] + drafts, masks if any(masks) else [])
        return Row(seat, decode, copied)


def _board(roster: Roster, row: Row, depth: int) -> bool:
    seat, drafts = row.seat, row.decode.drafts
    if not roster.grow(seat, len(seat.sequence.tokens) + seat.tokens_in_flight + drafts + depth + 1):
        return False
    seat.decoding, seat.depth = True, depth
    seat.decodes_in_flight += 1
    seat.tokens_in_flight += drafts + 1
    return True
