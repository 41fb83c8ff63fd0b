"""One replica's use of the disk cache, as its core and its run queue see it."""

import logging
from collections.abc import Callable
from typing import Any

from tandem.contracts.deployment import Deployment
from tandem.contracts.disk_cache import DiskJob, DiskResult
from tandem.contracts.messages import Ready
from tandem.contracts.step import PAGE_TOKENS, Chunk
from tandem.engine.disk_cache.index import DiskIndex
from tandem.engine.disk_cache.reader import DiskReader, ReadRecord, prefill_work
from tandem.engine.disk_cache.store import DiskStore
from tandem.engine.disk_cache.writer import DiskWriter
from tandem.scheduler.admission import RunQueue
from tandem.scheduler.sequence import Sequence

log = logging.getLogger("tandem")


class DiskTier:
    """It outlasts the workers. Most of it works only between `attach` and the next fault."""

    def __init__(self, index: DiskIndex, deployment: Deployment, timeout: float, wake: Callable[[], None]) -> None:
        """`wake` has the engine take a turn."""
        self.index = index
        self.reads = ReadRecord()
        self.unproved: set[str] = set()
        """Entries written since the canary last passed."""
        self._store = DiskStore(index, deployment, timeout, wake)

    def attach(self, readies: list[Ready], queue: RunQueue) -> None:
        """New workers are ready, and the old ones have ended."""
        self._store.reset(readies)
        self._queue, queue.disk = queue, self
        self._reader = DiskReader(self._store, queue, self.reads)
        self._writer = DiskWriter(self._store, queue.cache, self.unproved)

    def distrust(self) -> None:
        """The workers have computed wrongly, and what they wrote must not outlive them."""
        while self.unproved:
            self.index.remove(self.unproved.pop())

    @property
    def deadline(self) -> float:
        return min(self._store.deadline, self._writer.deadline)

    @property
    def writing(self) -> bool:
        return self._writer.busy

    @property
    def holds_pages(self) -> bool:
        return self._store.reading is not None

    def restore(self, sequence: Sequence, cached: int, limit: int) -> bool:
        return self._reader.restore(sequence, cached, limit)

    def remember(self, sequence: Sequence) -> None:
        self._writer.remember(sequence)

    def forget(self, sequence: Sequence) -> None:
        length, names = len(sequence.keys), self._store.names(sequence.request.cache_salt, sequence.keys)
        ends = [end for end in self.index.snapshot_ends if end <= length]
        for entry in [*map(names.snapshot, ends), *map(names.page, ends), *names.pages(length - length % PAGE_TOKENS)]:
            self.index.remove(entry)

    def time_prefill(self, chunks: list[Chunk], seconds: float) -> None:
        work = sum(prefill_work(chunk.start, chunk.start + len(chunk.tokens)) for chunk in chunks)
        if work >= PAGE_TOKENS:
            self.reads.prefill.observe(work, seconds)

    def take(self, result: DiskResult) -> None:
        self._store.take(result)

    def check_deadlines(self) -> None:
        """Call before planning."""
        if self._store.mark_overdue():
            log.warning("The disk cache has not answered within --step-timeout; going on without it meanwhile")
            self._queue.changed = True

    def advance(self, send: Callable[[DiskJob], None]) -> None:
        """Call after planning."""
        self._writer.advance()
        # A job may depend on a copy that the cache has ordered, which must reach the ranks first.
        if not self._queue.cache.cache_copies:
            self._store.send_jobs(send)


def disk_status(tiers: list[DiskTier], writing: bool) -> dict[str, Any] | None:
    if not tiers:
        return None
    index = tiers[0].index
    return {
        "bytes": index.nbytes,
        "limit_bytes": index.limit,
        "entries": len(index.entries),
        "writing": writing,
        "restored_tokens": sum(tier.reads.restored_tokens for tier in tiers),
        "bad_entries": sum(tier.reads.bad_entries for tier in tiers),
    }
