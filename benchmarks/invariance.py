"""Which shapes of decode step give one sequence the same logits, bit for bit, as it gets alone: as JSON."""

import argparse
import json

import torch
from torch import Tensor

from benchmarks.client import random_prompt
from benchmarks.lone_rank import admit, lone_rank
from tandem.contracts.request import Sampling
from tandem.contracts.step import Chunk, Decode, StepPlan
from tandem.kernels.reference.elementwise import sum_splits
from tandem.placement.prepare import prepare
from tandem.settings import EngineSettings
from tandem.worker.decode_batch import DecodeBatch
from tandem.worker.model_runner import ModelRunner

SEQUENCES, PROMPT, DECODED, LIMIT = 32, 380, 16, 448
"""The decoded tokens cross from one of attention's runs of keys into the next."""


def logits_in(runner: ModelRunner, batch: DecodeBatch, tokens: list[int]) -> Tensor:
    """The tokens after the prompt are fed as the batch's last sequence, beside others that start from nothing."""
    own = batch.sequences - 1
    for slot in range(batch.sequences):
        admit(runner, slot, PROMPT, LIMIT, Sampling(seed=slot))
    runner.step(StepPlan(0, chunks=[Chunk(own, 0, tokens[:PROMPT])]))()
    found = []
    for done in range(0, DECODED, batch.width):
        others = [Decode(slot, 0, done, random_prompt(batch.width, 1000)) for slot in range(own)]
        mine = Decode(own, 0, PROMPT + done, tokens[PROMPT + done :][: batch.width])
        runner.decode.run(runner.decode.load([*others, mine], batch), 0)
        found.append(sum_splits(runner.model.logits(batch.hidden_out))[own * batch.width :])
    return torch.cat(found)


@torch.inference_mode()
def measure(model: str, device: str, quantization: str | None) -> list[dict]:
    settings = EngineSettings(
        model, load_format="dummy", quantization=quantization, devices=(device,), max_num_seqs=SEQUENCES,
        max_model_len=LIMIT, kv_cache_tokens=(SEQUENCES + 1) * LIMIT, enable_prefix_caching=False,
        language_model_only=True,
    )  # fmt: skip
    runner, tokens = lone_rank(prepare(settings)), random_prompt(PROMPT + DECODED, 1000)
    alone = logits_in(runner, runner.decode.batches[0], tokens)
    return [
        {"rows": b.sequences * b.width, "width": b.width, "same": torch.equal(logits_in(runner, b, tokens), alone)}
        for b in runner.decode.batches
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="A folder with the model's config.json")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--quantization")
    print(json.dumps(measure(**vars(parser.parse_args()))))


if __name__ == "__main__":
    main()
