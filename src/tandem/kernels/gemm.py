"""The ways to multiply activations by a weight matrix. Start-up checks and times them, and the best one serves."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from tandem.checkpoint.quant_format import BLOCK, DEQUANT_BYTES
from tandem.kernels.matrix import Matrix
from tandem.kernels.reference.elementwise import sum_splits

RowClass = Literal["decode", "batched decode", "prefill"]
"""A GEMM is chosen for each: up to DECODE_ROWS, up to SKINNY_ROWS or any larger decode, and the rest."""
FUSED_HEAD = BLOCK
DECODE_ROWS = 16
SKINNY_ROWS = 128
"""Up to here a prefill is bound by reading the weights too, so it takes the decode GEMM."""


@dataclass(frozen=True)
class Gemm:
    """A candidate bound to one matrix. It may keep small tensors of its own, but never a second copy on a card."""

    run: Callable[[Tensor], Tensor]
    """Contiguous [rows, inputs] to contiguous partial [splits, rows, outputs], in any float type."""
    into_swiglu: Callable[[Tensor], Tensor] | None = None
    """For gate | up rows: `swiglu(run(x))` in one launch."""
    after_swiglu: Callable[[Tensor], Tensor] | None = None
    """`run(swiglu(gate_up))` with a pass saved."""
    after_norm: Callable[[Tensor, Tensor, Tensor, float, Tensor | None], Tensor] | None = None
    """`run(fused_add_rms_norm(residual, update, scale, eps))`, likewise. A last tensor gets the norm's result."""
    after_gated_norm: Callable[[Tensor, Tensor, Tensor, float], Tensor] | None = None
    """`run(gated_norm(mixed, qkvz, scale, eps))`, likewise, for heads of `FUSED_HEAD` values."""
    alongside: Callable[[Tensor], Tensor] | None = None
    """`run`, straight after another GEMM of the same input, at the same time as which it may work."""
    best_above_rows: int | None = None
    """For a prefill GEMM that reads its weights once and can be captured: it serves any step of more rows."""
    dequantizes: bool = False
    """It writes out the real weights at every call, which takes many times as long as reading them."""


@dataclass(frozen=True)
class GemmBackend:
    name: str
    bind: Callable[[Matrix, torch.dtype], Gemm | None]
    """None when this candidate does not serve the matrix with activations of that type."""
    decode: bool = True
    """Offered for decode steps, which are captured in graphs: it must not wait for the device."""
    prefill: bool = True
    tolerance: float = 0.0
    """Relative error allowed beyond what the activations' type explains."""
    copies_weights: bool = False

    def serves(self, rows: RowClass, mutable: bool) -> bool:
        """`mutable`: rows of the matrix will be replaced, which a copy would miss."""
        return (self.prefill if rows == "prefill" else self.decode) and not (mutable and self.copies_weights)


def dequantize_and_matmul(unpack: Callable[[torch.dtype, slice], Tensor], matrix: Matrix, x: Tensor) -> Tensor:
    """The library's GEMM over the real weights, a bounded piece at a time."""
    piece = max(128, DEQUANT_BYTES // (4 * matrix.inputs) // 128 * 128)
    if piece >= matrix.outputs:
        return F.linear(x, unpack(x.dtype, slice(0, matrix.outputs)))[None]
    out = x.new_empty((1, x.shape[0], matrix.outputs))
    for low in range(0, matrix.outputs, piece):
        rows = slice(low, min(low + piece, matrix.outputs))
        out[0, :, rows] = F.linear(x, unpack(x.dtype, rows))
    return out


def concatenated(gemms: list[Gemm]) -> Gemm:
    """For a fused projection whose matrices differ in format: their outputs side by side."""
    return Gemm(lambda x: torch.cat([sum_splits(gemm.run(x)) for gemm in gemms], dim=1)[None])


def reference_gemm(matrix: Matrix) -> Gemm:
    if matrix.format == "dense":
        return Gemm(lambda x: F.linear(x[None], matrix.data))
    return Gemm(partial(dequantize_and_matmul, matrix.dequantize, matrix), dequantizes=True)


REFERENCE_GEMM = GemmBackend("torch", lambda matrix, _: reference_gemm(matrix))
