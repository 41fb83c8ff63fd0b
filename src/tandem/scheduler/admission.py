"""Who waits and who runs: admission, growth, preemption and leaving."""

import bisect
import time
from typing import Protocol

from tandem.contracts.step import Admission, Capacity, PageTableUpdate, pages_for
from tandem.scheduler.cache.prefix_cache import MISS, Hit, PendingInsert, PrefixCache
from tandem.scheduler.cache.snapshot_points import choose_snapshot_points, find_prefix_producer
from tandem.scheduler.cache.snapshot_pool import Retention
from tandem.scheduler.sequence import RunningSequence, Sequence

ISOLATE_AT = 4
"""Requests with this crash score run one at a time, so that the next death names one."""
_MIN_UNFINISHED_TOKENS = 256
"""The fewest tokens worth a snapshot when a request leaves early."""


class DiskCache(Protocol):
    """The tier under the prefix cache. Its copies take many steps."""

    @property
    def holds_pages(self) -> bool: ...

    def restore(self, sequence: Sequence, cached: int, limit: int) -> bool:
        """Whether more of the first `limit` tokens than the `cached` ones are on their way. It then sets `changed`."""

    def remember(self, sequence: Sequence) -> None:
        """The sequence has left its slot, and its state in the prefix cache."""

    def forget(self, sequence: Sequence) -> None:
        """The sequence has met non-finite values, which may have come from the disk."""


