"""Defines the interface of a GEMM, which multiplies activations by a weight matrix, and the reference GEMM.

A `GemmBackend` is a candidate. Binding it to one matrix gives a `Gemm`. At start-up each bound candidate is tested and
timed, and the fastest correct one serves.
"""

from collections.abc import Callable, Sequence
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
"""A range of row counts for which each matrix gets its own GEMM.

`decode` is any step of up to DECODE_ROWS rows. `batched decode` is a larger decode step, or a prefill of up to
SKINNY_ROWS rows. `prefill` is the rest.
"""
FUSED_HEAD = BLOCK
"""The only head size that `Gemm.after_gated_norm` supports."""
DECODE_ROWS = 16
SKINNY_ROWS = 128
"""A prefill of up to this many rows is limited by reading the weights, as a decode is, so it uses a decode GEMM."""
SideBySide = Callable[[Sequence[Matrix], Tensor], Tensor]
"""Multiplies one input by several matrices, and writes their outputs side by side into one tensor of partials."""


@dataclass(frozen=True)
class Gemm:
    """A GEMM kernel bound to one matrix, with the fused forms that the kernel has.

    A `Gemm` may keep small tensors of its own. On a card it must never keep a second copy of the weights.
    """

    run: Callable[[Tensor], Tensor]
    """Multiplies contiguous [rows, inputs]. Returns contiguous partials [splits, rows, outputs], in any float type."""
    into_swiglu: Callable[[Tensor], Tensor] | None = None
    """Computes `swiglu(run(x))` in one launch, for a gate | up matrix."""
    after_swiglu: Callable[[Tensor], Tensor] | None = None
    """Computes `run(swiglu(gate_up))` with one pass over memory fewer."""
    after_norm: Callable[[Tensor, Tensor, Tensor, float, Tensor | None], Tensor] | None = None
    """Computes `run(fused_add_rms_norm(residual, update, scale, eps))`. A fifth argument receives the norm's result."""
    after_gated_norm: Callable[[Tensor, Tensor, Tensor, float], Tensor] | None = None
    """Computes `run(gated_norm(mixed, qkvz, scale, eps))`, for heads of `FUSED_HEAD` values."""
    alongside: Callable[[Tensor], Tensor] | None = None
    """Same result as `run`. Call it right after another GEMM of the same input: the two may then run concurrently."""
    side_by_side: SideBySide | None = None
    """Multiplies one input by several matrices. Matrices may be joined only if their GEMMs share this function."""
    best_above_rows: int | None = None
    """If set, this prefill GEMM serves every step of more rows, decodes too. It must be safe to capture in a graph."""
    dequantizes: bool = False
    """True if each call writes out dequantised weights, which takes many times as long as reading the matrix."""


@dataclass(frozen=True)
class GemmBackend:
    """One implementation of a GEMM, which can be bound to the matrices that it supports."""

    name: str
    bind: Callable[[Matrix, torch.dtype], Gemm | None]
    """Returns the GEMM for a matrix and an activation type, or None if this backend does not support them."""
    decode: bool = True
    """True if the GEMM can serve decode steps. Those are captured in graphs, so it must not wait for the device."""
    prefill: bool = True
    tolerance: float = 0.0
    """The relative error that the self-test allows, on top of the rounding error of the activations' type."""
    copies_weights: bool = False
    varies_with_rows: bool = False
    """True if the order of summing changes with the row count even in a small decode step, as oneDNN's does."""

    def serves(self, rows: RowClass, mutable: bool) -> bool:
        """Return whether this backend is a candidate for this row class.

        Rows of a `mutable` matrix are replaced while the server runs, so a backend that copies weights cannot serve it.
        """
        if mutable and self.copies_weights:
            return False
        return self.prefill if rows == "prefill" else self.decode


def dequantize_and_matmul(
    unpack: Callable[[Matrix, torch.dtype, slice], Tensor], matrices: Sequence[Matrix], x: Tensor
) -> Tensor:
    """Dequantise the weights, and let PyTorch's GEMM write each slice's product straight into its place."""
    widths = [matrix.outputs for matrix in matrices]
    out = x.new_empty((len(x), sum(widths)))
    for matrix, own in zip(matrices, out.split(widths, dim=1), strict=True):
        for rows in _row_slices(matrix):
            torch.mm(x, unpack(matrix, x.dtype, rows).T, out=own[:, rows])
    return out[None]


def concatenated(matrices: Sequence[Matrix], gemms: Sequence[Gemm]) -> Gemm:
    """Return a GEMM that joins these GEMMs' outputs side by side, for a projection whose matrices differ in format."""
    shared = gemms[0].side_by_side
    if shared and all(gemm.side_by_side is shared for gemm in gemms):
        return Gemm(partial(shared, matrices))
    return Gemm(lambda x: torch.cat([sum_splits(gemm.run(x)) for gemm in gemms], dim=1)[None])


def reference_gemm(matrix: Matrix) -> Gemm:
    """Return the plain PyTorch GEMM with which all others are compared."""
    if matrix.format == "dense":
        return Gemm(lambda x: F.linear(x[None], matrix.data))
    slices = _row_slices(matrix)

    def run(x: Tensor) -> Tensor:
        if len(slices) == 1:
            return F.linear(x, matrix.dequantize(x.dtype))[None]
        out = x.new_empty((1, len(x), matrix.outputs))
        for rows in slices:
            out[0, :, rows] = F.linear(x, matrix.dequantize(x.dtype, rows))
        return out

    return Gemm(run, dequantizes=True)


def _row_slices(matrix: Matrix) -> list[slice]:
    """Return the slices of rows that are dequantised at once, to limit the memory used."""
    count = max(128, DEQUANT_BYTES // (4 * matrix.inputs) // 128 * 128)
    return [slice(low, min(low + count, matrix.outputs)) for low in range(0, matrix.outputs, count)]


REFERENCE_GEMM = GemmBackend("torch", lambda matrix, _: reference_gemm(matrix))
