"""Holds the arithmetic of the residual add and the RMS norms, as device functions.

These operations come just before a GEMM, and each GEMM wants its input in its own encoding: plain floats
(`elementwise`), FP8 with scales (`fp8_quant`), or oneDNN's pairs (`int8_inputs`). Those three modules choose the tiles
and store the result, because the best tile depends on the encoding. They share the arithmetic in this module,
and `common.silu` for SwiGLU.
"""

import triton
import triton.language as tl

from tandem.kernels.triton.common import Pointer, Value, load_split_sum


@triton.jit
def add_update(
    x: Value, residual: Pointer, update: Pointer, mask: Value, split_stride: Value, SPLITS: tl.constexpr
) -> Value:
    """Add the partials at `update` to `x`, which was loaded from `residual`. Store the sum there, and return it."""
    x += load_split_sum(update, mask, split_stride, SPLITS)
    tl.store(residual, x, mask=mask)
    return x


@triton.jit
def normalize_row(x: Value, eps: Value, WIDTH: tl.constexpr) -> Value:
    """Divide one row by its root mean square. `x` has one or two axes, and is zero beyond its `WIDTH` values."""
    squares = x * x
    if len(x.shape) == 2:
        squares = tl.sum(squares, 1)
    return x * tl.rsqrt(tl.sum(squares) / WIDTH + eps)


@triton.jit
def inverse_rms_by_head(x: Value, eps: Value, DIM: tl.constexpr) -> Value:
    """Return [heads, 1]: one over the root mean square of each head of `x` [heads, DIM]."""
    return tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None]
