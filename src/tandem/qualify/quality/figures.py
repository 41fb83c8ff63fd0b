"""Works out perplexity, KL divergence and agreement on the likeliest token from one record or two."""

import bisect
import itertools
import math
import statistics
from collections.abc import Sequence

import msgspec

from tandem.qualify.quality.record import Position, Record
from tandem.qualify.reports.publish import Result
from tandem.qualify.server import ServerFacts

_DEPTHS = (0, 256, 1024, 4096, 16_384, 65_536)
"""The tokens of context at which each row of the table by depth begins."""
_WORST_PLACES = 8
_TOKENS_SHOWN = 12
_SMALLEST_REST = 1e-6
"""Log-probabilities are rounded, so a smaller probability outside the top tokens cannot be told from zero."""
_BLOCK = 64
"""The standard error is taken over blocks of this many tokens, because neighbouring tokens' errors are related."""


class Change(msgspec.Struct):
    """How far a server's predictions are from a record's, over the same positions."""

    recorded_perplexity: float
    perplexity_percent: float
    standard_error_percent: float | None
    mean_kl: float
    p99_kl: float
    same_likeliest: float
    """The share of positions at which both have the same likeliest token."""


class Figures(msgspec.Struct):
    """The figures of a set of positions. `change` is None if there was no record to compare with."""

    tokens: int
    perplexity: float
    change: Change | None


class Place(msgspec.Struct):
    """A position at which the two servers' predictions are far apart."""

    source: str
    depth: int
    kl: float
    text_before: str
    recorded_choice: str
    choice: str


class QualityResult(Result):
    """The report of `tandem quality`."""

    server: ServerFacts
    recorded_server: ServerFacts | None
    sources: list[str]
    files_left_out: int
    overall: Figures
    by_depth: dict[str, Figures]
    worst: list[Place]


def kl_divergence(recorded: dict[int, float], other: dict[int, float]) -> float:
    """Return KL(recorded || other) in nats, over the tokens that both list, with all other tokens as one outcome.

    Merging outcomes never raises a divergence, so the result is a lower bound of that over the whole vocabulary.
    """
    shared = sorted(recorded.keys() & other.keys())
    divergence = sum(math.exp(recorded[token]) * (recorded[token] - other[token]) for token in shared)
    rest, other_rest = (
        max(1 - sum(math.exp(top[token]) for token in shared), _SMALLEST_REST) for top in (recorded, other)
    )
    return max(divergence + rest * math.log(rest / other_rest), 0.0)


def summarise(record: Record, earlier: Record | None) -> QualityResult:
    """Sum up a record, and compare it with an earlier record of the same corpus if there is one."""
    corpus, positions = record.corpus, record.positions
    recorded = earlier.positions if earlier else []
    divergences = [kl_divergence(old.top, new.top) for old, new in zip(recorded, positions, strict=False)]

    def figures(chosen: Sequence[int]) -> Figures:
        own = [positions[at] for at in chosen]
        if earlier is None:
            return Figures(len(own), _perplexity(own), None)
        change = _change([recorded[at] for at in chosen], own, [divergences[at] for at in chosen])
        return Figures(len(own), _perplexity(own), change)

    depths = [position.index % corpus.passage_tokens for position in positions]
    bands: dict[int, list[int]] = {}
    for at, depth in enumerate(depths):
        bands.setdefault(bisect.bisect(_DEPTHS, depth), []).append(at)
    by_depth = {f"{depths[band[0]]:,} to {max(depths[at] for at in band):,}": figures(band) for band in bands.values()}
    return QualityResult(
        server=record.server,
        recorded_server=earlier.server if earlier else None,
        sources=[source.name for source in corpus.sources],
        files_left_out=corpus.files_left_out,
        overall=figures(range(len(positions))),
        by_depth=by_depth,
        worst=_worst_places(earlier, record, divergences) if earlier else [],
    )


def _perplexity(positions: Sequence[Position]) -> float:
    return _bounded_exp(-statistics.fmean(position.logprob for position in positions))


def _bounded_exp(value: float) -> float:
    """Return the exponential of a capped value.

    A broken server gives log-probabilities near -9999, whose perplexity no float can hold.
    """
    return math.exp(min(value, 50))


def _change(recorded: Sequence[Position], own: Sequence[Position], divergences: Sequence[float]) -> Change:
    losses = [old.logprob - new.logprob for old, new in zip(recorded, own, strict=True)]
    blocks = [statistics.fmean(losses[start : start + _BLOCK]) for start in range(0, len(losses) - _BLOCK + 1, _BLOCK)]
    ratio = _bounded_exp(statistics.fmean(losses))
    error = 100 * ratio * statistics.stdev(blocks) / math.sqrt(len(blocks)) if len(blocks) > 1 else None
    agreements = [old for old, new in zip(recorded, own, strict=True) if old.likeliest == new.likeliest]
    return Change(
        recorded_perplexity=_perplexity(recorded),
        perplexity_percent=100 * (ratio - 1),
        standard_error_percent=error,
        mean_kl=statistics.fmean(divergences),
        p99_kl=sorted(divergences)[int(0.99 * len(divergences))],
        same_likeliest=len(agreements) / len(own),
    )


def _worst_places(earlier: Record, record: Record, divergences: Sequence[float]) -> list[Place]:
    corpus, names = record.corpus, earlier.names | record.names
    tokens = corpus.tokens
    source_ends = list(itertools.accumulate(len(source.tokens) for source in corpus.sources))

    def choice(position: Position) -> str:
        token = position.likeliest
        return f"{names.get(token, token)!r} {math.exp(position.top[token]):.0%}"

    places = []
    for at in sorted(range(len(divergences)), key=lambda at: -divergences[at])[:_WORST_PLACES]:
        if divergences[at] == 0:
            break
        index = record.positions[at].index
        depth = index % corpus.passage_tokens
        before = "".join(names.get(token, "") for token in tokens[index - min(depth, _TOKENS_SHOWN) : index])
        source = corpus.sources[bisect.bisect(source_ends, index)].name
        choices = choice(earlier.positions[at]), choice(record.positions[at])
        places.append(Place(source, depth, divergences[at], before, *choices))
    return places
