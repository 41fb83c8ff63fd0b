"""Defines what every layer is built with (`LayerContext`), and what it is given in each pass (`Batch`)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from tandem.contracts.model_config import ModelConfig
from tandem.contracts.shard import Shard
from tandem.kernels.gemm import Gemm, RowClass
from tandem.kernels.matrix import Weight
from tandem.kernels.metadata import Spans
from tandem.kernels.moe import Experts, MoeKernel
from tandem.kernels.ops import Ops


class Collectives(Protocol):
    """The exchanges among the tensor-parallel ranks of one stage. Every rank must pass the same shape and type."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum `x` [rows, width] over the ranks. Returns partials [any, rows, width]."""

    @property
    def overlaps(self) -> bool:
        """Return True if this link supports `start_all_reduce`."""

    def start_all_reduce(self, x: Tensor) -> Callable[[], Tensor]:
        """Start an all-reduce that runs while the device does other work.

        Returns a function that waits for the result. Call these functions in the order in which they were returned.
        """

    def all_gather(self, x: Tensor) -> Tensor:
        """Join the ranks' `x` [rows, width] side by side. Returns [rows, ranks * width]."""


class GemmSelector(Protocol):
    """Chooses the GEMM kernel for a weight and a class of row counts."""

    def __call__(self, weight: Weight, rows: RowClass, mutable: bool = False) -> Gemm:
        """Return the chosen GEMM. All ranks of the stage must call this together.

        Set `mutable` if rows of the weight will be replaced while the server runs.
        """


@dataclass(frozen=True)
class LayerContext:
    """What all layers of one model share on one rank: the model's sizes, the chosen kernels and the link."""

    config: ModelConfig
    shard: Shard
    dtype: torch.dtype
    ops: Ops
    select_gemm: GemmSelector
    groups: Collectives
    select_moe: Callable[[Experts, RowClass], MoeKernel]
    """Chooses the kernel for a layer's experts. All ranks of the stage must call this together."""

    @property
    def real_tokens(self) -> int:
        """Return how many of this rank's rows of the output head are in the vocabulary. The rest are padding."""
        return len(range(self.config.vocab_size)[slice(*self.shard.vocab)])

    def all_reduce(self, partials: Tensor) -> Tensor:
        """Sum a row-parallel GEMM's partials over the stage's ranks. The result is partials too."""
        if self.shard.tp_size == 1:
            return partials
        return self.groups.all_reduce(self._to_wire(partials, wire_dtype(self.dtype)))

    def start_all_reduce(self, partials: Tensor) -> Callable[[], Tensor]:
        """Start `all_reduce` in the background. Returns a function that waits for the result."""
        return self.groups.start_all_reduce(self._to_wire(partials, wire_dtype(self.dtype)))

    def all_gather(self, partials: Tensor) -> Tensor:
        """Join a column-parallel GEMM's partials from all ranks. Returns partials [splits, rows, all columns]."""
        if self.shard.tp_size == 1:
            return partials
        return self.groups.all_gather(self._to_wire(partials, self.dtype))[None]

    def norm(self, residual: Tensor, update: Tensor | None, scale: Tensor) -> Tensor:
        """Add `update` to `residual` in place. Returns the RMS norm of the sum, in the activations' type."""
        return self.ops.fused_add_rms_norm(residual, update, scale, self.config.norm_eps, self.dtype)

    def _to_wire(self, partials: Tensor, dtype: torch.dtype) -> Tensor:
        """Add up the partials and convert them to `dtype`, ready to be sent.

        GEMM kernels differ in their number of splits and in their result type, but all ranks must send the same layout.
        """
        if len(partials) == 1 and partials.dtype == dtype:
            return partials[0]
        return self.ops.sum_splits(partials, dtype)


def wire_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the type in which an all-reduce sends its data.

    Updates to the residual stream can exceed float16's range, so all 16-bit models send bfloat16.
    """
    return torch.float32 if dtype == torch.float32 else torch.bfloat16


@dataclass(frozen=True)
class Batch:
    """What the layers need to know about the rows of one forward pass, apart from their hidden states."""

    spans: Spans
    """Which rows belong to which sequence, and at which positions."""
    cos_sin: Tensor
    """float32 [rows, rotary pairs, cos|sin]: the rotary embedding of each row's position."""
    taps: Tensor | None = None
    """float32 [taps, rows, hidden]: the model writes its taps here (see `DFlashConfig.taps`)."""

    @property
    def is_decode(self) -> bool:
        return self.spans.is_decode
