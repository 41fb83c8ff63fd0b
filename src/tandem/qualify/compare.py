"""Sets two matched benchmarks side by side, and says which differences are larger than the noise."""

import re
import statistics
from typing import Literal

import msgspec

from tandem.errors import TandemError
from tandem.qualify import drafts
from tandem.qualify.bench import DECODE, FIGURES, FIRST_TOKEN, LATENCY, PREFILL, TOTAL, BenchResult, Point
from tandem.qualify.bench_report import point_drafts, protocol_sentence
from tandem.qualify.reports.document import Block, Document, Table
from tandem.qualify.reports.plot import Plot
from tandem.qualify.reports.publish import Result, number, server_blocks, setup, setup_sentence
from tandem.qualify.server import ServerFacts

# Fields whose absence changes the work that was timed.
_SAMPLING_FIELDS = {"ignore_eos", "reasoning_effort", "seed", "top_k"}
# A difference below this is the client's own jitter, however steady the runs were.
_TIMER_NOISE_SECONDS = 0.005


class Difference(msgspec.Struct):
    """One figure at one load: the two servers' medians, and whether they differ by more than the noise."""

    load: str
    figure: str
    a: float
    b: float
    change_percent: float
    spread_percent: float | None
    """The wider of the two sides' ranges, as a share of A's median."""
    finding: Literal["no difference", "B is slower", "B is faster", "one run: no spread"]


class Comparison(Result):
    """The report of `tandem compare`, with both benchmarks in full."""

    a: BenchResult
    b: BenchResult
    differences: list[Difference]
    hashes_agree: dict[str, bool]

    @property
    def problems(self) -> list[str]:
        return [f"{name}: {text}" for name, side in (("A", self.a), ("B", self.b)) for text in side.problems]

    @property
    def verdict(self) -> Literal["PASS", "FAIL", "NOT RUN"]:
        if self.problems or any(difference.finding == "B is slower" for difference in self.differences):
            return "FAIL"
        return "PASS" if any(difference.spread_percent is not None for difference in self.differences) else "NOT RUN"


def compare(a: BenchResult, b: BenchResult, threshold_percent: float) -> Comparison:
    if mismatches := _mismatches(a, b):
        raise TandemError(f"The runs are not matched: {'; '.join(mismatches)}. Measure both sides the same way.")
    pairs = [(p, q) for p, q in zip(a.points, b.points, strict=False) if p.runs and q.runs]
    differences = [d for p, q in pairs for figure in FIGURES if (d := _difference(p, q, figure, threshold_percent))]
    return Comparison(a, b, differences, {p.label: len(_hashes(p) | _hashes(q)) == 1 for p, q in pairs})


def in_doubt(a: Point, b: Point, threshold_percent: float) -> bool:
    """Return whether some medians are far enough apart to matter. Three runs are too few to tell that from chance."""
    found = (_difference(a, b, figure, threshold_percent) for figure in FIGURES)
    return any(difference and abs(difference.change_percent) > threshold_percent for difference in found)


def _mismatches(a: BenchResult, b: BenchResult) -> list[str]:
    ours, theirs = msgspec.structs.asdict(a.protocol), msgspec.structs.asdict(b.protocol)
    found = [f"{name} is {ours[name]} in A and {theirs[name]} in B" for name in ours if ours[name] != theirs[name]]
    if fields := (set(a.refused_fields) ^ set(b.refused_fields)) & _SAMPLING_FIELDS:
        found.append(f"only one server took {', '.join(sorted(fields))}")
    for p, q in [] if found else zip(a.points, b.points, strict=False):
        if p.prompt_hash != q.prompt_hash:
            found.append(f"the prompts for {p.label} differ")
        for name in ("prompt_tokens",) if a.protocol.prompts_hash else ("prompt_tokens", "completion_tokens"):
            x, y = ([getattr(sample, name) or 0 for sample in point.samples] for point in (p, q))
            x_median, y_median = statistics.median(x or [0]), statistics.median(y or [0])
            if min(x_median, y_median) and abs(x_median - y_median) > 0.02 * x_median:
                found.append(f"{name} for {p.label} is {x_median:g} in A and {y_median:g} in B")
    return found


def _hashes(point: Point) -> set[tuple[str, ...]]:
    return {tuple(sample.output_hash for sample in run.samples) for run in point.runs}


