"""What exchanges add to one tensor-parallel rank's work, when its peer answers at once. Prints JSON."""

import argparse
import json
from functools import partial

import torch
from torch import Tensor

from benchmarks.inside import step_milliseconds
from benchmarks.support.client import DEFAULT_SAMPLING, PROMPT, random_prompt
from benchmarks.support.lone_rank import NoExchange, admit, prepare_unprobed, rank_with_prompt_peer
from tandem.contracts.request import Sampling
from tandem.contracts.step import Chunk, Decode, StepPlan
from tandem.device.links.host import HostLink
from tandem.settings import EngineSettings
from tandem.worker.warmup import Warmup

DRAFTS = 3


def transfer_only(link: HostLink, half: Tensor, count: int) -> None:
    """A prefill's exchanges with nothing to compute: the time that the card's bus needs for them."""
    pending = link.start_all_reduce(half)
    for _ in range(2 * count - 1):
        previous, pending = pending, link.start_all_reduce(half)
        previous()
    pending()


@torch.inference_mode()
def measure(model: str, device: str) -> dict:
    settings = EngineSettings(
        model, load_format="dummy", devices=(device,) * 2, tensor_parallel_size=2, num_speculative_tokens=DRAFTS,
        max_num_seqs=1, max_model_len=PROMPT + 1024, kv_cache_tokens=PROMPT + 1088, enable_prefix_caching=False,
        language_model_only=True,
    )  # fmt: skip
    deployment = prepare_unprobed(settings)
    runner = rank_with_prompt_peer(deployment)
    groups, prompt = runner._groups, random_prompt(PROMPT)
    polling, host = groups._link, groups._prefill_link
    found: dict = {"exchanges": 2 * len(deployment.config.layers) + 2 + 3 * DRAFTS}
    half = torch.zeros((PROMPT // 2, deployment.config.hidden_size), dtype=torch.bfloat16, device=device)
    transfers = partial(transfer_only, host, half, 2 * len(deployment.config.layers))
    found["transfer_seconds"] = runner.accelerator.seconds(transfers, repeats=2)
    for name, link, prefill_link in (("polling", polling, host), ("shm", host, host), ("none", NoExchange(), None)):
        groups._link, groups._prefill_link = link, prefill_link
        if name != "polling":
            runner.decode.graphs = {}
            Warmup(runner, groups, deployment.capacity, lambda _: None).decode_graphs(host._capturer)
        admit(runner, 0, PROMPT, PROMPT + 1024, Sampling(**DEFAULT_SAMPLING))
        chunk = StepPlan(0, chunks=[Chunk(0, 0, prompt[:-1])])
        prefill = runner.accelerator.seconds(lambda chunk=chunk: runner.step(chunk)(), repeats=3)
        runner.step(StepPlan(0, decodes=[Decode(0, 0, PROMPT - 1, prompt[-1:])], depth=DRAFTS))()
        step = step_milliseconds(runner, StepPlan(0, decodes=[Decode(0, DRAFTS)], depth=DRAFTS))
        found[name] = {"prefill_seconds": prefill, "step_ms": step, "graphs": len(runner.decode.graphs)}
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", default="cuda:0")
    print(json.dumps(measure(**vars(parser.parse_args()))))


if __name__ == "__main__":
    main()
