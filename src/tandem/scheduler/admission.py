"""Who waits and who runs: admission, growth, preemption and leaving."""

import bisect
import time

from tandem.contracts.step import Admission, Capacity, PageRun
from tandem.scheduler.cache.prefix_cache import MISS, Entry, Hit, PrefixCache
from tandem.scheduler.cache.snapshot_points import choose_stops, find_leader
from tandem.scheduler.cache.snapshot_pool import Worth
from tandem.scheduler.sequence import Seat, Sequence, pages_for

SUSPECT = 4
"""Requests under this much suspicion of killing workers run one at a time, so that the next death names one."""
_UNFINISHED_WORK = 256
"""The fewest tokens worth a snapshot when a request leaves early."""


class Roster:
    def __init__(self, capacity: Capacity, caching: bool) -> None:
        self.cache = PrefixCache(capacity)
        self.waiting: list[Sequence] = []
        self.running: list[Seat] = []
        """Like `waiting`, by priority and then arrival."""
        self.admissions: list[Admission] = []
        self.page_runs: list[PageRun] = []
        self.preemptions = 0
        self.changed = False
        """Something has happened that may let a waiting request in."""
        self._capacity = capacity
        self._caching = caching and (capacity.snapshots > 0 or not capacity.needs_snapshots)
        self._free_slots = list(reversed(range(capacity.max_num_seqs)))
        self._entries: list[Entry] = []

    @property
    def slots_used(self) -> int:
        return self._capacity.max_num_seqs - len(self._free_slots)

    def enqueue(self, sequence: Sequence) -> None:
        sequence.seat = sequence.awaited = None
        bisect.insort(self.waiting, sequence, key=lambda other: other.order)
        self.changed = True

    def withdraw(self, sequence: Sequence) -> None:
        if sequence.seat:
            self.vacate(sequence.seat)
        else:
            self.waiting.remove(sequence)
            self.changed = True

    def admit(self) -> list[Seat]:
        """Seat waiting requests in order, until one does not fit."""
        if not self.changed:
            return []
        self.changed = False
        seats = []
        for sequence in list(self.waiting) if self._free_slots else ():
            if self._stands_aside(sequence):
                continue
            tail_start = sequence.tail_start(self._capacity.max_width)
            hit, seen = MISS, 0
            if self._uses_cache(sequence) and not sequence.scores_prompt:
                hit = self.cache.find(sequence, tail_start)
                sequence.awaited, seen = find_leader(sequence, hit, tail_start, self.running)
                if sequence.awaited:
                    continue
            pages = pages_for(min(len(sequence.tokens) + self._capacity.depths[-1] + 1, sequence.limit - 1))
            # A few spare pages for the others to grow into keep the newcomer from being preempted at once.
            if self.cache.cost(hit, pages) + len(self.running) // 8 > self.cache.available:
                if self.running or self._entries:
                    break
                hit = MISS  # The request needs the whole pool, with no page over to copy from.
            seats.append(self._seat(sequence, hit, seen, tail_start, pages))
            if not self._free_slots:
                break
        return seats

    def grow(self, seat: Seat, positions: int) -> bool:
        """Give a seat pages for that many positions, preempting from the back. False: it cannot run this step."""
        missing = pages_for(min(positions, seat.sequence.limit - 1)) - len(seat.pages)
        if missing <= 0:
            return True
        while self.cache.available < missing:
            victim = self.running[-1]
            # Entries let go of their pages within a step or two. The last seat loses nothing by waiting where it is.
            if self._entries or victim is seat:
                return False
            self.preemptions += 1
            self.vacate(victim)
            self.enqueue(victim.sequence)
        pages = [self.cache.take() for _ in range(missing)]
        self.page_runs.append(PageRun(seat.slot, len(seat.pages), pages))
        seat.pages += pages
        return True

    def vacate(self, seat: Seat, answered: bool = False) -> None:
        """Free a slot and its pages, leaving in the cache what may be of use."""
        seat.sequence.seat = None
        self.running.remove(seat)
        seat.promised -= seat.stops.keys()
        if self._uses_cache(seat.sequence) and not seat.spoilt:
            position = seat.confirmed if seat.decoding else seat.planned
            exact = answered or not seat.decodes_in_flight
            if not self._capacity.needs_snapshots:
                self._save(seat, seat.confirmed, Worth.ANSWER)
            elif answered or (exact and position - seat.start >= _UNFINISHED_WORK):
                self._save(seat, position, Worth.ANSWER)
        self.cache.release(seat.pages)
        self._free_slots.append(seat.slot)
        self.changed = True

    def reach_stop(self, seat: Seat) -> None:
        """Call once the plan with a seat's chunk is made: the save belongs in the plan after it."""
        if seat.planned in seat.stops and not self._save(seat, seat.planned, seat.stops.pop(seat.planned)):
            seat.promised.discard(seat.planned)
            self.changed = True

    def settle(self) -> None:
        """Publish the entries whose steps have come back finite, and drop those of spoilt seats."""
        unsettled = []
        for entry in self._entries:
            if entry.seat.spoilt:
                self.cache.abandon(entry)
            elif entry.length <= entry.seat.confirmed:
                self.cache.publish(entry)
            else:
                unsettled.append(entry)
                continue
            entry.seat.promised.discard(entry.length)
            self.changed = True
        self._entries = unsettled

    def _save(self, seat: Seat, length: int, worth: Worth) -> bool:
        entry = self.cache.save(seat, length, worth) if length > seat.start else None
        if entry:
            self._entries.append(entry)
            self.settle()
        return entry is not None

    def _uses_cache(self, sequence: Sequence) -> bool:
        return self._caching and not sequence.corrupted

    def _stands_aside(self, sequence: Sequence) -> bool:
        if sequence.awaited:
            leader, length = sequence.awaited
            still_saving = leader.vacated and any(entry.seat is leader for entry in self._entries)
            if length in leader.promised or still_saving:
                return True
        return sequence.suspicion >= SUSPECT and any(seat.sequence.suspicion >= SUSPECT for seat in self.running)

    def _seat(self, sequence: Sequence, hit: Hit, seen: int, tail_start: int, page_count: int) -> Seat:
        request, slot = sequence.request, self._free_slots.pop()
        self.cache.snapshots.review(hit.passed, request.boundaries, tail_start)
        pages = self.cache.claim(hit, slot)
        pages += [self.cache.take() for _ in range(page_count - len(pages))]
        stops = {}
        if self._uses_cache(sequence):
            stops = choose_stops(sequence, hit, seen, tail_start, self._capacity.needs_snapshots)
        seat = sequence.seat = Seat(sequence, slot, pages, hit.length, tail_start, stops)
        self.waiting.remove(sequence)
        bisect.insort(self.running, seat, key=lambda other: other.sequence.order)

        if not sequence.scheduled_at:
            sequence.scheduled_at, sequence.cached_tokens = time.monotonic(), hit.length
        elif not sequence.has_output:
            sequence.cached_tokens = min(sequence.cached_tokens, hit.length)
        history = list(sequence.tokens) if request.sampling.penalizes else []
        images = [(image.start, image.rows, image.columns) for image in request.images]
        self.admissions.append(
            Admission(slot, request.sampling, sequence.prompt_length, sequence.limit, history, images)
        )
        self.page_runs.append(PageRun(slot, 0, list(pages)))
        return seat
