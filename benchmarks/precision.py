"""What each lossy option does to a model's log-probabilities, against the same rank without it. Prints JSON."""

import argparse
import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch
from tokenizers import Tokenizer
from torch.nn.functional import pad

from benchmarks.support.logprob_error import compare
from benchmarks.support.lone_rank import admit, lone_rank
from tandem.checkpoint.quant_format import BLOCK
from tandem.contracts.request import Logprobs, Sampling
from tandem.contracts.step import Chunk, StepPlan
from tandem.kernels.gemm import Gemm
from tandem.kernels.matrix import Matrix
from tandem.kernels.triton import backend
from tandem.placement.prepare import prepare
from tandem.settings import EngineSettings
from tandem.worker.autotune import Autotuner

OPTIONS = {
    "FP8 activations in prefill": {"fp8_activations": True},
    "FP8 KV cache": {"kv_cache_dtype": "fp8"},
    "bfloat16 recurrent state": {"state_dtype": "bfloat16"},
}
CHUNK = 256


def prefer_fp8(_autotuner, _key, _context, candidates) -> int:
    """On a small model the FP8 GEMM may lose the benchmark, and there would be nothing to measure."""
    names = [candidate.name for candidate in candidates]
    return names.index("fp8 activations") if "fp8 activations" in names else 0


def padded(bind: Callable) -> Callable:
    """The FP8 GEMM for matrices too narrow for it, with zeros added: so every matrix counts, as in a large model."""

    def bind_padded(tuning: object, matrix: Matrix, dtype: torch.dtype) -> Gemm | None:
        if matrix.format != "fp8_block":
            return None
        more = -matrix.inputs % backend.FP8_GEMM_K_MULTIPLE
        data = pad(matrix.data.view(torch.uint8), (0, more)).view(matrix.data.dtype)
        run = bind(tuning, Matrix(matrix.format, data, pad(matrix.scales, (0, more // BLOCK))), dtype).run
        return Gemm(lambda x: run(pad(x, (0, more))))

    return bind_padded


@torch.inference_mode()
def scores(settings: EngineSettings, texts: list[list[int]]) -> list[Logprobs]:
    with (
        patch.object(Autotuner, "select", prefer_fp8),
        patch.object(backend, "_bind_fp8", padded(backend._bind_fp8)),
    ):
        runner = lone_rank(prepare(settings))
    found = []
    for tokens in texts:
        admit(runner, 0, len(tokens), len(tokens) + 1, Sampling())
        for start in range(0, len(tokens) - 1, CHUNK):
            *piece, following = tokens[start : start + CHUNK + 1]
            chunk = Chunk(0, start, piece, logprobs=20, next_token=following)
            found += runner.step(StepPlan(0, chunks=[chunk]))().outputs[0].logprobs
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("texts", type=Path, help="A JSON list of strings")
    parser.add_argument("--device", default="cuda:0")
    options = parser.parse_args()
    tokenizer = Tokenizer.from_file(str(options.model / "tokenizer.json"))
    texts = [tokenizer.encode(text).ids for text in json.loads(options.texts.read_text(encoding="utf-8"))]
    length = max(map(len, texts)) + 1
    exact = EngineSettings(
        str(options.model), devices=(options.device,), fp8_activations=False, enforce_eager=True, max_num_seqs=1,
        num_speculative_tokens=0, max_model_len=length, kv_cache_tokens=length, language_model_only=True,
    )  # fmt: skip
    right = scores(exact, texts)
    print(json.dumps({name: compare(scores(replace(exact, **one), texts), right) for name, one in OPTIONS.items()}))


if __name__ == "__main__":
    main()
