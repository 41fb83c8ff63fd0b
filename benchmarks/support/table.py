"""Results as Markdown, printed as they come so that a run cut short still shows what it measured."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any


class Table:
    """A Markdown table on standard output."""

    def __init__(self, *headings: str) -> None:
        print(flush=True)
        self.row(*headings)
        self.row(*["---"] * len(headings))

    def row(self, *cells: object) -> None:
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


@dataclass(frozen=True)
class Row:
    """One measured figure. Two runs of the same part give their rows the same `what`."""

    what: str
    value: float
    unit: str
    remark: str = ""
    more_is_better: bool = False

    @property
    def figure(self) -> str:
        number = f"{self.value:,.0f}" if self.value >= 1000 else f"{self.value:.4g}"
        return f"{number} {self.unit}"

    def times_better_than(self, other: "Row") -> float | None:
        """Return a ratio that is above 1 if this figure is the better one, or None if either figure is not positive."""
        if self.value <= 0 or other.value <= 0:
            return None
        return self.value / other.value if self.more_is_better else other.value / self.value


def rate_row(what: str, tokens_per_second: float, remark: str = "") -> Row:
    return Row(what, tokens_per_second, "tok/s", remark, more_is_better=True)


def compared(ours: Iterable[Row], theirs: Iterable[Row]) -> Iterator[tuple[str, ...]]:
    """Measure `theirs` and then `ours`. Yields each row's name, both figures, how much better ours is, and a remark."""
    others = {}
    for row in theirs:
        others[row.what] = row
        print(f"  {row.what}: {row.figure}  {row.remark}", file=sys.stderr, flush=True)
    for row in ours:
        other = others.get(row.what)
        ratio = row.times_better_than(other) if other else None
        verdict = f"{ratio:.3f}" if ratio else ""
        if ratio and ratio < 1 / 1.02:
            verdict += ", over 2% worse"
        yield row.what, row.figure, other.figure if other else "", verdict, row.remark


def python_path(*folders: Path) -> dict[str, str]:
    """Return the environment variable under which Python searches these folders first."""
    return {"PYTHONPATH": os.pathsep.join([*map(str, folders), *filter(None, [os.environ.get("PYTHONPATH")])])}


def run_apart(module: str, *arguments: object, checkout: Path | None = None) -> Any:
    """Run a checkout's measurement in a process of its own, which frees the card. Its last line is JSON."""
    command = [sys.executable, "-m", f"benchmarks.{module}", *map(str, arguments)]
    environment = os.environ | python_path(checkout / "src") if checkout else None
    done = subprocess.run(command, capture_output=True, text=True, cwd=checkout, env=environment)
    if done.returncode:
        raise RuntimeError(f"{module} failed:\n{done.stderr[-1500:]}")
    return json.loads(done.stdout.splitlines()[-1])
