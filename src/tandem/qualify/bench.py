"""Measures speed under stated conditions, and checks that each of them held."""

import asyncio
import contextlib
import hashlib
import json
import random
import secrets
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from tandem.errors import TandemError
from tandem.qualify import prompts
from tandem.qualify.client import LONG_WAIT, Endpoint, Metrics
from tandem.qualify.conditions import (
    FINISHED,
    RUNNING,
    SAMPLING_INTERVAL,
    Condition,
    finished_alone,
    full_length,
    nothing_cached,
    ran_alone,
)
from tandem.qualify.detectors import find_loop, find_wall
from tandem.qualify.drafts import Drafts, drafts_between
from tandem.qualify.prompt_file import PromptFile
from tandem.qualify.reply import CHAT, Call, Reply
from tandem.qualify.reports.publish import Result
from tandem.qualify.server import ServerFacts, describe

RUNS_IN_DOUBT = 7
# The chat template, its sentence on effort, and the instruction that ends the prompt.
_FRAME_TOKENS = 62


class Protocol(msgspec.Struct):
    """What a benchmark sends and how often. Two runs can be compared only if their protocols are equal."""

    prompt_tokens: list[int] = msgspec.field(default_factory=lambda: [8063])
    concurrency: list[int] = msgspec.field(default_factory=lambda: [1])
    output_tokens: int = 589
    runs: int = 3
    seed: int = 42
    temperature: float = 1.0
    top_p: float = 0.95
    top_k: int = 20
    effort: str = "low"
    prompts_hash: str | None = None
    """Names the user's own prompts. None means generated prompts of `prompt_tokens`."""

    def request_fields(self) -> dict[str, Any]:
        fields = {
            "max_tokens": self.output_tokens,
            "seed": self.seed,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k,
            "presence_penalty": 0,
            "reasoning_effort": self.effort,
        }
        # The user's prompts end where the model ends them, because text forced past its end distorts acceptance.
        return fields if self.prompts_hash else fields | {"ignore_eos": True}


class Sample(msgspec.Struct):
    """The sizes and times of one request. A value is None if the server's reply did not give it."""

    prompt_tokens: int | None
    completion_tokens: int | None
    cached_tokens: int | None
    first_token_seconds: float | None
    decode_rate: float | None
    seconds: float
    output_hash: str


class Run(msgspec.Struct):
    """One pass over a point's prompts. The prompts go in batches, which have one request for each stream."""

    samples: list[Sample]
    seconds: float
    gaps_ms: list[float]
    """Between the events of each stream."""
    conditions: list[Condition]
    drafts: list[Drafts] = []
    """One for each batch, if the server counts drafts."""


class Point(msgspec.Struct):
    """The runs at one prompt length and one number of streams."""

    prompt_tokens: int
    """0 for the user's own prompts."""
    concurrency: int
    prompt_hash: str
    runs: list[Run] = []

    @property
    def label(self) -> str:
        size = f"{self.prompt_tokens:,} in" if self.prompt_tokens else "own prompts"
        return f"{size}, 1 stream" if self.concurrency == 1 else f"{size}, {self.concurrency} streams"

    @property
    def samples(self) -> list[Sample]:
        return [sample for run in self.runs for sample in run.samples]

    def figures(self) -> dict[str, list[float]]:
        """Return each figure's value in each run that has one."""
        per_run = [_figures(run, self.concurrency) for run in self.runs]
        return {name: [v for run in per_run if (v := run[name]) is not None] for name in FIGURES}


class BenchResult(Result):
    """The report of `tandem bench` on one server."""

    server: ServerFacts
    protocol: Protocol
    points: list[Point] = msgspec.field(default_factory=list)
    refused_fields: list[str] = msgspec.field(default_factory=list)
    faults: list[str] = msgspec.field(default_factory=list)
    remarks: list[str] = msgspec.field(default_factory=list)

    @property
    def conditions(self) -> list[Condition]:
        """Return each condition at its worst."""
        order = ("violated", "unverifiable", "verified")
        every = [condition for point in self.points for run in point.runs for condition in run.conditions]
        names = dict.fromkeys(condition.name for condition in every)
        return [min((c for c in every if c.name == name), key=lambda c: order.index(c.state)) for name in names]

    @property
    def problems(self) -> list[str]:
        return self.faults + [f"'{c.name}' did not hold: {c.detail}" for c in self.conditions if c.state == "violated"]


