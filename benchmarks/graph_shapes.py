"""Compares all decode shapes with the few that a segmented link keeps: graph segments, and the time of a step.

One rank of two runs on the `shm` link, with a stand-in peer that answers at once. Prints a table. Exits with 1 if the
reduced shapes hold too many segments, or make a step over 5% slower.
"""

import argparse
import sys
from itertools import product

import torch
from msgspec.structs import replace

from benchmarks.inside import prefilled, step_milliseconds
from benchmarks.support import profiles
from benchmarks.support.lone_rank import prepare_unprobed, started_with_prompt_peer
from tandem.checkpoint.open import open_config
from tandem.contracts.deployment import Transports
from tandem.contracts.step import Capacity
from tandem.placement.graph_segments import SEGMENTED_LINK_LIMIT
from tandem.placement.memory_plan import PlannedCard, plan_memory
from tandem.settings import EngineSettings
from tandem.worker.model_runner import ModelRunner
from tandem.worker.step.decode import DecodeRunner
from tandem.worker.warmup import Warmup

STREAMS, DRAFTS = (1, 4, 8), (0, 3)
ALLOWED_RATIO = 1.05
ROUNDS = 2


def with_graphs_for(link: Transports, capacity: Capacity, settings: EngineSettings) -> Capacity:
    """Return `capacity` with the decode shapes and prefill graphs that two Arc cards get on this link."""
    cards = [PlannedCard(f"xpu:{index}", 2**40) for index in range(2)]
    planned = plan_memory(open_config(settings), settings, cards, 2, 1, link=link).capacity
    return replace(capacity, decode_shapes=planned.decode_shapes, prefill_graph_rows=planned.prefill_graph_rows)


def capture_decodes(runner: ModelRunner, capacity: Capacity) -> DecodeRunner:
    """Give the rank a new decode runner with these shapes, and capture its graphs."""
    head = runner.decode.screened_head
    runner.decode = DecodeRunner(runner.model, head, runner.drafter, runner.state, capacity, runner.accelerator)
    check = Warmup(runner, runner._groups, capacity, lambda _: None).decode_graphs(runner._groups._link._capturer)
    if not check.passed:
        raise RuntimeError(check.detail)
    return runner.decode


def count_segments(runner: ModelRunner, decode: DecodeRunner, capacity: Capacity) -> int:
    """Count the segments of the graphs that were really captured for this capacity."""
    prefills = [prefill._graph for prefill in runner.prefill.graphs if prefill.rows in capacity.prefill_graph_rows]
    graphs = [*decode.graphs.values(), *prefills, runner.cache_transfer.commit_graph]
    return sum(graph.num_segments for graph in graphs if graph)


@torch.inference_mode()
def compare(model: str, device: str, max_num_seqs: int, context: int, steps: int) -> bool:
    """Print the table, and return whether the reduced shapes meet both targets."""
    settings = EngineSettings(
        model, load_format="dummy", devices=(device,) * 2, tensor_parallel_size=2, max_num_seqs=max_num_seqs,
        max_model_len=context + 1024, kv_cache_tokens=max_num_seqs * (context + 1088), max_num_batched_tokens=context,
        language_model_only=True,
    )  # fmt: skip
    deployment = prepare_unprobed(settings)
    full = with_graphs_for(Transports("shm-polling"), deployment.capacity, settings)
    reduced = with_graphs_for(Transports("shm"), deployment.capacity, settings)
    unlimited = tuple(replace(placement, graph_segments=2**30) for placement in deployment.placements)
    runner, _ = started_with_prompt_peer(replace(deployment, capacity=full, placements=unlimited), Transports("shm"))
    decodes = [runner.decode, capture_decodes(runner, reduced)]

    segments = [count_segments(runner, *pair) for pair in zip(decodes, (full, reduced), strict=True)]
    print("| What | All shapes | Reduced | Ratio |\n|---|---|---|---|")
    print(f"| Decode shapes | {len(full.decode_shapes)} | {len(reduced.decode_shapes)} | |")
    print(f"| Graph segments | {segments[0]:,} | {segments[1]:,} | |")
    ratios = []
    for streams, drafts in product(STREAMS, DRAFTS):
        _, plan = prefilled(runner, drafts, streams, context)
        times: list[list[float]] = [[], []]
        for _, index in product(range(ROUNDS), range(2)):  # The two take turns, so that drift affects both alike.
            runner.decode = decodes[index]
            times[index].append(step_milliseconds(runner, plan, steps))
        before, after = map(min, times)
        ratios.append(after / before)
        print(
            f"| Streams {streams}, drafts {drafts} | {before:.2f} ms | {after:.2f} ms | {ratios[-1]:.3f} |", flush=True
        )
    return segments[1] <= SEGMENTED_LINK_LIMIT and max(ratios) <= ALLOWED_RATIO


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="A folder with the model's config. The weights are random")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--max-num-seqs", type=int, default=10, help="At least 8. Two B70s get 10 by default")
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=20, help="The steps in each timing, at most 100")
    parser.add_argument("--intel", action="store_true", help="Under the Intel profile")
    options = parser.parse_args()
    if options.intel:
        profiles.use_intel_profile()
    return 0 if compare(options.model, options.device, options.max_num_seqs, options.context, options.steps) else 1


if __name__ == "__main__":
    sys.exit(main())
