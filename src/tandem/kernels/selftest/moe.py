"""Compares a kernel for the experts of a mixture-of-experts block with the reference, on a layer's real weights."""

import math

import torch
from torch import Tensor

from tandem.kernels.moe import NO_EXPERT, Experts, MoeKernel
from tandem.kernels.reference.elementwise import sum_splits
from tandem.kernels.reference.moe import moe
from tandem.kernels.selftest.compare import relative_error, require_within, tolerance

_PADDING_PERIOD = 5
"""One row in this many is padding, and holds NaN."""


class MoeTest:
    """Makes the inputs on which one layer's kernels are tested and timed."""

    def __init__(self, experts: Experts, experts_per_token: int, dtype: torch.dtype) -> None:
        self._experts = experts
        self._experts_per_token = experts_per_token
        self._dtype = dtype

    def arguments(self, rows: int) -> tuple[Tensor, Tensor, Tensor, Experts]:
        """Return a kernel's arguments for rows that spread over the experts at random, as real text does."""
        bank, generator = self._experts.routed, torch.Generator().manual_seed(1)
        x = torch.randn(rows, bank.hidden, generator=generator).to(self._dtype)
        ids = torch.full((rows, self._experts_per_token + 1), bank.count, dtype=torch.int32)
        ids[:, :-1] = torch.rand(rows, bank.count, generator=generator).topk(self._experts_per_token).indices
        weights = torch.rand(ids.shape, generator=generator)
        device = bank.gate.data.device
        return x.to(device), ids.to(device), weights.to(device), self._experts

    def check(self, kernel: MoeKernel, batches: tuple[int, ...], more_tolerance: float = 0.0) -> str:
        """Run the kernel at each row count, with padding rows among the rest. Raises if a result is wrong."""
        x, ids, weights, experts = self.arguments(max(batches))
        padding = slice(1, None, _PADDING_PERIOD)
        x[padding], ids[padding], weights[padding] = math.nan, NO_EXPERT, 0
        is_padding = ids[:, :1] == NO_EXPERT
        expected, error = sum_splits(moe(x, ids, weights, experts)), 0.0
        for rows in batches:
            found = sum_splits(kernel(x[:rows], ids[:rows], weights[:rows], experts))
            error = max(error, relative_error([found.masked_fill(is_padding[:rows], 0)], [expected[:rows]]))
        return require_within(error, tolerance(self._dtype) + more_tolerance)