FIRST_TOKEN, PREFILL, DECODE, TOTAL, LATENCY = FIGURES = (
    "First token, s",
    "Prefill, tok/s",
    "Decode, tok/s a stream",
    "Output, tok/s in all",
    "Whole request, s",
)


def _figures(run: Run, streams: int) -> dict[str, float | None]:
    def median(values: list[float | None]) -> float | None:
        return statistics.median(v for v in values if v) if any(values) else None

    def rate(tokens: list[int | None], seconds: float) -> float | None:
        return sum(t for t in tokens if t) / seconds if all(tokens) and seconds else None

    samples = run.samples
    batches = [samples[start : start + streams] for start in range(0, len(samples), streams)]
    prefill_seconds = sum(max(s.first_token_seconds or 0 for s in batch) for batch in batches)
    return {
        FIRST_TOKEN: median([s.first_token_seconds for s in samples]),
        PREFILL: rate([s.prompt_tokens for s in samples], prefill_seconds),
        DECODE: median([s.decode_rate for s in samples]),
        TOTAL: rate([s.completion_tokens for s in samples], run.seconds),
        LATENCY: median([s.seconds for s in samples]),
    }


def bench_call(protocol: Protocol, prompt_tokens: int, stream: int = 0) -> Call:
    """Build a benchmark request, which has the same bytes on every machine.

    Each stream has its own prompt, so that no stream can reuse another's.
    """
    text = " ".join(prompts.prose(prompt_tokens - _FRAME_TOKENS, random.Random(1000 * prompt_tokens + stream)))
    messages = [prompts.user(text + "\n\nTell me a long story about the people and animals above.")]
    return Call("benchmark", CHAT, {"messages": messages} | protocol.request_fields())


def own_batches(protocol: Protocol, own: PromptFile, streams: int) -> list[list[Call]]:
    """Cut the user's prompts into batches of one for each stream. The first prompts fill up the last batch."""
    calls = [Call("benchmark", CHAT, protocol.request_fields() | request) for request in own.requests]
    starts = range(0, len(calls), streams)
    return [[calls[(start + stream) % len(calls)] for stream in range(streams)] for start in starts]


async def measure(
    endpoints: Sequence[Endpoint],
    protocol: Protocol,
    say: Callable[[str], None],
    stall: float = LONG_WAIT,
    in_doubt: Callable[..., bool] | None = None,
    own: PromptFile | None = None,
) -> list[BenchResult]:
    """Several servers take turns, in an order that reverses each time, so that drift favours none.

    `in_doubt` is shown each server's point after the protocol's runs, and may ask for more.
    """
    results = [BenchResult(await describe(endpoint), protocol) for endpoint in endpoints]
    for result in results:
        limit, needed = result.server.max_context, max(protocol.prompt_tokens) + protocol.output_tokens
        if limit and needed > limit and not own:
            raise TandemError(
                f"The benchmark needs {needed:,} tokens of context and the server has {limit:,}. "
                "Lower --prompt-tokens or --output-tokens."
            )
    turns = list(zip(endpoints, results, strict=True))
    for tokens in protocol.prompt_tokens:
        for streams in protocol.concurrency:
            if own:
                batches, digest = own_batches(protocol, own, streams), own.digest
            else:
                batches = [[bench_call(protocol, tokens, stream) for stream in range(streams)]]
                messages = json.dumps([call.body["messages"] for call in batches[0]])
                digest = hashlib.sha256(messages.encode()).hexdigest()[:16]
            for endpoint, result in turns:
                result.points.append(Point(tokens, streams, digest))
                say(f"{endpoint.base}: {result.points[-1].label}: warming up")
                short = [call.amended(max_tokens=min(32, protocol.output_tokens)) for call in batches[0]]
                await _run_batch(endpoint, short, result, stall)
            for index in range(max(protocol.runs, RUNS_IN_DOUBT)):
                if index == protocol.runs and not (in_doubt and in_doubt(*(each.points[-1] for each in results))):
                    break
                for endpoint, result in turns[:: -1 if index % 2 else 1]:
                    if any(each.faults for each in results):
                        return results
                    say(f"{endpoint.base}: {result.points[-1].label}: run {index + 1}")
                    if run := await _run(endpoint, batches, result, stall):
                        result.points[-1].runs.append(run)
    return results


