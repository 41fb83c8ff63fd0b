"""Reports the measurements that drive one rank in a process of their own, with no server."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.support.bench import Bench
from benchmarks.support.client import PROMPT
from benchmarks.support.table import Row, rate_row


def inside(bench: Bench) -> Iterator[Row]:
    whole = profile(bench, "Decode step, drafts off")
    yield launches_row(whole)
    bench.profiles[f"Prefill of {bench.tokens(PROMPT):,} tokens"] = whole["prefill"]
    cost = f"{whole['canary_seconds'] / 60:.2%} of its default interval"
    yield Row("A canary run, with the weights' checksum", 1000 * whole["canary_seconds"], "ms", cost)
    half = profile(bench, "One rank's share of that step under TP2", "--tp", 2)
    share = f"{half['step_ms'] / whole['step_ms']:.3f} of {whole['step_ms']:.2f} ms"
    yield Row("One rank's share of a TP2 step, without the exchange", half["step_ms"], "ms", share)


def profile(bench: Bench, title: str, *arguments: object) -> dict:
    """Run `benchmarks.inside` at 8K of context, and keep its decode step's profile under this title."""
    found = bench.apart("inside", "--context", bench.tokens(PROMPT), *arguments)
    bench.profiles[title] = found["decode"]
    return found


def launches_row(found: dict) -> Row:
    launches = _launches(found)
    waits = {True: "the host waits inside it", False: "the host never waits", None: "waits unknown"}[found["waits"]]
    return Row("A decode step, drafts off", launches, "launches", f"{launches / found['layers']:.1f} a layer; {waits}")


def intel(bench: Bench) -> Iterator[Row]:
    for tp, what in ((1, "one rank"), (2, "one rank's share under TP2")):
        found = profile(bench, f"Intel profile, {what}", "--intel", "--drafts", 3, "--tp", tp)
        yield Row(f"Intel profile, 3 drafts, {what}", found["step_ms"], "ms", f"{_launches(found)} launches")


def fallbacks(bench: Bench) -> Iterator[Row]:
    found = bench.apart("fallbacks", "--each")
    best, _ = found.pop("nothing"), found.pop("graphs")
    for op, step in found.items():
        yield Row(f"A step with 3 drafts without Triton's {op}", step, "ms", f"{step / best:.2f} times the best")
    bf16 = replace(bench, model=bench.options.bf16)
    best, bare = bf16.apart("fallbacks"), bf16.apart("fallbacks", "--no-triton")
    remark = f"{bare['nothing'] / best['nothing']:.2f} times the best, {bare['graphs']} graphs"
    yield Row("The same with bf16 weights and no Triton at all", bare["nothing"], "ms", remark)


def exchange(bench: Bench) -> Iterator[Row]:
    found = bench.apart("exchange")
    none = found["none"]
    for name, waiter in (("polling", "card"), ("shm", "CPU")):
        step = found[name]["step_ms"]
        added = (step - none["step_ms"]) / found["exchanges"] * 1000
        remark = f"{added:.1f} us an exchange, over {none['step_ms']:.2f} ms"
        yield Row(f"A TP2 step with a stand-in peer, when the {waiter} waits", step, "ms", remark)
    seconds = found["shm"]["prefill_seconds"]
    remark = f"{seconds / none['prefill_seconds']:.2f} times that with no exchange"
    yield Row("That rank's prefill", 1000 * seconds, "ms", remark)
    yield Row("Its transfers alone", 1000 * found["transfer_seconds"], "ms")


def time_sharing(bench: Bench) -> Iterator[Row]:
    length = bench.tokens(32_768)
    intel_profile = ["--intel"] if bench.options.device.startswith("cuda") else []
    found = bench.apart("time_sharing", "--context", length, *intel_profile)
    alone, beside = found["alone"], found["beside"]
    remark = " against ".join(f"{run['prefill_seconds']:.2f} s in {run['chunks']} chunks" for run in (beside, alone))
    what = f"TP2 with a stand-in peer: card time for a prefill of {length:,} tokens beside 3 streams, against alone"
    yield Row(what, beside["prefill_seconds"] / alone["prefill_seconds"], "times", remark)
    share = beside["streams_share"]
    yield Row("The streams' share of the card's time meanwhile", 100 * share, "%", more_is_better=True)


def baseline(bench: Bench) -> Iterator[Row]:
    found = bench.apart("baseline", "--dummy", "--prompt-tokens", bench.tokens(PROMPT))
    prefill = f"prefill {found['prefill']:,.0f} tok/s"
    yield rate_row(f"transformers {found['version']}, 16 bits, one stream", found["decode"], prefill)


def _launches(found: dict) -> int:
    return sum(count for _, count, _ in found["decode"])
