"""Writes conversations to the disk cache, shortly after their requests have left.

Pages are not locked during a write, so no request waits for the disk. If a page is reused before its write ends, we
delete the file, and look again for where the prefix cache now keeps the conversation.
"""

import errno
import logging
import math
import os
import time
from collections import deque
from dataclasses import dataclass

from tandem.contracts.disk_cache import DiskJob
from tandem.engine.disk_cache.index import DiskIndex
from tandem.engine.disk_cache.names import EntryNames
from tandem.engine.disk_cache.write_policy import EntrySizes, Source, WritePolicy
from tandem.scheduler.cache.prefix_cache import PrefixCache

log = logging.getLogger("tandem")

_WRITE_DELAY_SECONDS = 2.0
"""How long after its request has left a conversation is written."""
_PAUSE_SECONDS = 60.0
"""How long nothing is written after a write has failed."""
_MAX_BACKLOG = 256
"""The most conversations that wait to be written. Beyond that, the oldest are not written."""
_MAX_ATTEMPTS = 3
_ENTRIES_PER_WRITE = 64
_DISK_FULL = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))


@dataclass
class _Conversation:
    """A conversation that waits to be written, or is being written."""

    names: EntryNames
    queued_at: float
    attempts: int = 0


class Writer:
    """The conversations that one group of workers has still to write. It makes one `DiskJob` at a time."""

    def __init__(self, index: DiskIndex, cache: PrefixCache, sizes: EntrySizes, needs_snapshots: bool) -> None:
        self.staging = index.open_staging()
        self._index = index
        self._cache = cache
        self._sizes = sizes
        self._policy = WritePolicy(index, sizes, needs_snapshots)
        self._backlog: deque[_Conversation] = deque(maxlen=_MAX_BACKLOG)
        self._paused_until = 0.0
        # The remaining fields describe the conversation that is being written.
        self._current: _Conversation | None = None
        self._unwritten: deque[Source] = deque()
        self._in_job: list[Source] = []
        self._eviction_order: list[str] = []
        self._missed_a_source = False

    @property
    def has_work(self) -> bool:
        return bool(self._current or self._backlog)

    @property
    def deadline(self) -> float:
        """Return when to call `next_job`, if no job is under way.

        The end of a refresh needs no deadline: it is an event.
        """
        if not self._backlog:
            return math.inf
        queued_at = self._backlog[0].queued_at
        if self._index.refreshed_at < queued_at and self._index.refreshing_since < math.inf:
            return math.inf
        if len(self._backlog) == _MAX_BACKLOG:
            return queued_at  # Otherwise a fast stream of requests would push out each conversation before it is due.
        return queued_at + _WRITE_DELAY_SECONDS

    def add(self, names: EntryNames) -> None:
        """Queue a conversation whose state is in the prefix cache."""
        now = time.perf_counter()
        if len(names.keys) >= self._policy.min_new_tokens and now >= self._paused_until:
            self._backlog.append(_Conversation(names, queued_at=now))

    def clear_backlog(self) -> None:
        self._backlog.clear()

    def discard_unverified(self) -> None:
        """Delete all that these workers have written and no canary has verified, including the job under way."""
        self._index.discard_staging(self.staging)
        self.staging = self._index.open_staging()
        self._current = None
        self._unwritten.clear()
        self._in_job = []

    def next_job(self) -> DiskJob | None:
        """Return the next write, or None if none is due. The last job must have finished."""
        while self._current or self._begin_conversation():
            while self._unwritten:
                count = min(len(self._unwritten), _ENTRIES_PER_WRITE)
                if job := self._make_job([self._unwritten.popleft() for _ in range(count)]):
                    return job
            if self._missed_a_source:
                self._retry()
            self._end_conversation()
        return None

    def finish_job(self, failed: dict[str, str]) -> None:
        """Take the end of the last job. `failed` has the entries that any rank could not write, with the reasons."""
        sources, self._in_job = self._in_job, []
        if not sources:
            return  # The job's entries have been discarded.
        for source in sources:
            if source.entry in failed or source.was_reused(self._cache):
                self._index.abandon(self.staging, source.entry)
                self._missed_a_source = True
            else:
                self._index.commit(self.staging, source.entry)
        self._index.touch(self._eviction_order)
        if failed:
            self._on_failure(next(iter(failed.values())), self._sizes.total([*sources, *self._unwritten]))

    def _begin_conversation(self) -> bool:
        """Choose the entries of the next conversation that is due. Returns False if there is none to write now."""
        if time.perf_counter() < self.deadline:
            return False
        if self._index.refreshed_at < self._backlog[0].queued_at:
            self._index.refresh()  # The entries on disk and the free space decide what is written.
            return False
        self._current = self._backlog.popleft()
        self._current.attempts += 1
        self._missed_a_source = False
        sources, self._eviction_order = self._policy.select(self._current.names, self._cache, self.staging)
        missing = [source for source in sources if not self._index.has_or_expects(source.entry)]
        if self._index.daily_limit.allows(self._sizes.total(missing)):  # A part of a prefix would be of no use.
            self._unwritten.extend(sources)
        return True

    def _end_conversation(self) -> None:
        self._current = None
        self._unwritten.clear()
        self._index.record_writes(self.staging)

    def _make_job(self, candidates: list[Source]) -> DiskJob | None:
        """Reserve the candidates that the disk lacks and the prefix cache still holds, and return their job."""
        index = self._index
        missing = [source for source in candidates if not index.has_or_expects(source.entry)]
        sources = [source for source in missing if not source.was_reused(self._cache)]
        if len(sources) < len(missing):
            self._missed_a_source = True
        if not sources:
            return None
        index.touch(self._eviction_order)  # Making room must not evict the earlier entries of this conversation.
        if not index.reserve(self.staging, {source.entry: self._sizes.of(source) for source in sources}):
            self._unwritten.clear()
            return None
        self._in_job = sources

        def pairs(is_snapshot: bool, on_host: bool) -> list[tuple[str, int]]:
            chosen = [one for one in sources if one.is_snapshot == is_snapshot and one.on_host == on_host]
            return [(one.entry, one.pool_index) for one in chosen]

        return DiskJob(
            write=True,
            folder=str(self.staging.path),
            snapshots=pairs(is_snapshot=True, on_host=False),
            pages=pairs(is_snapshot=False, on_host=False),
            host_snapshots=pairs(is_snapshot=True, on_host=True),
            host_pages=pairs(is_snapshot=False, on_host=True),
        )

    def _retry(self) -> bool:
        """Queue the current conversation again. Returns False if it has had all of its attempts."""
        conversation = self._current
        assert conversation is not None
        if conversation.attempts >= _MAX_ATTEMPTS:
            return False
        conversation.queued_at = time.perf_counter()
        self._backlog.append(conversation)
        return True

    def _on_failure(self, reason: str, needed_bytes: int) -> None:
        """Stop writing the current conversation. Try it again later, or pause if it keeps failing."""
        if reason in _DISK_FULL:
            self._index.evict(needed_bytes)  # The free space may look sufficient, for example under a quota.
        if not self._retry():
            log.warning("Not writing to the disk cache for a minute: %s", reason)
            self._paused_until = time.perf_counter() + _PAUSE_SECONDS
            self._backlog.clear()
        self._end_conversation()
