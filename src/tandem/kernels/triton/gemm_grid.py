"""Multiplies by matrices in the grid formats, which hold GGUF's types, and dequantises those matrices.

Both kernels, and the experts' GEMM in `moe.py`, get their weights from `grid_tile`. That tile equals the reference's
weights bit for bit. A grid is a compile-time constant, so one source serves every format.

As in `gemm.py`, the weight tile is the left operand. The split of the inputs depends on the matrix alone, so results
are batch-invariant. The tiles have not been tuned on any card.
"""

import math
import struct
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.checkpoint.quant_format import GRIDS, Format
from tandem.kernels.matrix import Matrix
from tandem.kernels.triton.common import Pointer, Value, dot, pdl_begin
from tandem.kernels.triton.gemm import _tensors, locate_tile, tile_pointers
from tandem.kernels.triton.tuning import Tuning

_MOST_SPLITS = 8
ROW_TILES = (16, 32)
"""The activation tile is the smallest of these that holds the batch. A larger batch takes several tiles."""
_DEQUANTIZED_ROWS = 32


@cache
def grid_constant(format: Format) -> int:
    """Describe a format's grid in one integer, which kernels take as GRID. A format that has no grid gives 0.

    An integer is a compile-time constant in every version of Triton. Its bytes are, from the lowest: the bits of a
    code, whether there is an offset, whether there is a table, 1 / the table's unit, and the table's sixteen levels.
    """
    grid = GRIDS.get(format)
    if grid is None:
        return 0
    header = struct.pack("B??B", grid.bits, grid.has_offset, grid.table is not None, round(1 / grid.table_unit))
    levels = grid.table or ()
    return int.from_bytes(header + struct.pack(f"{len(levels)}b", *levels), "little")


@triton.jit
def _table_word(GRID: tl.constexpr, INDEX: tl.constexpr) -> Value:
    """Return four of the table's levels, from level 4 * INDEX on, as the bytes of an int32."""
    UNSIGNED: tl.constexpr = (GRID >> (32 * (INDEX + 1))) & 0xFFFFFFFF
    return tl.full((), (UNSIGNED ^ 0x80000000) - 0x80000000, tl.int32)


