"""Brings a waiting request's prefix from the disk into the prefix cache, where its admission then finds it."""

import itertools
import logging
import time
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, WeakSet

from tandem.contracts.step import PAGE_TOKENS, pages_for
from tandem.engine.disk_cache.names import EntryNames
from tandem.engine.disk_cache.store import DiskStore
from tandem.scheduler.admission import RunQueue
from tandem.scheduler.cache.snapshot_pool import Retention
from tandem.scheduler.prefill import ATTENTION_PARITY
from tandem.scheduler.sequence import Sequence

log = logging.getLogger("tandem")

_MIN_GAIN_TOKENS = 16
_MIN_TIMED_PAGES = 16
"""A shorter read says more about latency than about the disk's speed."""
_DECAY = 0.9


@dataclass
class Speed:
    """Recent work counts most, and large pieces of it more than small ones."""

    amount: float = 0.0
    seconds: float = 0.0

    def observe(self, amount: float, seconds: float) -> None:
        self.amount, self.seconds = self.amount * _DECAY + amount, self.seconds * _DECAY + seconds


@dataclass
class ReadRecord:
    """Outlasts the workers."""

    reading: Speed = field(default_factory=Speed)
    prefill: Speed = field(default_factory=Speed)
    restored_tokens: int = 0
    bad_entries: int = 0

    def reading_pays(self, nbytes: int, start: int, end: int) -> bool:
        """Until both speeds are known it is taken to, since only reading can measure the disk."""
        reading, prefill = self.reading, self.prefill
        if not (reading.amount and prefill.amount):
            return True
        if nbytes * reading.seconds / reading.amount < prefill_work(start, end) * prefill.seconds / prefill.amount:
            return True
        reading.seconds *= _DECAY  # so that one slow spell does not end reading for good
        return False


def prefill_work(start: int, end: int) -> float:
    """In tokens without context."""
    return (end - start) * (1 + (start + end) / 2 / ATTENTION_PARITY)


class DiskReader:
    def __init__(self, store: DiskStore, queue: RunQueue, record: ReadRecord) -> None:
        self._store = store
        self._queue = queue
        self._record = record
        self._names: WeakKeyDictionary[Sequence, EntryNames] = WeakKeyDictionary()
        self._served: WeakSet[Sequence] = WeakSet()
        """Each gets one restore, or a pool that evicts it again would keep the request waiting for ever."""

    def restore(self, sequence: Sequence, cached: int, limit: int) -> bool:
        """Whether the sequence should wait for more of its first `limit` tokens than the `cached` ones."""
        store, cache, pending = self._store, self._queue.cache, self._store.reading
        if sequence in self._served or (pending and pending.overdue) or limit - cached < _MIN_GAIN_TOKENS:
            return False
        if sequence not in self._names:
            self._names[sequence] = store.names(sequence.request.cache_salt, sequence.keys)
        names = self._names[sequence]
        in_hand = cache.pages_on_card(sequence, limit)
        length = store.longest_prefix(names, limit, len(in_hand))
        if length - cached < _MIN_GAIN_TOKENS:
            return False
        if pending:
            return True
        in_hand = in_hand[: length // PAGE_TOKENS]
        nbytes = (pages_for(length) - len(in_hand)) * store.page.nbytes + store.needs_snapshots * store.snapshot.nbytes
        if not self._record.reading_pays(nbytes, cached, length):
            self._served.add(sequence)
            return False
        snapshot = cache.snapshots.reserve(Retention.LATEST) if store.needs_snapshots else None
        if store.needs_snapshots and not snapshot:
            return False
        if (pages := cache.hold_and_extend(in_hand, pages_for(length))) is None:
            if snapshot:
                cache.snapshots.free(snapshot)
            return False
        entries, began = names.pages(length), time.perf_counter()
        snapshots = [(names.snapshot(length), snapshot.index)] if snapshot else []
        missing = list(itertools.islice(zip(entries, pages, strict=True), len(in_hand), None))
        store.index.touch([*dict(snapshots), *reversed(entries)])

        def finish(failed: dict[str, str]) -> None:
            self._queue.changed = True
            if failed:
                cache.abandon(pages, snapshot)
                self._discard(failed)
                return
            cache.publish(sequence, length, pages, snapshot)
            self._served.add(sequence)
            self._record.restored_tokens += length - cached
            if len(missing) >= _MIN_TIMED_PAGES:
                self._record.reading.observe(nbytes, time.perf_counter() - began)

        store.start(False, snapshots, missing, finish)
        return True

    def _discard(self, failed: dict[str, str]) -> None:
        log.warning("Dropping %d entries of the disk cache: %s", len(failed), next(iter(failed.values())))
        self._record.bad_entries += len(failed)
        for entry in failed:
            self._store.index.remove(entry)
