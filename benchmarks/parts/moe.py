"""Times a mixture of experts, whose 16-bit config is served as FP8."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace

from benchmarks.parts import ranks, serving
from benchmarks.support import client
from benchmarks.support.bench import Bench
from benchmarks.support.client import PROMPT
from benchmarks.support.table import Row


def moe(bench: Bench) -> Iterator[Row]:
    yield from _named(_served(_for_moe(bench)))


def moe_int4(bench: Bench) -> Iterator[Row]:
    yield from _named(serving.int4(_for_moe(bench)))


def moe_inside(bench: Bench) -> Iterator[Row]:
    found = ranks.profile(_for_moe(bench), "MoE: decode step, drafts off")
    bench.profiles["MoE: prefill"] = found["prefill"]
    yield from _named([ranks.launches_row(found)])
    spread = found["routing"]
    what = f"MoE: experts that {spread['rows']} rows touch in a layer"
    remark = f"independent rows touch {spread['expected']:.1f}; a prefill touches {spread['prefill_share']:.0%} of all"
    yield Row(what, spread["touched"], "experts", remark, more_is_better=True)


def _served(bench: Bench) -> Iterator[Row]:
    began = time.perf_counter()
    with bench.serve("--num-speculative-tokens", 0, "--max-num-seqs", 8) as server:
        yield Row("Launch to ready", time.perf_counter() - began, "s")
        [rank] = client.status(server.url)["ranks"]
        sizes = f"{rank['planned_bytes'] / 1e9:.2f} GB planned, {rank['memory_bytes'] / 1e9:.2f} allocated"
        yield Row("The memory plan's error", 100 * abs(rank["planned_bytes"] / rank["memory_bytes"] - 1), "%", sizes)
        yield from serving.one_stream_rows(bench, server.url)
        yield serving.streams_row(bench, server.url, 8)
    yield from serving.drafts(bench, contexts=(PROMPT,))


def _for_moe(bench: Bench) -> Bench:
    return replace(bench, model=bench.options.moe, quantization="fp8")


def _named(rows: Iterable[Row]) -> Iterator[Row]:
    return (replace(row, what=f"MoE: {row.what}") for row in rows)
