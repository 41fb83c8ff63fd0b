"""A linear layer, and its fusions with the operations around it.

Each method says what is computed. Where the selected GEMM has a fused form, that runs; otherwise the plain operations
do. Results are split-K partials [splits, rows, outputs].
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tandem.kernels.gemm import DECODE_ROWS, FUSED_HEAD, SKINNY_ROWS, Gemm
from tandem.kernels.matrix import Weight
from tandem.model.context import LayerContext


class GateUp(NamedTuple):
    """What passes between an MLP's two GEMMs, either of which may apply SwiGLU."""

    values: Tensor
    """[rows, width] once activated; before that, partials [splits, rows, gate|up]."""
    activated: bool


class Linear:
    def __init__(self, context: LayerContext, weight: Weight, decode_only: bool = False) -> None:
        self._context = context
        self._decode = context.select_gemm(weight, "decode")
        self._batched = context.select_gemm(weight, "batched decode")
        self._prefill = self._batched if decode_only else context.select_gemm(weight, "prefill")

    def __call__(self, x: Tensor, is_decode: bool) -> Tensor:
        return self._gemm(len(x), is_decode).run(x)

    def after_norm(self, residual: Tensor, update: Tensor | None, scale: Tensor, is_decode: bool) -> Tensor:
        """self(norm(residual += update))."""
        context, gemm = self._context, self._gemm(len(residual), is_decode)
        if gemm.after_norm and update is not None:
            return gemm.after_norm(residual, update, scale, context.config.norm_eps, None)
        return gemm.run(context.norm(residual, update, scale))

    def after_norm_with(
        self, other: "Linear", residual: Tensor, update: Tensor | None, scale: Tensor, is_decode: bool
    ) -> tuple[Tensor, Tensor]:
        """self(x) and other(x), for x = norm(residual += update)."""
        context = self._context
        first, second = self._gemm(len(residual), is_decode), other._gemm(len(residual), is_decode)
        if first.after_norm and update is not None:
            x = torch.empty_like(residual, dtype=context.dtype)
            out = first.after_norm(residual, update, scale, context.config.norm_eps, x)
        else:
            x = context.norm(residual, update, scale)
            out = first.run(x)
        return out, (second.alongside or second.run)(x)

    def after_gated_norm(self, mixed: Tensor, qkvz: Tensor, scale: Tensor) -> Tensor:
        """self(gated_norm(mixed, z)), for a prefill's `mixed` [rows, heads, dim]."""
        context, gemm = self._context, self._gemm(len(mixed), is_decode=False)
        if gemm.after_gated_norm and mixed.shape[2] == FUSED_HEAD:
            return gemm.after_gated_norm(mixed, qkvz, scale, context.config.norm_eps)
        return gemm.run(context.ops.gated_norm(mixed, qkvz, scale, context.config.norm_eps, context.dtype))

    def into_swiglu(self, residual: Tensor, update: Tensor, scale: Tensor, is_decode: bool) -> GateUp:
        """`after_norm` for gate | up rows, on its way to `after_swiglu`."""
        if self._gemm(len(residual), is_decode).into_swiglu:
            return self.before_swiglu(self._context.norm(residual, update, scale), is_decode)
        return GateUp(self.after_norm(residual, update, scale, is_decode), activated=False)

    def before_swiglu(self, x: Tensor, is_decode: bool) -> GateUp:
        """self(x) for gate | up rows, on its way to `after_swiglu`."""
        gemm = self._gemm(len(x), is_decode)
        return GateUp(gemm.into_swiglu(x), activated=True) if gemm.into_swiglu else GateUp(gemm.run(x), activated=False)

    def after_swiglu(self, gate_up: GateUp, is_decode: bool) -> Tensor:
        """self(silu(gate) * up)."""
        context, gemm = self._context, self._gemm(gate_up.values.shape[-2], is_decode)
        if gate_up.activated:
            return gemm.run(gate_up.values)
        if gemm.after_swiglu:
            return gemm.after_swiglu(gate_up.values)
        return gemm.run(context.ops.swiglu(gate_up.values, context.dtype))

    def _gemm(self, rows: int, is_decode: bool) -> Gemm:
        if rows <= DECODE_ROWS:
            return self._decode
        if rows > (self._prefill.best_above_rows or rows):
            return self._prefill
        return self._batched if is_decode or rows <= SKINNY_ROWS else self._prefill
