"""Counts the tokens that screening the vocabulary changes, against the whole output head.

The model reads Python's standard library. At every position a token is sampled from both sets of logits, with the same
noise, at temperature 1 and top-k 20. The count of positions whose 20 best tokens differ covers every other seed too.
If no best token went without rescoring, such a position is a tie for the last place, which rounding has decided.
"""

import argparse
import sysconfig
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor

from benchmarks.support.lone_rank import admit, lone_rank
from tandem.contracts.request import Sampling
from tandem.contracts.step import Chunk
from tandem.kernels.head import EXACT_TOP_K
from tandem.kernels.reference.elementwise import sum_splits
from tandem.kernels.reference.sampling import gumbel_noise
from tandem.model.screened_head import ScreenedHead
from tandem.placement.prepare import prepare
from tandem.settings import EngineSettings

_PASSAGE_TOKENS = 256
_ROUNDING = 1e-3
"""A rescored logit is this near to the whole head's logit. The two are added up in different orders."""


def passages(tokenizer: Tokenizer) -> Iterator[list[int]]:
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        tokens = tokenizer.encode(path.read_text(encoding="utf-8")).ids
        for start in range(0, len(tokens) - _PASSAGE_TOKENS, _PASSAGE_TOKENS):
            yield tokens[start : start + _PASSAGE_TOKENS]


def sample(logits: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's sampled token, and its best tokens in ascending order."""
    best = logits.cpu().topk(EXACT_TOP_K)
    noisy = best.values + gumbel_noise(positions, positions, positions, best.indices)
    return best.indices.gather(1, noisy.argmax(1, keepdim=True)), best.indices.sort(1).values


def compare(head: ScreenedHead, hidden: Tensor, first_position: int) -> dict[str, int]:
    positions = torch.arange(first_position, first_position + len(hidden))[:, None]
    head.screen(hidden)
    estimates = head.logits.clone()
    logits = head.rescore(hidden)[0]
    token, best = sample(logits, positions)
    exact = sum_splits(head.head_gemm.run(hidden)).cpu()
    right_token, right_best = sample(exact, positions)
    return {
        "positions": len(hidden),
        "changed tokens": int((token != right_token).sum()),
        "positions with other best tokens": int((best != right_best).any(1).sum()),
        "best tokens not rescored": int(((logits.cpu() - exact).gather(1, right_best).abs() > _ROUNDING).sum()),
        "rescored tokens": int((logits != estimates).sum()),
    }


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
    )  # fmt: skip
    runner = lone_rank(prepare(settings))
    if (head := runner.decode.screened_head) is None:
        raise SystemExit("This model's head is quantised, or screening failed its self-test.")
    head = replace(head, logits=head.logits.new_empty((_PASSAGE_TOKENS, head.head.outputs)))
    counts: Counter[str] = Counter()
    for tokens in passages(Tokenizer.from_file(str(options.model / "tokenizer.json"))):
        if counts["positions"] >= options.positions:
            break
        admit(runner, 0, len(tokens), len(tokens) + 1, Sampling())
        hidden = runner.prefill.run([Chunk(0, 0, tokens, logprobs=1)], None)
        counts.update(compare(head, hidden, counts["positions"]))
    print("; ".join(f"{count:,} {name}" for name, count in counts.items()))


if __name__ == "__main__":
    main()
