"""Where a prompt's state is worth caching. Each point ends a chunk, so it costs one more pass over the weights."""

from collections.abc import Iterable

from tandem.scheduler.cache.prefix_cache import Hit
from tandem.scheduler.cache.radix_tree import common_length
from tandem.scheduler.cache.snapshot_pool import Retention
from tandem.scheduler.sequence import RunningSequence, Sequence

_BOUNDARY_GAP = 16
"""A message boundary this near the point before it is served well enough by that point."""
_SHARING_GAP = 32
"""The fewest shared tokens that are worth a point of their own, or a wait."""
_BRANCH_STEP = 16
"""Two prompts often agree for a few tokens past their shared text by chance, so branch points are rounded down."""


def choose_snapshot_points(
    sequence: Sequence, hit: Hit, seen: int, tail_start: int, needs_snapshots: bool
) -> dict[int, Retention]:
    """`seen` is how far the prompt follows another."""
    snapshot_points: dict[int, Retention] = {}
    boundaries = [boundary for boundary in sequence.request.boundaries if boundary <= tail_start]
    previous = hit.length
    if needs_snapshots:
        for boundary in boundaries:
            if boundary - previous >= (1 if boundary == boundaries[-1] else _BOUNDARY_GAP):
                snapshot_points[boundary] = (
                    Retention.LATEST if boundary in (boundaries[0], boundaries[-1]) else Retention.SPARE
                )
                previous = boundary
    if tail_start - previous >= (_SHARING_GAP if boundaries and needs_snapshots else 1):
        snapshot_points[tail_start] = Retention.LATEST
    if needs_snapshots and (branch_point := _branch_point(seen, [hit.length, *snapshot_points])):
        snapshot_points[branch_point] = Retention.SHARED
    return snapshot_points


def find_prefix_producer(
    sequence: Sequence, hit: Hit, tail_start: int, running: Iterable[RunningSequence]
) -> tuple[tuple[RunningSequence, int] | None, int]:
    """A running request that will cache more of this prompt, with that length; and how far it follows any other.

    Gives the producer a point where the two part, if it has not passed there yet.
    """
    best: tuple[RunningSequence, int] | None = None
    seen = hit.matched_len
    for seq in running:
        if not seq.pending_snapshots or seq.sequence.request.cache_salt != sequence.request.cache_salt:
            continue
        shared = min(common_length(sequence.keys, seq.sequence.keys), tail_start, seq.tail_start)
        seen = max(seen, shared)
        known = best[1] if best else hit.length
        branch_point = _branch_point(shared, [known, *seq.pending_snapshots])
        if branch_point > seq.num_scheduled:
            seq.snapshot_points[branch_point] = Retention.SHARED
            seq.pending_snapshots.add(branch_point)
        length = max((point for point in seq.pending_snapshots if point <= shared), default=0)
        if length - known >= _BRANCH_STEP:
            best = (seq, length)
    return best, seen


def _branch_point(shared: int, snapshot_points: list[int]) -> int:
    """A new point for `shared` common tokens, or 0 if one of `snapshot_points` is near enough."""
    branch_point = shared - shared % _BRANCH_STEP
    return (
        branch_point
        if branch_point - max(point for point in [0, *snapshot_points] if point <= shared) >= _SHARING_GAP
        else 0
    )
