"""What a step is made of: time by kernel, launches, waits for the device, and one rank's share of a TP2 step."""

import argparse
import contextlib
import json
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from unittest.mock import patch

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.support import profiles
from benchmarks.support.client import DEFAULT_SAMPLING, PROMPT, random_prompt
from benchmarks.support.lone_rank import admit, lone_rank, prepare_unprobed
from tandem.contracts.deployment import Deployment
from tandem.contracts.request import Sampling
from tandem.contracts.step import Chunk, Decode, StepPlan
from tandem.engine import canary
from tandem.kernels.moe import Routing
from tandem.settings import EngineSettings
from tandem.worker.model_runner import ModelRunner


def by_kernel(runner: ModelRunner, work: Callable[[], object]) -> list[tuple[str, int, float]]:
    """(kernel, launches, milliseconds). Launches overlap, so each is charged from the end of the one before."""
    kind = runner.accelerator.kind.upper()
    with profile(activities=[getattr(ProfilerActivity, kind)]) as trace:
        work()
        runner.accelerator.synchronize()
    events = sorted((e for e in trace.events() if e.device_type.name == kind), key=lambda e: e.time_range.end)
    spent, clock = defaultdict(list), events[0].time_range.start
    for event in events:
        ours = event.name.isidentifier() and event.name.endswith("_kernel")
        library = "library GEMMs" if "nvjet" in event.name or "gemm" in event.name else "PyTorch's own"
        spent[event.name.removesuffix("_kernel") if ours else library].append(
            event.time_range.end - max(clock, event.time_range.start)
        )
        if event.time_range.start > clock:
            spent["between kernels"].append(event.time_range.start - clock)
        clock = event.time_range.end
    rows = [(name, len(times) * (name != "between kernels"), sum(times) / 1000) for name, times in spent.items()]
    return sorted(rows, key=lambda row: -row[2])


def step_milliseconds(runner: ModelRunner, plan: StepPlan, steps: int = 60) -> float:
    runner.step(plan)()
    began = time.perf_counter()
    deliveries = [runner.step(plan) for _ in range(steps)]
    result = deliveries[-1]()
    elapsed = time.perf_counter() - began
    if not (result and all(outcome.tokens for outcome in result.outputs)):
        raise RuntimeError("the timed steps produced no tokens")
    return elapsed / steps * 1000


def run_canary(runner: ModelRunner, deployment: Deployment) -> None:
    probe = canary.probe(deployment)
    with contextlib.suppress(StopIteration):
        plan = next(probe)
        while True:
            plan = probe.send(runner.step(plan)().outputs)


def waits_for_device(runner: ModelRunner, plan: StepPlan) -> bool | None:
    """Whether an eager step makes the host wait. None where PyTorch cannot tell."""
    if not hasattr(runner.accelerator.module, "set_sync_debug_mode"):
        return None
    graphs, runner.decode.graphs = runner.decode.graphs, {}
    runner.accelerator.module.set_sync_debug_mode("error")
    try:
        runner.step(plan)
    except RuntimeError:
        return True
    finally:
        runner.accelerator.module.set_sync_debug_mode("default")
        runner.decode.graphs = graphs
    return False


def routing_spread(runner: ModelRunner, prefill: StepPlan, rows: int = 8) -> dict:
    """Count the routed experts that neighbouring rows of an eager prefill touch, as a mean over the layers.

    Random weights could send all rows to the same experts. A step would then read too few bytes, and look too fast.
    """
    ops, moe = runner.model.context.ops, runner.model.context.config.moe
    route, layers = ops.route, []

    def recording(*arguments: object) -> Routing:
        routing = route(*arguments)
        layers.append(routing.ids[:, :-1].cpu())  # The last entry is the shared expert.
        return routing

    with patch.dict(vars(ops), route=recording):
        runner.step(prefill)()
    groups = [group for ids in layers for group in ids.split(rows)[:-1]]
    return {
        "rows": rows,
        "touched": statistics.mean(len(group.unique()) for group in groups),
        "expected": moe.experts * moe.touched_share(rows),
        "prefill_share": statistics.mean(len(ids.unique()) for ids in layers) / moe.experts,
    }


def one_rank(
    model: str, device: str, tp: int = 1, streams: int = 1, context: int = PROMPT, **settings: object
) -> tuple[Deployment, ModelRunner]:
    whole = EngineSettings(
        model, load_format="dummy", devices=(device,) * tp, tensor_parallel_size=tp, link="host",
        max_num_seqs=streams, max_model_len=context + 1024, kv_cache_tokens=streams * (context + 1088),
        enable_prefix_caching=False, language_model_only=True, **settings,
    )  # fmt: skip
    deployment = prepare_unprobed(whole)
    return deployment, lone_rank(deployment)


def prefilled(runner: ModelRunner, drafts: int, streams: int = 1, context: int = PROMPT) -> tuple[StepPlan, StepPlan]:
    """Brings sequences to their first decode. Returns the last one's prefill, and the plan of a further step."""
    for slot in range(streams):
        prompt = random_prompt(context, min(runner.model.context.config.vocab_size, 30_000))
        admit(runner, slot, context, context + 1024, Sampling(seed=slot, **DEFAULT_SAMPLING))
        chunk = StepPlan(0, chunks=[Chunk(slot, 0, prompt[:-1])])
        runner.step(chunk)()
    first = [Decode(slot, 0, context - 1, prompt[-1:]) for slot in range(streams)]
    runner.step(StepPlan(0, decodes=first, depth=drafts))()
    return chunk, StepPlan(0, decodes=[Decode(slot, drafts) for slot in range(streams)], depth=drafts)


@torch.inference_mode()
def measure(
    model: str, device: str, tp: int, drafts: int, streams: int, context: int, intel: bool, **settings: object
) -> dict:
    if intel:
        profiles.use_intel_profile()
    deployment, runner = one_rank(model, device, tp, streams, context, num_speculative_tokens=drafts, **settings)
    chunk, step = prefilled(runner, drafts, streams, context)
    return {
        "step_ms": step_milliseconds(runner, step),
        "decode": by_kernel(runner, lambda: runner.step(step)),
        "waits": waits_for_device(runner, step),
        "prefill": by_kernel(runner, lambda: runner.step(chunk)) if tp == 1 else [],
        "routing": routing_spread(runner, chunk) if deployment.config.moe and tp == 1 else None,
        "canary_seconds": runner.accelerator.seconds(lambda: run_canary(runner, deployment), repeats=2),
        "layers": len(deployment.config.layers),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", default="cuda:0")
    for name, default in {"tp": 1, "drafts": 0, "streams": 1, "context": PROMPT}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--intel", action="store_true", help="Under the Intel profile")
    parser.add_argument("--quantization")
    parser.add_argument("--draft-model")
    print(json.dumps(measure(**vars(parser.parse_args()))))


if __name__ == "__main__":
    main()
