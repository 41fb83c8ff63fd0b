"""Times a long prefill under TP2, alone and beside three decoding streams. Prints JSON.

The real scheduler plans the steps, with the chunk size of two B70s. One rank runs them over `shm`, with a stand-in peer
that answers at once. Each step ends before the next begins, so that each step's time is its own.
"""

import argparse
import json
import time
from collections import deque

import torch

from benchmarks.parts.agents import B70_CHUNK
from benchmarks.support import profiles
from benchmarks.support.client import DEFAULT_SAMPLING, random_prompt
from benchmarks.support.lone_rank import prepare_unprobed, started_with_prompt_peer
from tandem.contracts.deployment import Deployment
from tandem.contracts.request import Request, Sampling
from tandem.contracts.step import StepPlan
from tandem.scheduler.scheduler import Scheduler
from tandem.scheduler.sequence import Sequence
from tandem.settings import EngineSettings

STREAMS, STREAM_PROMPT, STREAM_OUTPUT = 3, 1000, 8000


class ScheduledRank:
    """One rank of two, and the scheduler that plans its steps."""

    def __init__(self, deployment: Deployment) -> None:
        self._runner, ready = started_with_prompt_peer(deployment, deployment.transports)
        self._vocab_size = deployment.config.vocab_size
        self._plans: deque[StepPlan] = deque()
        self._scheduler = Scheduler(
            deployment.capacity, self._vocab_size, stages=1, caching=False, run=None, overlaps=True
        )
        self._scheduler.set_step_times([ready.step_times])

    def submit(self, prompt_tokens: int, output_tokens: int) -> Sequence:
        prompt = random_prompt(prompt_tokens, min(self._vocab_size, 30_000))
        sequence = Sequence(Request(prompt, output_tokens, Sampling(**DEFAULT_SAMPLING)))
        self._scheduler.add(sequence)
        return sequence

    def step(self) -> tuple[StepPlan, float]:
        """Run the oldest plan, and return it with its seconds."""
        while plan := self._scheduler.next_plan(0):
            self._plans.append(plan)
        plan, began = self._plans.popleft(), time.perf_counter()
        result = self._runner.step(plan)()
        seconds = time.perf_counter() - began
        if not all(output.finite for output in result.outputs):
            raise RuntimeError("a step gave NaN or infinity")
        self._scheduler.complete(result)
        self._scheduler.take_updates()
        return plan, seconds

    def time_prefill(self, tokens: int) -> dict:
        """Return the seconds that a new prompt's chunks take, and the share of the time that the streams keep."""
        sequence, steps = self.submit(tokens, 1), []
        while not sequence.finished:
            steps.append(self.step())
        chunks = [index for index, (plan, _) in enumerate(steps) if plan.chunks]
        # The streams' turn after the last chunk has no end, so their share leaves out that chunk too.
        rounds = steps[chunks[0] : chunks[-1]]
        decoding = sum(seconds for plan, seconds in rounds if plan.decodes)
        return {
            "chunks": len(chunks),
            "prefill_seconds": sum(steps[index][1] for index in chunks),
            "streams_share": decoding / sum(seconds for _, seconds in rounds) if rounds else 0.0,
        }


@torch.inference_mode()
def measure(model: str, device: str, context: int, intel: bool) -> dict:
    if intel:
        profiles.use_intel_profile()
    stream_tokens = STREAM_PROMPT + STREAM_OUTPUT
    settings = EngineSettings(
        model, load_format="dummy", devices=(device,) * 2, tensor_parallel_size=2, link="shm", max_num_seqs=STREAMS + 1,
        max_model_len=max(context + 1, stream_tokens), kv_cache_tokens=context + (STREAMS + 1) * stream_tokens,
        max_num_batched_tokens=B70_CHUNK, enable_prefix_caching=False, language_model_only=True,
    )  # fmt: skip
    rank = ScheduledRank(prepare_unprobed(settings))

    def best_of_two() -> dict:
        """The first run may compile kernels for its chunk size."""
        return min((rank.time_prefill(context) for _ in range(2)), key=lambda run: run["prefill_seconds"])

    alone = best_of_two()
    streams = [rank.submit(STREAM_PROMPT, STREAM_OUTPUT) for _ in range(STREAMS)]
    while not all(stream.has_output for stream in streams):
        rank.step()
    beside = best_of_two()
    if any(stream.finished for stream in streams):
        raise RuntimeError("a stream ended before the prefill did")
    return {"alone": alone, "beside": beside}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--context", type=int, default=32_768)
    parser.add_argument("--intel", action="store_true", help="Under the Intel profile")
    print(json.dumps(measure(**vars(parser.parse_args()))))


if __name__ == "__main__":
    main()
