"""Keeps the waiting and the running requests, and gives out slots and pages.

A request is admitted when a slot and pages for its whole prompt are free. It gets more pages as its answer grows. When
none are left, the last running request is preempted: it waits again, and later resumes from its tokens.

Requests are admitted in order, with one exception. When conversations do not all fit, the next turn of a conversation
that is still cached may overtake a request that would evict it (see `conversations.py`).
"""

import bisect
import math
import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from tandem.contracts.step import PAGE_TOKENS, Admission, Capacity, PageTableUpdate, pages_for
from tandem.scheduler.cache.prefix_cache import MISS, Hit, PendingInsert, PrefixCache
from tandem.scheduler.cache.snapshot_points import (
    MIDWAY_RETRY_GAP,
    choose_snapshot_points,
    find_prefix_producer,
    midway_gap,
)
from tandem.scheduler.cache.snapshot_pool import Retention
from tandem.scheduler.conversations import Conversations
from tandem.scheduler.sequence import RunningSequence, Sequence

ISOLATE_AT = 4
"""Requests that reach this crash score run one at a time. If the workers crash again, the cause is then known."""
_MIN_UNFINISHED_TOKENS = 256
"""The fewest computed tokens for which a request that leaves early gets a snapshot."""
_MAX_OVERTAKEN = 5
"""How many requests may overtake the first waiting request. So about one turn in six evicts another conversation."""
_RUNNING_PER_SPARE_PAGE = 8
"""Admission leaves one free page for this many running requests, so that the new request is not preempted at once."""


class DiskCache(Protocol):
    """The tier under the prefix cache, as the run queue uses it. Its copies take many steps."""

    @property
    def holds_pages(self) -> bool:
        """Return whether a load is under way. Its pages become available to requests when it ends."""

    def restore(self, sequence: Sequence, cached: int, limit: int) -> bool:
        """Start loading the sequence's first `limit` tokens, if the disk has more than `cached` of them.

        Returns True if the request must wait for a load. When the load ends, the scheduler is told to retry admission.
        """

    def remember(self, sequence: Sequence) -> None:
        """Note that the sequence has left its slot, and that its state in the prefix cache may be written."""

    def forget(self, sequence: Sequence) -> None:
        """Delete the sequence's entries. The sequence has met non-finite values, which may have come from the disk."""


class _Lookup(NamedTuple):
    """What the prefix cache and the running requests have of a waiting request's prompt."""

    hit: Hit
    matched_len: int
    """How many tokens the prompt shares with any cached or running prompt. It may be more than the hit."""
    tail_start: int


