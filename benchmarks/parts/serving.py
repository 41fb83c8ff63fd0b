"""Times streams and prompts through the real server, over HTTP."""

import asyncio
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.support import client
from benchmarks.support.bench import OUTPUT, Bench
from benchmarks.support.client import PROMPT, Stream
from benchmarks.support.table import Row, rate_row

IN_A_STRING = {"structured_outputs": {"regex": r'[^"\\]*'}}
LONG = 131_072


def plain(bench: Bench) -> Iterator[Row]:
    began = time.perf_counter()
    with bench.serve("--num-speculative-tokens", 0, "--max-num-seqs", 32) as server:
        client.one(server.url, bench.prompt(16), 1)
        yield Row("Launch to first answer", time.perf_counter() - began, "s")
        yield from one_stream_rows(bench, server.url)
        for count in (8, 32):
            yield streams_row(bench, server.url, count)


def one_stream_rows(bench: Bench, url: str) -> tuple[Row, Row]:
    """Return the rows for one stream's decode and prefill, on a server with drafts off."""
    decode, prefill = bench.one_stream(url)
    prompt, output = bench.tokens(PROMPT), bench.tokens(OUTPUT)
    share = bench.share_of_limit(url, 1000 / decode, 1, PROMPT + OUTPUT // 2)
    return (
        rate_row(f"One stream, drafts off, {prompt:,} in / {output} out", decode, share),
        rate_row(f"Prefill of {prompt:,} tokens, to the first token", prefill),
    )


def streams_row(bench: Bench, url: str, count: int) -> Row:
    rate = bench.streams_rate(url, count)
    share = bench.share_of_limit(url, 1000 * count / rate, count, 1024)
    return rate_row(f"{count} streams, drafts off, 1K context", rate, share)


def drafts(bench: Bench, contexts: tuple[int, ...] = (PROMPT, LONG)) -> Iterator[Row]:
    with bench.serve("--num-speculative-tokens", 3, "--max-num-seqs", 2) as server:
        for context in contexts:
            step = bench.step_ms(server.url, context)
            what = f"One stream, 3 drafts, whole step, {bench.tokens(context):,} of context"
            yield Row(what, step, "ms", bench.share_of_limit(server.url, step, 1, context, drafts=3))


def long(bench: Bench) -> Iterator[Row]:
    with bench.serve() as server:
        prompt = bench.prompt(100_000)
        long_run, gap = asyncio.run(_beside_a_stream(bench, server.url, prompt))
        yield Row(f"Another stream's longest gap during a prefill of {len(prompt):,} tokens", gap, "s")
        follow_up = client.one(server.url, prompt + long_run.tokens + bench.prompt(100), 4)
        cached = f"{follow_up.cached_tokens:,} tokens cached"
        yield Row(f"First token of a {bench.tokens(100)}-token follow-up", follow_up.first_token_seconds, "s", cached)
        prompt = bench.prompt(200_000)
        run = client.one(server.url, prompt, 4)
        client.require_no_restart(server.url)
        yield Row(f"First token of a prompt of {len(prompt):,} tokens", run.first_token_seconds, "s")


def int4(bench: Bench) -> Iterator[Row]:
    bench = replace(bench, quantization="int4")
    with bench.serve("--num-speculative-tokens", 0, "--max-num-seqs", 1) as server:
        decode, _ = one_stream_rows(bench, server.url)
        yield replace(decode, what="One stream, drafts off, INT4 weights")


def int8(bench: Bench) -> Iterator[Row]:
    with replace(bench, quantization="int8").serve("--num-speculative-tokens", 3, "--max-num-seqs", 1) as server:
        yield Row("One stream, 3 drafts, whole step, INT8", bench.step_ms(server.url, PROMPT), "ms")


def streams(bench: Bench) -> Iterator[Row]:
    with bench.serve("--num-speculative-tokens", 3, "--max-num-seqs", 32) as server:
        yield from _drafting_streams(bench, server.url, "")
        free, held = bench.step_ms(server.url, 900), bench.step_ms(server.url, 900, **IN_A_STRING)
        yield Row("A step with 3 drafts under a grammar, against one without", held / free, "times")


def streams_int4(bench: Bench) -> Iterator[Row]:
    with replace(bench, quantization="int4").serve("--num-speculative-tokens", 3, "--max-num-seqs", 32) as server:
        yield from _drafting_streams(bench, server.url, ", INT4")


def dflash(bench: Bench) -> Iterator[Row]:
    flags = ("--draft-model", bench.options.draft_model, "--num-speculative-tokens", 7, "--max-num-seqs", 1)
    with bench.serve(*flags) as server:
        for context in (PROMPT, LONG):
            what = f"DFlash2, 7 drafts, whole step, {bench.tokens(context):,} of context"
            yield Row(what, bench.step_ms(server.url, context), "ms")


def dflash_prefill(bench: Bench) -> Iterator[Row]:
    """Two servers take turns, since a card's clock drifts by as much as the difference."""
    small, length = _small_pools(bench), bench.tokens(PROMPT)
    for name, flags in {"MTP": (), "drafts off": ("--num-speculative-tokens", 0)}.items():
        with bench.serve("--draft-model", bench.options.draft_model, *small) as one, bench.serve(*small, *flags) as two:
            turns = [
                [client.one(server.url, bench.prompt(PROMPT), 2).first_token_seconds for server in (one, two)]
                for _ in range(3 * bench.options.repeats)
            ]
        with_dflash, base = map(statistics.median, zip(*turns, strict=True))
        rates = f"{length / with_dflash:,.0f} tok/s against {length / base:,.0f}"
        yield Row(f"A prefill's time with DFlash2, against {name}", with_dflash / base, "times", rates)


def two_ranks(bench: Bench) -> Iterator[Row]:
    flags = ("--devices", ",".join([bench.options.device] * 2), "-tp", 2, "--num-speculative-tokens", 3)
    with bench.serve(*flags, *_small_pools(bench)) as server:
        runs = [client.one(server.url, bench.prompt(PROMPT), 40) for _ in range(bench.options.repeats)]
    length = bench.tokens(PROMPT)
    prefill = length / statistics.median(run.first_token_seconds for run in runs)
    yield rate_row(f"TP2, both ranks on the card: prefill of {length:,} tokens", prefill)
    step = statistics.median(client.joint_step_seconds([run]) for run in runs)
    yield Row("TP2, both ranks on the card: a step with 3 drafts", 1000 * step, "ms")


def _small_pools(bench: Bench) -> tuple[object, ...]:
    """Return the flags under which two ranks fit on one card."""
    return "--max-num-seqs", 1, "--max-model-len", bench.tokens(16384), "--kv-cache-tokens", bench.tokens(16384)


def _drafting_streams(bench: Bench, url: str, suffix: str) -> Iterator[Row]:
    for count in (8, 32):
        step = statistics.median(
            client.joint_step_seconds(bench.streams(url, count)) for _ in range(bench.options.repeats)
        )
        yield Row(f"{count} streams, 3 drafts, whole step, 1K context{suffix}", 1000 * step, "ms")


async def _beside_a_stream(bench: Bench, url: str, prompt: list[int]) -> tuple[Stream, float]:
    other = Stream()
    background = asyncio.create_task(client.stream(url, bench.prompt(100), bench.tokens(50_000), other))
    while len(other.arrivals) < 5 and not background.done():
        await asyncio.sleep(0.02)
    run = await client.stream(url, prompt, 16)
    if background.done():
        raise RuntimeError(f"the other stream ended too soon: {background.exception()}")
    background.cancel()
    return run, other.longest_gap(run.sent, run.arrivals[0][0])
