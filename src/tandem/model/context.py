"""What the layers are given besides their input."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from tandem.contracts.model_config import ModelConfig, RopeConfig
from tandem.contracts.shard import Shard
from tandem.kernels.gemm import Gemm
from tandem.kernels.metadata import Spans
from tandem.kernels.ops import Ops
from tandem.model.linear import Binder


class Exchange(Protocol):
    """Joins the partial results of one stage's ranks."""

    def all_reduce(self, partial_sums: Tensor) -> Tensor: ...

    def all_gather(self, partial_sums: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class LayerContext:
    """What every layer is built from."""

    config: ModelConfig
    shard: Shard
    dtype: torch.dtype
    ops: Ops
    bind: Binder
    groups: Exchange

    def all_reduce(self, partial_sums: Tensor) -> Tensor:
        """Over the stage's ranks. Each adds up its own splits first, so that less crosses the link."""
        if self.shard.tp_size > 1 and partial_sums.shape[0] > 1:
            partial_sums = self.ops.sum_splits(partial_sums)[None]
        return self.groups.all_reduce(partial_sums)

    def norm(self, residual: Tensor, update: Tensor | None, scale: Tensor) -> Tensor:
        return self.ops.fused_add_rms_norm(residual, update, scale, self.config.norm_eps, self.dtype)

    def project(self, gemm: Gemm, residual: Tensor, update: Tensor | None, scale: Tensor) -> Tensor:
        """The product of what `norm` gives."""
        if gemm.from_norm and update is not None:
            return gemm.from_norm(residual, update, scale, self.config.norm_eps, None)
        return gemm.run(self.norm(residual, update, scale))


@dataclass(frozen=True)
class Batch:
    spans: Spans
    cos_sin: Tensor
    """float32 [rows, rotating pairs, cos|sin]."""


class Rope:
    def __init__(self, config: RopeConfig, device: torch.device) -> None:
        self._frequencies = torch.tensor(config.inverse_frequencies, dtype=torch.float32, device=device)
        self._axes = torch.tensor(config.axes, device=device)
        self._magnitude = torch.full((), config.magnitude, dtype=torch.float32, device=device)

    def cos_sin(self, positions: Tensor) -> Tensor:
        """From positions [rows], or [rows, time|height|width] where there are images."""
        by_frequency = positions[:, None] if positions.dim() == 1 else positions[:, self._axes]
        return torch.view_as_real(torch.polar(self._magnitude, by_frequency * self._frequencies))
