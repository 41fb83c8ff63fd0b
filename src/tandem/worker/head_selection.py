"""Decides at start-up whether small decode steps screen the vocabulary, or read the whole output head.

Screening serves only if it finds the head's best logits on the loaded weights, and is faster on this card.
"""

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
_TIMED_ROWS = 4
_REFERENCE_ROWS = 4096
"""How many of the head's rows the self-test holds in float32 at a time."""
_FORCED_HANDICAP_SECONDS = 60.0
"""The time given to the whole head when the user has asked for screening, so that any correct candidate beats it."""


def select_screened_head(
    selector: KernelSelector, context: LayerContext, weights: RankWeights, forced: bool
) -> ScreenedHead | None:
    """Return the screened head, or None if every step is to read the whole head. All ranks of the stage call this.

    If screening is `forced`, it must still pass its self-test, but need not be faster.
    """
    head, low_bit, norm = weights.head, weights.low_bit_head, weights.final_norm
    assert head is not None and low_bit is not None and norm is not None
    head_gemm, low_bit_gemm = (context.select_gemm(matrix, "decode") for matrix in (head, low_bit.matrix))
    logits = norm.new_zeros((DECODE_ROWS, head.outputs))
    generator = torch.Generator(norm.device).manual_seed(1)
    hidden = (torch.randn((DECODE_ROWS, head.inputs), generator=generator, device=norm.device) * norm).to(context.dtype)

    def time_screening(screened: ScreenedHead) -> float:
        return selector.seconds(partial(_both_passes, screened, hidden[:_TIMED_ROWS]), replayed=True)

    def time_whole_head() -> float:
        if forced:
            return _FORCED_HANDICAP_SECONDS
        return selector.seconds(partial(head_gemm.run, hidden[:_TIMED_ROWS]), replayed=True)

    heads: list[ScreenedHead | None] = []
    candidates = []
    for backend, kernel in selector.rescore_kernels:
        screened = ScreenedHead(head, head_gemm, low_bit, low_bit_gemm, kernel, context.real_tokens, logits)
        heads.append(screened)
        check, seconds = partial(check_best_logits, screened, hidden), partial(time_screening, screened)
        candidates.append(Candidate(backend.name, check, seconds, backend.fallback))
    heads.append(None)
    candidates.append(Candidate("off", str, time_whole_head))
    return heads[selector.select(KernelKey(SCREENED_HEAD), f"{context.dtype} {head.data.shape} {forced}", candidates)]


def check_best_logits(screened: ScreenedHead, hidden: Tensor) -> str:
    """Raise unless every token that is among a row's best, with screening or without, has its exact logit."""
    real_rows = screened.head.data[: screened.real_tokens]
    found = _both_passes(screened, hidden)[0, :, : screened.real_tokens].cpu()
    exact = torch.cat([hidden.float() @ rows.float().T for rows in real_rows.split(_REFERENCE_ROWS)], dim=1).cpu()
    count = min(EXACT_TOP_K, screened.real_tokens)
    best = torch.cat((found.topk(count).indices, exact.topk(count).indices), dim=1)
    error = (found - exact).gather(1, best).abs().max() / exact.abs().max()
    return require_within(float(error.nan_to_num(torch.inf, torch.inf)), _TOLERANCE)


def _both_passes(screened: ScreenedHead, hidden: Tensor) -> Tensor:
    screened.screen(hidden)
    return screened.rescore(hidden)