async def _run(endpoint: Endpoint, batches: list[list[Call]], result: BenchResult, stall: float) -> Run | None:
    """Send the batches one after another. Returns None after a fault, which is then in `result`."""
    run = Run(samples=[], seconds=0.0, gaps_ms=[], conditions=[])
    for calls in batches:
        if (batch := await _run_batch(endpoint, calls, result, stall)) is None:
            return None
        run.samples += batch.samples
        run.seconds += batch.seconds
        run.gaps_ms += batch.gaps_ms
        run.conditions += batch.conditions
        run.drafts += batch.drafts
    return run


async def _run_batch(endpoint: Endpoint, calls: list[Call], result: BenchResult, stall: float) -> Run | None:
    before = await _settled_metrics(endpoint, lambda metrics: not metrics.total(*RUNNING))
    during: list[Metrics] = []

    async def watch() -> None:
        while before.total(*RUNNING) is not None:
            await asyncio.sleep(SAMPLING_INTERVAL)
            during.append(await endpoint.metrics())

    watcher = asyncio.create_task(watch())
    try:
        salted = [endpoint.uncached(call, secrets.token_hex(16)) for call in calls]
        replies = await asyncio.gather(*(endpoint.send(call, stall, LONG_WAIT) for call in salted))
    finally:
        watcher.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await watcher
    result.refused_fields = sorted(endpoint.refused_fields)
    for reply in replies:
        inspect_reply(reply, result.faults, result.remarks)
    if result.faults:
        return None
    after = await metrics_after(endpoint, before, len(calls))
    conditions = [
        nothing_cached(replies),
        ran_alone(len(calls), before, during),
        finished_alone(len(calls), before, after),
    ]
    if not result.protocol.prompts_hash:
        conditions.append(full_length(replies))
    samples = list(map(sample_of, replies))
    gaps = [round(1000 * gap, 2) for reply in replies for gap in reply.gaps]
    seconds = max(reply.ended for reply in replies) - min(reply.started for reply in replies)
    drafts = drafts_between(before, after, output_tokens(samples))
    return Run(samples, seconds, gaps, conditions, [drafts] if drafts else [])


def output_tokens(samples: Sequence[Sample]) -> int:
    return sum(sample.completion_tokens or 0 for sample in samples)


def sample_of(reply: Reply) -> Sample:
    return Sample(
        reply.prompt_tokens,
        reply.completion_tokens,
        reply.cached_tokens,
        reply.first_token_seconds,
        reply.decode_rate,
        reply.ended - reply.started,
        reply.digest,
    )


def inspect_reply(reply: Reply, faults: list[str], remarks: list[str]) -> None:
    """Text forced past its end may repeat itself on a sound server. A wall of '!' is how NaN looks."""
    if reply.failure and reply.refused:
        raise TandemError(
            f"The server refused the benchmark's request ({reply.failure.detail}). "
            "Check --model and --api-key, or use shorter prompts."
        )
    wall = find_wall(reply.output, cut_short=True)
    if fault := reply.failure or (wall if wall and "!!!!!" in wall.detail else None):
        faults.append(str(fault))
    elif not reply.output:
        faults.append("empty content: a successful response with no text")
    remark = "Some output repeats itself, which flatters a server that drafts tokens."
    if (wall or find_loop(reply.output, cut_short=True)) and remark not in remarks:
        remarks.append(remark)


async def metrics_after(endpoint: Endpoint, before: Metrics, requests: int) -> Metrics:
    """Scrape the metrics once they count this many more finished requests than `before`."""
    expected = (before.total(FINISHED) or 0) + requests
    return await _settled_metrics(endpoint, lambda m: (n := m.total(FINISHED)) is None or n >= expected)


async def _settled_metrics(endpoint: Endpoint, settled: Callable[[Metrics], bool]) -> Metrics:
    """Read the metrics until they are `settled`. A server's counters can lag a moment behind its last byte."""
    for _ in range(8):
        if settled(metrics := await endpoint.metrics()):
            break
        await asyncio.sleep(SAMPLING_INTERVAL / 2)
    return metrics
