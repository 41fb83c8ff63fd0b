"""Chooses which of a conversation's cached pages and snapshots are worth writing to disk."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from tandem.contracts.deployment import Deployment
from tandem.contracts.disk_cache import CHECKSUM_BYTES, HEADER
from tandem.contracts.pools import Specs
from tandem.contracts.step import PAGE_TOKENS
from tandem.engine.disk_cache.folder import Files, disk_bytes
from tandem.engine.disk_cache.index import DiskIndex, Staging
from tandem.engine.disk_cache.names import EntryNames, pool_layouts
from tandem.scheduler.cache.prefix_cache import PrefixCache

_SNAPSHOT_OVERHEAD = 8
"""A snapshot is written only if it is at most this many times as large as the pages of the tokens that it adds."""


class Source(NamedTuple):
    """A page or a snapshot, on the card or in host memory, to be written as the entry of that name."""

    entry: str
    is_snapshot: bool
    on_host: bool
    pool_index: int
    generation: int
    """The page's or snapshot's generation when it was chosen. The generation rises with each new owner."""

    def was_reused(self, cache: PrefixCache) -> bool:
        """Return whether the page or snapshot has had a new owner since, and so no longer holds the entry's state."""
        pool = cache.snapshots if self.is_snapshot else cache
        return pool.generations[self.on_host, self.pool_index] != self.generation


@dataclass(frozen=True)
class EntrySizes:
    """The files that one replica writes for a page, and for a snapshot."""

    page: Files
    snapshot: Files

    def of(self, source: Source) -> Files:
        return self.snapshot if source.is_snapshot else self.page

    def total(self, sources: Iterable[Source]) -> int:
        """Return the bytes that the sources will take on disk."""
        return sum(self.of(source).nbytes for source in sources)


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

    def select(self, names: EntryNames, cache: PrefixCache, staging: Staging) -> Selection:
        """Choose the entries to write for a conversation, from what the prefix cache holds of it now."""
        snapshots: dict[str, Source] = {}
        pages: dict[str, Source] = {}
        for end in self._prefix_lengths(names, cache, staging):
            hit = cache.lookup(names.salt, names.keys, end)
            snapshot = cache.snapshots.kept[hit.snapshots_on_path[-1]] if hit.snapshots_on_path else None
            nodes = dict(zip(names.pages(hit.length), hit.nodes, strict=False))
            nbytes = len(pages.keys() | nodes) * self._sizes.page.nbytes
            if snapshot:
                nbytes += (len(snapshots) + 1) * self._sizes.snapshot.nbytes
            if nbytes > self._index.space_limit.nbytes:
                break
            if snapshot:
                entry = names.snapshot(end)
                snapshots[entry] = Source(
                    entry,
                    is_snapshot=True,
                    on_host=snapshot.on_host,
                    pool_index=snapshot.index,
                    generation=cache.snapshots.generations[snapshot.on_host, snapshot.index],
                )
            for entry, node in nodes.items():
                generation = cache.generations[node.on_host, node.page]
                pages[entry] = Source(
                    entry, is_snapshot=False, on_host=node.on_host, pool_index=node.page, generation=generation
                )
        return Selection([*snapshots.values(), *pages.values()], eviction_order=[*snapshots, *reversed(pages)])

    def _prefix_lengths(self, names: EntryNames, cache: PrefixCache, staging: Staging) -> list[int]:
        """Return the lengths of the prefixes to write, in rising order.

        With recurrent state, a prefix must end at a snapshot. The candidates are the first snapshot, where other
        conversations may start, and the last two, where this conversation's next turn will start.
        """

        def new_tokens(end: int) -> int:
            return end - self._index.longest_prefix(names, end, self._needs_snapshots, staging)

        hit = cache.lookup(names.salt, names.keys, len(names.keys))
        if not self._needs_snapshots:
            pages = min(hit.length // PAGE_TOKENS, self._index.space_limit.nbytes // self._sizes.page.nbytes)
            end = pages * PAGE_TOKENS
            return [end] if new_tokens(end) > 0 else []
        nodes = [node for node in hit.snapshots_on_path if not cache.snapshots.kept[node].midway]
        candidates = sorted({node.end for node in nodes[:1] + nodes[-2:]})
        ends = [end for end in candidates if new_tokens(end) >= self.min_new_tokens]
        if len(ends) > 1 and ends[-1] - ends[-2] < self.min_new_tokens:
            ends.pop()
        return ends


def entry_sizes(deployment: Deployment) -> EntrySizes:
    layouts = pool_layouts(deployment)
    return EntrySizes(
        page=_files([layout.page() for layout in layouts]), snapshot=_files([layout.snapshot() for layout in layouts])
    )


def _files(specs_by_rank: list[Specs]) -> Files:
    sizes = [len(HEADER) + sum(spec.nbytes for spec in specs.values()) + CHECKSUM_BYTES for specs in specs_by_rank]
    return Files(nbytes=sum(map(disk_bytes, sizes)), ranks=tuple(range(len(sizes))))
