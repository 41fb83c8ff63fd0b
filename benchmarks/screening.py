"""Counts the tokens that screening the vocabulary changes, against the whole output head. Prints JSON.

The model reads Python's standard library. At every position a token is sampled from both sets of logits, with the same
noise, at temperature 1 and top-k 20. If a position's 20 best logits have the same bits, no other seed would change its
token either. The positions go through both heads in steps of the sizes that a server screens.
"""

import argparse
import itertools
import json
import math
import sysconfig
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor

from benchmarks.support.lone_rank import admit, lone_rank
from tandem.contracts.request import Sampling
from tandem.contracts.step import Chunk
from tandem.kernels.head import EXACT_TOP_K
from tandem.kernels.ops import Ops
from tandem.kernels.reference.sampling import gumbel_noise
from tandem.model.screened_head import ScreenedHead
from tandem.placement.prepare import prepare
from tandem.settings import EngineSettings

_PASSAGE_TOKENS = 256
_STEP_ROWS = [16, 8, 4, 3, 1] * 8
"""The sizes of the steps into which a passage is divided."""


def passages(tokenizer: Tokenizer) -> Iterator[list[int]]:
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        tokens = tokenizer.encode(path.read_text(encoding="utf-8")).ids
        for start in range(0, len(tokens) - _PASSAGE_TOKENS, _PASSAGE_TOKENS):
            yield tokens[start : start + _PASSAGE_TOKENS]


def sample(logits: Tensor, positions: Tensor) -> Tensor:
    """Return each row's sampled token. A token that ties for the last place is kept, as in the server's sampler."""
    best = logits.topk(2 * EXACT_TOP_K)
    noisy = best.values + gumbel_noise(positions, positions, positions, best.indices)
    noisy[best.values < best.values[:, EXACT_TOP_K - 1, None]] = -math.inf
    return best.indices.gather(1, noisy.argmax(1, keepdim=True))


def compare(head: ScreenedHead, ops: Ops, hidden: Tensor, first_position: int) -> dict[str, int]:
    estimates, screened, whole = (head.logits.new_empty((len(hidden), head.head.outputs)) for _ in range(3))
    for start, end in itertools.pairwise(itertools.accumulate(_STEP_ROWS, initial=0)):
        step = hidden[start:end]
        head.screen(step)
        estimates[start:end] = head.logits[: len(step)]
        screened[start:end] = head.rescore(step)[0]
        whole[start:end] = ops.sum_splits(head.head_gemm.run(step), torch.float32)
    estimates, screened, whole = (logits[:, : head.real_tokens] for logits in (estimates, screened, whole))
    positions = torch.arange(first_position, first_position + len(hidden), device=hidden.device)[:, None]
    best = torch.cat([logits.topk(EXACT_TOP_K).indices for logits in (screened, whole)], dim=1)
    counts = {
        "changed_tokens": sample(screened, positions) != sample(whole, positions),
        "positions_with_other_best_logits": (screened != whole).gather(1, best).any(1),
        "rescored_logits": screened != estimates,
    }
    totals = torch.stack([flags.sum() for flags in counts.values()]).tolist()
    return {"positions": len(hidden), **dict(zip(counts, totals, strict=True))}


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="A folder with a model whose output head has 16 bits")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--positions", type=int, default=1_000_000)
    options = parser.parse_args()
    settings = EngineSettings(
        str(options.model), devices=(options.device,), screen_head=True, enforce_eager=True, max_num_seqs=1,
        num_speculative_tokens=0, max_model_len=2 * _PASSAGE_TOKENS, language_model_only=True,
        kv_cache_tokens=2 * _PASSAGE_TOKENS,
    )  # fmt: skip
    runner = lone_rank(prepare(settings))
    if (head := runner.decode.screened_head) is None:
        raise SystemExit("This model's head is quantised, or screening failed its self-test.")
    counts: Counter[str] = Counter()
    for tokens in passages(Tokenizer.from_file(str(options.model / "tokenizer.json"))):
        if counts["positions"] >= options.positions:
            break
        admit(runner, 0, len(tokens), len(tokens) + 1, Sampling())
        hidden = runner.prefill.run([Chunk(0, 0, tokens, logprobs=1)], None)
        counts.update(compare(head, runner.model.context.ops, hidden, counts["positions"]))
    print(json.dumps(counts))


if __name__ == "__main__":
    main()
