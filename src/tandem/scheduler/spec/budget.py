"""Divides a decode step's rows among its sequences' drafts, so that the step gives the most tokens a second.

A step is padded to a shape, so its time depends on the shape and not on whose rows fill it. For each shape the spare
rows go to the drafts that are most likely to be accepted. The shape with the most expected tokens a second wins.

Say A offers drafts with the chances 0.9, 0.8, 0.7, 0.6 and 0.5, and B offers 0.55, 0.3 and 0.15. A shape of 8 rows has
6 to spare: A gets five and B one, for 2 + 4.05 expected tokens. A shape of 16 rows takes all, for 2 + 4.5, and wins
only if it is less than 7% slower.
"""

from collections import defaultdict
from typing import NamedTuple

from tandem.contracts.step import Capacity, DecodeShape, StepTime

_MIN_CHANCE = 0.05
"""A draft that is less likely than this is not verified even in a padding row, since no row is quite free."""

# CPU ranks are not timed. These estimates stand in for their times, in passes over the weights.
_PASSES_PER_DRAFT = 0.05
_PASSES_PER_SEQUENCE = 0.012
_PASSES_PER_ROW = 0.005
_SECONDS_PER_PASS = 0.03


class Offer(NamedTuple):
    """The rows that one sequence could use in a step."""

    known: int
    """How many rows hold known tokens. The step must run these."""
    chances: list[float]
    """Each draft's chance of being accepted, which never rises along the chain."""


class Allocation(NamedTuple):
    """How many drafts each offer may verify, and what the step is then expected to give."""

    lengths: list[int]
    tokens: float
    seconds: float

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


class RowBudget:
    """Chooses the number of drafts for each sequence of a step, from the measured times of the decode shapes."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._seconds: dict[tuple[DecodeShape, int], float] = {}
        """The measured time of a step through all stages, by its shape and depth."""

    def set_step_times(self, stages: list[list[StepTime]]) -> None:
        """Take the times from start-up, and lower each to the time of any step that does at least as much work.

        Other programs can slow a few of those timings. Uncorrected, one such timing could keep drafts off for good.
        """
        measured: dict[tuple[DecodeShape, int], float] = defaultdict(float)
        for stage in stages:
            for timed in stage:
                measured[timed.shape, timed.depth] += timed.seconds
        self._seconds = {
            (shape, depth): min(
                seconds
                for (other, other_depth), seconds in measured.items()
                if other.holds(shape.sequences, shape.rows, shape.max_query_len) and other_depth >= depth
            )
            for shape, depth in measured
        }

    def required_drafts(self, available: int) -> int:
        """Return how many of a proposal's drafts are verified whatever they cost: as many as the user has fixed."""
        return min(available, self._capacity.depths[0])

    def allocate(self, offers: list[Offer], depth: int) -> Allocation:
        """Choose the drafts for a step whose drafter runs to `depth`. Some shape must hold the required rows."""
        required = [self.required_drafts(len(offer.chances)) for offer in offers]
        query_lens = [offer.known + count for offer, count in zip(offers, required, strict=True)]
        rows, longest = sum(query_lens), max(query_lens)
        tokens = sum(1 + sum(offer.chances[:count]) for offer, count in zip(offers, required, strict=True))
        optional = [
            (chance, index)
            for index, offer in enumerate(offers)
            for chance in offer.chances[required[index] :]
            if chance >= _MIN_CHANCE
        ]
        optional.sort(reverse=True)

        allocations: list[Allocation] = []
        for shape in self._capacity.decode_shapes:
            if not shape.holds(len(offers), rows, longest):
                continue
            lengths, spare_rows, expected = required.copy(), shape.rows - rows, tokens
            for chance, index in optional:
                if not spare_rows:
                    break
                if offers[index].known + lengths[index] < shape.max_query_len:
                    lengths[index] += 1
                    spare_rows -= 1
                    expected += chance
            if not allocations or lengths != allocations[-1].lengths:  # The same rows would run in the smaller shape.
                allocations.append(Allocation(lengths, expected, self._step_seconds(shape, depth)))
            if sum(lengths) == sum(required) + len(optional):
                break
        return max(allocations, key=lambda allocation: allocation.speed)

    def _step_seconds(self, shape: DecodeShape, depth: int) -> float:
        if (measured := self._seconds.get((shape, depth))) is not None:
            return measured
        passes = 1 + _PASSES_PER_DRAFT * depth + _PASSES_PER_SEQUENCE * shape.sequences + _PASSES_PER_ROW * shape.rows
        return passes * _SECONDS_PER_PASS
