"""Builds a benchmark's tables and plots."""

import statistics

import numpy

from tandem.qualify import drafts
from tandem.qualify.bench import DECODE, FIGURES, PREFILL, TOTAL, BenchResult, Point, Protocol
from tandem.qualify.reports.document import Block, Document, Heading, Table
from tandem.qualify.reports.plot import Plot
from tandem.qualify.reports.publish import number, server_blocks, setup_sentence

PERCENTILES = (50, 90, 99)


def median(point: Point, figure: str) -> float | None:
    return statistics.median(values) if (values := point.figures()[figure]) else None


def point_drafts(point: Point) -> list[str]:
    return drafts.draft_cells(batch for run in point.runs for batch in run.drafts)


def protocol_sentence(result: BenchResult) -> str:
    protocol = result.protocol
    runs = " or ".join(map(str, sorted({len(point.runs) for point in result.points})))
    own = "the prompts of --prompts, with at most " if protocol.prompts_hash else ""
    return (
        f"Medians of {runs} after a warm-up; {own}{protocol.output_tokens} tokens out, seed {protocol.seed}, "
        f"temperature {protocol.temperature:g}, top_p {protocol.top_p:g}, top_k {protocol.top_k}, "
        f"effort {protocol.effort}."
    )


def bench_document(result: BenchResult) -> Document:
    unverified = sum(condition.state == "unverifiable" for condition in result.conditions)
    if result.problems:
        verdict = f"FAIL: {'; '.join(result.problems)}."
    else:
        verdict = (
            f"PASS: {unverified} of the conditions could not be verified."
            if unverified
            else "PASS: every condition held."
        )
    return Document(
        f"Benchmark of {result.server.identity.get('model')}",
        [verdict, setup_sentence(result.server), *speed_blocks(result)],
        [*speed_details(result), *server_blocks(result.server), result.byline],
    )


def speed_blocks(result: BenchResult) -> list[Block]:
    rows = []
    for point in result.points:
        if point.runs:
            tokens_in = statistics.median_low(sample.prompt_tokens or 0 for sample in point.samples)
            tokens_out = statistics.median_low(sample.completion_tokens or 0 for sample in point.samples)
            sizes = [str(point.concurrency), f"{tokens_in or 'n/a'}", f"{tokens_out or 'n/a'}"]
            rows.append([*sizes, *(number(median(point, figure)) for figure in FIGURES), *point_drafts(point)])
    blocks: list[Block] = [
        protocol_sentence(result),
        Table(["Streams", "Tokens in", "Tokens out", *FIGURES, *drafts.COLUMNS], rows),
        Table(["Condition", "State", "Evidence"], [[c.name, c.state, c.detail] for c in result.conditions]),
        *result.remarks,
    ]
    if result.refused_fields:
        blocks.append(f"The server refused these fields, so they were left out: {', '.join(result.refused_fields)}.")
    return blocks


def speed_details(result: BenchResult) -> list[Block]:
    points = [point for point in result.points if point.runs]
    latencies, hashes = [], []
    for point in points:
        waits = [sample.first_token_seconds for sample in point.samples if sample.first_token_seconds]
        gaps = [gap for run in point.runs for gap in run.gaps_ms]
        latencies.append([point.label, *map(_percentiles, (waits, gaps, [s.seconds for s in point.samples]))])
        hashes.append(
            [point.label, point.prompt_hash, ", ".join(dict.fromkeys(r.samples[0].output_hash for r in point.runs))]
        )
    return [
        *_plots(result.protocol, points),
        Heading("Latency: p50 / p90 / p99"),
        Table(["Load", "First token, s", "Between events, ms", "Whole request, s"], latencies),
        Heading("Hashes"),
        Table(["Load", "Prompt", "Outputs of the first stream"], hashes),
    ]


def _percentiles(values: list[float]) -> str:
    return " / ".join(number(float(value)) for value in numpy.percentile(values, PERCENTILES)) if values else "n/a"


def _plots(protocol: Protocol, points: list[Point]) -> list[Plot]:
    def sweep(figure: str, along: str, held: str, unit: str) -> dict[str, list[tuple[float, float]]]:
        series: dict[str, list[tuple[float, float]]] = {}
        for point in sorted(points, key=lambda point: getattr(point, along)):
            if value := median(point, figure):
                series.setdefault(f"{unit}: {getattr(point, held):,}", []).append((getattr(point, along), value))
        return series

    plots = []
    if len(protocol.prompt_tokens) > 1:
        plots += [
            Plot(f, "prompt tokens", sweep(f, "prompt_tokens", "concurrency", "streams")) for f in (PREFILL, DECODE)
        ]
    if len(protocol.concurrency) > 1:
        plots += [Plot(f, "streams", sweep(f, "concurrency", "prompt_tokens", "prompt")) for f in (TOTAL, DECODE)]
    return plots or [
        Plot(figure, "run", {point.label: list(enumerate(point.figures()[figure], 1)) for point in points})
        for figure in (PREFILL, DECODE)
    ]
