"""What the layers are built from, and what they are given besides their input."""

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
from tandem.kernels.ops import Ops


class Collectives(Protocol):
    """Among one stage's ranks. Every rank must pass the same shape and type."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """[rows, width] to partials [any, rows, width] that add up to the sum over the ranks."""

    @property
    def overlaps(self) -> bool:
        """Whether there is `start_all_reduce`."""

    def start_all_reduce(self, x: Tensor) -> Callable[[], Tensor]:
        """`all_reduce`, beside other work. Call the results in order."""

    def all_gather(self, x: Tensor) -> Tensor:
        """[rows, width] to [rows, ranks * width]."""


class GemmSelector(Protocol):
    def __call__(self, weight: Weight, rows: RowClass, mutable: bool = False) -> Gemm:
        """The stage's ranks call this together. `mutable`: rows of the weight will be replaced while serving."""


@dataclass(frozen=True)
class LayerContext:
    config: ModelConfig
    shard: Shard
    dtype: torch.dtype
    ops: Ops
    select_gemm: GemmSelector
    groups: Collectives

    def all_reduce(self, partials: Tensor) -> Tensor:
        """A row-parallel GEMM's partials [splits, rows, width], summed over the stage's ranks, again as partials."""
        if self.shard.tp_size == 1:
            return partials
        return self.groups.all_reduce(self._to_wire(partials, wire_dtype(self.dtype)))

    def start_all_reduce(self, partials: Tensor) -> Callable[[], Tensor]:
        return self.groups.start_all_reduce(self._to_wire(partials, wire_dtype(self.dtype)))

    def all_gather(self, partials: Tensor) -> Tensor:
        """A column-parallel GEMM's partials [splits, rows, width], as partials of all the ranks' columns."""
        if self.shard.tp_size == 1:
            return partials
        return self.groups.all_gather(self._to_wire(partials, self.dtype))[None]

    def norm(self, residual: Tensor, update: Tensor | None, scale: Tensor) -> Tensor:
        """Adds the partials `update` to `residual` in place, and returns its RMS norm in the activations' type."""
        return self.ops.fused_add_rms_norm(residual, update, scale, self.config.norm_eps, self.dtype)

    def _to_wire(self, partials: Tensor, dtype: torch.dtype) -> Tensor:
        """GEMMs differ in their result's type and splits. What crosses the link must not depend on which one ran."""
        if len(partials) == 1 and partials.dtype == dtype:
            return partials[0]
        return self.ops.sum_splits(partials, dtype)


def wire_dtype(dtype: torch.dtype) -> torch.dtype:
    """For all-reduces. Updates to the residual stream can pass float16's range, so 16-bit models send bfloat16."""
    return torch.float32 if dtype == torch.float32 else torch.bfloat16


@dataclass(frozen=True)
class Batch:
    spans: Spans
    cos_sin: Tensor
    """float32 [rows, rotary pairs, cos|sin]."""
    taps: Tensor | None = None
    """float32 [taps, rows, hidden]: where the model leaves the residual stream for its drafter."""

    @property
    def is_decode(self) -> bool:
        return self.spans.is_decode
