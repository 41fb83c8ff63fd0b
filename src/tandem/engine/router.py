"""Chooses the replica that runs each request.

A request goes to the replica that has cached its conversation, unless that replica is overloaded. Otherwise the request
goes to the replica with the least load. A waiting request has no state but its tokens, so it can move to another
replica at any time.
"""

from typing import NamedTuple

from tandem.contracts.request import FinishReason
from tandem.contracts.step import pages_for
from tandem.engine.core import EngineCore
from tandem.engine.replica_state import ReplicaState
from tandem.scheduler.sequence import Sequence

_MIN_PREFIX_TOKENS = 16
"""A shorter cached prefix is ignored. Unrelated prompts agree for about this long, by chance or by their template."""


class _CachedPrefix(NamedTuple):
    """The part of a request's prompt that one replica has cached."""

    length: int
    shared: bool
    """Whether other conversations start with the same prefix, as with a system prompt."""


class Router:
    """Assigns new requests to replicas, and moves waiting requests between them."""

    def __init__(self, cores: list[EngineCore]) -> None:
        self._cores = cores

    def add(self, sequence: Sequence) -> None:
        self._choose(sequence).scheduler.add(sequence)

    def end(self, sequence: Sequence, reason: FinishReason) -> None:
        """Finish a request early, on whichever replica has it."""
        for core in self._cores:
            if not sequence.finished and sequence in core.scheduler.sequences:
                core.scheduler.end(sequence, reason)

    def rebalance(self) -> bool:
        """Move waiting requests away from replicas that are down or full. Returns whether any request moved."""
        if len(self._cores) == 1:
            return False
        moved = False
        for core in self._cores:
            queue = core.scheduler.queue
            if queue.waiting and core not in self._candidates():
                for sequence in list(queue.waiting):
                    _move(sequence, core, self._choose(sequence))
                moved = True
            elif queue.waiting and (target := self._replica_with_room(core)):
                _move(queue.waiting[0], core, target)
                moved = True
        return moved

    def _candidates(self) -> list[EngineCore]:
        """Return the replicas that may get requests. If none is up, requests wait on those that may come back."""
        if up := [core for core in self._cores if core.state.is_up]:
            return up
        if not_failed := [core for core in self._cores if core.state is not ReplicaState.FAILED]:
            return not_failed
        return self._cores

    def _choose(self, sequence: Sequence) -> EngineCore:
        candidates = self._candidates()
        if len(candidates) == 1:
            return candidates[0]
        prefixes = {core: _cached_prefix(core, sequence) for core in candidates}
        # At equal load, a new conversation goes to the emptier cache. This spreads agents that start one by one.
        least_loaded = min(
            candidates, key=lambda core: (core.load, -prefixes[core].length, core.scheduler.queue.cache.cached)
        )
        holder = max(candidates, key=lambda core: (prefixes[core].length, -core.load))
        overloaded = holder.load - least_loaded.load > max(holder.deployment.capacity.max_num_seqs // 2, 1)
        if overloaded or prefixes[holder].length <= prefixes[least_loaded].length:
            return least_loaded
        if prefixes[holder].shared:
            # Following a shared system prompt would send every agent to one replica, to save a single prefill.
            return least_loaded
        return holder

    def _replica_with_room(self, core: EngineCore) -> EngineCore | None:
        """Return another replica that could start `core`'s first waiting request now, or None."""
        queue = core.scheduler.queue
        first = queue.waiting[0]
        if queue.changed or first.waits_for_prefix or first.crash_score:
            return None  # The request may still be admitted here, or it waits for something other than room.
        target = min(self._candidates(), key=lambda other: other.load)
        target_queue = target.scheduler.queue
        has_slot = target.load < min(target.deployment.capacity.max_num_seqs, core.load - 1)
        has_pages = target_queue.cache.available > pages_for(len(first.keys))
        if has_slot and has_pages and not target_queue.waiting:
            return target
        return None


def _cached_prefix(core: EngineCore, sequence: Sequence) -> _CachedPrefix:
    cache, boundaries = core.scheduler.queue.cache, sequence.request.boundaries
    hit = cache.find(sequence, len(sequence.keys) - 1)
    if hit.length < _MIN_PREFIX_TOKENS:
        return _CachedPrefix(0, shared=False)
    system_prompt = len(boundaries) == 2 and 0 <= hit.length - boundaries[0] < _MIN_PREFIX_TOKENS
    branch_point = bool(hit.snapshots_on_path) and cache.snapshots.kept[hit.snapshots_on_path[-1]].shared
    return _CachedPrefix(hit.length, shared=system_prompt or branch_point)


def _move(sequence: Sequence, source: EngineCore, target: EngineCore) -> None:
    source.scheduler.withdraw(sequence)
    target.scheduler.add(sequence)