def _difference(p: Point, q: Point, figure: str, threshold_percent: float) -> Difference | None:
    ours, theirs = p.figures()[figure], q.figures()[figure]
    if not ours or not theirs:
        return None
    if not p.prompt_tokens and figure in (TOTAL, LATENCY):  # Answers to the user's own prompts differ in length.
        return None
    a, b = statistics.median(ours), statistics.median(theirs)
    change = 100 * (b - a) / a
    if min(len(ours), len(theirs)) < 2:
        return Difference(p.label, figure, a, b, change, None, "one run: no spread")
    spread = 100 * max(map(_range, (ours, theirs))) / a
    timed = p.figures()[FIRST_TOKEN if figure in (FIRST_TOKEN, PREFILL) else LATENCY]
    jitter = 100 * _TIMER_NOISE_SECONDS / statistics.median(timed) if timed else 0
    if abs(change) <= max(spread, threshold_percent, jitter):
        return Difference(p.label, figure, a, b, change, spread, "no difference")
    slower = (change > 0) == (figure in (FIRST_TOKEN, LATENCY))
    return Difference(p.label, figure, a, b, change, spread, "B is slower" if slower else "B is faster")


def _range(values: list[float]) -> float:
    """Return the range of the values.

    From seven runs on, the extremes are left out, so that more runs sharpen the test.
    """
    ordered = sorted(values)
    trim = len(ordered) // 7
    return ordered[-1 - trim] - ordered[trim]


def compare_document(result: Comparison) -> Document:
    findings = sorted({d.finding for d in result.differences if d.finding.startswith("B")}, reverse=True)
    verdict = "; ".join(result.problems) or "; ".join(
        f"{finding} in {' and '.join(dict.fromkeys(_name(d) for d in result.differences if d.finding == finding))}"
        for finding in findings
    )
    judged = result.verdict != "NOT RUN"
    verdict = verdict or (
        "no difference beyond the spread" if judged else "one run has no spread, so nothing was judged"
    )
    rows = [
        [
            d.load,
            d.figure,
            number(d.a),
            number(d.b),
            f"{d.change_percent:+.1f}%",
            "n/a" if d.spread_percent is None else f"{d.spread_percent:.1f}%",
            d.finding,
        ]
        for d in result.differences
    ]
    states = {condition.name: condition.state for condition in result.b.conditions}
    summary: list[Block] = [
        f"{result.verdict}: {verdict}.",
        *(
            f"{name} is {server.identity.get('model')} at {server.url}. {setup_sentence(server)}"
            for name, server in (("A", result.a.server), ("B", result.b.server))
        ),
        _what_differs(result.a.server, result.b.server),
        protocol_sentence(result.a),
        Table(["Load", "Figure", "A", "B", "Δ%", "Spread", "Finding"], rows),
        *_draft_table(result),
        *(f"Output hashes {'agree' if same else 'differ'} at {load}." for load, same in result.hashes_agree.items()),
        Table(["Condition", "A", "B"], [[c.name, c.state, states.get(c.name, "")] for c in result.a.conditions]),
    ]
    plots = [
        Plot(
            f"{figure} ({p.label})",
            "run",
            {n: list(enumerate(x.figures()[figure], 1)) for n, x in (("A", p), ("B", q))},
        )
        for p, q in zip(result.a.points, result.b.points, strict=False)
        for figure in (PREFILL, DECODE)
    ]
    servers = [*server_blocks(result.a.server, "Server A"), *server_blocks(result.b.server, "Server B")]
    return Document("Matched comparison", summary, [*plots, *servers, result.byline])


def _draft_table(result: Comparison) -> list[Block]:
    rows = [
        [point.label, name, *point_drafts(point)]
        for name, side in (("A", result.a), ("B", result.b))
        for point in side.points
        if any(run.drafts for run in point.runs)
    ]
    return [Table(["Load", "Server", *drafts.COLUMNS], rows)] if rows else []


def _what_differs(a: ServerFacts, b: ServerFacts) -> Block:
    ours, theirs = _traits(a), _traits(b)
    names = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
    rows = [[name, ours.get(name, "-"), theirs.get(name, "-")] for name in names]
    return Table(["What differs", "A", "B"], rows) if rows else "The two servers describe themselves alike."


def _traits(server: ServerFacts) -> dict[str, str]:
    identity, status = server.identity, server.status
    traits = {name: identity.get(name) for name in ("model", "weights")} | setup(server)
    traits |= {"context": server.max_context, "link": status.get("link"), "dtype": status.get("dtype")}
    for group in ("versions", "environment", "kernels"):
        if isinstance(values := status.get(group), dict):
            traits |= {f"{group}: {name}": value for name, value in values.items()}
    flag = "command"
    for word in map(str, status.get("launch_arguments") or []):
        if re.match("--?[A-Za-z]", word):
            flag, _, word = word.partition("=")
        traits[flag] = f"{traits.get(flag) or ''} {word}".strip()
    return {name: str(value) or "set" for name, value in traits.items() if value is not None}


def _name(difference: Difference) -> str:
    return difference.figure.partition(",")[0].lower()
