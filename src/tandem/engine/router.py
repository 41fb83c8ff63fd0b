"""Which replica runs which request. A sequence is only its tokens, so while it waits it can move to any of them."""

from tandem.contracts.request import FinishReason
from tandem.contracts.step import pages_for
from tandem.engine.core import EngineCore
from tandem.scheduler.sequence import Sequence

_CHANCE_TOKENS = 16
"""Prompts agree for about this long by chance, or by their template."""


class Router:
    def __init__(self, cores: list[EngineCore]) -> None:
        self._cores = cores

    def add(self, sequence: Sequence) -> None:
        self._choose(sequence).scheduler.add(sequence)

    def end(self, sequence: Sequence, reason: FinishReason) -> None:
        for core in self._cores:
            if not sequence.finished and sequence in core.scheduler.sequences:
                core.scheduler.end(sequence, reason)

    def rebalance(self) -> bool:
        """Move requests that wait in vain. Returns whether any has moved."""
        if len(self._cores) == 1:
            return False
        moved = False
        for core in self._cores:
            queue = core.scheduler.queue
            if queue.waiting and core not in self._candidates():
                for sequence in list(queue.waiting):
                    _move(sequence, core, self._choose(sequence))
                moved = True
            elif queue.waiting and (target := self._room_for_first(core)):
                _move(queue.waiting[0], core, target)
                moved = True
        return moved

    def _candidates(self) -> list[EngineCore]:
        cores = self._cores
        return [core for core in cores if core.serving] or [core for core in cores if not core.failure] or cores

    def _choose(self, sequence: Sequence) -> EngineCore:
        candidates = self._candidates()
        if len(candidates) == 1:
            return candidates[0]
        prefixes = {core: _cached_prefix(core, sequence) for core in candidates}
        # At equal load the emptier cache gets a new conversation, so agents that start one by one are spread too.
        least = min(candidates, key=lambda core: (core.load, -prefixes[core][0], core.scheduler.queue.cache.cached))
        holder = max(candidates, key=lambda core: (prefixes[core][0], -core.load))
        length, shared = prefixes[holder]
        overloaded = holder.load - least.load > max(holder.deployment.capacity.max_num_seqs // 2, 1)
        # A shared system prompt costs each replica one prefill. Following it would send every agent to the same one.
        return least if shared or overloaded or length <= prefixes[least][0] else holder

    def _room_for_first(self, core: EngineCore) -> EngineCore | None:
        """A replica that could start the request for which this one has no slot or pages."""
        queue = core.scheduler.queue
        first = queue.waiting[0]
        if queue.changed or first.waits_for_prefix or first.crash_score:
            return None
        target = min(self._candidates(), key=lambda other: other.load)
        other = target.scheduler.queue
        has_slot = target.load < min(target.deployment.capacity.max_num_seqs, core.load - 1)
        return target if has_slot and not other.waiting and other.cache.available > pages_for(len(first.keys)) else None


def _cached_prefix(core: EngineCore, sequence: Sequence) -> tuple[int, bool]:
    """How many of the sequence's tokens a replica holds, and whether other conversations start from the same."""
    cache, boundaries = core.scheduler.queue.cache, sequence.request.boundaries
    hit = cache.find(sequence, len(sequence.keys) - 1)
    if hit.length < _CHANCE_TOKENS:
        return 0, False
    system_prompt = len(boundaries) == 2 and 0 <= hit.length - boundaries[0] < _CHANCE_TOKENS
    branch_point = bool(hit.snapshots_on_path) and cache.snapshots.kept[hit.snapshots_on_path[-1]].shared
    return hit.length, system_prompt or branch_point


def _move(sequence: Sequence, source: EngineCore, target: EngineCore) -> None:
    source.scheduler.withdraw(sequence)
    target.scheduler.add(sequence)
