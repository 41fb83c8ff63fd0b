"""Times a decode step (3 drafts, 8K context) with each Triton kernel disabled in turn, or without Triton.

Prints JSON.
"""

import argparse
import json

import torch
from msgspec.structs import replace

from benchmarks.inside import one_rank, prefilled, step_milliseconds
from benchmarks.support import profiles
from tandem.contracts.components import KernelCandidate, KernelKey
from tandem.device.graphs import GraphCapturer
from tandem.host.probe_cache import ProbeCache
from tandem.kernels.ops import PREFILL_ATTENTION
from tandem.worker.autotune import Autotuner
from tandem.worker.contexts import model_context, model_ops
from tandem.worker.kernel_selection import KernelSelector
from tandem.worker.warmup import Warmup

DRAFTS = 3
PREFILL_OPS = {*PREFILL_ATTENTION, "chunked_delta", "gated_norm"}


@torch.inference_mode()
def measure(model: str, device: str, each: bool, no_triton: bool) -> dict:
    """Return the step's milliseconds, keyed by the operation whose Triton kernel was disabled."""
    if no_triton:
        profiles.remove_triton()
    deployment, runner = one_rank(model, device, num_speculative_tokens=DRAFTS)
    found = {"nothing": step_milliseconds(runner, prefilled(runner, DRAFTS)[1]), "graphs": len(runner.decode.graphs)}
    if not each:
        return found
    ops, groups, card = runner.model.context.ops, runner._groups, runner.accelerator
    for op in sorted(set(model_ops(deployment, runner.shard)) - PREFILL_OPS - {"mtp_attention"}):
        failed = [op, "mtp_attention"] if op == "decode_attention" else [op]  # one kernel serves both
        disabled = {KernelCandidate(KernelKey(name), "triton"): "on purpose" for name in failed}
        capturer, cache = GraphCapturer(card), ProbeCache([replace(deployment.placements[0].card, name=op)])
        selector = KernelSelector(
            deployment, card, groups, Autotuner(card, groups, cache, disabled, lambda _: 0), capturer
        )
        vars(ops).update(vars(model_context(deployment, runner.shard, selector, groups).ops))
        runner.decode.graphs.clear()
        check = Warmup(runner, groups, deployment.capacity, lambda _: None).decode_graphs(capturer)
        if not check.passed:
            raise RuntimeError(f"without {op}: {check.detail}")
        found[op] = step_milliseconds(runner, prefilled(runner, DRAFTS)[1], steps=20)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--each", action="store_true")
    parser.add_argument("--no-triton", action="store_true")
    print(json.dumps(measure(**vars(parser.parse_args()))))


if __name__ == "__main__":
    main()
