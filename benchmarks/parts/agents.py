"""Times coding agents, whose conversations grow by a turn at a time and depend on the prefix cache.

The prompts are token ids, so that every turn repeats its history exactly. Random weights write text that would not
tokenize the same way again.
"""

import asyncio
import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.support import client
from benchmarks.support.bench import Bench
from benchmarks.support.client import Stream
from benchmarks.support.table import Row

# An owner's published traces of coding agents on Qwen3.8-27B have about these sizes.
HISTORY, TURN_IN, TURN_OUT = 40_000, 2000, 1400
B70_POOL, B70_CHUNK, B70_SEQUENCES, B70_SNAPSHOTS = 316_000, 2048, 10, 20
"""About what `tandem plan` gives the 27B in FP8 on two B70s."""
HOST_CACHE_GB = 16
"""As in the README's line for two cards."""


@dataclass
class Conversations:
    """The answers that several agents got at the same time."""

    agents: list[list[Stream]]
    """Each agent's turns, in order."""
    seconds: float

    @property
    def recomputed_share(self) -> float:
        """The share of earlier turns' tokens that the server computed again."""
        history = missed = 0
        for turns in self.agents:
            for earlier, turn in itertools.pairwise(turns):
                known = earlier.prompt_tokens + len(earlier.tokens) - 1  # The last token was never computed.
                history += known
                missed += max(known - turn.cached_tokens, 0)
        return missed / max(history, 1)

    @property
    def turns(self) -> list[Stream]:
        return [turn for turns in self.agents for turn in turns]


def converse(url: str, histories: list[list[int]], inputs: list[list[list[int]]], output: int) -> Conversations:
    """Run the agents together. `inputs` has each agent's new tokens for each turn."""

    async def agent(history: list[int], own_inputs: list[list[int]]) -> list[Stream]:
        turns = []
        for new in own_inputs:
            turns.append(await client.stream(url, history + new, output))
            history = history + new + turns[-1].tokens
        return turns

    async def together() -> list[list[Stream]]:
        return await asyncio.gather(*map(agent, histories, inputs))

    began = time.perf_counter()
    return Conversations(asyncio.run(together()), time.perf_counter() - began)


def run_real_agents(bench: Bench, url: str, count: int) -> Conversations:
    """Run agents of the real shape. Their histories are not cached, so the first turn computes them."""
    histories = [bench.prompt(HISTORY) for _ in range(count)]
    inputs = [[bench.prompt(TURN_IN) for _ in range(bench.options.turns)] for _ in range(count)]
    return converse(url, histories, inputs, bench.tokens(TURN_OUT))


def agents(bench: Bench) -> Iterator[Row]:
    with bench.serve() as server:
        for length in (32, 512):
            waits = [client.one(server.url, bench.prompt(length), 2).first_token_seconds for _ in range(7)]
            yield Row(f"First token of {bench.tokens(length)} new tokens", 1000 * statistics.median(waits), "ms")
        prompts = [bench.prompt(20_000) for _ in range(8)]
        histories = [prompt + client.one(server.url, prompt, 1).tokens for prompt in prompts]
        inputs = [[bench.prompt(1500) for _ in range(5)] for _ in range(8)]
        run = converse(server.url, histories, inputs, bench.tokens(150))
        sizes = f"{len(prompts[0]):,}, each five turns of {bench.tokens(1500):,} in and {bench.tokens(150)} out"
        yield Row(f"8 agents at {sizes}", run.seconds, "s", f"{run.recomputed_share:.0%} of history computed again")


def real_agents(bench: Bench) -> Iterator[Row]:
    yield from _in_two_b70s_pool(bench, bench.options.agents, "")


def real_agents_cached(bench: Bench) -> Iterator[Row]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        caches = ("--host-cache-gb", HOST_CACHE_GB * bench.options.scale, "--disk-cache", folder)
        yield from _in_two_b70s_pool(bench, [max(bench.options.agents)], " with host and disk caches", *caches)


def _in_two_b70s_pool(bench: Bench, counts: list[int], suffix: str, *flags: object) -> Iterator[Row]:
    pool = bench.tokens(B70_POOL)
    sizes = ("--kv-cache-tokens", pool, "--max-num-batched-tokens", B70_CHUNK, "--max-num-seqs", B70_SEQUENCES)
    with bench.serve(*sizes, "--prefix-snapshots", B70_SNAPSHOTS, *flags) as server:
        for count in sorted(counts):
            before = client.counter(server.url, "vllm:num_preemptions_total")
            run = run_real_agents(bench, server.url, count)
            preemptions = client.counter(server.url, "vllm:num_preemptions_total") - before
            client.require_no_restart(server.url)
            name = f"Real agents, {count} at once{suffix}"
            wait = f"longest wait for a first token {max(turn.first_token_seconds for turn in run.turns):.1f} s"
            yield Row(f"{name}: {bench.options.turns} turns each", run.seconds, "s", wait)
            yield Row(f"{name}: history computed again", 100 * run.recomputed_share, "%", f"{preemptions} preemptions")
            if count * max(turn.prompt_tokens + len(turn.tokens) for turn in run.turns) <= pool:
                yield _step_row(bench, server.url, run, name)


def _step_row(bench: Bench, url: str, run: Conversations, name: str) -> Row:
    """Time the steps during which all agents decode the same turn, so that no prefill runs between the steps."""
    rounds = [list(streams) for streams in zip(*run.agents, strict=True)]
    shared = [streams for streams in rounds if client.decode_together(streams)]
    if not shared:
        raise RuntimeError("the agents never all decoded the same turn at once")
    turns = [turn for streams in shared for turn in streams]
    step = 1000 * statistics.mean(map(client.joint_step_seconds, shared))
    context = round(statistics.mean(turn.prompt_tokens + len(turn.tokens) / 2 for turn in turns))
    drafts = sum(turn.drafted for turn in turns) / sum(len(turn.tokens) - turn.accepted for turn in turns)
    least = bench.read_ms(url, len(run.agents), context, drafts)
    remark = f"{step:.2f} ms against {least:.2f}, at {context:,} of context, with {drafts:.1f} drafts a step"
    return Row(f"{name}: a step against the time to read its bytes", step / least, "times", remark)