class RunQueue:
    def __init__(self, capacity: Capacity, caching: bool) -> None:
        self.cache = PrefixCache(capacity)
        self.disk: DiskCache | None = None
        self.waiting: list[Sequence] = []
        self.running: list[RunningSequence] = []
        """Like `waiting`, by priority and then arrival."""
        self.admissions: list[Admission] = []
        self.page_table_updates: list[PageTableUpdate] = []
        self.preemptions = 0
        self.changed = False
        """Something has happened that may let a waiting request in."""
        self._capacity = capacity
        self._caching = caching and (capacity.snapshots > 0 or not capacity.needs_snapshots)
        self._free_slots = list(reversed(range(capacity.max_num_seqs)))
        self._pending_inserts: list[PendingInsert] = []

    @property
    def slots_used(self) -> int:
        return self._capacity.max_num_seqs - len(self._free_slots)

    def enqueue(self, sequence: Sequence) -> None:
        sequence.seq = sequence.waits_for_prefix = None
        bisect.insort(self.waiting, sequence, key=lambda other: other.order)
        self.changed = True

    def withdraw(self, sequence: Sequence) -> None:
        if sequence.seq:
            self.release(sequence.seq)
        else:
            self.waiting.remove(sequence)
            self.changed = True

    def admit(self) -> list[RunningSequence]:
        """Admit waiting requests in order, until one does not fit."""
        if not self.changed:
            return []
        self.changed = False
        seqs = []
        for sequence in list(self.waiting) if self._free_slots else ():
            if self._must_wait(sequence):
                continue
            tail_start = sequence.tail_start(self._capacity.max_query_len)
            hit, seen = MISS, 0
            if may_hit := self._uses_cache(sequence) and not sequence.scores_prompt:
                hit = self.cache.find(sequence, tail_start)
                sequence.waits_for_prefix, seen = find_prefix_producer(sequence, hit, tail_start, self.running)
                if sequence.waits_for_prefix:
                    continue
            pages = pages_for(min(len(sequence.tokens) + self._capacity.depths[-1] + 1, sequence.max_len - 1))
            # A few spare pages for the others to grow into keep the newcomer from being preempted at once.
            if self.cache.cost(hit, pages) + len(self.running) // 8 > self.cache.available:
                if self.running or self._pending_inserts or (self.disk and self.disk.holds_pages):
                    break
                hit = MISS  # The request needs the whole pool, with no page over to copy from.
            elif may_hit and self.disk and self.disk.restore(sequence, hit.length, tail_start):
                continue
            seqs.append(self._start(sequence, hit, seen, tail_start, pages))
            if not self._free_slots:
                break
        return seqs

    def grow(self, seq: RunningSequence, positions: int) -> bool:
        """Give a sequence pages for that many positions, preempting from the back. False: it cannot run this step."""
        missing = pages_for(min(positions, seq.sequence.max_len - 1)) - len(seq.pages)
        if missing <= 0:
            return True
        while self.cache.available < missing:
            victim = self.running[-1]
            # Pending inserts free their pages within a step or two. The last sequence loses nothing by waiting.
            if self._pending_inserts or victim is seq:
                return False
            self.preemptions += 1
            self.release(victim)
            self.enqueue(victim.sequence)
        pages = [self.cache.take() for _ in range(missing)]
        self.page_table_updates.append(PageTableUpdate(seq.slot, len(seq.pages), pages))
        seq.pages += pages
        return True

    def release(self, seq: RunningSequence, answered: bool = False) -> None:
        """Free a slot and its pages, leaving in the cache what may be of use."""
        seq.sequence.seq = None
        self.running.remove(seq)
        seq.pending_snapshots -= seq.snapshot_points.keys()
        if self._uses_cache(seq.sequence) and not seq.non_finite:
            position = seq.num_computed if seq.decoding else seq.num_scheduled
            exact = answered or not seq.decodes_in_flight
            if not self._capacity.needs_snapshots:
                self._save(seq, seq.num_computed, Retention.ANSWER)
            elif answered or (exact and position - seq.start >= _MIN_UNFINISHED_TOKENS):
                self._save(seq, position, Retention.ANSWER)
            if self.disk:
                self.disk.remember(seq.sequence)
        elif seq.non_finite and self.disk:
            self.disk.forget(seq.sequence)
        self.cache.release(seq.pages)
        self._free_slots.append(seq.slot)
        self.changed = True

    def save_at_point(self, seq: RunningSequence) -> None:
        """Call once the plan with a sequence's chunk is made: the save belongs in the plan after it."""
        if seq.num_scheduled in seq.snapshot_points and not self._save(
            seq, seq.num_scheduled, seq.snapshot_points.pop(seq.num_scheduled)
        ):
            seq.pending_snapshots.discard(seq.num_scheduled)
            self.changed = True

    def commit_inserts(self) -> None:
        """Publish the inserts whose steps have come back finite, and drop those of non-finite sequences."""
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

    def _save(self, seq: RunningSequence, length: int, retention: Retention) -> bool:
        insert = self.cache.save(seq, length, retention) if length > seq.start else None
        if insert:
            self._pending_inserts.append(insert)
            self.commit_inserts()
        return insert is not None

    def _uses_cache(self, sequence: Sequence) -> bool:
        return self._caching and not sequence.corrupted

    def _must_wait(self, sequence: Sequence) -> bool:
        if sequence.waits_for_prefix:
            producer, length = sequence.waits_for_prefix
            still_saving = producer.released and any(insert.seq is producer for insert in self._pending_inserts)
            if length in producer.pending_snapshots or still_saving:
                return True
        return sequence.crash_score >= ISOLATE_AT and any(
            seq.sequence.crash_score >= ISOLATE_AT for seq in self.running
        )

    def _start(self, sequence: Sequence, hit: Hit, seen: int, tail_start: int, page_count: int) -> RunningSequence:
        request, slot = sequence.request, self._free_slots.pop()
        self.cache.snapshots.review(hit.snapshots_on_path, request.boundaries, tail_start)
        pages = self.cache.claim(hit, slot)
        pages += [self.cache.take() for _ in range(page_count - len(pages))]
        snapshot_points = {}
        if self._uses_cache(sequence):
            snapshot_points = choose_snapshot_points(sequence, hit, seen, tail_start, self._capacity.needs_snapshots)
        seq = sequence.seq = RunningSequence(sequence, slot, pages, hit.length, tail_start, snapshot_points)
        self.waiting.remove(sequence)
        bisect.insort(self.running, seq, key=lambda other: other.sequence.order)

        if not sequence.scheduled_at:
            sequence.scheduled_at, sequence.cached_tokens = time.perf_counter(), hit.length
            progress = request.progress
            if self._uses_cache(sequence) and seen < tail_start and not self.cache.only_extends(sequence, seen):
                progress.parted_at = None if sequence.scores_prompt else seen
            progress.cached_tokens, progress.scheduled_at = hit.length, sequence.scheduled_at
        elif not sequence.has_output:
            sequence.cached_tokens = min(sequence.cached_tokens, hit.length)
        history = list(sequence.tokens) if request.sampling.penalizes else []
        images = [(image.start, image.rows, image.columns) for image in request.images]
        self.admissions.append(
            Admission(slot, request.sampling, sequence.prompt_length, sequence.max_len, history, images)
        )
        self.page_table_updates.append(PageTableUpdate(slot, 0, list(pages)))
        return seq
