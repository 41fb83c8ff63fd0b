"""Computes a small decode step's logits, mostly from the low-bit copy of the output head. See `kernels/head.py`."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tandem.contracts.request import GREEDY_BELOW, Sampling
from tandem.kernels.gemm import Gemm
from tandem.kernels.head import EXACT_TOP_K, LowBitHead, Rescore
from tandem.kernels.matrix import Matrix
from tandem.kernels.reference.elementwise import sum_splits


def needs_every_logit(sampling: Sampling) -> bool:
    """Return whether these settings could pick a token that is not among the `EXACT_TOP_K` best of the raw logits."""
    if sampling.penalizes or sampling.logit_bias or sampling.min_tokens:
        return True
    return sampling.temperature >= GREEDY_BELOW and not 0 < sampling.top_k <= EXACT_TOP_K


@dataclass(frozen=True, eq=False)
class ScreenedHead:
    """Computes one rank's part of the logits in two passes.

    The first pass is `screen`, or `score_all` if a sequence needs every logit. That pass runs outside the graphs, so
    the choice costs no second set of graphs. `rescore` follows in both cases. So a row's best logits have the same bits
    whichever first pass the other rows have asked for.
    """

    head: Matrix
    head_gemm: Gemm
    low_bit: LowBitHead
    low_bit_gemm: Gemm
    rescore_kernel: Rescore
    real_tokens: int
    """How many of the head's rows are in the vocabulary. The rest are padding."""
    logits: Tensor
    """float32 [most rows, the head's rows]: carries the first pass's result to `rescore`."""

    def screen(self, hidden: Tensor) -> None:
        """Estimate all logits from the low-bit copy."""
        centred = sum_splits(self.low_bit_gemm.run(hidden))
        torch.add(centred, self.low_bit.mean_logits(hidden), out=self.logits[: len(hidden)])

    def score_all(self, hidden: Tensor) -> None:
        """Compute all logits from the head itself."""
        self.logits[: len(hidden)].copy_(sum_splits(self.head_gemm.run(hidden)))

    def rescore(self, hidden: Tensor) -> Tensor:
        """Make each row's best logits exact, and return all logits as partials [1, rows, the head's rows]."""
        logits = self.logits[: len(hidden)]
        if self.real_tokens < self.head.outputs:
            logits[:, self.real_tokens :] = -math.inf
        self.rescore_kernel(logits, hidden, self.head.data, self.low_bit.errors)
        return logits[None]
