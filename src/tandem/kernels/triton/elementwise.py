"""Computes the norms, SwiGLU and the sum of partials. `reference/elementwise.py` defines each operation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.kernels.gemm import DECODE_ROWS
from tandem.kernels.triton.common import (
    Pointer,
    Value,
    load_split_sum,
    pdl_begin,
    pdl_launch_dependents,
    pdl_wait,
    silu,
    split_stride,
)
from tandem.kernels.triton.prologues import add_update, inverse_rms_by_head, normalize_row
from tandem.kernels.triton.tuning import Tuning


@triton.jit
def fused_add_rms_norm_kernel(
    residual: Pointer, update: Pointer, scale: Pointer, out: Pointer, split_stride: Value, eps: Value,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    weights = tl.load(scale + columns, mask=inside, other=0.0)
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    if SPLITS == 0:
        pdl_begin(PDL)
    x = tl.load(residual + offsets, mask=inside, other=0.0).to(tl.float32)
    if SPLITS > 0:  # The previous kernel wrote the update but not the residual, so the load above need not wait.
        pdl_begin(PDL)
        x = add_update(x, residual + offsets, update + offsets, inside, split_stride, SPLITS)
    tl.store(out + offsets, normalize_row(x, eps, WIDTH) * weights, mask=inside)


def fused_add_rms_norm(
    tuning: Tuning, residual: Tensor, update: Tensor | None, scale: Tensor, eps: float, dtype: torch.dtype
) -> Tensor:
    rows, width = residual.shape
    out = torch.empty_like(residual, dtype=dtype)
    splits = 0 if update is None else update.shape[0]
    block = triton.next_power_of_2(width)
    warps = tuning.decode_norm_warps if rows <= DECODE_ROWS else tuning.row_warps
    fused_add_rms_norm_kernel[(rows,)](
        residual, residual if update is None else update, scale, out, split_stride(update), eps,
        width, block, splits, **tuning.launch(min(warps, max(1, block // 256))),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def sum_splits_kernel(
    partial: Pointer, out: Pointer, count: Value, split_stride: Value,
    BLOCK: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    # The next kernel is a norm, which may start early. It reads only the residual before it waits, and the residual
    # was complete before the previous GEMM ran.
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(
        out + offsets, load_split_sum(partial + offsets, offsets < count, split_stride, SPLITS), mask=offsets < count
    )


def sum_splits(tuning: Tuning, partial: Tensor, dtype: torch.dtype) -> Tensor:
    out = partial.new_empty(partial.shape[1:], dtype=dtype)
    sum_splits_kernel[(triton.cdiv(out.numel(), 256),)](
        partial, out, out.numel(), split_stride(partial), 256, partial.shape[0], **tuning.launch(4)
    )
    return out


@triton.jit
def swiglu_kernel(
    gate_up: Pointer, out: Pointer, split_stride: Value,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_begin(PDL)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = load_split_sum(gate_up + row * 2 * WIDTH + columns, inside, split_stride, SPLITS)
    up = load_split_sum(gate_up + (row * 2 + 1) * WIDTH + columns, inside, split_stride, SPLITS)
    tl.store(out + row * WIDTH + columns, silu(gate) * up, mask=inside)


def swiglu(tuning: Tuning, gate_up: Tensor, dtype: torch.dtype) -> Tensor:
    splits, rows, both = gate_up.shape
    out = gate_up.new_empty((rows, both // 2), dtype=dtype)
    swiglu_kernel[(rows, triton.cdiv(both // 2, 1024))](
        gate_up, out, split_stride(gate_up), both // 2, 1024, splits, **tuning.launch(4)
    )
    return out


@triton.jit
def gated_norm_kernel(
    mixed: Pointer, qkvz: Pointer, scale: Pointer, out: Pointer, split_stride: Value, eps: Value,
    HEADS: tl.constexpr, DIM: tl.constexpr, QKVZ: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    dims = tl.arange(0, DIM)[None, :]
    weights = tl.load(scale + dims)
    pdl_begin(PDL)
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns, inside = heads * DIM + dims, heads < HEADS
    x = tl.load(mixed + row * HEADS * DIM + columns, mask=inside, other=0.0)
    gate = load_split_sum(qkvz + (row + 1) * QKVZ - HEADS * DIM + columns, inside, split_stride, SPLITS)
    normed = x * inverse_rms_by_head(x, eps, DIM) * weights
    tl.store(out + row * HEADS * DIM + columns, normed * silu(gate), mask=inside)


def gated_norm(tuning: Tuning, mixed: Tensor, qkvz: Tensor, scale: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    rows, heads, dim = mixed.shape
    out = mixed.new_empty((rows, heads * dim), dtype=dtype)
    gated_norm_kernel[(rows, triton.cdiv(heads, 8))](
        mixed, qkvz, scale, out, split_stride(qkvz), eps,
        heads, dim, qkvz.shape[2], 8, qkvz.shape[0], **tuning.launch(4),
    )  # fmt: skip
    return out
