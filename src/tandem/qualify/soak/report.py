"""Sums up a soak's log."""

import itertools
import statistics
from collections import Counter
from typing import Literal

import msgspec

from tandem.qualify.reports.document import Block, Document, Heading, Table
from tandem.qualify.reports.plot import Plot
from tandem.qualify.reports.publish import Result, server_blocks, setup_sentence
from tandem.qualify.server import ServerFacts
from tandem.qualify.soak.log import Count, Incident, SoakLog
from tandem.qualify.units import span_text

NO_EVIDENCE = "Without a finished soak, this report is no evidence of stability."
EVIDENCE_HOURS = 24
TOO_SHORT = f"A soak of under {EVIDENCE_HOURS} hours is no evidence of stability."
_PLOT_POINTS = 200
_LISTED_INCIDENTS = 50


class EarlierCount(msgspec.Struct):
    """The totals of an earlier part of the soak, which ended when the server's identity changed."""

    since: str
    covered_seconds: float
    faults: dict[str, int]
    ended_by: list[str]


class SoakSummary(msgspec.Struct):
    """The totals of a soak, worked out from its log."""

    since: str
    duration_seconds: float
    covered_seconds: float
    runs: int
    streams: int
    requests: int
    live_requests: int
    tokens: int
    probe_rounds: int
    longest_prompt: int
    wrong_from_start: list[str]
    excused: int
    """Loops and short answers that were shown to be the model's own."""
    faults: dict[str, int]
    degenerate_hashes: dict[str, int]
    incidents: list[Incident]
    notes: list[str]
    decode_rates: list[tuple[float, float]]
    """(covered seconds, tokens a second in one stream)."""
    first_token_seconds: list[tuple[float, float]]
    earlier_counts: list[EarlierCount]
    caveat: str | None = None
    """Why this soak is no evidence of stability."""

    def __post_init__(self) -> None:
        short = self.covered_seconds < EVIDENCE_HOURS * 3600
        self.caveat = NO_EVIDENCE if not self.finished else TOO_SHORT if short else None

    @property
    def finished(self) -> bool:
        return self.covered_seconds >= self.duration_seconds > 0

    @property
    def sentence(self) -> str:
        found = ", ".join(f"{kind} ({times})" for kind, times in self.faults.items())
        return (
            f"{span_text(self.covered_seconds)} of {span_text(self.duration_seconds)} covered "
            f"in {self.requests + self.live_requests:,} requests; "
            + (f"incidents: {found}" if found else "no incident")
        )


class SoakResult(Result):
    """The report of `tandem soak`."""

    verdict: Literal["PASS", "FAIL", "UNFINISHED"]
    server: ServerFacts
    soak: SoakSummary


def soak_result(log: SoakLog, server: ServerFacts, faults_this_run: int = 0) -> SoakResult:
    soak = summarise(log)
    if soak.faults or faults_this_run:
        return SoakResult("FAIL", server, soak)
    return SoakResult("PASS" if soak.finished else "UNFINISHED", server, soak)


def summarise(log: SoakLog) -> SoakSummary:
    count = log.count
    return SoakSummary(
        since=count.since,
        duration_seconds=count.duration,
        covered_seconds=count.seconds,
        runs=len(count.starts),
        streams=count.starts[-1].streams if count.starts else 0,
        requests=count.total("requests"),
        live_requests=count.total("live_requests"),
        tokens=count.total("tokens"),
        probe_rounds=count.total("probe_rounds"),
        longest_prompt=count.baseline.context if count.baseline else 0,
        wrong_from_start=count.baseline.wrong_from_start if count.baseline else [],
        excused=count.total("excused"),
        faults=count.faults,
        degenerate_hashes=dict(Counter(i.output_hash for i in count.incidents if i.output_hash)),
        incidents=count.incidents,
        notes=[f"{note.at} {note.text}" for note in count.notes],
        decode_rates=_timeline(count, "decode_rate"),
        first_token_seconds=_timeline(count, "first_token_seconds"),
        earlier_counts=[
            EarlierCount(old.since, old.seconds, old.faults, new.changed) for old, new in itertools.pairwise(log.counts)
        ],
    )


def _timeline(count: Count, name: str) -> list[tuple[float, float]]:
    times = itertools.accumulate(span.seconds for span in count.spans)
    points = [(at, getattr(span, name)) for at, span in zip(times, count.spans, strict=True) if getattr(span, name)]
    size = len(points) // _PLOT_POINTS + 1
    groups = [points[start : start + size] for start in range(0, len(points), size)]
    return [(round(group[-1][0], 1), statistics.median(value for _, value in group)) for group in groups]


def soak_document(result: SoakResult) -> Document:
    soak = result.soak
    summary: list[Block] = [f"{result.verdict}: {soak.sentence}.", setup_sentence(result.server)]
    if soak.caveat:
        summary.append(soak.caveat + ("" if soak.finished else " Run the same command again to resume."))
    if soak.wrong_from_start:
        summary.append(f"Wrong from the start, so not counted as corruption: {', '.join(soak.wrong_from_start)}.")
    for old in soak.earlier_counts:
        summary.append(
            f"The server's identity changed ({', '.join(old.ended_by)}). The count that began at {old.since} is not "
            f"included: {span_text(old.covered_seconds)}, incidents: {', '.join(old.faults) or 'none'}."
        )
    details = [*soak_blocks(soak), *server_blocks(result.server), result.byline]
    return Document(f"Soak of {result.server.identity.get('model')}", summary, details)


def soak_blocks(soak: SoakSummary) -> list[Block]:
    totals = {
        "Counting since": soak.since,
        "Covered": span_text(soak.covered_seconds),
        "Times resumed": str(max(0, soak.runs - 1)),
        "Streams": str(soak.streams),
        "Requests": f"{soak.requests:,}",
        "Live requests": f"{soak.live_requests:,}",
        "Tokens generated": f"{soak.tokens:,}",
        "Rounds of probes": f"{soak.probe_rounds:,}",
        "Longest prompt": f"about {soak.longest_prompt:,} tokens",
        "The model's own loops and short answers": f"{soak.excused:,}",
    }
    unit, scale = ("hours", 3600) if soak.covered_seconds > 7200 else ("minutes", 60)
    marks = [incident.covered_seconds / scale for incident in soak.incidents]
    blocks: list[Block] = [Heading("Soak"), Table(["Total", "Value"], [list(item) for item in totals.items()])]
    for title, points in (("Decode, tok/s a stream", soak.decode_rates), ("First token, s", soak.first_token_seconds)):
        blocks.append(Plot(title, f"{unit} covered", {"median": [(x / scale, y) for x, y in points]}, marks))
    if soak.incidents:
        rows = [
            [i.at, span_text(i.covered_seconds), i.kind, i.output_hash or "", i.file or "", f"{i.request}: {i.detail}"]
            for i in soak.incidents[:_LISTED_INCIDENTS]
        ]
        blocks += [Heading("Incidents"), Table(["At", "After", "Fault", "Output hash", "File", "Detail"], rows)]
        if len(soak.incidents) > len(rows):
            blocks.append(f"The log has {len(soak.incidents) - len(rows)} more.")
    return [*blocks, *soak.notes]
