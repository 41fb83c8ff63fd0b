"""Rounds activations to FP8, as the input of PyTorch's FP8 GEMM.

Where a norm or SwiGLU makes the activations, one kernel computes and rounds them. That saves a pass over memory.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.checkpoint.quant_format import BLOCK
from tandem.kernels.matrix import FP8_MAX
from tandem.kernels.triton.common import Pointer, Value, load_split_sum, pdl_begin, silu, split_stride
from tandem.kernels.triton.prologues import inverse_rms_by_head, normalize_row
from tandem.kernels.triton.tuning import Tuning

_GROUP, _LARGEST, _ROWS = tl.constexpr(BLOCK), tl.constexpr(FP8_MAX), tl.constexpr(32)


class Fp8Activations(NamedTuple):
    """The input of an FP8 GEMM: rounded values, their scales, and the number of rows before padding."""

    values: Tensor
    """[rows padded to 32, K]."""
    scales: Tensor
    """Column-major, one for each row and 128 inputs."""
    rows: int


@triton.jit
def _store_fp8(values: Value, out: Pointer, scales: Pointer, inside: Value) -> None:
    """Store `values` [any, 128] as FP8, with one scale for each 128 values."""
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-10)[:, None] / _LARGEST
    tl.store(out, values * (1.0 / scale), mask=inside)
    tl.store(scales, scale, mask=inside)


@triton.jit(do_not_specialize=["rows"])
def fp8_quant_kernel(
    x: Pointer, gates: Pointer, norm: Pointer, out: Pointer, scales: Pointer,
    rows: Value, split_stride: Value, eps: Value,
    WIDTH: tl.constexpr, PITCH: tl.constexpr, GATE_PITCH: tl.constexpr, SPLITS: tl.constexpr,
    GATE_SPLITS: tl.constexpr, NORMED: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_begin(PDL)
    group = tl.program_id(0)
    row = (tl.program_id(1) * _ROWS + tl.arange(0, _ROWS)).to(tl.int64)[:, None]
    columns = group * _GROUP + tl.arange(0, _GROUP)[None, :]
    values = load_split_sum(x + row * PITCH + columns, row < rows, split_stride, SPLITS)
    if GATE_SPLITS > 0:
        gate = load_split_sum(gates + row * GATE_PITCH + columns, row < rows, split_stride, GATE_SPLITS)
        if NORMED:
            values *= inverse_rms_by_head(values, eps, _GROUP) * tl.load(norm + columns % _GROUP)
        values *= silu(gate)
    padded = tl.num_programs(1) * _ROWS
    _store_fp8(values, out + row * WIDTH + columns, scales + group * padded + row, row < padded)


def plain(tuning: Tuning, x: Tensor) -> Fp8Activations:
    return _quantize(tuning, x[None])


def swiglu(tuning: Tuning, gate_up: Tensor) -> Fp8Activations:
    gate, up = gate_up.chunk(2, dim=-1)
    return _quantize(tuning, up, gate)


def gated_norm(tuning: Tuning, mixed: Tensor, qkvz: Tensor, scale: Tensor, eps: float) -> Fp8Activations:
    """Compute the gated norm and round it. Each head must have 128 values, so that it has one scale."""
    return _quantize(tuning, mixed.flatten(1)[None], qkvz[..., -mixed[0].numel() :], scale, eps)


@triton.jit(do_not_specialize=["rows"])
def fused_add_rms_norm_quant_kernel(
    residual: Pointer, update: Pointer, scale: Pointer, out: Pointer, scales: Pointer, normed_out: Pointer,
    rows: Value, split_stride: Value, eps: Value,
    WIDTH: tl.constexpr, GROUPS: tl.constexpr, SPLITS: tl.constexpr, STORE_NORMED: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_begin(PDL)
    row, groups = tl.program_id(0).to(tl.int64), tl.arange(0, GROUPS)[:, None]
    # Each thread takes four values, whatever their type. Otherwise tiles would be rearranged through shared memory.
    columns = tl.max_contiguous(groups * _GROUP + tl.arange(0, _GROUP)[None, :], [1, 4])
    inside = groups < WIDTH // _GROUP
    live = inside & (row < rows)
    x = tl.load(residual + row * WIDTH + columns, mask=live, other=0.0)
    x += load_split_sum(update + row * WIDTH + columns, live, split_stride, SPLITS)
    weights = tl.load(scale + columns, mask=inside, other=0.0)
    tl.store(residual + row * WIDTH + columns, x, mask=live)
    normed = normalize_row(x, eps, WIDTH) * weights
    if STORE_NORMED:
        tl.store(normed_out + row * WIDTH + columns, normed, mask=live)
    _store_fp8(normed, out + row * WIDTH + columns, scales + groups * tl.num_programs(0) + row, inside)


def fused_add_rms_norm(
    tuning: Tuning, residual: Tensor, update: Tensor, scale: Tensor, eps: float, normed_out: Tensor | None
) -> Fp8Activations:
    (rows, width), (out, scales) = residual.shape, _buffers(residual)
    fused_add_rms_norm_quant_kernel[(len(out),)](
        residual, update, scale, out, scales, out if normed_out is None else normed_out,
        rows, split_stride(update), eps,
        width, triton.next_power_of_2(width // BLOCK), len(update), normed_out is not None, **tuning.launch(4),
    )  # fmt: skip
    return Fp8Activations(out, scales, rows)


def _quantize(
    tuning: Tuning, x: Tensor, gates: Tensor | None = None, norm: Tensor | None = None, eps: float = 0.0
) -> Fp8Activations:
    """Round `x` to FP8, after a norm by head if `norm` is given, and times silu(`gates`) if `gates` is given.

    `x` and `gates` are partials. If both have several splits, they must be columns of one tensor.
    """
    (splits, rows, width), (out, scales) = x.shape, _buffers(x[0])
    fp8_quant_kernel[(width // BLOCK, len(out) // _ROWS.value)](
        x, x if gates is None else gates, x if norm is None else norm, out, scales,
        rows, split_stride(x if gates is None else gates), eps,
        width, x.stride(1), 0 if gates is None else gates.stride(1), splits, 0 if gates is None else len(gates),
        norm is not None, **tuning.launch(8 if norm is not None else 4),
    )  # fmt: skip
    return Fp8Activations(out, scales, rows)


def _buffers(like: Tensor) -> tuple[Tensor, Tensor]:
    """Allocate `Fp8Activations.values` and `Fp8Activations.scales` for activations of this shape."""
    rows, width = triton.cdiv(len(like), _ROWS.value) * _ROWS.value, like.shape[1]
    scales = like.new_empty((width // BLOCK, rows), dtype=torch.float32)
    return like.new_empty((rows, width), dtype=torch.float8_e4m3fn), scales.T
