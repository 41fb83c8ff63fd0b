"""Which recurrent snapshots to keep, on the card and on the host. They are large, so there are few."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

from tandem.contracts.step import CacheCopy, Capacity, CopyKind
from tandem.scheduler.cache.radix_tree import Node


class Retention(IntEnum):
    """How long a snapshot outlasts others that were used at the same time."""

    SPARE = 0
    """Only an edit of the conversation would use it."""
    ANSWER = 1
    """The next turn uses it if the client echoes the answer exactly."""
    LATEST = 2
    """The next turn is sure to pass through it."""
    SHARED = 4
    """Several conversations start from it."""


@dataclass(eq=False)
class Snapshot:
    index: int
    expiry: float
    shared: bool
    on_host: bool = False
    hits: int = 0


class SnapshotPool:
    def __init__(self, capacity: Capacity, cache_copies: list[CacheCopy], on_lost: Callable[[Node], None]) -> None:
        self.kept: dict[Node, Snapshot] = {}
        self.generations = [0] * capacity.snapshots
        """How many owners each place on the card has had."""
        self._free = list(range(capacity.snapshots))
        self._free_on_host = list(range(capacity.host_snapshots))
        self._cache_copies = cache_copies
        self._on_lost = on_lost
        self._admissions = 0
        self._lifetime = max(capacity.snapshots, 8) / 2

    @property
    def has_room(self) -> bool:
        """False while every snapshot on the card is reserved for a step in flight."""
        return bool(self._free) or any(not snapshot.on_host for snapshot in self.kept.values())

    def reserve(self, retention: Retention) -> Snapshot | None:
        """A place on the card, unless that would cost something more useful."""
        expiry = self._expiry(retention)
        if not self._free:
            victim = self._least_useful(on_host=False)
            if victim is None or (
                retention < Retention.LATEST and not self._free_on_host and self.kept[victim].expiry > expiry
            ):
                return None
            self._evict(victim)
        index = self._free.pop()
        self.generations[index] += 1
        return Snapshot(index, expiry, shared=retention is Retention.SHARED)

    def keep(self, node: Node, snapshot: Snapshot) -> None:
        if node in self.kept:
            self.kept[node].expiry = max(self.kept[node].expiry, snapshot.expiry)
            self.free(snapshot)
        else:
            self.kept[node] = snapshot

    def free(self, snapshot: Snapshot) -> None:
        (self._free_on_host if snapshot.on_host else self._free).append(snapshot.index)

    def discard(self, node: Node) -> None:
        if node in self.kept:
            self.free(self.kept.pop(node))

    def restore(self, node: Node, slot: int) -> None:
        snapshot = self.kept.pop(node)  # Out of eviction's reach meanwhile.
        if snapshot.on_host:
            place = self.reserve(Retention.LATEST)
            assert place is not None
            self._cache_copies.append(CacheCopy(CopyKind.SNAPSHOT_FROM_HOST, snapshot.index, place.index))
            self.free(snapshot)
            snapshot.index, snapshot.on_host = place.index, False
        self.kept[node] = snapshot
        self._cache_copies.append(CacheCopy(CopyKind.RESTORE, snapshot.index, slot, node.end))

    def review(self, passed: list[Node], boundaries: tuple[int, ...], tail_start: int) -> None:
        """Value anew the snapshots that an admitted prompt passes through. The last of them is its hit."""
        self._admissions += 1
        for node in passed:
            snapshot, is_hit = self.kept[node], node is passed[-1]
            snapshot.hits += is_hit
            popular = snapshot.shared or snapshot.hits > 1
            if node.end == tail_start or node.end in boundaries[-1:]:
                snapshot.expiry = max(snapshot.expiry, self._expiry(Retention.LATEST))
            elif node.end in boundaries[:1] or (popular and is_hit):
                snapshot.expiry = self._expiry(Retention.SHARED)
            elif not popular:
                snapshot.expiry = self._expiry(Retention.SPARE)

    def _expiry(self, retention: Retention) -> float:
        return self._admissions + retention * self._lifetime

    def _least_useful(self, on_host: bool) -> Node | None:
        nodes = (node for node, snapshot in self.kept.items() if snapshot.on_host == on_host)
        return min(nodes, key=lambda node: self.kept[node].expiry, default=None)

    def _evict(self, node: Node) -> None:
        snapshot = self.kept[node]
        if not self._free_on_host:
            rival = self._least_useful(on_host=True)
            loser = rival if rival is not None and self.kept[rival].expiry <= snapshot.expiry else node
            self.discard(loser)
            self._on_lost(loser)
            if loser is node:
                return
        index = self._free_on_host.pop()
        self._cache_copies.append(CacheCopy(CopyKind.SNAPSHOT_TO_HOST, snapshot.index, index))
        self.free(snapshot)
        snapshot.index, snapshot.on_host = index, True
