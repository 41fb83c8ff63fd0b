"""Decides which snapshots of recurrent state to keep, on the card and in host memory.

Snapshots are large, so the pool holds few, and plain LRU would evict the useful ones. Instead each snapshot has an
expiry: the number of admissions when it was last used, plus a lifetime that depends on its `Retention`. The snapshot
with the lowest expiry is evicted first.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

from tandem.contracts.step import CacheCopy, Capacity, CopyKind
from tandem.scheduler.cache.radix_tree import Node


class Retention(IntEnum):
    """How likely a snapshot is to be used again. The value is the snapshot's lifetime, in relative units."""

    SPARE = 0
    """The snapshot is used only if the client edits the conversation."""
    ANSWER = 1
    """The next turn uses the snapshot if the client sends the answer back unchanged."""
    LATEST = 2
    """The snapshot's tokens are certain to be a prefix of the next turn."""
    SHARED = 4
    """Several conversations start from the snapshot."""


@dataclass(eq=False)
class Snapshot:
    """One allocated entry of the pool, which holds the recurrent state after some prefix."""

    index: int
    """The index in the pool on the card, or in host memory if `on_host`."""
    expiry: float
    """The snapshot with the lowest expiry is evicted first. The unit is admissions, not seconds."""
    shared: bool
    """Whether the snapshot was taken at a branch point, where two prompts diverge."""
    on_host: bool = False
    hits: int = 0
    midway: bool = False
    """Whether the snapshot was taken inside an answer. Such a snapshot is not written to disk."""


class SnapshotPool:
    """Allocates snapshots, and evicts them to host memory or drops them.

    The pool appends the copies that it needs to `cache_copies`. It calls `on_lost` when eviction drops a snapshot.
    """

    def __init__(self, capacity: Capacity, cache_copies: list[CacheCopy], on_lost: Callable[[Node], None]) -> None:
        self.kept: dict[Node, Snapshot] = {}
        """The cached snapshots, by the node at whose end each was taken."""
        self.generations: Counter[tuple[bool, int]] = Counter()
        """How many times each index has been allocated, by (on_host, index). The disk cache notices reuse by this."""
        self._free = list(range(capacity.snapshots))
        self._free_on_host = list(range(capacity.host_snapshots))
        self._cache_copies = cache_copies
        self._on_lost = on_lost
        self._admissions = 0
        self._lifetime = max(capacity.snapshots, 8) / 2

    @property
    def has_room(self) -> bool:
        """Return whether an index on the card is free or evictable.

        False while all are reserved for steps in flight.
        """
        return bool(self._free) or any(not snapshot.on_host for snapshot in self.kept.values())

    def reserve(self, retention: Retention) -> Snapshot | None:
        """Allocate a snapshot on the card. Returns None if none is evictable, or if a more useful one would be lost.

        The caller must later `keep` or `free` the snapshot.
        """
        expiry = self._expiry(retention)
        if not self._free:
            victim = self._first_to_expire(on_host=False)
            if victim is None:
                return None
            if retention < Retention.LATEST and not self._free_on_host and self.kept[victim].expiry > expiry:
                return None
            self._evict(victim)
        index = self._free.pop()
        self.generations[False, index] += 1
        return Snapshot(index, expiry, shared=retention is Retention.SHARED)

    def keep(self, node: Node, snapshot: Snapshot) -> None:
        """Cache a reserved snapshot at a node. If the node has a snapshot already, that one stays."""
        if node in self.kept:
            self.kept[node].expiry = max(self.kept[node].expiry, snapshot.expiry)
            self.free(snapshot)
        else:
            self.kept[node] = snapshot

    def free(self, snapshot: Snapshot) -> None:
        """Return a snapshot's index to the pool."""
        if snapshot.on_host:
            self._free_on_host.append(snapshot.index)
        else:
            self._free.append(snapshot.index)

    def discard(self, node: Node) -> None:
        """Free the node's snapshot, if the node has one."""
        if node in self.kept:
            self.free(self.kept.pop(node))

    def restore(self, node: Node, slot: int) -> None:
        """Order a copy of the node's snapshot into a slot. A snapshot in host memory first moves to the card."""
        snapshot = self.kept.pop(node)  # Removed for now, so that `reserve` cannot evict it.
        if snapshot.on_host:
            on_card = self.reserve(Retention.LATEST)
            assert on_card is not None
            self._cache_copies.append(CacheCopy(CopyKind.SNAPSHOT_FROM_HOST, snapshot.index, on_card.index))
            self.free(snapshot)
            snapshot.index, snapshot.on_host = on_card.index, False
        self.kept[node] = snapshot
        self._cache_copies.append(CacheCopy(CopyKind.RESTORE, snapshot.index, slot, node.end))

    def review(self, on_path: list[Node], boundaries: tuple[int, ...], tail_start: int) -> None:
        """Count an admission, and update the expiry of each snapshot on the admitted prompt's path.

        The last node of `on_path` is the prompt's hit. Snapshots that the next turn or other conversations will use are
        renewed. The conversation has moved past the other snapshots, so those expire first.
        """
        self._admissions += 1
        for node in on_path:
            snapshot = self.kept[node]
            is_hit = node is on_path[-1]
            if is_hit:
                snapshot.hits += 1
            popular = snapshot.shared or snapshot.hits > 1
            if node.end == tail_start or node.end in boundaries[-1:]:
                snapshot.expiry = max(snapshot.expiry, self._expiry(Retention.LATEST))
            elif node.end in boundaries[:1] or (popular and is_hit):
                snapshot.expiry = self._expiry(Retention.SHARED)
            elif not popular:
                snapshot.expiry = self._expiry(Retention.SPARE)

    def _expiry(self, retention: Retention) -> float:
        return self._admissions + retention * self._lifetime

    def _first_to_expire(self, on_host: bool) -> Node | None:
        nodes = (node for node, snapshot in self.kept.items() if snapshot.on_host == on_host)
        return min(nodes, key=lambda node: self.kept[node].expiry, default=None)

    def _evict(self, node: Node) -> None:
        """Move a snapshot from the card to host memory. If that is full, the snapshot that expires first is dropped."""
        snapshot = self.kept[node]
        if not self._free_on_host:
            host_victim = self._first_to_expire(on_host=True)
            dropped = node
            if host_victim is not None and self.kept[host_victim].expiry <= snapshot.expiry:
                dropped = host_victim
            self.discard(dropped)
            self._on_lost(dropped)
            if dropped is node:
                return
        index = self._free_on_host.pop()
        self.generations[True, index] += 1
        self._cache_copies.append(CacheCopy(CopyKind.SNAPSHOT_TO_HOST, snapshot.index, index))
        self.free(snapshot)
        snapshot.index, snapshot.on_host = index, True
