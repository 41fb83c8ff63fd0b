"""The pool of KV pages, and the prefix cache that lives in whatever running requests leave of it."""

import itertools
from array import array
from collections import OrderedDict
from dataclasses import dataclass

from tandem.contracts.step import PAGE_TOKENS, CacheCopy, Capacity, CopyKind, pages_for
from tandem.scheduler.cache.radix_tree import Node, PrefixTree
from tandem.scheduler.cache.snapshot_pool import Retention, Snapshot, SnapshotPool
from tandem.scheduler.sequence import RunningSequence, Sequence


@dataclass(frozen=True)
class Hit:
    length: int
    nodes: list[Node]
    """The pages that hold those tokens."""
    snapshots_on_path: list[Node]
    """Every node with a snapshot on the way, in order."""
    matched_len: int
    """How far the prompt follows an earlier one, which may be further than any snapshot."""


MISS = Hit(0, [], [], 0)


@dataclass(frozen=True)
class PendingInsert:
    """State that is saved, and held back from the cache until the step that made it is known to be finite."""

    seq: RunningSequence
    length: int
    pages: list[int]
    snapshot: Snapshot | None


class PrefixCache:
    def __init__(self, capacity: Capacity) -> None:
        self.total = capacity.pages - 1  # The last is the canary's.
        self.cache_copies: list[CacheCopy] = []
        """For the next plan."""
        self.snapshots = SnapshotPool(capacity, self.cache_copies, self._snapshot_lost)
        self.generations = [0] * self.total
        """How many owners each page has had."""
        self._needs_snapshots = capacity.needs_snapshots
        self._tree = PrefixTree()
        self._holders = [0] * self.total
        self._nodes: dict[int, Node] = {}
        self._free = list(reversed(range(self.total)))
        self._free_on_host = list(range(capacity.host_pages))
        # Both are in order of eviction: least recently used first, and a page before its parent.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._on_host: OrderedDict[Node, None] = OrderedDict()

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def cached(self) -> int:
        return len(self._idle)

    def take(self) -> int:
        """One of the `available` pages."""
        if not self._free:
            self._evict(self._nodes[next(iter(self._idle))])
        page = self._free.pop()
        self._holders[page] = 1
        self.generations[page] += 1
        return page

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._nodes:
                self._idle[page] = None
            else:
                self._free.append(page)

    def find(self, sequence: Sequence, limit: int) -> Hit:
        return self.lookup(sequence.request.cache_salt, sequence.keys, limit)

    def lookup(self, salt: str, keys: "array[int]", limit: int) -> Hit:
        match = self._tree.match(salt, keys, limit)
        if not self._needs_snapshots:
            return Hit(match.length, match.path[1:] + ([match.nearest] if match.nearest else []), [], match.length)
        passed = sorted(filter(match.passes_through, self.snapshots.kept), key=lambda node: node.end)
        if not passed or not self.snapshots.has_room:
            return Hit(0, [], [], match.length)
        last = passed[-1]
        return Hit(last.end, [*match.path[1 : pages_for(last.end)], last], passed, match.length)

    def pages_on_card(self, sequence: Sequence, limit: int) -> list[int]:
        """The leading whole pages of its first `limit` tokens, whether or not a snapshot follows them."""
        path = self._tree.match(sequence.request.cache_salt, sequence.keys, limit).path[1:]
        return [node.page for node in itertools.takewhile(lambda node: not node.on_host, path)]

    def hold_and_extend(self, pages: list[int], count: int) -> list[int] | None:
        """Those pages and new ones, `count` in all, to be published or abandoned. None: there is no room."""
        if sum(not self._holders[page] for page in pages) + count - len(pages) > self.available:
            return None
        for page in pages:
            self._hold(page)
        return pages + [self.take() for _ in range(count - len(pages))]

    def only_extends(self, sequence: Sequence, seen: int) -> bool:
        """The prompt goes on where an earlier one ended, and contradicts none."""
        return self._tree.ends_at(sequence.request.cache_salt, sequence.keys, seen)

    def cost(self, hit: Hit, pages: int) -> int:
        """How many available pages it takes to claim the hit and then grow to `pages` pages."""
        unheld = sum(node.on_host or not self._holders[node.page] for node in hit.nodes)
        return unheld + pages - hit.length // PAGE_TOKENS

    def claim(self, hit: Hit, slot: int) -> list[int]:
        """Put the hit's state in a slot. Returns its pages, of which the last is a private copy unless it is full."""
        for node in hit.nodes:  # Out of eviction's reach before any page is taken.
            if node.on_host:
                del self._on_host[node]
            else:
                self._hold(node.page)
        for node in hit.nodes:
            if node.on_host:
                page = self.take()
                self.cache_copies.append(CacheCopy(CopyKind.PAGE_FROM_HOST, node.page, page))
                self._free_on_host.append(node.page)
                self._place(node, page)
        pages = [node.page for node in hit.nodes]
        if hit.length % PAGE_TOKENS:
            self._unshare_last(pages)
        if hit.snapshots_on_path:
            self.snapshots.restore(hit.snapshots_on_path[-1], slot)
        return pages

    def save(self, seq: RunningSequence, length: int, retention: Retention) -> PendingInsert | None:
        """Save a sequence that stands at `length`, if there is room."""
        needs_copy = length % PAGE_TOKENS != 0 and not seq.released
        if needs_copy and not self.available:
            return None
        snapshot = None
        if self._needs_snapshots:
            if (snapshot := self.snapshots.reserve(retention)) is None:
                return None
            self.cache_copies.append(CacheCopy(CopyKind.SAVE, seq.slot, snapshot.index, length))
        pages = seq.pages[: pages_for(length)]
        for page in pages:
            self._hold(page)
        if needs_copy:
            self._unshare_last(pages)
        return PendingInsert(seq, length, pages, snapshot)

    def publish(self, sequence: Sequence, length: int, pages: list[int], snapshot: Snapshot | None) -> None:
        nodes = self._tree.extend(sequence.request.cache_salt, sequence.keys, length)
        for node, page in zip(nodes, pages, strict=True):
            if node.on_host:
                del self._on_host[node]
                self._free_on_host.append(node.page)
            if node.on_host or node.page < 0:
                self._place(node, page)
        if snapshot:
            self.snapshots.keep(nodes[-1], snapshot)
        self.release(pages)
        for node in reversed(nodes):
            if node.page in self._idle:
                self._idle.move_to_end(node.page)

    def abandon(self, pages: list[int], snapshot: Snapshot | None) -> None:
        self.release(pages)
        if snapshot:
            self.snapshots.free(snapshot)

    def forget(self, sequence: Sequence) -> None:
        """Drop everything that the sequence may have read or written, and all that builds on it."""
        match = self._tree.match(sequence.request.cache_salt, sequence.keys, len(sequence.keys))
        copied_from = [match.nearest] if match.nearest and not self._needs_snapshots else []
        for node in [*match.path[1:2], *copied_from, *filter(match.passes_through, self.snapshots.kept)]:
            if node.parent is not None:
                self._drop(node)

    def _hold(self, page: int) -> None:
        self._holders[page] += 1
        self._idle.pop(page, None)

    def _place(self, node: Node, page: int) -> None:
        node.page, node.on_host = page, False
        self._nodes[page] = node

    def _unshare_last(self, pages: list[int]) -> None:
        copy = self.take()
        self.cache_copies.append(CacheCopy(CopyKind.COPY_PAGE, pages[-1], copy))
        self.release(pages[-1:])
        pages[-1] = copy

    def _evict(self, node: Node) -> None:
        useful = not self._needs_snapshots or bool(node.children) or node in self.snapshots.kept
        if useful and not self._free_on_host and self._on_host:
            self._drop(next(iter(self._on_host)))
            if node.parent is None:
                return
        if not useful or not self._free_on_host:
            self._drop(node)
            return
        host_page = self._free_on_host.pop()
        self.cache_copies.append(CacheCopy(CopyKind.PAGE_TO_HOST, node.page, host_page))
        self._unplace(node)
        node.page, node.on_host = host_page, True
        self._on_host[node] = None

    def _drop(self, top: Node) -> None:
        for node in self._tree.cut(top):
            self.snapshots.discard(node)
            self._unplace(node)

    def _unplace(self, node: Node) -> None:
        if node.on_host:
            del self._on_host[node]
            self._free_on_host.append(node.page)
            return
        del self._nodes[node.page]
        if not self._holders[node.page]:
            del self._idle[node.page]
            self._free.append(node.page)

    def _snapshot_lost(self, node: Node) -> None:
        # Whole pages stay: they lead to other snapshots, and show where a later prompt parts from this one.
        if node.partial:
            self._drop(node)
