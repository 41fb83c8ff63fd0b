"""The speed table: a model's shape with random weights, through the real server over HTTP.

Random weights accept no drafts, so drafting is reported as the time of a step.
"""

import argparse
import asyncio
import statistics
import sys
import time

import httpx

from benchmarks.support import client
from benchmarks.support.client import PROMPT, Stream, random_prompt
from benchmarks.support.table import Table, run_apart
from tandem.checkpoint.open import open_config
from tandem.placement.memory_plan import PlannedCard, plan_memory
from tandem.settings import EngineSettings
from tests.support.server import serve

OUTPUT = 589
PARTS = (
    "plain", "drafts", "long", "int4", "agents", "streams", "streams_int4", "int8", "dflash", "dflash_prefill",
    "two_ranks", "exchange", "fallbacks", "intel", "baseline", "inside",
)  # fmt: skip
IN_A_STRING = {"structured_outputs": {"regex": r'[^"\\]*'}}


class Speed:
    def __init__(self, model: str, device: str, repeats: int, draft_model: str | None, bf16: str | None) -> None:
        self._model, self._device, self._repeats = model, device, repeats
        self._draft_model, self._bf16 = draft_model, bf16
        self._bandwidth = run_apart("bandwidth", device)
        self._profiles: dict[str, list] = {}
        print(f"{self._bandwidth['card']}: reads {self._bandwidth['bytes_per_second'] / 1e9:,.0f} GB/s")
        self._table = Table("What", "Measured", "Share of the limit")

    def inside(self) -> None:
        whole, half = (run_apart("inside", self._model, "--device", self._device, "--tp", tp) for tp in (1, 2))
        self._profiles |= {
            "Decode step, drafts off": whole["decode"],
            "One rank's share of it under TP2": half["decode"],
            f"Prefill of {PROMPT:,} tokens": whole["prefill"],
        }
        launches = sum(count for _, count, _ in whole["decode"])
        self._table.row("Launches in a decode step", f"{launches}, or {launches / whole['layers']:.1f} a layer", "")
        self._table.row("The host waits inside a step", {True: "yes", False: "no", None: "unknown"}[whole["waits"]], "")
        cost = f"{whole['canary_seconds'] * 1000:.0f} ms, or {whole['canary_seconds'] / 60:.2%} of its default interval"
        self._table.row("A canary run, with the weights' checksum", cost, "")
        share = f"{half['step_ms']:.2f} ms of {whole['step_ms']:.2f}, or {half['step_ms'] / whole['step_ms']:.3f}"
        self._table.row("One rank's share of a TP2 step, without the exchange", share, "")

    def plain(self) -> None:
        began = time.perf_counter()
        with self._serve("--num-speculative-tokens", 0, "--max-num-seqs", 32) as server:
            client.one(server.url, random_prompt(16), 1)
            self._table.row("Launch to first answer", f"{time.perf_counter() - began:.0f} s", "")
            runs = [client.one(server.url, random_prompt(PROMPT), OUTPUT) for _ in range(self._repeats)]
            rate = statistics.median(run.decode_rate for run in runs)
            self._rate(f"One stream, drafts off, {PROMPT:,} in / {OUTPUT} out", rate, 1, PROMPT + OUTPUT // 2)
            prefill = PROMPT / statistics.median(run.first_token_seconds for run in runs)
            self._table.row(f"Prefill of {PROMPT:,} tokens, to the first token", f"{prefill:,.0f} tok/s", "")
            for count in (8, 32):
                rounds = ([random_prompt(900) for _ in range(count)] for _ in range(self._repeats))
                rate = statistics.median(client.joint_rate(client.many(server.url, prompts, 256)) for prompts in rounds)
                self._rate(f"{count} streams, drafts off, 1K context", rate, count, 1024)

    def drafts(self) -> None:
        with self._serve("--num-speculative-tokens", 3, "--max-num-seqs", 2) as server:
            steps = []
            for context in (PROMPT, 131_072):
                run = client.one(server.url, random_prompt(context), 300)
                steps.append(run.decode_seconds / (run.drafted / 3))
                share = self._step_bytes(1, context) / self._bandwidth["bytes_per_second"] / steps[-1]
                ratio = f", {steps[-1] / steps[0]:.2f} times" if len(steps) > 1 else ""
                what = f"One stream, 3 drafts, whole step, {context:,} of context"
                self._table.row(what, f"{steps[-1] * 1000:.2f} ms{ratio}", f"{share:.0%}")

    def long(self) -> None:
        with self._serve() as server:
            prompt = random_prompt(100_000)
            long_run, gap = asyncio.run(_beside_a_stream(server.url, prompt))
            self._table.row("Another stream's longest gap during a 100K prefill", f"{gap:.2f} s", "")
            prompt += long_run.tokens + random_prompt(100)
            follow_up = client.one(server.url, prompt, 4)
            wait = f"{follow_up.first_token_seconds:.2f} s ({follow_up.cached_tokens:,} tokens cached)"
            self._table.row("First token of a 100-token follow-up to it", wait, "")
            run = client.one(server.url, random_prompt(200_000), 4)
            self._table.row("First token of a 200K prompt", f"{run.first_token_seconds:.1f} s", "")
            if restarts := httpx.get(f"{server.url}/status").json()["restarts"]:
                raise RuntimeError(f"the workers restarted {restarts} time(s)")

    def int4(self) -> None:
        with self._serve("--num-speculative-tokens", 0, "--max-num-seqs", 1, "--quantization", "int4") as server:
            runs = [client.one(server.url, random_prompt(PROMPT), OUTPUT) for _ in range(self._repeats)]
            rate = statistics.median(run.decode_rate for run in runs)
            self._rate("One stream, drafts off, INT4 weights", rate, 1, PROMPT + OUTPUT // 2, quantization="int4")

    def agents(self) -> None:
        with self._serve() as server:
            for length in (32, 512):
                waits = [client.one(server.url, random_prompt(length), 2).first_token_seconds for _ in range(7)]
                self._table.row(f"First token of {length} new tokens", f"{statistics.median(waits) * 1000:.0f} ms", "")
            contexts = [random_prompt(20_000) for _ in range(8)]
            seconds = asyncio.run(_agent_turns(server.url, contexts))
            self._table.row("8 agents at 20K, each five turns of 1,500 in and 150 out", f"{seconds:.1f} s", "")

    def streams(self, *flags: str) -> None:
        with self._serve("--num-speculative-tokens", 3, "--max-num-seqs", 32, *flags) as server:
            for count in (8, 32):
                runs = client.many(server.url, [random_prompt(900) for _ in range(count)], 256)
                what = f"{count} streams, 3 drafts, whole step, 1K context, {flags[-1].upper() if flags else 'FP8'}"
                self._table.row(what, f"{client.joint_step_seconds(runs) * 1000:.1f} ms", "")
            if not flags:
                free, held = (self._step_seconds(server.url, 900, **fields) for fields in ({}, IN_A_STRING))
                self._table.row("A step with 3 drafts under a grammar", f"{held / free:.2f} times", "")

    def streams_int4(self) -> None:
        self.streams("--quantization", "int4")

    def int8(self) -> None:
        with self._serve("--num-speculative-tokens", 3, "--max-num-seqs", 1, "--quantization", "int8") as server:
            step = self._step_seconds(server.url, PROMPT)
            self._table.row("One stream, 3 drafts, whole step, INT8", f"{step * 1000:.2f} ms", "")

    def dflash(self) -> None:
        with self._serve("--draft-model", self._draft_model, "--num-speculative-tokens", 7, "--max-num-seqs", 1) as one:
            for context in (PROMPT, 131_072):
                step = self._step_seconds(one.url, context)
                self._table.row(f"DFlash2, 7 drafts, whole step, {context:,} of context", f"{step * 1000:.2f} ms", "")

    def dflash_prefill(self) -> None:
        """Two servers take turns, since a card's clock drifts by as much as the difference."""
        small = ("--max-num-seqs", 1, "--max-model-len", 16384, "--kv-cache-tokens", 16384)
        for name, flags in {"MTP": (), "drafts off": ("--num-speculative-tokens", 0)}.items():
            with self._serve("--draft-model", self._draft_model, *small) as one, self._serve(*small, *flags) as other:
                turns = [
                    [client.one(server.url, random_prompt(PROMPT), 2).first_token_seconds for server in (one, other)]
                    for _ in range(3 * self._repeats)
                ]
            dflash, base = map(statistics.median, zip(*turns, strict=True))
            rates = f"{PROMPT / dflash:,.0f} tok/s against {PROMPT / base:,.0f}"
            self._table.row(
                f"Prefill with DFlash2, against {name}", f"{rates}, or {dflash / base:.3f} times as long", ""
            )

    def fallbacks(self) -> None:
        found = run_apart("fallbacks", self._model, "--device", self._device, "--each")
        best, _ = found.pop("nothing"), found.pop("graphs")
        for op, step in found.items():
            self._table.row(
                f"A step with 3 drafts without Triton's {op}", f"{step:.1f} ms, {step / best:.2f} times", ""
            )
        best, bare = (run_apart("fallbacks", self._bf16, "--device", self._device, *f) for f in ((), ("--no-triton",)))
        figures = f"{bare['nothing']:.1f} ms, {bare['nothing'] / best['nothing']:.2f} times, {bare['graphs']} graphs"
        self._table.row("The same with bf16 weights and no Triton at all", figures, "")

    def intel(self) -> None:
        for tp, what in ((1, "one rank"), (2, "one rank's share under TP2")):
            found = run_apart("inside", self._model, "--device", self._device, "--intel", "--drafts", 3, "--tp", tp)
            launches = sum(count for _, count, _ in found["decode"])
            self._profiles[f"Intel profile, {what}"] = found["decode"]
            self._table.row(f"Intel profile, 3 drafts, {what}", f"{found['step_ms']:.2f} ms, {launches} launches", "")

    def two_ranks(self) -> None:
        flags = ("--devices", f"{self._device},{self._device}", "-tp", 2, "--num-speculative-tokens", 3)
        with self._serve(*flags, "--max-num-seqs", 1, "--max-model-len", 16384, "--kv-cache-tokens", 16384) as server:
            runs = [client.one(server.url, random_prompt(PROMPT), 40) for _ in range(self._repeats)]
            prefill = PROMPT / statistics.median(run.first_token_seconds for run in runs)
            step = statistics.median(run.decode_seconds / (run.drafted / 3) for run in runs)
            self._table.row(f"TP2, both ranks on the card: prefill of {PROMPT:,} tokens", f"{prefill:,.0f} tok/s", "")
            self._table.row("TP2, both ranks on the card: a step with 3 drafts", f"{step * 1000:.1f} ms", "")

    def exchange(self) -> None:
        found = run_apart("exchange", self._model, "--device", self._device)
        none = found["none"]
        for name, waiter in (("polling", "card"), ("shm", "CPU")):
            added = (found[name]["step_ms"] - none["step_ms"]) / found["exchanges"] * 1000
            steps = f"{found[name]['step_ms']:.2f} ms against {none['step_ms']:.2f}"
            self._table.row(f"An exchange with a prompt peer, when the {waiter} waits", f"{added:.1f} us ({steps})", "")
        seconds = found["shm"]["prefill_seconds"]
        ratio = f"{seconds / none['prefill_seconds']:.2f} times ({seconds * 1000:.0f} ms)"
        self._table.row("That rank's prefill, against no exchange", ratio, "")
        self._table.row("Its transfers alone", f"{found['transfer_seconds'] * 1000:.0f} ms", "")

    def baseline(self) -> None:
        found = run_apart("baseline", self._model, "--dummy", "--device", self._device)
        figures = f"{found['decode']:.1f} tok/s; prefill {found['prefill']:,.0f} tok/s"
        self._table.row(f"transformers {found['version']}, bfloat16, one stream", figures, "")

    def print_profiles(self) -> None:
        for title, rows in self._profiles.items():
            table = Table(f"{title}, under the profiler", "Launches", "ms")
            for name, count, milliseconds in rows:
                table.row(name, count or "", f"{milliseconds:.2f}")

    def _serve(self, *flags: object):
        return serve(self._model, "--load-format", "dummy", "--devices", self._device, *flags)

    def _step_seconds(self, url: str, context: int, **fields: object) -> float:
        prompt = random_prompt(context)
        runs = (client.one(url, prompt, 300, **fields) for _ in range(self._repeats))
        return statistics.median(client.joint_step_seconds([run]) for run in runs)

    def _rate(self, what: str, rate: float, streams: int, context: int, **settings: str) -> None:
        limit = streams * self._bandwidth["bytes_per_second"] / self._step_bytes(streams, context, **settings)
        self._table.row(what, f"{rate:,.1f} tok/s", f"{rate / limit:.0%}")

    def _step_bytes(self, streams: int, context: int, **more: str) -> int:
        """The least that a step can move: the weights, each stream's keys and values, and its state in and out."""
        settings = EngineSettings(self._model, load_format="dummy", num_speculative_tokens=0, **more)
        checkpoint = open_config(settings)
        config, delta = checkpoint.config, checkpoint.config.deltanet
        [rank] = plan_memory(checkpoint, settings, [PlannedCard(self._device, 2**40)], 1, 1).ranks
        weights = rank.step_bytes
        if config.moe:
            weights += round(rank.expert_bytes * (config.moe.touched_share(streams) - config.moe.touched_share(1)))
        cache = config.layers.count("attention") * 2 * config.kv_heads * config.head_dim * 2 * context
        state = (
            config.layers.count("deltanet") * delta.value_heads * delta.key_dim * delta.value_dim * 8 if delta else 0
        )
        return weights + streams * (cache + state)


async def _agent_turns(url: str, contexts: list[list[int]]) -> float:
    """Seconds for all the turns, once the contexts are cached."""

    async def turns(prompt: list[int]) -> None:
        for _ in range(5):
            prompt += random_prompt(1500)
            prompt += (await client.stream(url, prompt, 150)).tokens

    for context in contexts:
        context += (await client.stream(url, context, 1)).tokens
    began = time.perf_counter()
    await asyncio.gather(*map(turns, contexts))
    return time.perf_counter() - began


async def _beside_a_stream(url: str, prompt: list[int]) -> tuple[Stream, float]:
    other = Stream()
    background = asyncio.create_task(client.stream(url, random_prompt(100), 50_000, other))
    while len(other.arrivals) < 5 and not background.done():
        await asyncio.sleep(0.02)
    run = await client.stream(url, prompt, 16)
    if background.done():
        raise RuntimeError(f"the other stream ended too soon: {background.exception()}")
    background.cancel()
    return run, other.longest_gap(run.sent, run.arrivals[0][0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="A folder with the model's config.json and, for the grammar's row, its tokenizer")
    parser.add_argument("--draft-model", help="Likewise for its DFlash2 draft model")
    parser.add_argument("--bf16", help="Likewise for the model with 16-bit weights")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    speed = Speed(options.model, options.device, options.repeats, options.draft_model, options.bf16)
    failures = []
    for part in options.only:
        try:
            getattr(speed, part)()
        except Exception as error:  # the other rows are still worth having
            failures.append(part)
            print(f"{part} failed: {error!r}"[-1500:], file=sys.stderr)
    speed.print_profiles()
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