@triton.jit
def grid_tile(
    data: Pointer, scales: Pointer, offsets: Pointer, outputs: Value, first: Value,
    N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, GRID: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> Value:  # fmt: skip
    """Return float32 [BLOCK_N, BLOCK_K]: the weights of `outputs`, from input `first` on.

    Eight inputs share one 32-bit word of nibbles, and one byte (5 bits) or two bytes (6 bits) of high bits.
    """
    BITS: tl.constexpr = GRID & 255
    OFFSET: tl.constexpr = (GRID >> 8) & 255
    TABLE: tl.constexpr = (GRID >> 16) & 255
    UNIT: tl.constexpr = 1 / ((GRID >> 24) & 255)
    rows = data + outputs.to(tl.int64)[:, None] * (K * BITS // 8)
    words = first // 8 + tl.arange(0, BLOCK_K // 8)[None, :]
    places = tl.arange(0, 8)[None, None, :]
    nibbles = tl.load(rows.to(tl.pointer_type(tl.int32)) + words)
    codes = (nibbles[:, :, None] >> (4 * places)) & 15
    if BITS == 5:
        high = tl.load(rows + K // 2 + words).to(tl.int32)
        codes |= ((high[:, :, None] >> places) & 1) << 4
    elif BITS == 6:
        high = tl.load((rows + K // 2).to(tl.pointer_type(tl.int16)) + words).to(tl.int32)
        codes |= ((high[:, :, None] >> (2 * places)) & 3) << 4
    if TABLE:
        word = tl.where(
            codes < 8,
            tl.where(codes < 4, _table_word(GRID, 0), _table_word(GRID, 1)),
            tl.where(codes < 12, _table_word(GRID, 2), _table_word(GRID, 3)),
        )
        codes = ((word >> (8 * (codes & 3))) & 255) ^ 128
    MIDDLE: tl.constexpr = 128 if TABLE else 1 << (BITS - 1)
    # Setting the exponent gives 2^23 + code, which is cheaper than converting an integer.
    levels = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + MIDDLE)
    groups = (first + 8 * tl.arange(0, BLOCK_K // 8)[None, :]) // GROUP * N + outputs[:, None]
    weights = levels * (tl.load(scales + groups).to(tl.float32) * UNIT)[:, :, None]
    if OFFSET:
        weights += tl.load(offsets + groups).to(tl.float32)[:, :, None]
    return tl.reshape(weights, (BLOCK_N, BLOCK_K))


@triton.jit(do_not_specialize=["rows"])
def grid_gemm_kernel(
    x: Pointer, data: Pointer, scales: Pointer, offsets: Pointer, out: Pointer, rows: Value,
    N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, GRID: tl.constexpr,
    SPLITS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_begin(PDL)
    SHARE: tl.constexpr = K // SPLITS
    split = tl.program_id(0) % SPLITS
    columns = tl.program_id(0) // SPLITS * BLOCK_N + tl.arange(0, BLOCK_N)
    outputs = tl.minimum(columns, N - 1)
    batch = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in range(0, SHARE, BLOCK_K):
        first = split * SHARE + step
        weights = grid_tile(data, scales, offsets, outputs, first, N, K, GROUP, GRID, BLOCK_N, BLOCK_K)
        inputs = x + batch[None, :] * K + first + tl.arange(0, BLOCK_K)[:, None]
        activations = tl.load(inputs, mask=batch[None, :] < rows, other=0.0)
        acc = dot(weights.to(activations.dtype), activations, acc)
    pointers = out + (split * rows + batch[None, :]).to(tl.int64) * N + columns[:, None]
    tl.store(pointers, acc, mask=(batch[None, :] < rows) & (columns[:, None] < N))


@triton.jit(do_not_specialize=["first_output", "count"])
def grid_dequantize_kernel(
    data: Pointer, scales: Pointer, offsets: Pointer, out: Pointer, first_output: Value, count: Value,
    N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, GRID: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_begin(PDL)
    rows, outputs, first = locate_tile(first_output, count, BLOCK_N, BLOCK_K)
    weights = grid_tile(data, scales, offsets, outputs, first, N, K, GROUP, GRID, BLOCK_N, BLOCK_K)
    pointers = tile_pointers(out, rows, first, K, BLOCK_K)
    tl.store(pointers, weights, mask=rows[:, None] < count)


def gemm(tuning: Tuning, matrix: Matrix, x: Tensor) -> Tensor:
    """Multiply `x` [rows, inputs] by a matrix in a grid format. Returns float32 partials [splits, rows, outputs]."""
    rows, tile = len(x), tuning.gemm
    block_m = next((size for size in ROW_TILES if size >= rows), ROW_TILES[-1])
    block_k = math.gcd(tile.columns, matrix.inputs)
    tiles = triton.cdiv(matrix.outputs, tile.rows)
    splits = _split_k(tuning, tiles, steps=matrix.inputs // block_k)
    out = x.new_empty((splits, rows, matrix.outputs), dtype=torch.float32)
    grid_gemm_kernel[(tiles * splits, triton.cdiv(rows, block_m))](
        x, *_tensors(matrix), out, rows, matrix.outputs, matrix.inputs, matrix.group, grid_constant(matrix.format),
        splits, block_m, tile.rows, block_k, **tuning.launch(tile.warps, min(tile.stages, 2), matrix=True),
    )  # fmt: skip
    return out


def dequantize(tuning: Tuning, matrix: Matrix, dtype: torch.dtype, rows: slice) -> Tensor:
    """Return the weights of `rows` as floats [rows, inputs]."""
    count, block_k = rows.stop - rows.start, math.gcd(128, matrix.inputs)
    out = matrix.data.new_empty((count, matrix.inputs), dtype=dtype)
    grid_dequantize_kernel[(matrix.inputs // block_k, triton.cdiv(count, _DEQUANTIZED_ROWS))](
        *_tensors(matrix), out, rows.start, count, matrix.outputs, matrix.inputs, matrix.group,
        grid_constant(matrix.format), _DEQUANTIZED_ROWS, block_k, **tuning.launch(8),
    )  # fmt: skip
    return out


def _split_k(tuning: Tuning, tiles: int, steps: int) -> int:
    """Return the smallest split of the inputs that gives each processor enough programs."""
    _, when_unpacking_limits = tuning.split_programs
    divisors = [count for count in range(1, _MOST_SPLITS + 1) if steps % count == 0]
    return next((count for count in divisors if count * tiles >= when_unpacking_limits * tuning.num_sms), divisors[-1])
