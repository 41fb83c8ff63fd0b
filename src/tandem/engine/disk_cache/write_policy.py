"""Chooses which of a conversation's cached pages and snapshots are worth writing to disk."""

from typing import NamedTuple

from tandem.contracts.step import PAGE_TOKENS
from tandem.engine.disk_cache.index import DiskIndex, EntrySizes
from tandem.engine.disk_cache.names import EntryNames
from tandem.scheduler.cache.prefix_cache import PrefixCache

_SNAPSHOT_OVERHEAD = 8
"""A snapshot is written only if it is at most this many times as large as the pages of the tokens that it adds."""


class Source(NamedTuple):
    """A page or a snapshot on the card, to be written as the entry of that name."""

    entry: str
    is_snapshot: bool
    pool_index: int
    generation: int
    """The page's or snapshot's generation when it was chosen. The generation rises with each new owner."""

    def was_reused(self, cache: PrefixCache) -> bool:
        """Return whether the page or snapshot has had a new owner since, and so no longer holds the entry's state."""
        generations = cache.snapshots.generations if self.is_snapshot else cache.generations
        return generations[self.pool_index] != self.generation


class Selection(NamedTuple):
    """What to write of one conversation."""

    sources: list[Source]
    """In the order of writing. Snapshots come first, because the card evicts them soonest."""
    eviction_order: list[str]
    """The conversation's entries, including those already on disk. Each comes before the entries that it needs."""


class WritePolicy:
    """The rules that limit writes to what a later request is likely to read. They reduce the wear on the disk."""

    def __init__(self, index: DiskIndex, sizes: EntrySizes, needs_snapshots: bool) -> None:
        snapshot_tokens = sizes.snapshot.nbytes * PAGE_TOKENS // sizes.page.nbytes
        self.min_new_tokens = min(max(snapshot_tokens // _SNAPSHOT_OVERHEAD, 16), 512)
        """The fewest tokens that a snapshot must add to what the disk already has."""
        self._index = index
        self._sizes = sizes
        self._needs_snapshots = needs_snapshots

    def select(self, names: EntryNames, cache: PrefixCache) -> Selection:
        """Choose the entries to write for a conversation, from what the prefix cache holds of it now."""
        snapshots: dict[str, Source] = {}
        pages: dict[str, Source | None] = {}  # None: the page is in host memory, and on disk already.
        for end in self._prefix_lengths(names, cache):
            hit = cache.lookup(names.salt, names.keys, end)
            snapshot = cache.snapshots.kept[hit.snapshots_on_path[-1]] if hit.snapshots_on_path else None
            nodes = dict(zip(names.pages(hit.length), hit.nodes, strict=False))
            nbytes = len(pages.keys() | nodes) * self._sizes.page.nbytes
            if snapshot:
                nbytes += (len(snapshots) + 1) * self._sizes.snapshot.nbytes
            if nbytes > self._index.limit:
                break
            # Ranks write only from the card, and a prefix is useless if one of its entries is missing.
            if snapshot and snapshot.on_host:
                break
            if any(node.on_host and entry not in self._index.entries for entry, node in nodes.items()):
                break
            if snapshot:
                entry, generation = names.snapshot(end), cache.snapshots.generations[snapshot.index]
                snapshots[entry] = Source(entry, is_snapshot=True, pool_index=snapshot.index, generation=generation)
            for entry, node in nodes.items():
                if node.on_host:
                    pages[entry] = None
                else:
                    generation = cache.generations[node.page]
                    pages[entry] = Source(entry, is_snapshot=False, pool_index=node.page, generation=generation)
        sources = [*snapshots.values(), *(source for source in pages.values() if source)]
        return Selection(sources, eviction_order=[*snapshots, *reversed(pages)])

    def _prefix_lengths(self, names: EntryNames, cache: PrefixCache) -> list[int]:
        """Return the lengths of the prefixes to write, in rising order.

        With recurrent state, a prefix must end at a snapshot. The candidates are the first snapshot, where other
        conversations may start, and the last two, where this conversation's next turn will start.
        """
        hit = cache.lookup(names.salt, names.keys, len(names.keys))
        if not self._needs_snapshots:
            end = min(hit.length // PAGE_TOKENS, self._index.limit // self._sizes.page.nbytes) * PAGE_TOKENS
            return [end] if self._new_tokens(names, end) > 0 else []
        candidates = sorted({node.end for node in hit.snapshots_on_path[:1] + hit.snapshots_on_path[-2:]})
        ends = [end for end in candidates if self._new_tokens(names, end) >= self.min_new_tokens]
        if len(ends) > 1 and ends[-1] - ends[-2] < self.min_new_tokens:
            ends.pop()
        return ends

    def _new_tokens(self, names: EntryNames, end: int) -> int:
        """Return how many of the first `end` tokens the disk cannot restore yet."""
        return end - self._index.longest_prefix(names, end, self._needs_snapshots)
