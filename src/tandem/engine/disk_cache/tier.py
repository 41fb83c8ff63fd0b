"""Moves one replica's cached prefixes between the cards and the disk.

The front end decides what to move, and sends the ranks a `DiskJob`. At most one read and one write are under way.

Reading: admission calls `restore` for a waiting request. The prefix is loaded into the prefix cache, where a later
admission finds it like any other hit.

Writing: `writer.py` writes a conversation after its request has left. The entries become durable when the same workers
pass a canary that began after the write. If the workers end before that, for any reason, the entries are deleted.
"""

import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from tandem.contracts.deployment import Deployment
from tandem.contracts.disk_cache import DiskJob, DiskResult
from tandem.contracts.messages import Ready
from tandem.contracts.step import PAGE_TOKENS, pages_for
from tandem.engine.disk_cache.index import DiskIndex
from tandem.engine.disk_cache.names import EntryNames, model_digest
from tandem.engine.disk_cache.read_policy import ReadPolicy
from tandem.engine.disk_cache.write_policy import entry_sizes
from tandem.engine.disk_cache.writer import Writer
from tandem.scheduler.cache.snapshot_pool import Retention
from tandem.scheduler.scheduler import Scheduler
from tandem.scheduler.sequence import Sequence

log = logging.getLogger("tandem")

_MIN_RESTORED_TOKENS = 16
"""A read must add this many tokens to what the prefix cache has."""
_VERIFY_WITHIN_SECONDS = 60.0
"""The longest that a written entry waits for a canary, even if the periodic canary is rarer or off."""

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
    cancelled: bool = False
    """The job is a read whose entries have been deleted since. Its pages must not enter the prefix cache."""
    timed_out: bool = False
    """The disk seems to hang, so nothing waits for this job any longer. The job may still finish."""
    results: list[DiskResult] = field(default_factory=list)