class RunQueue:
    """The requests of one replica, with the slots and the prefix cache that they share."""

    def __init__(self, capacity: Capacity, caching: bool, clock: Callable[[], float] = time.perf_counter) -> None:
        self.cache = PrefixCache(capacity)
        self.conversations = Conversations()
        self.disk: DiskCache | None = None
        self.waiting: list[Sequence] = []
        self.running: list[RunningSequence] = []
        """Both lists are in the order of priority, then arrival."""
        self.admissions: list[Admission] = []
        self.page_table_updates: list[PageTableUpdate] = []
        """Both lists collect changes for the next plan."""
        self.preemptions = 0
        self.changed = False
        """Something has happened that may allow a waiting request to be admitted."""
        self.retry_at = math.inf
        """When a reservation ends for which a request waits."""
        self._clock = clock
        self._capacity = capacity
        self._caching = caching and (capacity.snapshots > 0 or not capacity.needs_snapshots)
        self._free_slots = list(reversed(range(capacity.max_num_seqs)))
        self._pending_inserts: list[PendingInsert] = []
        """State that will enter the cache once the steps that compute it have come back finite."""

    @property
    def slots_used(self) -> int:
        return self._capacity.max_num_seqs - len(self._free_slots)

    def enqueue(self, sequence: Sequence) -> None:
        sequence.waits_for_prefix = None
        bisect.insort(self.waiting, sequence, key=lambda other: other.order)
        self.changed = True

    def withdraw(self, sequence: Sequence) -> None:
        """Remove a sequence, whether it runs or waits."""
        self.conversations.forget(sequence)
        for running in self.running:
            if running.sequence is sequence:
                self.release(running)
                return
        self.waiting.remove(sequence)
        self.changed = True

    def requeue(self, running: RunningSequence) -> None:
        """Take a sequence's slot and pages away, and let the sequence wait again."""
        self.release(running)
        self.enqueue(running.sequence)

    def check_reservations(self) -> None:
        """Have `admit` try again, if a reservation has ended for which a request waits."""
        if self._clock() >= self.retry_at:
            self.retry_at = math.inf
            self.changed = True

    def admit(self) -> list[RunningSequence]:
        """Admit waiting requests in order, until one does not fit. Requests that wait for a prefix are skipped."""
        if not self.changed:
            return []
        self.changed, self.retry_at = False, math.inf
        admitted = []
        blocked: Sequence | None = None  # The first request that does not fit.
        for sequence in list(self.waiting):
            if not self._free_slots:
                break
            if blocked:
                if blocked.times_overtaken >= _MAX_OVERTAKEN or sequence.request.priority > blocked.request.priority:
                    break
                if not self._has_reservation(sequence):
                    continue
            if self._must_wait(sequence):
                continue
            lookup = self._look_up(sequence)
            if sequence.waits_for_prefix:
                continue
            pages = self._pages_to_start(sequence)
            needed = self.cache.cost(lookup.hit, pages) + len(self.running) // _RUNNING_PER_SPARE_PAGE
            spare_pages = self.cache.available - needed
            if (spare_pages < 0 and self._pages_will_be_freed()) or self._would_evict_reserved(sequence, spare_pages):
                blocked = blocked or sequence
                continue
            if spare_pages < 0:
                # The request needs the whole pool, so there is no page left over to copy a partial hit from.
                lookup = lookup._replace(hit=MISS)
            elif self._waits_for_disk(sequence, lookup):
                continue
            admitted.append(self._start(sequence, lookup, pages))
            if blocked:
                blocked.times_overtaken += 1
        return admitted

    def grow(self, running: RunningSequence, positions: int) -> bool:
        """Give a sequence pages for that many positions. Returns False if the sequence must skip this step.

        If too few pages are free, the last running sequences are preempted.
        """
        missing = pages_for(min(positions, running.sequence.max_len - 1)) - len(running.pages)
        if missing <= 0:
            return True
        while self.cache.available < missing:
            last = self.running[-1]
            # Pending inserts free their pages within a step or two. The last sequence loses nothing by waiting.
            if self._pending_inserts or last is running:
                return False
            self.preemptions += 1
            self.requeue(last)
        pages = [self.cache.take() for _ in range(missing)]
        self.page_table_updates.append(PageTableUpdate(running.slot, len(running.pages), pages))
        running.pages += pages
        return True

    def release(self, running: RunningSequence, answered: bool = False) -> None:
        """Free a sequence's slot and pages, and cache its state if a later request could use it."""
        running.released = True
        self.running.remove(running)
        running.pending_snapshots -= running.snapshot_points.keys()
        if running.non_finite:
            if self.disk:
                self.disk.forget(running.sequence)
        elif self._uses_cache(running.sequence):
            self._save_on_release(running, answered)
            if self.disk:
                self.disk.remember(running.sequence)
        available_before = self.cache.available
        self.cache.release(running.pages)
        if answered and self._uses_cache(running.sequence):
            self.conversations.answered(running.sequence, self.cache.available - available_before, self._clock())
        elif answered:
            self.conversations.forget(running.sequence)
        self._free_slots.append(running.slot)
        self.changed = True

    def save_at_point(self, running: RunningSequence) -> None:
        """Save the sequence's state if its last planned chunk ends at a snapshot point.

        Call this after the plan with that chunk is made, because the copy belongs in the next plan.
        """
        position = running.num_scheduled
        if position not in running.snapshot_points:
            return
        if not self._save(running, position, running.snapshot_points.pop(position)):
            running.pending_snapshots.discard(position)
            self.changed = True

    def save_midway(self, running: RunningSequence) -> None:
        """Move a sequence's midway snapshot to its position. Call this after a decode, if the snapshot is due.

        With a decode in flight, the slot's position is unknown. The snapshot then stays due, and the planner waits.
        """
        sequence, position = running.sequence, running.num_computed
        if not self._uses_cache(sequence):
            running.midway_at = None
            return
        if not sequence.echo_matches(len(sequence.tokens)) or not self.cache.available:
            running.midway_at = position + MIDWAY_RETRY_GAP
            return
        if running.decodes_in_flight:
            return
        running.midway_at = position + midway_gap(position - sequence.prompt_length, len(self.running))
        if running.midway:
            self.cache.discard_unused(running.midway)
        insert = self.cache.save(running, position, Retention.ANSWER)
        if insert and insert.snapshot:
            insert.snapshot.midway, running.midway = True, insert.snapshot
            self.cache.publish(sequence, position, insert.pages, insert.snapshot)  # Its step has come back finite.

    def commit_inserts(self) -> None:
        """Publish the pending inserts whose steps have come back finite, and drop those of non-finite sequences."""
        still_pending = []
        for insert in self._pending_inserts:
            if insert.seq.non_finite:
                self.cache.abandon(insert.pages, insert.snapshot)
            elif insert.length <= insert.seq.num_computed:
                self.cache.publish(insert.seq.sequence, insert.length, insert.pages, insert.snapshot)
            else:
                still_pending.append(insert)
                continue
            insert.seq.pending_snapshots.discard(insert.length)
            self.changed = True
        self._pending_inserts = still_pending

    def reset_cache(self) -> None:
        """Empty the prefix cache. The open requests keep their pages, and add nothing more to the cache."""
        for sequence in self.waiting:
            sequence.predates_reset = True
            sequence.waits_for_prefix = None
        for running in self.running:
            running.sequence.predates_reset = True
            running.snapshot_points.clear()
            running.pending_snapshots.clear()
        for insert in self._pending_inserts:
            self.cache.abandon(insert.pages, insert.snapshot)
        self._pending_inserts = []
        self.cache.clear()
        self.changed = True

    def _save_on_release(self, running: RunningSequence, answered: bool) -> None:
        if not self._capacity.needs_snapshots:
            self._save(running, running.num_computed, Retention.ANSWER)
            return
        position = running.num_computed if running.decoding else running.num_scheduled
        # A decode in flight moves the slot's state to a position that the host does not know, unless the answer has
        # ended: the decode then changes nothing.
        worth_saving = not running.decodes_in_flight and position - running.start >= _MIN_UNFINISHED_TOKENS
        if answered and running.midway and running.sequence.echo_matches(position):
            self.cache.discard_unused(running.midway)  # The snapshot at the answer's end will serve the next turn.
        if answered or worth_saving:
            self._save(running, position, Retention.ANSWER)

    def _save(self, running: RunningSequence, length: int, retention: Retention) -> bool:
        """Start caching the sequence's first `length` tokens. Returns False if there is nothing new or no room."""
        if length <= running.start:
            return False
        insert = self.cache.save(running, length, retention)
        if insert is None:
            return False
        self._pending_inserts.append(insert)
        self.commit_inserts()
        return True

    def _uses_cache(self, sequence: Sequence) -> bool:
        return self._caching and not (sequence.corrupted or sequence.predates_reset)

    def _may_hit(self, sequence: Sequence) -> bool:
        """Return whether the sequence may start from cached state. To be scored, a prompt must be computed whole."""
        return self._uses_cache(sequence) and not sequence.scores_prompt

    def _must_wait(self, sequence: Sequence) -> bool:
        """Return whether the sequence waits for another request's prefix, or for its turn to run in isolation."""
        if sequence.waits_for_prefix:
            producer, length = sequence.waits_for_prefix
            still_saving = producer.released and any(insert.seq is producer for insert in self._pending_inserts)
            if length in producer.pending_snapshots or still_saving:
                return True
        if sequence.crash_score < ISOLATE_AT:
            return False
        return any(running.sequence.crash_score >= ISOLATE_AT for running in self.running)

    def _look_up(self, sequence: Sequence) -> _Lookup:
        """Find the sequence's cached prefix. Sets `waits_for_prefix` if a running request will cache a longer one."""
        tail_start = sequence.tail_start(self._capacity.max_query_len)
        if not self._may_hit(sequence):
            return _Lookup(MISS, 0, tail_start)
        hit = self.cache.find(sequence, tail_start)
        self.conversations.looked_up(sequence, hit.length)
        sequence.waits_for_prefix, matched_len = find_prefix_producer(sequence, hit, tail_start, self.running)
        return _Lookup(hit, matched_len, tail_start)

    def _pages_to_start(self, sequence: Sequence) -> int:
        return pages_for(min(len(sequence.tokens) + self._capacity.depths[-1] + 1, sequence.max_len - 1))

    def _has_reservation(self, sequence: Sequence) -> bool:
        """Return whether the request is the next turn of a conversation whose pages are reserved."""
        earlier = self.conversations.earlier_turn(sequence) if self._may_hit(sequence) else None
        return earlier is not None and earlier.reserved_until > self._clock()

    def _would_evict_reserved(self, sequence: Sequence, spare_pages: int) -> bool:
        """Return whether the request must leave the cached pages of other conversations alone for now.

        `spare_pages` is how many available pages admitting the request would leave. Sets `retry_at` if it must wait.
        """
        if sequence.times_overtaken >= _MAX_OVERTAKEN or self._has_reservation(sequence):
            return False
        now = self._clock()
        reserved, until = self.conversations.reservations(sequence.request.priority, now, card_is_idle=not self.running)
        if reserved <= max(spare_pages, 0):
            return False
        room = (self.cache.total + self._capacity.host_pages) * PAGE_TOKENS
        if self._capacity.host_pages and self.conversations.active_tokens(now) <= room:
            return False  # Evicted pages move to the host cache, so nothing would be computed again.
        self.retry_at = until
        return True

    def _pages_will_be_freed(self) -> bool:
        return bool(self.running or self._pending_inserts or (self.disk and self.disk.holds_pages))

    def _waits_for_disk(self, sequence: Sequence, lookup: _Lookup) -> bool:
        if self.disk is None or not self._may_hit(sequence):
            return False
        return self.disk.restore(sequence, lookup.hit.length, lookup.tail_start)

    def _start(self, sequence: Sequence, lookup: _Lookup, page_count: int) -> RunningSequence:
        """Give the sequence a slot and its first pages, and tell the ranks in the next plan."""
        hit, matched_len, tail_start = lookup
        request, slot = sequence.request, self._free_slots.pop()
        self.cache.snapshots.review(hit.snapshots_on_path, request.boundaries, tail_start)
        pages = self.cache.claim(hit, slot)
        pages += [self.cache.take() for _ in range(page_count - len(pages))]
        points = {}
        if self._uses_cache(sequence):
            points = choose_snapshot_points(sequence, hit, matched_len, tail_start, self._capacity.needs_snapshots)
        running = RunningSequence(sequence, slot, pages, hit.length, tail_start, points)
        if request.echo and self._capacity.needs_snapshots:
            running.midway_at = len(sequence.tokens) + midway_gap(0, len(self.running) + 1)
        self.waiting.remove(sequence)
        bisect.insort(self.running, running, key=lambda other: other.sequence.order)
        if self._may_hit(sequence) and not sequence.has_output:
            self.conversations.admitted(sequence, hit.length)
        self._record_hit(sequence, lookup)

        history = list(sequence.tokens) if request.sampling.penalizes else []
        images = [(image.start, image.rows, image.columns) for image in request.images]
        self.admissions.append(
            Admission(
                slot,
                request.sampling,
                sequence.prompt_length,
                sequence.max_len,
                history,
                images,
                request.continued_tokens,
            )
        )
        self.page_table_updates.append(PageTableUpdate(slot, 0, list(pages)))
        return running

    def _record_hit(self, sequence: Sequence, lookup: _Lookup) -> None:
        """Note how much of the prompt was cached, for the reply's usage and for the log."""
        hit, matched_len, tail_start = lookup
        if sequence.scheduled_at:  # The sequence was admitted before.
            if not sequence.has_output:
                sequence.cached_tokens = min(sequence.cached_tokens, hit.length)
            return
        sequence.scheduled_at, sequence.cached_tokens = time.perf_counter(), hit.length
        progress = sequence.request.progress
        if self._may_hit(sequence) and matched_len < tail_start and not self.cache.only_extends(sequence, matched_len):
            progress.diverges_at = matched_len
        progress.cached_tokens, progress.scheduled_at = hit.length, sequence.scheduled_at
