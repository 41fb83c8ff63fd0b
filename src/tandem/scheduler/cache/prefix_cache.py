"""Allocates KV pages, and keeps the pages that no request uses as a prefix cache.

A page on the card is free, or held by requests, or idle. An idle page is in the radix tree and has no references, so it
can be hit again or evicted. If there is a host cache, an evicted page moves to host memory.

For a model with recurrent layers, KV pages alone cannot resume a prompt. A hit must end at a snapshot of the recurrent
state.

Nothing here touches a tensor. The cache records `CacheCopy` orders, which the ranks carry out with the next plan.
"""

import itertools
from array import array
from collections import Counter, OrderedDict
from dataclasses import dataclass

from tandem.contracts.step import PAGE_TOKENS, CacheCopy, Capacity, CopyKind, pages_for
from tandem.scheduler.cache.radix_tree import Node, PrefixTree
from tandem.scheduler.cache.snapshot_pool import Retention, Snapshot, SnapshotPool
from tandem.scheduler.sequence import RunningSequence, Sequence


@dataclass(frozen=True)
class Hit:
    """The longest prefix of a prompt that the cache can restore."""

    length: int
    """How many leading tokens need no prefill."""
    nodes: list[Node]
    """The nodes whose pages hold those tokens."""
    snapshots_on_path: list[Node]
    """The prefix's nodes that have a snapshot, in order. The last snapshot is the one to restore."""
    matched_len: int
    """How many leading tokens match a cached prompt. This exceeds `length` if no snapshot lies that far in."""


MISS = Hit(length=0, nodes=[], snapshots_on_path=[], matched_len=0)


@dataclass(frozen=True)
class PendingInsert:
    """State that has been saved, but is not in the cache yet.

    The state is published only when the step that computed it is known to be finite. So NaN never enters the cache.
    """

    seq: RunningSequence
    length: int
    pages: list[int]
    snapshot: Snapshot | None


