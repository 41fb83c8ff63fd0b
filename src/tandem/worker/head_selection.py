"""Tests screening on the loaded output head at start-up. If the test fails, every step reads the whole head."""

from functools import partial

import torch
from torch import Tensor

from tandem.contracts.components import SCREENED_HEAD, KernelKey
from tandem.kernels.gemm import DECODE_ROWS
from tandem.kernels.head import EXACT_TOP_K
from tandem.kernels.selftest.compare import require_within
from tandem.model.context import LayerContext
from tandem.model.screened_head import ScreenedHead
from tandem.model.weights import RankWeights
from tandem.worker.autotune import Candidate
from tandem.worker.kernel_selection import KernelSelector

_TOLERANCE = 2e-4
"""The error allowed in a best logit, as a share of the largest logit. A screened logit is off by about 2%."""
_REFERENCE_ROWS = 4096
"""How many of the head's rows the self-test holds in float32 at a time."""


def select_screened_head(selector: KernelSelector, context: LayerContext, weights: RankWeights) -> ScreenedHead | None:
    """Return the screened head, or None if no kernel passes the test. All ranks of the stage must call this together.

    The candidates are not timed, since the user has asked for screening.
    """
    head, low_bit, norm = weights.head, weights.low_bit_head, weights.final_norm
    assert head is not None and low_bit is not None and norm is not None
    head_gemm, low_bit_gemm = (context.select_gemm(matrix, "decode") for matrix in (head, low_bit.matrix))
    logits = norm.new_zeros((DECODE_ROWS, head.outputs))
    generator = torch.Generator(norm.device).manual_seed(1)
    hidden = (torch.randn((DECODE_ROWS, head.inputs), generator=generator, device=norm.device) * norm).to(context.dtype)

    heads: list[ScreenedHead] = []
    candidates: list[Candidate] = []
    for backend, kernel in selector.rescore_kernels:
        heads.append(ScreenedHead(head, head_gemm, low_bit, low_bit_gemm, kernel, context.real_tokens, logits))
        check = partial(_check_best_logits, heads[-1], hidden)
        candidates.append(Candidate(backend.name, check, seconds=lambda: 0.0, fallback=backend.fallback))
    candidates.append(Candidate("off", check=str, seconds=lambda: 1.0))
    winner = selector.select(KernelKey(SCREENED_HEAD), f"{context.dtype} {head.data.shape}", candidates)
    return heads[winner] if winner < len(heads) else None


def _check_best_logits(screened: ScreenedHead, hidden: Tensor) -> str:
    """Raise unless every token that is among a row's best, with screening or without, has its exact logit."""
    real_rows = screened.head.data[: screened.real_tokens]
    screened.screen(hidden)
    found = screened.rescore(hidden)[0, :, : screened.real_tokens].cpu()
    exact = torch.cat([hidden.float() @ rows.float().T for rows in real_rows.split(_REFERENCE_ROWS)], dim=1).cpu()
    count = min(EXACT_TOP_K, screened.real_tokens)
    best = torch.cat((found.topk(count).indices, exact.topk(count).indices), dim=1)
    error = (found - exact).gather(1, best).abs().max() / exact.abs().max()
    return require_within(float(error.nan_to_num(torch.inf, torch.inf)), _TOLERANCE)
