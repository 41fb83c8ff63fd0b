"""Writes activations as `onednn.int8_gemm` takes them: pairs (x / 16, x), and each row's mean.

Where a norm or SwiGLU makes the activations, one kernel computes and encodes them. That saves several launches.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.kernels.triton.common import Pointer, Value, load_split_sum, pdl_begin, silu, split_stride
from tandem.kernels.triton.prologues import add_update, normalize_row
from tandem.kernels.triton.tuning import Tuning

_BLOCK = 4096


@triton.jit
def _store_pairs(x: Value, pairs: Pointer, columns: Value, inside: Value) -> Value:
    """Write (x / 16, x) for each value, and return the sum of the values as they were rounded."""
    x = x.to(pairs.dtype.element_ty).to(tl.float32)
    halves = tl.arange(0, 2)[None, :]
    tl.store(pairs + 2 * columns[:, None] + halves, x[:, None] * tl.where(halves == 0, 0.0625, 1.0), inside[:, None])
    return tl.sum(x)


@triton.jit
def int8_inputs_kernel(
    x: Pointer, pairs: Pointer, means: Pointer, split_stride: Value,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, SWIGLU: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_begin(PDL)
    row, total = tl.program_id(0).to(tl.int64), 0.0
    x += row * WIDTH * (2 if SWIGLU else 1)
    for first in range(0, WIDTH, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        values = load_split_sum(x + columns, columns < WIDTH, split_stride, SPLITS)
        if SWIGLU:
            values = silu(values) * load_split_sum(x + WIDTH + columns, columns < WIDTH, split_stride, SPLITS)
        total += _store_pairs(values, pairs + row * 2 * WIDTH, columns, columns < WIDTH)
    tl.store(means + row, total / WIDTH)


@triton.jit
def fused_add_rms_norm_int8_kernel(
    residual: Pointer, update: Pointer, scale: Pointer, pairs: Pointer, means: Pointer, normed_out: Pointer,
    split_stride: Value, eps: Value,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr, STORE_NORMED: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_begin(PDL)
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    offsets, inside = row * WIDTH + columns, columns < WIDTH
    x = tl.load(residual + offsets, mask=inside, other=0.0)
    x = add_update(x, residual + offsets, update + offsets, inside, split_stride, SPLITS)
    normed = normalize_row(x, eps, WIDTH) * tl.load(scale + columns, mask=inside, other=0.0)
    if STORE_NORMED:
        tl.store(normed_out + offsets, normed, mask=inside)
    tl.store(means + row, _store_pairs(normed, pairs + row * 2 * WIDTH, columns, inside) / WIDTH)


def plain(tuning: Tuning, dtype: torch.dtype, x: Tensor) -> tuple[Tensor, Tensor]:
    return _expand(tuning, dtype, x[None], swiglu=False)


def swiglu(tuning: Tuning, dtype: torch.dtype, gate_up: Tensor) -> tuple[Tensor, Tensor]:
    return _expand(tuning, dtype, gate_up, swiglu=True)


def fused_add_rms_norm(
    tuning: Tuning,
    dtype: torch.dtype,
    residual: Tensor,
    update: Tensor,
    scale: Tensor,
    eps: float,
    normed_out: Tensor | None,
) -> tuple[Tensor, Tensor]:
    rows, width = residual.shape
    pairs, means = residual.new_empty((rows, 2 * width), dtype=dtype), residual.new_empty((rows, 1), dtype=dtype)
    fused_add_rms_norm_int8_kernel[(rows,)](
        residual, update, scale, pairs, means, pairs if normed_out is None else normed_out, split_stride(update), eps,
        width, triton.next_power_of_2(width), len(update), normed_out is not None, **tuning.launch(tuning.row_warps),
    )  # fmt: skip
    return pairs, means


def _expand(tuning: Tuning, dtype: torch.dtype, x: Tensor, swiglu: bool) -> tuple[Tensor, Tensor]:
    """Encode the sum of the partials `x`. With `swiglu`, `x` holds gate | up, and their SwiGLU is encoded."""
    splits, rows, width = x.shape
    if swiglu:
        width //= 2
    pairs, means = x.new_empty((rows, 2 * width), dtype=dtype), x.new_empty((rows, 1), dtype=dtype)
    int8_inputs_kernel[(rows,)](
        x, pairs, means, split_stride(x), width, _BLOCK, swiglu, splits, **tuning.launch(tuning.row_warps)
    )
    return pairs, means
