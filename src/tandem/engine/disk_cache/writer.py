"""Writes what the prefix cache holds of each conversation that has gone idle.

Nothing is pinned meanwhile, so no request waits for the disk. A draft is thrown away if its page or snapshot has had
a new owner by the time that it is written.
"""

import logging
import math
import time
from collections import deque
from typing import NamedTuple

from tandem.contracts.step import PAGE_TOKENS
from tandem.engine.disk_cache.names import EntryNames
from tandem.engine.disk_cache.store import DiskStore
from tandem.scheduler.cache.prefix_cache import PrefixCache
from tandem.scheduler.sequence import Sequence

log = logging.getLogger("tandem")

_IDLE_SECONDS = 2.0
_PAUSE_SECONDS = 60.0
"""After a write has failed."""
_BACKLOG = 256
_BATCH_ENTRIES = 64
_SNAPSHOT_OVERHEAD = 8
"""A snapshot is written only for new tokens whose pages take at least this fraction of its size, to spare the disk."""


class Source(NamedTuple):
    entry: str
    is_snapshot: bool
    place: int
    generation: int


class DiskWriter:
    def __init__(self, store: DiskStore, cache: PrefixCache, written: set[str]) -> None:
        """`written` gets each new entry."""
        self._store = store
        self._cache = cache
        self._written = written
        per_snapshot = store.snapshot.nbytes * PAGE_TOKENS // store.page.nbytes
        self._min_gain = min(max(per_snapshot // _SNAPSHOT_OVERHEAD, 16), 512)
        self._idle: deque[tuple[float, EntryNames]] = deque(maxlen=_BACKLOG)
        self._sources: deque[Source] = deque()
        self._chain: list[str] = []
        """The entries of the conversation that is being written, in the order in which they should be evicted."""
        self._paused_until = 0.0

    @property
    def deadline(self) -> float:
        return self._idle[0][0] if self._idle and not self._store.writing else math.inf

    @property
    def busy(self) -> bool:
        pending = self._store.writing
        return not pending.overdue if pending else bool(self._idle or self._sources)

    def remember(self, sequence: Sequence) -> None:
        now = time.perf_counter()
        if len(sequence.keys) >= self._min_gain and now >= self._paused_until:
            self._idle.append((now + _IDLE_SECONDS, self._store.names(sequence.request.cache_salt, sequence.keys)))

    def advance(self) -> None:
        if not self._sources and time.perf_counter() >= self.deadline:
            self._choose(self._idle.popleft()[1])
        while self._sources and not self._store.writing:
            self._write([self._sources.popleft() for _ in range(min(len(self._sources), _BATCH_ENTRIES))])

    def _choose(self, names: EntryNames) -> None:
        store, cache = self._store, self._cache
        snapshots: dict[str, Source] = {}
        pages: dict[str, Source] = {}
        for end in self._worth_writing(names):
            hit = cache.lookup(names.salt, names.keys, end)
            snapshot = cache.snapshots.kept[hit.snapshots_on_path[-1]] if hit.snapshots_on_path else None
            nodes = dict(zip(names.pages(hit.length), hit.nodes, strict=False))
            size = len(pages.keys() | nodes) * store.page.nbytes
            size += (len(snapshots) + 1) * store.snapshot.nbytes if snapshot else 0
            in_host_memory = any(node.on_host and entry not in store.index.entries for entry, node in nodes.items())
            if size > store.index.limit or in_host_memory or (snapshot and snapshot.on_host):
                break
            if snapshot:
                entry = names.snapshot(end)
                snapshots[entry] = Source(entry, True, snapshot.index, cache.snapshots.generations[snapshot.index])
            for entry, node in nodes.items():
                generation = -1 if node.on_host else cache.generations[node.page]
                pages[entry] = Source(entry, False, 0 if node.on_host else node.page, generation)
        self._chain = [*snapshots, *reversed(pages)]
        self._sources.extend([*snapshots.values(), *pages.values()])  # Snapshots leave the card soonest.

    def _worth_writing(self, names: EntryNames) -> list[int]:
        """The first point, where other conversations may start, and the last two, where the next turn will."""
        store, hit = self._store, self._cache.lookup(names.salt, names.keys, len(names.keys))
        if not store.needs_snapshots:
            end = min(hit.length // PAGE_TOKENS, store.index.limit // store.page.nbytes) * PAGE_TOKENS
            return [end] if end > store.longest_prefix(names, end) else []
        ends = sorted({node.end for node in hit.snapshots_on_path[:1] + hit.snapshots_on_path[-2:]})
        chosen = [end for end in ends if end - store.longest_prefix(names, end) >= self._min_gain]
        return chosen[:-1] if len(chosen) > 1 and chosen[-1] - chosen[-2] < self._min_gain else chosen

    def _unchanged(self, source: Source) -> bool:
        generations = self._cache.snapshots.generations if source.is_snapshot else self._cache.generations
        return generations[source.place] == source.generation

    def _write(self, sources: list[Source]) -> None:
        store, index = self._store, self._store.index
        sources = [one for one in sources if one.entry not in index.entries and one.entry not in index.drafts]
        if not (sources := list(filter(self._unchanged, sources))):
            return
        index.touch(self._chain)
        if not index.reserve({one.entry: store.snapshot if one.is_snapshot else store.page for one in sources}):
            return

        def finish(failed: dict[str, str]) -> None:
            for source in sources:
                if source.entry in failed or not self._unchanged(source):
                    index.abandon(source.entry)
                else:
                    index.commit(source.entry)
                    self._written.add(source.entry)
            index.touch(self._chain)
            if failed:
                log.warning("Not writing to the disk cache for a minute: %s", next(iter(failed.values())))
                self._paused_until = time.perf_counter() + _PAUSE_SECONDS
                self._idle.clear()
                self._sources.clear()

        snapshots = [(one.entry, one.place) for one in sources if one.is_snapshot]
        store.start(True, snapshots, [(one.entry, one.place) for one in sources if not one.is_snapshot], finish)
