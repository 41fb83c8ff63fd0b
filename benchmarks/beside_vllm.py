"""Starts vLLM and Tandem in turn on one card, and compares them on the same prompts.

Both serve random FP8 weights of the same distribution, with no vision tower. With drafts off, the rows are 1, 8 and 32
streams, and a prefill. With MTP's drafts, they are the streams' steps, and agents of the real shape.
"""

import argparse
import contextlib
import json
import shlex
import shutil
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import httpx

from benchmarks.parts.agents import run_real_agents
from benchmarks.support import client, vllm_weights
from benchmarks.support.bench import OUTPUT, Bench, absolute_path, add_options
from benchmarks.support.client import PROMPT
from benchmarks.support.table import Row, Table, compared, python_path, rate_row
from tests.support.planting import PROJECT
from tests.support.server import Server, ServerExited, launch

STREAMS = (1, 8, 32)
MAX_MODEL_LEN = 65_536


def write_fp8_model(source: Path, folder: Path) -> None:
    """Copy the model's small files. A 16-bit config is changed to FP8 in the layout that Qwen publishes."""
    for path in (*source.glob("*.json"), *source.glob("*.jinja")):
        shutil.copyfile(path, folder / path.name)
    config = json.loads((source / "config.json").read_bytes())
    layers = [f"model.language_model.layers.{index}" for index in range(config["text_config"]["num_hidden_layers"])]
    small = ("linear_attn.in_proj_a", "linear_attn.in_proj_b", "mlp.gate", "mlp.shared_expert_gate")
    kept = ["lm_head", "mtp.fc", *(f"{layer}.{name}" for layer in [*layers, "mtp.layers.0"] for name in small)]
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    if config.setdefault("quantization_config", fp8 | {"modules_to_not_convert": kept})["quant_method"] != "fp8":
        sys.exit(f"{source} is quantised in another format. Name the FP8 or the 16-bit model.")
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")


def shared_flags(bench: Bench) -> list[object]:
    return ["--language-model-only", "--max-num-seqs", max(STREAMS), "--max-model-len", bench.tokens(MAX_MODEL_LEN)]


def serve_tandem(bench: Bench, drafts: int) -> AbstractContextManager[Server]:
    return bench.serve(*shared_flags(bench), "--num-speculative-tokens", drafts)


@contextlib.contextmanager
def serve_vllm(bench: Bench, drafts: int) -> Iterator[Server]:
    """Start vLLM with its defaults. Its prefix cache is off by default for these models, and the agents need it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--host", "127.0.0.1", "--port", port, "--load-format", "dummy", "--enable-prompt-tokens-details"]
    if drafts:
        speculation = json.dumps({"method": "mtp", "num_speculative_tokens": drafts})
        flags += ["--speculative-config", speculation, "--enable-prefix-caching"]
    command = [*bench.options.vllm, "serve", bench.model, *flags, *shared_flags(bench), *bench.options.vllm_flags]
    with tempfile.TemporaryDirectory() as folder:
        vllm_weights.write_entry_point(Path(folder))
        environment = python_path(Path(folder), PROJECT) | {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
        environment["CUDA_VISIBLE_DEVICES"] = bench.options.device.partition(":")[2]
        with launch(*command, env=environment) as server:
            server.url = f"http://127.0.0.1:{port}"
            _wait_until_healthy(server)
            version = httpx.get(f"{server.url}/version", trust_env=False).json()["version"]
            weights = "Tandem's distribution" if vllm_weights.LOADED in server.log() else "ITS OWN dummy weights"
            print(f"  The other server is version {version}, with {weights}.", file=sys.stderr)
            yield server


def _wait_until_healthy(server: Server) -> None:
    """Wait with no deadline, since a first start compiles for minutes. The log's last line shows how far it is."""
    shown_at = time.perf_counter()
    while (code := server.process.poll()) is None:
        with contextlib.suppress(httpx.TransportError):
            if httpx.get(f"{server.url}/health", trust_env=False).is_success:
                return
        if time.perf_counter() - shown_at > 30:
            shown_at = time.perf_counter()
            print(" ", server.log().rstrip().rpartition("\n")[2][-200:], file=sys.stderr)
        time.sleep(0.5)
    raise ServerExited(code, server.log()[-8000:])


def rows(serve: Callable[[Bench, int], AbstractContextManager[Server]], bench: Bench, drafts: int) -> Iterator[Row]:
    with serve(bench, drafts) as server:
        # Both servers compile some kernels when they first meet a size.
        client.one(server.url, bench.prompt(PROMPT), 8)
        for count in STREAMS[1:]:
            client.many(server.url, [bench.prompt(900) for _ in range(count)], 8)
        yield from _with_drafts(bench, server.url, drafts) if drafts else _without_drafts(bench, server.url)


def _without_drafts(bench: Bench, url: str) -> Iterator[Row]:
    decode, prefill = bench.one_stream(url)
    yield rate_row("1 stream, drafts off", decode)
    for count in STREAMS[1:]:
        yield rate_row(f"{count} streams, drafts off", bench.streams_rate(url, count))
    yield rate_row(f"Prefill of {bench.tokens(PROMPT):,} tokens", prefill)


def _with_drafts(bench: Bench, url: str, drafts: int) -> Iterator[Row]:
    for count in STREAMS:
        step = statistics.median(_step_ms(bench, url, count) for _ in range(bench.options.repeats))
        yield Row(f"A step with {drafts} drafts, {count} at once", step, "ms")
    if count := bench.options.agents:
        run = run_real_agents(bench, url, count)
        remark = f"{run.recomputed_share:.0%} of history computed again"
        yield Row(f"{count} real agents, {bench.options.turns} turns each, {drafts} drafts", run.seconds, "s", remark)


def _step_ms(bench: Bench, url: str, count: int) -> float:
    """Time a step. The few drafts that are accepted are counted in /metrics, since vLLM's replies leave them out."""
    names = ("vllm:spec_decode_num_drafts_total", "vllm:spec_decode_num_accepted_tokens_total")
    before = [client.counter(url, name) for name in names]
    runs = bench.streams(url, count) if count > 1 else [client.one(url, bench.prompt(PROMPT), bench.tokens(OUTPUT))]
    steps, accepted = (client.counter(url, name) - start for name, start in zip(names, before, strict=True))
    if not steps:
        raise RuntimeError("the server verified no drafts")
    return 1000 * count * (1 + accepted / steps) / client.joint_rate(runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=absolute_path, help="A folder with the model's config and tokenizer files")
    parser.add_argument("--vllm", type=shlex.split, default=["vllm"], help="The command that comes before `serve`")
    parser.add_argument("--vllm-flags", type=shlex.split, default=[], help="More flags for vLLM")
    parser.add_argument("--drafts", type=int, nargs="+", default=[0, 3], help="Each number starts both servers once")
    parser.add_argument("--agents", type=int, default=4, help="How many real agents run at once; 0 for none")
    add_options(parser)
    options = parser.parse_args()
    table = Table("What", "Tandem", "vLLM", "Times better", "Remark")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_fp8_model(options.model, folder)
        for drafts in options.drafts:
            ours, theirs = (rows(serve, Bench(options, folder), drafts) for serve in (serve_tandem, serve_vllm))
            for cells in compared(ours, theirs):
                table.row(*cells)


if __name__ == "__main__":
    main()
