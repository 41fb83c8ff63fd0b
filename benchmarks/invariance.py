"""Which shapes of decode step give one sequence the same logits, bit for bit, as it gets alone: as JSON."""

import argparse
import json

import torch
from torch import Tensor

from benchmarks.support.client import random_prompt
from benchmarks.support.lone_rank import admit, lone_rank
from tandem.contracts.request import Sampling
from tandem.contracts.step import Chunk, Decode, DecodeShape, StepPlan
from tandem.kernels.reference.elementwise import sum_splits
from tandem.placement.prepare import prepare
from tandem.settings import EngineSettings
from tandem.worker.model_runner import ModelRunner

SEQUENCES, PROMPT, DECODED, LIMIT = 32, 380, 16, 448
"""The decoded tokens cross from one of attention's runs of keys into the next."""


def logits_in(runner: ModelRunner, shape: DecodeShape, tokens: list[int]) -> Tensor:
    """Return the logits of the tokens after the prompt, fed as the shape's last sequence.

    That sequence takes as many rows as it can have, and sequences that start from nothing share the other rows.
    """
    own = shape.sequences - 1
    query_len = min(shape.max_query_len, shape.rows - own)
    others_len = min((shape.rows - query_len) // max(own, 1), query_len)
    for slot in range(shape.sequences):
        admit(runner, slot, PROMPT, LIMIT, Sampling(seed=slot))
    runner.step(StepPlan(0, chunks=[Chunk(own, 0, tokens[:PROMPT])]))()
    found = []
    for turn, done in enumerate(range(0, DECODED, query_len)):
        others = [Decode(slot, 0, turn * others_len, random_prompt(others_len, 1000)) for slot in range(own)]
        mine = Decode(own, 0, PROMPT + done, tokens[PROMPT + done :][:query_len])
        batch = runner.decode.load([*others, mine], shape)
        runner.decode.run(batch, 0)
        found.append(sum_splits(runner.model.logits(batch.hidden_out))[own * others_len :][: mine.query_len])
    return torch.cat(found)


@torch.inference_mode()
def measure(model: str, device: str, quantization: str | None) -> list[dict]:
    settings = EngineSettings(
        model, load_format="dummy", quantization=quantization, devices=(device,), max_num_seqs=SEQUENCES,
        max_model_len=LIMIT, kv_cache_tokens=(SEQUENCES + 1) * LIMIT, enable_prefix_caching=False,
        language_model_only=True,
    )  # fmt: skip
    runner, tokens = lone_rank(prepare(settings)), random_prompt(PROMPT + DECODED, 1000)
    shapes = list(runner.decode.batches)
    alone = logits_in(runner, shapes[0], tokens)
    return [
        {"sequences": shape.sequences, "rows": shape.rows, "same": torch.equal(logits_in(runner, shape, tokens), alone)}
        for shape in shapes
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="A folder with the model's config.json")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--quantization")
    print(json.dumps(measure(**vars(parser.parse_args()))))


if __name__ == "__main__":
    main()
