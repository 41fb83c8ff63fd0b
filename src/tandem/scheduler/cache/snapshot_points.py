"""Chooses the positions in a prompt at which to save its state to the prefix cache.

Recurrent state can be saved only between two chunks. So each snapshot point ends a chunk, and costs one more pass over
the weights. The points are those from which a later prompt is likely to continue: message boundaries, the end of the
prefill, and the branch point at which this prompt diverges from another.

An answer also has one *midway* snapshot, which moves forward while the answer's echo is expected to have the same
tokens. If the echo differs, the next turn resumes from that snapshot instead of computing the whole answer again.
"""

from collections.abc import Iterable

from tandem.scheduler.cache.prefix_cache import Hit
from tandem.scheduler.cache.radix_tree import common_length
from tandem.scheduler.cache.snapshot_pool import Retention
from tandem.scheduler.sequence import RunningSequence, Sequence

_BOUNDARY_GAP = 16
"""A message boundary gets a snapshot only if it is at least this many tokens after the previous snapshot."""
_SHARING_GAP = 32
"""A shared prefix gets a snapshot only if that saves at least this many tokens."""
_BRANCH_STEP = 16
"""Branch points are rounded down to a multiple of this, since prompts often agree for a few more tokens by chance."""
_MIN_MIDWAY_GAP, _MAX_MIDWAY_GAP = 32, 256
MIDWAY_RETRY_GAP = 8
"""If the echo is not expected to match yet, as inside a JSON value, it is checked again after this many tokens."""


def midway_gap(generated: int, streams: int) -> int:
    """Return after how many more tokens an answer's midway snapshot moves forward.

    Each move delays all `streams` by a copy, so the gap grows with their number and with the answer's length.
    """
    return max(min(generated // 4, _MAX_MIDWAY_GAP), _MIN_MIDWAY_GAP * streams)


def choose_snapshot_points(
    sequence: Sequence, hit: Hit, matched_len: int, tail_start: int, needs_snapshots: bool
) -> dict[int, Retention]:
    """Return the positions at which to save a newly admitted prompt, each with how long to keep the snapshot.

    `matched_len` is the longest prefix that the prompt shares with another prompt. The prefill ends at `tail_start`.
    """
    snapshot_points: dict[int, Retention] = {}
    boundaries = [boundary for boundary in sequence.request.boundaries if boundary <= tail_start]
    previous = hit.length
    if needs_snapshots:
        for boundary in boundaries:
            min_gap = 1 if boundary == boundaries[-1] else _BOUNDARY_GAP
            if boundary - previous < min_gap:
                continue
            first_or_last = boundary in (boundaries[0], boundaries[-1])
            snapshot_points[boundary] = Retention.LATEST if first_or_last else Retention.SPARE
            previous = boundary
    min_gap = _SHARING_GAP if boundaries and needs_snapshots else 1
    if tail_start - previous >= min_gap:
        snapshot_points[tail_start] = Retention.LATEST
    if needs_snapshots and (branch_point := _branch_point(matched_len, [hit.length, *snapshot_points])):
        snapshot_points[branch_point] = Retention.SHARED
    return snapshot_points


def find_prefix_producer(
    sequence: Sequence, hit: Hit, tail_start: int, running: Iterable[RunningSequence]
) -> tuple[tuple[RunningSequence, int] | None, int]:
    """Find a running request that is about to cache a longer prefix of this prompt than `hit` has.

    Waiting for that producer is cheaper than computing the prefix twice. If a running request has not yet reached the
    position where the two prompts diverge, this function adds a snapshot point there to that request.

    Returns (the producer and the length that it will cache, or None; the longest prefix that the prompt shares with any
    cached or prefilling prompt).
    """
    best: tuple[RunningSequence, int] | None = None
    matched_len = hit.matched_len
    for seq in running:
        if not seq.pending_snapshots or seq.sequence.request.cache_salt != sequence.request.cache_salt:
            continue
        shared = min(common_length(sequence.keys, seq.sequence.keys), tail_start, seq.tail_start)
        matched_len = max(matched_len, shared)
        known = best[1] if best else hit.length
        branch_point = _branch_point(shared, [known, *seq.pending_snapshots])
        if branch_point is not None and branch_point > seq.num_scheduled:
            seq.snapshot_points[branch_point] = Retention.SHARED
            seq.pending_snapshots.add(branch_point)
        length = max((point for point in seq.pending_snapshots if point <= shared), default=0)
        if length - known >= _BRANCH_STEP:
            best = (seq, length)
    return best, matched_len


def _branch_point(shared: int, snapshot_points: list[int]) -> int | None:
    """Return a new snapshot point for a prefix of `shared` tokens, or None if an existing point is near enough."""
    branch_point = shared - shared % _BRANCH_STEP
    nearest = max((point for point in snapshot_points if point <= shared), default=0)
    if branch_point - nearest < _SHARING_GAP:
        return None
    return branch_point
