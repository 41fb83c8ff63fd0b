"""Times a GGUF file from the disk, such as the one that scripts/write_random_gguf.py writes."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.support import client, full_size
from benchmarks.support.bench import Bench
from benchmarks.support.client import PROMPT
from benchmarks.support.table import Row, rate_row
from tests.support.server import TANDEM, launch


def gguf(bench: Bench) -> Iterator[Row]:
    bench = replace(bench, model=bench.options.gguf)
    idle = full_size.idle_bytes(bench.options.device)
    with _loaded(bench, 3, idle) as (url, rows):
        yield from rows
        [rank] = client.status(url)["ranks"]
        weights, file = rank["weight_bytes"], bench.model.stat().st_size
        sizes = f"{weights / 1e9:.2f} GB against {file / 1e9:.2f}"
        yield Row("GGUF: weights on the card, against the file's size", weights / file, "times", sizes)
        yield Row("GGUF: one stream, 3 drafts, whole step", bench.step_ms(url, PROMPT), "ms")
    with _loaded(bench, 0, idle) as (url, rows):
        yield from rows
        decode, prefill = bench.one_stream(url)
        yield rate_row("GGUF: one stream, drafts off", decode)
        yield rate_row(f"GGUF: prefill of {bench.tokens(PROMPT):,} tokens", prefill)
    bf16 = replace(bench, model=bench.options.bf16)
    with bf16.serve(*_flags(bench, 0)) as server:
        _, base = bf16.one_stream(server.url)
    remark = f"bf16: {base:,.0f} tok/s"
    yield Row("GGUF: that prefill's rate, against bf16's", 100 * prefill / base, "%", remark, more_is_better=True)


def _flags(bench: Bench, drafts: int) -> tuple[object, ...]:
    """Return flags under which a prompt is one chunk, however much memory the weights leave."""
    pools = ("--max-num-seqs", 1, "--max-model-len", bench.tokens(16384), "--kv-cache-tokens", bench.tokens(32768))
    return "--num-speculative-tokens", drafts, "--max-num-batched-tokens", bench.tokens(8192), *pools


@contextlib.contextmanager
def _loaded(bench: Bench, drafts: int, idle_bytes: int) -> Iterator[tuple[str, list[Row]]]:
    """Serve the file. Gives the server's URL, and the rows for the time and the host memory that its start took."""
    command = [*TANDEM, "serve", bench.model, "--port", 0, *bench.serve_flags, *_flags(bench, drafts)]
    began = time.perf_counter()
    with launch(*command, *bench.options.flags, env=bench.environment) as server:
        with full_size.resident_peaks(server.process.pid) as peaks:
            client.one(server.wait_until_ready().url, bench.prompt(16), 1)
            seconds = time.perf_counter() - began
        name, total = f"GGUF, {drafts} drafts", f"all processes together {sum(peaks.values()) / 1e9:.2f} GB"
        above = (max(peaks.values()) - idle_bytes) / 1e9
        rows = [
            Row(f"{name}: launch to first answer", seconds, "s"),
            Row(f"{name}: a process's peak memory, above an idle torch process", above, "GB", total),
        ]
        yield server.url, rows