class PrefixCache:
    """The pool of KV pages with their reference counts, and the tree that finds cached pages by their tokens."""

    def __init__(self, capacity: Capacity) -> None:
        self.total = capacity.pages - 1  # The last page is reserved for the canary.
        self.cache_copies: list[CacheCopy] = []
        """The copies that the ranks must make. The scheduler moves them into the next plan."""
        self.snapshots = SnapshotPool(capacity, self.cache_copies, self._on_snapshot_lost)
        self.generations: Counter[tuple[bool, int]] = Counter()
        """How many times each page has been allocated, by (on_host, page). The disk cache notices reuse by this."""
        self._needs_snapshots = capacity.needs_snapshots
        self._tree = PrefixTree()
        self._ref_counts = [0] * self.total
        self._nodes: dict[int, Node] = {}
        """The tree's node for each cached page on the card."""
        self._free = list(reversed(range(self.total)))
        self._free_on_host = list(range(capacity.host_pages))
        # The evictable pages on the card, and the nodes whose pages are in host memory. Both are in the order of
        # eviction: least recently used first, and a page before its parent.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._on_host: OrderedDict[Node, None] = OrderedDict()

    @property
    def available(self) -> int:
        """Return the number of pages that `take` can return: the free pages and the idle pages."""
        return len(self._free) + len(self._idle)

    @property
    def cached(self) -> int:
        """Return the number of idle pages, which only the cache holds."""
        return len(self._idle)

    def take(self) -> int:
        """Allocate a page, and evict an idle page if none is free. At least one page must be `available`."""
        if not self._free:
            self._evict(self._nodes[next(iter(self._idle))])
        page = self._free.pop()
        self._ref_counts[page] = 1
        self.generations[False, page] += 1
        return page

    def release(self, pages: list[int]) -> None:
        """Drop one reference to each page. A page without references becomes idle if it is cached, or else free."""
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if self._ref_counts[page] > 0:
                continue
            if page in self._nodes:
                self._idle[page] = None
            else:
                self._free.append(page)

    def find(self, sequence: Sequence, limit: int) -> Hit:
        """Return the cache hit that a sequence can claim now for its first `limit` tokens."""
        hit = self.lookup(sequence.request.cache_salt, sequence.keys, limit)
        if self._needs_snapshots and not self.snapshots.has_room:
            return Hit(length=0, nodes=[], snapshots_on_path=[], matched_len=hit.matched_len)
        return hit

    def lookup(self, salt: str, keys: "array[int]", limit: int) -> Hit:
        """Return the cache hit for `keys[:limit]` under a cache salt. The cache is not changed."""
        match = self._tree.match(salt, keys, limit)
        if not self._needs_snapshots:
            nodes = match.path[1:]
            if match.nearest:
                nodes.append(match.nearest)
            return Hit(length=match.length, nodes=nodes, snapshots_on_path=[], matched_len=match.length)
        on_path = sorted(filter(match.passes_through, self.snapshots.kept), key=lambda node: node.end)
        if not on_path:
            return Hit(length=0, nodes=[], snapshots_on_path=[], matched_len=match.length)
        last = on_path[-1]
        nodes = [*match.path[1 : pages_for(last.end)], last]
        return Hit(length=last.end, nodes=nodes, snapshots_on_path=on_path, matched_len=match.length)

    def pages_on_card(self, sequence: Sequence, limit: int) -> list[int]:
        """Return the leading whole pages of the first `limit` tokens that are on the card, even without a snapshot."""
        path = self._tree.match(sequence.request.cache_salt, sequence.keys, limit).path[1:]
        return [node.page for node in itertools.takewhile(lambda node: not node.on_host, path)]

    def hold_and_extend(self, pages: list[int], count: int) -> list[int] | None:
        """Hold `pages`, and allocate more until there are `count`. Returns None if too few pages are available.

        The caller must later pass the result to `publish` or `abandon`.
        """
        idle = [page for page in pages if self._ref_counts[page] == 0]
        if len(idle) + count - len(pages) > self.available:
            return None
        for page in pages:
            self._hold(page)
        return pages + [self.take() for _ in range(count - len(pages))]

    def only_extends(self, sequence: Sequence, matched_len: int) -> bool:
        """Return whether the prompt continues a cached prompt from its end, rather than diverging from one."""
        return self._tree.ends_at(sequence.request.cache_salt, sequence.keys, matched_len)

    def cost(self, hit: Hit, pages: int) -> int:
        """Return how many available pages a request needs to claim the hit and to have `pages` pages in all."""
        unreferenced = [node for node in hit.nodes if node.on_host or self._ref_counts[node.page] == 0]
        private_pages = pages - hit.length // PAGE_TOKENS
        return len(unreferenced) + private_pages

    def claim(self, hit: Hit, slot: int) -> list[int]:
        """Hold the hit's pages for a request, and restore the hit's snapshot into the request's slot.

        Returns the pages. If the last page is not full, it is a private copy, because the request will write to it.
        """
        # Protect all of the hit's pages first, because taking a page below may evict.
        for node in hit.nodes:
            if node.on_host:
                del self._on_host[node]
            else:
                self._hold(node.page)
        for node in hit.nodes:
            if node.on_host:
                page = self.take()
                self.cache_copies.append(CacheCopy(CopyKind.PAGE_FROM_HOST, node.page, page))
                self._free_on_host.append(node.page)
                self._assign_page(node, page)
        pages = [node.page for node in hit.nodes]
        if hit.length % PAGE_TOKENS != 0:
            self._unshare_last(pages)
        if hit.snapshots_on_path:
            self.snapshots.restore(hit.snapshots_on_path[-1], slot)
        return pages

    def save(self, seq: RunningSequence, length: int, retention: Retention) -> PendingInsert | None:
        """Save the state of a sequence that has computed exactly `length` tokens. Returns None if there is no room.

        The caller must later pass the result's pages and snapshot to `publish` or `abandon`.
        """
        # A running sequence goes on writing to its last page, so the cache needs a copy of that page.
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
        """Insert held pages and their snapshot into the cache, and release the pages.

        Where the tree already has a page on the card for the same tokens, that page stays.
        """
        nodes = self._tree.extend(sequence.request.cache_salt, sequence.keys, length)
        for node, page in zip(nodes, pages, strict=True):
            if node.on_host:
                del self._on_host[node]
                self._free_on_host.append(node.page)
            if node.on_host or node.page < 0:
                self._assign_page(node, page)
        if snapshot:
            self.snapshots.keep(nodes[-1], snapshot)
        self.release(pages)
        for node in reversed(nodes):
            if node.page in self._idle:
                self._idle.move_to_end(node.page)

    def abandon(self, pages: list[int], snapshot: Snapshot | None) -> None:
        """Release held pages and their snapshot without caching them."""
        self.release(pages)
        if snapshot:
            self.snapshots.free(snapshot)

    def discard_unused(self, snapshot: Snapshot) -> None:
        """Drop a snapshot, if it is still cached and no prompt has hit it."""
        node = next((node for node, kept in self.snapshots.kept.items() if kept is snapshot), None)
        if node is not None and not snapshot.hits:
            self.snapshots.discard(node)
            self._on_snapshot_lost(node)

    def forget(self, sequence: Sequence) -> None:
        """Drop all cached state that the sequence may have read or written, and all state that continues from it."""
        match = self._tree.match(sequence.request.cache_salt, sequence.keys, len(sequence.keys))
        suspects = match.path[1:2]  # Dropping the first page drops every page after it.
        if match.nearest and not self._needs_snapshots:
            suspects.append(match.nearest)  # The sequence may have copied a part of this page.
        suspects += filter(match.passes_through, self.snapshots.kept)
        for node in suspects:
            if node.parent is not None:  # Otherwise the node was dropped together with an earlier suspect.
                self._drop(node)

    def clear(self) -> None:
        """Drop all cached state. Pages that requests hold are freed when the requests release them."""
        for node in self._tree.first_pages():
            self._drop(node)

    def _hold(self, page: int) -> None:
        self._ref_counts[page] += 1
        self._idle.pop(page, None)

    def _assign_page(self, node: Node, page: int) -> None:
        node.page, node.on_host = page, False
        self._nodes[page] = node

    def _unshare_last(self, pages: list[int]) -> None:
        """Replace the last of the held `pages` with a new copy of that page."""
        copy = self.take()
        self.cache_copies.append(CacheCopy(CopyKind.COPY_PAGE, pages[-1], copy))
        self.release(pages[-1:])
        pages[-1] = copy

    def _evict(self, node: Node) -> None:
        """Free an idle page on the card. Its contents move to host memory if they are useful and there is room."""
        # With recurrent state, a page is useful only if it leads to a snapshot.
        useful = not self._needs_snapshots or bool(node.children) or node in self.snapshots.kept
        if useful and not self._free_on_host and self._on_host:
            self._drop(next(iter(self._on_host)))
            if node.parent is None:  # The node was below the one just dropped.
                return
        if not useful or not self._free_on_host:
            self._drop(node)
            return
        host_page = self._free_on_host.pop()
        self.generations[True, host_page] += 1
        self.cache_copies.append(CacheCopy(CopyKind.PAGE_TO_HOST, node.page, host_page))
        self._free_page_of(node)
        node.page, node.on_host = host_page, True
        self._on_host[node] = None

    def _drop(self, top: Node) -> None:
        """Remove a node and all nodes below it from the cache, with their pages and snapshots."""
        for node in self._tree.cut(top):
            self.snapshots.discard(node)
            self._free_page_of(node)

    def _free_page_of(self, node: Node) -> None:
        """Detach a node from its page. A page that requests still hold is freed when they release it."""
        if node.on_host:
            del self._on_host[node]
            self._free_on_host.append(node.page)
            return
        del self._nodes[node.page]
        if self._ref_counts[node.page] == 0:
            del self._idle[node.page]
            self._free.append(node.page)

    def _on_snapshot_lost(self, node: Node) -> None:
        # A whole page stays, because it may lead to other snapshots, and shows where a later prompt diverges.
        if node.partial:
            self._drop(node)
