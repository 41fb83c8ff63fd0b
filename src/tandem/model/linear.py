"""Implements a linear layer, and its fusions with the operations around it.

Each method computes the layer together with a neighbouring operation, such as the norm before it. If the chosen GEMM
has a fused kernel for the pair, that kernel runs. Otherwise the two operations run one after the other. Results are
partials [splits, rows, outputs].
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tandem.kernels.gemm import DECODE_ROWS, FUSED_HEAD, SKINNY_ROWS, Gemm
from tandem.kernels.matrix import Weight
from tandem.model.context import LayerContext


class GateUp(NamedTuple):
    """The value that passes between an MLP's two GEMMs. Either GEMM may be the one that applies SwiGLU."""

    values: Tensor
    """[rows, width] if `activated`; otherwise partials [splits, rows, gate|up]."""
    activated: bool
    """True if SwiGLU has been applied."""


class Linear:
    """A weight matrix with one GEMM kernel for each row class: decode, batched decode and prefill.

    These kernels round differently. So a row's result can depend on how many rows the step has (see "Batch invariance"
    in docs/performance.md).
    """

    def __init__(self, context: LayerContext, weight: Weight, decode_only: bool = False) -> None:
        """Choose the kernels. Set `decode_only` for a layer that never sees a prefill, to skip that benchmark."""
        self._context = context
        self._decode = context.select_gemm(weight, "decode")
        self._batched = context.select_gemm(weight, "batched decode")
        self._prefill = self._batched if decode_only else context.select_gemm(weight, "prefill")

    def __call__(self, x: Tensor, is_decode: bool) -> Tensor:
        return self._gemm(len(x), is_decode).run(x)

    def after_norm(self, residual: Tensor, update: Tensor | None, scale: Tensor, is_decode: bool) -> Tensor:
        """Add `update` to `residual` in place, and apply this layer to the norm of the sum."""
        context, gemm = self._context, self._gemm(len(residual), is_decode)
        if gemm.after_norm and update is not None:
            return gemm.after_norm(residual, update, scale, context.config.norm_eps, None)
        return gemm.run(context.norm(residual, update, scale))

    def after_norm_with(
        self, other: "Linear", residual: Tensor, update: Tensor | None, scale: Tensor, is_decode: bool
    ) -> tuple[Tensor, Tensor]:
        """Do the same as `after_norm`, and apply `other` to the same input. Returns both results."""
        context = self._context
        first, second = self._gemm(len(residual), is_decode), other._gemm(len(residual), is_decode)
        if first.after_norm and update is not None:
            x = torch.empty_like(residual, dtype=context.dtype)
            out = first.after_norm(residual, update, scale, context.config.norm_eps, x)
        else:
            x = context.norm(residual, update, scale)
            out = first.run(x)
        run_second = second.alongside or second.run
        return out, run_second(x)

    def after_gated_norm(self, mixed: Tensor, qkvz: Tensor, scale: Tensor) -> Tensor:
        """Apply this layer to the gated norm of `mixed` [rows, heads, dim], which is DeltaNet's output in a prefill."""
        context, gemm = self._context, self._gemm(len(mixed), is_decode=False)
        if gemm.after_gated_norm and mixed.shape[2] == FUSED_HEAD:
            return gemm.after_gated_norm(mixed, qkvz, scale, context.config.norm_eps)
        return gemm.run(context.ops.gated_norm(mixed, qkvz, scale, context.config.norm_eps, context.dtype))

    def into_swiglu(self, residual: Tensor, update: Tensor, scale: Tensor, is_decode: bool) -> GateUp:
        """Do the same as `after_norm`, for a gate | up layer. Pass the result to the down layer's `after_swiglu`."""
        if self._gemm(len(residual), is_decode).into_swiglu:
            return self.before_swiglu(self._context.norm(residual, update, scale), is_decode)
        return GateUp(self.after_norm(residual, update, scale, is_decode), activated=False)

    def before_swiglu(self, x: Tensor, is_decode: bool) -> GateUp:
        """Apply a gate | up layer to `x`. Pass the result to the down layer's `after_swiglu`."""
        gemm = self._gemm(len(x), is_decode)
        if gemm.into_swiglu:
            return GateUp(gemm.into_swiglu(x), activated=True)
        return GateUp(gemm.run(x), activated=False)

    def after_swiglu(self, gate_up: GateUp, is_decode: bool) -> Tensor:
        """Apply this layer to silu(gate) * up."""
        context, gemm = self._context, self._gemm(gate_up.values.shape[-2], is_decode)
        if gate_up.activated:
            return gemm.run(gate_up.values)
        if gemm.after_swiglu:
            return gemm.after_swiglu(gate_up.values)
        return gemm.run(context.ops.swiglu(gate_up.values, context.dtype))

    def _gemm(self, rows: int, is_decode: bool) -> Gemm:
        """Return the kernel for a step of this many rows."""
        if rows <= DECODE_ROWS:
            return self._decode
        threshold = self._prefill.best_above_rows
        if threshold is not None and rows > threshold:
            return self._prefill
        if is_decode or rows <= SKINNY_ROWS:
            return self._batched
        return self._prefill
