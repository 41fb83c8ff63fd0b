"""Draws line plots as inline SVG."""

import html
import math
from dataclasses import dataclass, field

_WIDTH, _HEIGHT = 460, 270
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 440, 34, 226


@dataclass(frozen=True)
class Plot:
    """A line plot in a report. Each series is a list of (x, y) points."""

    title: str
    x_label: str
    series: dict[str, list[tuple[float, float]]]
    marks: list[float] = field(default_factory=list)
    """Places on the x axis to flag as incidents."""


def svg(plot: Plot) -> str:
    points = [point for series in plot.series.values() for point in series]
    xs = [*(x for x, _ in points), *plot.marks]
    x_ticks = _ticks(max(xs), whole=all(x == int(x) for x in xs))
    y_ticks = _ticks(max(y for _, y in points))

    def across(x: float) -> str:
        return f"{_LEFT + (_RIGHT - _LEFT) * x / x_ticks[-1]:.1f}"

    def up(y: float) -> str:
        return f"{_BOTTOM - (_BOTTOM - _TOP) * y / y_ticks[-1]:.1f}"

    parts = []
    for y in y_ticks:
        parts.append(f'<path class="grid" d="M{_LEFT} {up(y)}H{_RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{up(y)}" dy="4" text-anchor="end">{y:,g}</text>')
    parts += [f'<text x="{across(x)}" y="{_BOTTOM + 18}" text-anchor="middle">{x:,g}</text>' for x in x_ticks]
    parts.append(
        f'<text x="{(_LEFT + _RIGHT) // 2}" y="{_HEIGHT - 6}" text-anchor="middle">{html.escape(plot.x_label)}</text>'
    )
    parts += [f'<path class="mark" d="M{across(x)} {_TOP}V{_BOTTOM}"/>' for x in plot.marks]
    legend = _LEFT
    for index, (name, series) in enumerate(plot.series.items()):
        line = " ".join(f"{across(x)},{up(y)}" for x, y in series)
        dots = [f'<circle cx="{across(x)}" cy="{up(y)}" r="3"/>' for x, y in series if len(series) <= 24]
        key = f'<circle cx="{legend}" cy="12" r="4"/><text x="{legend + 9}" y="16">{html.escape(name)}</text>'
        parts.append(f'<g class="series{index % 4}"><polyline points="{line}"/>{"".join(dots)}{key}</g>')
        legend += 28 + 7 * len(name)
    label = html.escape(plot.title)
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{label}">{"".join(parts)}</svg>'


def _ticks(largest: float, whole: bool = False) -> list[float]:
    """Round values from 0 to at least `largest`."""
    largest = largest if largest > 0 else 1
    power = 10 ** math.floor(math.log10(largest / 5))
    step = next(size * power for size in (1, 2, 5, 10) if largest / (size * power) <= 5.001)
    step = max(step, 1) if whole else step
    return [index * step for index in range(math.ceil(largest / step - 1e-9) + 1)]
