"""Moves one replica's cached prefixes between the cards and the disk.

The front end decides what to move, and sends the ranks a `DiskJob`. At most one read and one write are under way.

Reading: admission calls `restore` for a waiting request. The prefix is loaded into the prefix cache, where a later
admission finds it like any other hit.

Writing: a conversation is written shortly after its request has left. Pages are not locked during a write, so no
request waits for the disk. If a page is reused before its write ends, we delete the temporary file. A written entry is
unverified until the canary next passes. If the workers turn out to compute wrongly, unverified entries are deleted.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from tandem.contracts.deployment import Deployment
from tandem.contracts.disk_cache import DiskJob, DiskResult
from tandem.contracts.messages import Ready
from tandem.contracts.step import PAGE_TOKENS, pages_for
from tandem.engine.disk_cache.index import DiskIndex, entry_sizes
from tandem.engine.disk_cache.names import EntryNames, model_digest
from tandem.engine.disk_cache.read_policy import ReadPolicy
from tandem.engine.disk_cache.write_policy import Source, WritePolicy
from tandem.scheduler.cache.snapshot_pool import Retention
from tandem.scheduler.scheduler import Scheduler
from tandem.scheduler.sequence import Sequence

log = logging.getLogger("tandem")

_MIN_RESTORED_TOKENS = 16
"""A read must add this many tokens to what the prefix cache has."""
_WRITE_DELAY_SECONDS = 2.0
"""How long after its request has left a conversation is written."""
_PAUSE_SECONDS = 60.0
"""How long nothing is written after a write has failed."""
_MAX_BACKLOG = 256
"""The most conversations that wait to be written. Beyond that, the oldest are not written."""
_ENTRIES_PER_WRITE = 64

OnDone = Callable[[dict[str, str]], None]
"""Takes the entries of a job that failed on any rank, each with the reason."""


@dataclass
class _PendingJob:
    """A read or a write that not every rank has answered yet."""

    job: DiskJob
    on_done: OnDone
    index_flushed: Future[None]
    """Done when earlier renames and deletions have reached the folder. The job must not be sent before."""
    deadline: float
    sent: bool = False
    timed_out: bool = False
    """The disk seems to hang, so nothing waits for this job any longer. The job may still finish."""
    results: list[DiskResult] = field(default_factory=list)


class DiskTier:
    """One replica's disk cache: the tier under its prefix cache. All replicas share one `DiskIndex`.

    The tier lives longer than the workers. Reads and writes work only between `attach` and the next fault or sleep.
    """

    def __init__(
        self, index: DiskIndex, deployment: Deployment, replica: int, timeout: float, wake_engine: Callable[[], None]
    ) -> None:
        self.index = index
        self.read_policy = ReadPolicy()
        self.restored_tokens = 0
        self.bad_entries = 0
        self._deployment = deployment
        self._replica = replica
        self._timeout = timeout
        self._wake_engine = wake_engine
        self._needs_snapshots = deployment.capacity.needs_snapshots
        self._sizes = entry_sizes(deployment)
        self._write_policy = WritePolicy(index, self._sizes, self._needs_snapshots)
        self._read: _PendingJob | None = None
        self._write: _PendingJob | None = None

    def attach(self, ready_messages: list[Ready], scheduler: Scheduler) -> None:
        """Begin to work with new workers, and with the empty prefix cache that the scheduler has made for them."""
        if self._write:  # The old workers have exited by now, so nothing still writes these temporary files.
            for entry, _ in self._write.job.snapshots + self._write.job.pages:
                self.index.abandon(entry)
        self._read = self._write = None
        self._model_digest = model_digest(self._deployment, ready_messages)
        self._scheduler = scheduler
        self._cache = scheduler.queue.cache
        self._names_of_waiting: WeakKeyDictionary[Sequence, EntryNames] = WeakKeyDictionary()
        # A sequence gets one restore. Otherwise a pool that keeps evicting the prefix would make it wait for ever.
        self._restore_decided: WeakSet[Sequence] = WeakSet()
        # The conversations to write, each with the time at which it is due.
        self._backlog: deque[tuple[float, EntryNames]] = deque(maxlen=_MAX_BACKLOG)
        # These two describe the conversation that is being written.
        self._unwritten: deque[Source] = deque()
        self._eviction_order: list[str] = []
        self._paused_until = 0.0
        scheduler.attach_disk(self)

    # What the scheduler calls

    @property
    def holds_pages(self) -> bool:
        """Whether a read holds pages that it will later give to the prefix cache."""
        return self._read is not None

    def restore(self, sequence: Sequence, cached: int, limit: int) -> bool:
        """Start loading up to `limit` tokens of a request's prefix, if the disk has more than `cached` tokens of it.

        Returns True if the request must wait for a load. When a load ends, the scheduler tries admission again.
        """
        if sequence in self._restore_decided or limit - cached < _MIN_RESTORED_TOKENS:
            return False
        if self._read and self._read.timed_out:
            return False
        if sequence not in self._names_of_waiting:
            self._names_of_waiting[sequence] = self._names(sequence)
        names = self._names_of_waiting[sequence]
        resident = self._cache.pages_on_card(sequence, limit)
        length = self.index.longest_prefix(names, limit, self._needs_snapshots, resident_pages=len(resident))
        if length - cached < _MIN_RESTORED_TOKENS:
            return False
        if self._read:
            return True
        return self._start_read(sequence, names, cached, length, resident[: length // PAGE_TOKENS])

    def remember(self, sequence: Sequence) -> None:
        """Queue a conversation for writing. Its request has left its slot, and its state is in the prefix cache."""
        now = time.perf_counter()
        if len(sequence.keys) >= self._write_policy.min_new_tokens and now >= self._paused_until:
            self._backlog.append((now + _WRITE_DELAY_SECONDS, self._names(sequence)))

    def forget(self, sequence: Sequence) -> None:
        """Delete every entry that a sequence may have read, because the sequence produced NaN or infinity."""
        length, names = len(sequence.keys), self._names(sequence)
        entries = []
        for end in self.index.snapshot_ends:
            if end <= length:
                entries += [names.snapshot(end), names.page(end)]
        entries += names.pages(length - length % PAGE_TOKENS)
        for entry in entries:
            self.index.remove(entry)

    # What the core calls

    @property
    def deadline(self) -> float:
        """The time at which a job times out, or the next conversation is due to be written."""
        timeouts = [pending.deadline for pending in self._pending_jobs if not pending.timed_out]
        return min([self._next_write_at, *timeouts])

    @property
    def writing(self) -> bool:
        """Whether there are writes to wait for. Writes behind a job that timed out do not count."""
        if self._write:
            return not self._write.timed_out
        return bool(self._backlog or self._unwritten)

    @property
    def has_unverified(self) -> bool:
        """Whether the disk holds entries that this replica wrote after its canary last passed."""
        return bool(self.index.unverified[self._replica])

    def mark_verified(self) -> None:
        """Trust the entries that this replica has written so far. Call this when its canary passes."""
        self.index.unverified[self._replica].clear()

    def drop_unverified(self) -> None:
        """Delete this replica's unverified entries. Call this when its workers have computed wrongly."""
        for entry in list(self.index.unverified[self._replica]):
            self.index.remove(entry)

    def check_timeouts(self) -> None:
        """Stop waiting for jobs that take too long. Call this before planning, so that the plan admits who waited."""
        for pending in self._pending_jobs:
            if not pending.timed_out and time.perf_counter() >= pending.deadline:
                log.warning("The disk cache has not answered within --step-timeout. Requests no longer wait for it.")
                pending.timed_out = True
                self._scheduler.retry_admission()

    def advance(self, send: Callable[[DiskJob], None]) -> None:
        """Start the next write if one is due, and send the jobs that are ready. Call this after planning."""
        if not self._unwritten and time.perf_counter() >= self._next_write_at:
            _, names = self._backlog.popleft()
            sources, self._eviction_order = self._write_policy.select(names, self._cache)
            self._unwritten.extend(sources)
        while self._unwritten and not self._write:
            count = min(len(self._unwritten), _ENTRIES_PER_WRITE)
            self._start_write([self._unwritten.popleft() for _ in range(count)])
        if self._cache.cache_copies:
            return  # A job may depend on one of these copies, so the plan with the copies must reach the ranks first.
        for pending in self._pending_jobs:
            if not pending.sent and pending.index_flushed.done():
                pending.sent = True
                send(pending.job)

    def on_result(self, result: DiskResult) -> None:
        """Take one rank's answer to a job, and finish the job if every rank has answered."""
        pending = self._write if result.write else self._read
        assert pending is not None
        pending.results.append(result)
        if len(pending.results) < len(self._deployment.placements):
            return
        if result.write:
            self._write = None
        else:
            self._read = None
        pending.on_done({entry: reason for one in pending.results for entry, reason in one.failed.items()})

    # Jobs

    @property
    def _pending_jobs(self) -> list[_PendingJob]:
        return [pending for pending in (self._read, self._write) if pending]

    @property
    def _next_write_at(self) -> float:
        if self._write or not self._backlog:
            return math.inf
        due_at, _ = self._backlog[0]
        return due_at

    def _names(self, sequence: Sequence) -> EntryNames:
        return EntryNames(self._model_digest, sequence.request.cache_salt, sequence.keys)

    def _new_job(
        self, *, write: bool, snapshots: list[tuple[str, int]], pages: list[tuple[str, int]], on_done: OnDone
    ) -> _PendingJob:
        flushed = self.index.flush()
        flushed.add_done_callback(lambda _: self._wake_engine())
        job = DiskJob(write, str(self.index.folder), snapshots, pages)
        return _PendingJob(job, on_done, flushed, deadline=time.perf_counter() + self._timeout)

    def _start_read(self, sequence: Sequence, names: EntryNames, cached: int, length: int, resident: list[int]) -> bool:
        """Start loading a prefix of `length` tokens, whose first pages are the `resident` pages on the card.

        Returns False if computing the prefix is faster, or if the pools have no room for it.
        """
        cache = self._cache
        nbytes = (pages_for(length) - len(resident)) * self._sizes.page.nbytes
        if self._needs_snapshots:
            nbytes += self._sizes.snapshot.nbytes
        if not self.read_policy.should_read(nbytes, cached, length):
            self._restore_decided.add(sequence)
            return False

        snapshot = None
        if self._needs_snapshots:
            snapshot = cache.snapshots.reserve(Retention.LATEST)
            if snapshot is None:
                return False
        pages = cache.hold_and_extend(resident, pages_for(length))
        if pages is None:
            if snapshot:
                cache.snapshots.free(snapshot)
            return False

        page_entries = names.pages(length)
        pages_to_read = list(zip(page_entries, pages, strict=True))[len(resident) :]
        snapshots_to_read = [(names.snapshot(length), snapshot.index)] if snapshot else []
        self.index.touch([*(entry for entry, _ in snapshots_to_read), *reversed(page_entries)])
        began = time.perf_counter()

        def finish(failed: dict[str, str]) -> None:
            self._scheduler.retry_admission()
            if failed:
                cache.abandon(pages, snapshot)
                self._drop_unreadable(failed)
                return
            cache.publish(sequence, length, pages, snapshot)
            self._restore_decided.add(sequence)
            self.restored_tokens += length - cached
            self.read_policy.observe_read(len(pages_to_read), nbytes, time.perf_counter() - began)

        self._read = self._new_job(write=False, snapshots=snapshots_to_read, pages=pages_to_read, on_done=finish)
        return True

    def _drop_unreadable(self, failed: dict[str, str]) -> None:
        log.warning("Dropping %d entries of the disk cache: %s", len(failed), next(iter(failed.values())))
        self.bad_entries += len(failed)
        for entry in failed:
            self.index.remove(entry)

    def _start_write(self, candidates: list[Source]) -> None:
        """Start writing the candidates that the disk lacks and the card still holds, if the disk has room for them."""
        index, sizes = self.index, self._sizes
        sources = [one for one in candidates if not index.has_or_expects(one.entry) and not one.was_reused(self._cache)]
        if not sources:
            return
        index.touch(self._eviction_order)  # Making room must not evict the earlier entries of this conversation.
        if not index.reserve({one.entry: sizes.snapshot if one.is_snapshot else sizes.page for one in sources}):
            return
        self._write = self._new_job(
            write=True,
            snapshots=[(one.entry, one.pool_index) for one in sources if one.is_snapshot],
            pages=[(one.entry, one.pool_index) for one in sources if not one.is_snapshot],
            on_done=partial(self._finish_write, sources),
        )

    def _finish_write(self, sources: list[Source], failed: dict[str, str]) -> None:
        for source in sources:
            if source.entry in failed or source.was_reused(self._cache):
                self.index.abandon(source.entry)
            else:
                self.index.commit(source.entry, self._replica)
        self.index.touch(self._eviction_order)
        if failed:
            log.warning("Not writing to the disk cache for a minute: %s", next(iter(failed.values())))
            self._paused_until = time.perf_counter() + _PAUSE_SECONDS
            self._backlog.clear()
            self._unwritten.clear()


def disk_status(tiers: list[DiskTier], writing: bool) -> dict[str, Any] | None:
    """Return the `disk_cache` part of `/status`, summed over the replicas, or None if there is no disk cache."""
    if not tiers:
        return None
    index = tiers[0].index
    return {
        "bytes": index.nbytes,
        "limit_bytes": index.limit,
        "entries": len(index.entries),
        "writing": writing,
        "restored_tokens": sum(tier.restored_tokens for tier in tiers),
        "bad_entries": sum(tier.bad_entries for tier in tiers),
    }