class DiskTier:
    """One replica's disk cache: the tier under its prefix cache. All replicas share one `DiskIndex`.

    The tier lives longer than the workers. Reads and writes work only between `attach` and `detach`.
    """

    def __init__(
        self, index: DiskIndex, deployment: Deployment, timeout: float, wake_engine: Callable[[], None]
    ) -> None:
        self.index = index
        self.read_policy = ReadPolicy()
        self.restored_tokens = 0
        self.bad_entries = 0
        self._deployment = deployment
        self._timeout = timeout
        self._wake_engine = wake_engine
        self._needs_snapshots = deployment.capacity.needs_snapshots
        self._sizes = entry_sizes(deployment)
        self._writer: Writer | None = None
        self._read: _PendingJob | None = None
        self._write: _PendingJob | None = None

    def attach(self, ready_messages: list[Ready], scheduler: Scheduler) -> None:
        """Begin to work with new workers, and with the empty prefix cache that the scheduler has made for them."""
        self._model_digest = model_digest(self._deployment, ready_messages)
        self._scheduler = scheduler
        self._cache = scheduler.queue.cache
        self._names_of_waiting: WeakKeyDictionary[Sequence, EntryNames] = WeakKeyDictionary()
        # A sequence gets one restore. Otherwise a pool that keeps evicting the prefix would make it wait for ever.
        self._restore_decided: WeakSet[Sequence] = WeakSet()
        self._writer = Writer(self.index, self._cache, self._sizes, self._needs_snapshots)
        self._verify_at = math.inf
        scheduler.attach_disk(self)

    def detach(self) -> None:
        """Forget the workers and their jobs, and delete the entries that the workers' canary has not verified."""
        if self._writer:
            self.index.discard_staging(self._writer.staging)
        self._writer = self._read = self._write = None

    # What the scheduler calls

    @property
    def holds_pages(self) -> bool:
        """Return whether a read holds pages that it will later give to the prefix cache."""
        return self._read is not None

    def restore(self, sequence: Sequence, cached: int, limit: int) -> bool:
        """Start loading up to `limit` tokens of a request's prefix, if the disk has more than `cached` tokens of it.

        Returns True if the request must wait for a load. When a load ends, the scheduler tries admission again.
        """
        if sequence in self._restore_decided or limit - cached < _MIN_RESTORED_TOKENS:
            return False
        if not self._writer or (self._read and self._read.timed_out):
            return False
        if sequence not in self._names_of_waiting:
            self._names_of_waiting[sequence] = self._names(sequence)
        names = self._names_of_waiting[sequence]
        resident = self._cache.pages_on_card(sequence, limit)
        length = self.index.longest_prefix(
            names, limit, self._needs_snapshots, self._writer.staging, resident_pages=len(resident)
        )
        if length - cached < _MIN_RESTORED_TOKENS:
            return False
        if self._read:
            return True
        resident = resident[: length // PAGE_TOKENS]
        needed = [names.snapshot(length), *names.pages(length)[len(resident) :]]
        if not self._writer.staging.unverified.isdisjoint(needed):
            self._verify_at = 0.0  # Waiting for a canary is much faster than computing the prefix again.
            return True
        return self._start_read(sequence, names, cached, length, resident)

    def remember(self, sequence: Sequence) -> None:
        """Queue a conversation for writing. Its request has left its slot, and its state is in the prefix cache."""
        if self._writer:
            self._writer.add(self._names(sequence))

    def forget(self, sequence: Sequence) -> None:
        """Delete every entry that a sequence may have read, because the sequence produced NaN or infinity.

        The unverified entries are deleted too, because they may have been built on the same state.
        """
        self._discard_unverified()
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
        """Return the time at which a job or a refresh times out, or the next conversation is due to be written."""
        deadlines = [pending.deadline for pending in self._pending_jobs if not pending.timed_out]
        if not self._refresh_timed_out:
            deadlines.append(self.index.refreshing_since + self._timeout)
        if self._writer and not self._write:
            deadlines.append(self._writer.deadline)
        return min(deadlines, default=math.inf)

    @property
    def writing(self) -> bool:
        """Return whether there are writes or renames to wait for.

        Nothing is waited for while the disk seems to hang.
        """
        if self._write:
            return not self._write.timed_out
        if not self._writer or self._refresh_timed_out:
            return False
        return self._writer.has_work or self.index.refreshing_since < math.inf  # A refresh follows every rename.

    @property
    def has_unverified(self) -> bool:
        """Return whether the workers have written entries that wait for a canary."""
        return bool(self._writer and self._writer.staging.unverified)

    @property
    def canary_deadline(self) -> float:
        """Return the latest time at which a canary must start, so that the unverified entries become durable."""
        return self._verify_at if self.has_unverified else math.inf

    def on_canary_started(self) -> None:
        """Note which entries the canary will verify. A worker may fail right after its part of the canary."""
        assert self._writer is not None
        staging = self._writer.staging
        staging.in_check = set(staging.unverified)
        self._verify_at = math.inf

    def on_canary_passed(self, clean: bool) -> None:
        """Make the entries durable that were written before the canary started.

        A pass is not `clean` if one of its runs differed. The workers then go on, but their entries are deleted.
        """
        assert self._writer is not None
        if not clean:
            self._discard_unverified()
            return
        self.index.make_durable(self._writer.staging)
        self._scheduler.retry_admission()

    def reset(self) -> None:
        """Drop the reads, the writes and the unverified entries of the workers, because the user resets the cache."""
        self._discard_unverified()
        if self._writer:
            self._writer.clear_backlog()

    def check_timeouts(self) -> None:
        """Stop waiting for jobs that take too long. Call this before planning, so that the plan admits who waited."""
        for pending in self._pending_jobs:
            if not pending.timed_out and time.perf_counter() >= pending.deadline:
                log.warning("The disk cache has not answered within --step-timeout. Requests no longer wait for it.")
                pending.timed_out = True
                self._scheduler.retry_admission()

    def advance(self, send: Callable[[DiskJob], None]) -> None:
        """Start the next write if one is due, and send the jobs that are ready. Call this after planning."""
        assert self._writer is not None
        if not self._write and (job := self._writer.next_job()):
            self._write = self._pend(job, self._finish_write)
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
    def _refresh_timed_out(self) -> bool:
        return time.perf_counter() >= self.index.refreshing_since + self._timeout

    def _discard_unverified(self) -> None:
        if self._read:
            self._read.cancelled = True
        if self._writer:
            self._writer.discard_unverified()
            self._scheduler.retry_admission()  # A request may be waiting for these entries.

    def _names(self, sequence: Sequence) -> EntryNames:
        return EntryNames(self._model_digest, sequence.request.cache_salt, sequence.keys)

    def _pend(self, job: DiskJob, on_done: OnDone) -> _PendingJob:
        flushed = self.index.flush()
        flushed.add_done_callback(lambda _: self._wake_engine())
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
            if read.cancelled:
                cache.abandon(pages, snapshot)
                return
            if failed:
                cache.abandon(pages, snapshot)
                self._drop_unreadable(failed)
                return
            cache.publish(sequence, length, pages, snapshot)
            self._restore_decided.add(sequence)
            self.restored_tokens += length - cached
            self.read_policy.observe_read(len(pages_to_read), nbytes, time.perf_counter() - began)

        job = DiskJob(write=False, folder=str(self.index.path), snapshots=snapshots_to_read, pages=pages_to_read)
        read = self._read = self._pend(job, finish)
        return True

    def _drop_unreadable(self, failed: dict[str, str]) -> None:
        log.warning("Dropping %d entries of the disk cache: %s", len(failed), next(iter(failed.values())))
        self.bad_entries += len(failed)
        for entry in failed:
            self.index.remove(entry)

    def _finish_write(self, failed: dict[str, str]) -> None:
        assert self._writer is not None
        self._writer.finish_job(failed)
        self._verify_at = min(self._verify_at, time.perf_counter() + _VERIFY_WITHIN_SECONDS)


def disk_status(tiers: list[DiskTier], writing: bool) -> dict[str, Any] | None:
    """Return the `disk_cache` part of `/status`, summed over the replicas, or None if there is no disk cache."""
    if not tiers:
        return None
    index = tiers[0].index
    return {
        "bytes": index.nbytes,
        "limit_bytes": index.space_limit.nbytes,
        "entries": len(index.entries),
        "unverified_entries": len(index.unverified),
        "written_bytes": index.daily_limit.written_since_start,
        "written_bytes_today": index.daily_limit.written_today,
        "daily_limit_bytes": index.daily_limit.nbytes,
        "writing": writing,
        "restored_tokens": sum(tier.restored_tokens for tier in tiers),
        "bad_entries": sum(tier.bad_entries for tier in tiers),
    }
