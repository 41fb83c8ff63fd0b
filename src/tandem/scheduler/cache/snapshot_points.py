"""Where a prompt's state is worth caching. Each stop ends a chunk, so it costs one more pass over the weights."""

from collections.abc import Iterable

from tandem.scheduler.cache.prefix_cache import Hit
from tandem.scheduler.cache.radix_tree import common_length
from tandem.scheduler.cache.snapshot_pool import Worth
from tandem.scheduler.sequence import Seat, Sequence

_BOUNDARY_GAP = 16
"""A message boundary this near the stop before it is served well enough by that stop."""
_SHARING_GAP = 32
"""The fewest shared tokens that are worth a stop of their own, or a wait."""
_PARTING_STEP = 16
"""Two prompts often agree for a few tokens past their shared text by chance, so partings are rounded down."""


def choose_stops(sequence: Sequence, hit: Hit, seen: int, tail_start: int, needs_snapshots: bool) -> dict[int, Worth]:
    """`seen` is how far the prompt follows another."""
    stops: dict[int, Worth] = {}
    boundaries = [boundary for boundary in sequence.request.boundaries if boundary <= tail_start]
    previous = hit.length
    if needs_snapshots:
        for boundary in boundaries:
            if boundary - previous >= (1 if boundary == boundaries[-1] else _BOUNDARY_GAP):
                stops[boundary] = Worth.LATEST if boundary in (boundaries[0], boundaries[-1]) else Worth.SPARE
                previous = boundary
    if tail_start - previous >= (_SHARING_GAP if boundaries and needs_snapshots else 1):
        stops[tail_start] = Worth.LATEST
    if needs_snapshots and (parting := _parting(seen, [hit.length, *stops])):
        stops[parting] = Worth.SHARED
    return stops


def find_leader(
    sequence: Sequence, hit: Hit, tail_start: int, running: Iterable[Seat]
) -> tuple[tuple[Seat, int] | None, int]:
    """A running request that will cache more of this prompt, with that length; and how far it follows any other.

    Gives the leader a stop where the two part, if it has not passed there yet.
    """
    best: tuple[Seat, int] | None = None
    seen = hit.seen
    for seat in running:
        if not seat.promised or seat.sequence.request.cache_salt != sequence.request.cache_salt:
            continue
        shared = min(common_length(sequence.keys, seat.sequence.keys), tail_start, seat.tail_start)
        seen = max(seen, shared)
        known = best[1] if best else hit.length
        parting = _parting(shared, [known, *seat.promised])
        if parting > seat.planned:
            seat.stops[parting] = Worth.SHARED
            seat.promised.add(parting)
        length = max((stop for stop in seat.promised if stop <= shared), default=0)
        if length - known >= _PARTING_STEP:
            best = (seat, length)
    return best, seen


def _parting(shared: int, stops: list[int]) -> int:
    """A new stop for `shared` common tokens, or 0 if one of `stops` is near enough."""
    parting = shared - shared % _PARTING_STEP
    return parting if parting - max(stop for stop in [0, *stops] if stop <= shared) >= _SHARING_GAP else 0
