"""Multiplies by matrices in the grid formats, which hold GGUF's types, and dequantises those matrices.

Both kernels, and the experts' GEMM in `moe/experts.py`, get their weights from `grid_tile`. That tile equals the
reference's weights bit for bit. A grid is a compile-time constant, so one source serves every format.

The split of the inputs depends on the matrices alone, so results are batch-invariant. A matrix's shape is no
compile-time constant: a file mixes many types and shapes, and a first start would compile every pair of them. NVIDIA's
cards use the kernel in `gemm_grid_half.py` where it fits.
"""

import math
import struct
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.checkpoint.quant_format import GRIDS, Format
from tandem.kernels.matrix import INTERLEAVED_ROWS, Matrix
from tandem.kernels.triton import gemm_grid_half
from tandem.kernels.triton.common import Pointer, Value, dot, pdl_begin, pdl_begin_unless, pdl_wait, table_word
from tandem.kernels.triton.gemm import _tensors, locate_tile, tile_pointers
from tandem.kernels.triton.tuning import Tile, Tuning

_MOST_SPLITS = 8
ROW_TILES = (8, 16, 32)
"""The sizes of the activation tile, in rows."""
_DEQUANTIZED_ROWS = 32


class _Variant(NamedTuple):
    """A GEMM kernel, with the sizes at which it is launched."""

    kernel: Any
    tile: Tile
    row_tiles: tuple[int, ...]
    """The activation tile is the smallest of these that holds the batch. A larger batch takes several tiles."""
    constants: tuple[int, ...]
    """The kernel's own arguments, which follow TILE."""


@cache
def grid_constant(format: Format) -> int:
    """Describe a format's grid in one integer, which kernels take as GRID. A format that has no grid gives 0.

    An integer is a compile-time constant in every version of Triton. Its bytes are, from the lowest: the bits of a
    code, whether there is an offset, whether there is a table, 1 / the table's unit, and 128 + each of 16 levels. A
    shorter table repeats its last level.
    """
    grid = GRIDS.get(format)
    if grid is None:
        return 0
    header = struct.pack("B??B", grid.bits, grid.has_offset, grid.table is not None, round(1 / grid.table_unit))
    table = bytes(128 + level for level in grid.table or (0,))
    return int.from_bytes(header + table.ljust(16, table[-1:]), "little")


@triton.jit
def _scale_positions(outputs: Value, groups: Value, width: Value, TILE: tl.constexpr) -> Value:
    """Return the positions [outputs, groups] in interleaved scales or offsets [tiles, width, TILE]."""
    return (outputs // TILE).to(tl.int64)[:, None] * (width * TILE) + (outputs % TILE)[:, None] + groups * TILE


@triton.jit
def _word_positions(
    outputs: Value, start: Value, words: Value, width: Value, BLOCK_WORDS: tl.constexpr, TILE: tl.constexpr
) -> Value:
    """Return the positions [outputs, words] of words of nibbles, or of high bits, as `Matrix.interleave` orders them.

    In a row, these words begin at word `start`, and a block of 32 inputs has BLOCK_WORDS of them: 4, 2 or 1.
    """
    if TILE == 1:
        return outputs.to(tl.int64)[:, None] * width + start + words
    else:
        # Intel's compiler makes branches of signed divisions, so the words are divided by shifts and masks.
        block, row = words >> BLOCK_WORDS // 2, outputs % TILE
        by_word = (start + (block & ~3) * BLOCK_WORDS + (words & BLOCK_WORDS - 1) * 4) * TILE + (block & 3) * 4
        return ((outputs // TILE).to(tl.int64) * (width * TILE) + row // 4 * 16 + row % 4)[:, None] + by_word


@triton.jit
def grid_codes(
    data: Pointer, outputs: Value, first: Value, K: Value, GRID: tl.constexpr, BLOCK_K: tl.constexpr,
    TILE: tl.constexpr = 1,
) -> tuple:  # fmt: skip
    """Return int32 codes [outputs, BLOCK_K / 8, 8] from input `first` on, a middle code and a unit.

    A weight's level is (code - middle) * unit. Eight inputs share one 32-bit word of nibbles, and one byte (5 bits) or
    two bytes (6 bits) of high bits. TILE is the number of rows that are interleaved.
    """
    BITS: tl.constexpr = GRID & 255
    TABLE: tl.constexpr = (GRID >> 16) & 255
    UNIT: tl.constexpr = 1 / ((GRID >> 24) & 255)
    stored, width = data.to(tl.pointer_type(tl.int32)), K // 32 * BITS
    words = tl.arange(0, BLOCK_K // 8)[None, :]
    places = tl.arange(0, 8)[None, None, :]
    nibbles = tl.load(stored + _word_positions(outputs, 0, first // 8 + words, width, 4, TILE))
    codes = (nibbles[:, :, None] >> (4 * places)) & 15
    if BITS > 4:
        HIGH_BITS: tl.constexpr = BITS - 4
        first_bit = words * 8 * HIGH_BITS
        high_words = first // 32 * HIGH_BITS + first_bit // 32
        high = tl.load(stored + _word_positions(outputs, K // 8, high_words, width, HIGH_BITS, TILE))
        high >>= first_bit % 32
        codes |= ((high[:, :, None] >> (HIGH_BITS * places)) & ((1 << HIGH_BITS) - 1)) << 4
    if TABLE:
        word = tl.where(
            codes < 8,
            tl.where(codes < 4, table_word(GRID, 0), table_word(GRID, 1)),
            tl.where(codes < 12, table_word(GRID, 2), table_word(GRID, 3)),
        )
        codes = (word >> (8 * (codes & 3))) & 255
    MIDDLE: tl.constexpr = 128 if TABLE else 1 << (BITS - 1)
    return codes, MIDDLE, UNIT


@triton.jit
def grid_tile(
    data: Pointer, scales: Pointer, offsets: Pointer, outputs: Value, first: Value, N: Value, K: Value,
    GROUP: tl.constexpr, GRID: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, TILE: tl.constexpr = 1,
) -> Value:  # fmt: skip
    """Return float32 [BLOCK_N, BLOCK_K]: the weights of `outputs`, from input `first` on."""
    OFFSET: tl.constexpr = (GRID >> 8) & 255
    codes, middle, unit = grid_codes(data, outputs, first, K, GRID, BLOCK_K, TILE)
    # Setting the exponent gives 2^23 + code, which is cheaper than converting an integer.
    levels = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + middle)
    group = (first + 8 * tl.arange(0, BLOCK_K // 8)[None, :]) // GROUP
    groups = group * N + outputs[:, None] if TILE == 1 else _scale_positions(outputs, group, K // GROUP, TILE)
    weights = levels * (tl.load(scales + groups).to(tl.float32) * unit)[:, :, None]
    if OFFSET:
        weights += tl.load(offsets + groups).to(tl.float32)[:, :, None]
    return tl.reshape(weights, (BLOCK_N, BLOCK_K))


@triton.jit(do_not_specialize=["rows", "steps", "pitch", "splits", "alongside"])
def grid_gemm_kernel(
    x: Pointer, data: Pointer, scales: Pointer, offsets: Pointer, out: Pointer,
    rows: Value, outputs: Value, steps: Value, pitch: Value, splits: Value, alongside: Value,
    GROUP: tl.constexpr, GRID: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    TILE: tl.constexpr, WEIGHTS_RIGHT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply BLOCK_M rows by BLOCK_N of a matrix's `outputs`, over one split's share of `steps` tiles of inputs.

    The rows of `out` are `pitch` apart, so that several matrices can write side by side.
    """
    pdl_begin_unless(alongside, PDL)
    split, width = tl.program_id(1) % splits, steps * BLOCK_K
    columns = tl.program_id(1) // splits * BLOCK_N + tl.arange(0, BLOCK_N)
    own = tl.minimum(columns, outputs - 1)
    batch = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    acc = tl.zeros((BLOCK_M, BLOCK_N) if WEIGHTS_RIGHT else (BLOCK_N, BLOCK_M), tl.float32)
    for step in range(split * steps // splits, (split + 1) * steps // splits):
        first = step * BLOCK_K
        weights = grid_tile(data, scales, offsets, own, first, outputs, width, GROUP, GRID, BLOCK_N, BLOCK_K, TILE)
        if WEIGHTS_RIGHT:
            inputs = x + tl.minimum(batch, rows - 1)[:, None] * width + first + tl.arange(0, BLOCK_K)[None, :]
            activations = tl.load(inputs)
            acc = dot(activations, tl.trans(weights.to(activations.dtype)), acc)
        else:
            inputs = x + batch[None, :] * width + first + tl.arange(0, BLOCK_K)[:, None]
            activations = tl.load(inputs, mask=batch[None, :] < rows, other=0.0)
            acc = dot(weights.to(activations.dtype), activations, acc)
    if WEIGHTS_RIGHT:  # Transposing `acc` instead makes Intel's compiler fail.
        row, column = batch[:, None], columns[None, :]
    else:
        row, column = batch[None, :], columns[:, None]
    tl.store(out + (split * rows + row).to(tl.int64) * pitch + column, acc, mask=(row < rows) & (column < outputs))
    if alongside != 0:
        pdl_wait(PDL)


@triton.jit(do_not_specialize=["first_output", "count", "steps"])
def grid_dequantize_kernel(
    data: Pointer, scales: Pointer, offsets: Pointer, out: Pointer,
    first_output: Value, count: Value, outputs: Value, steps: Value,
    GROUP: tl.constexpr, GRID: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_begin(PDL)
    rows, own, first = locate_tile(first_output, count, BLOCK_N, BLOCK_K)
    width = steps * BLOCK_K
    weights = grid_tile(data, scales, offsets, own, first, outputs, width, GROUP, GRID, BLOCK_N, BLOCK_K, TILE)
    tl.store(tile_pointers(out, rows, first, width, BLOCK_K), weights, mask=rows[:, None] < count)


def gemm(tuning: Tuning, matrices: Sequence[Matrix], x: Tensor, alongside: bool = False) -> Tensor:
    """Multiply `x` [rows, inputs] by matrices in grid formats. Returns float32 partials [splits, rows, all outputs].

    `alongside` has the meaning that it has in `Gemm`. Each matrix after the first always runs alongside the first.
    """
    (rows, inputs), widths = x.shape, [matrix.outputs for matrix in matrices]
    kernel, tile, row_tiles, constants = _variant(tuning, matrices, x)
    block_m = next((size for size in row_tiles if size >= rows), row_tiles[-1])
    steps, tiles = inputs // tile.columns, triton.cdiv(sum(widths), tile.rows)
    splits = min(max(int(tuning.grid_programs * tuning.num_sms / tiles), 1), steps, _MOST_SPLITS)
    registers = tile.registers if block_m == row_tiles[0] else None
    out = x.new_empty((splits, rows, sum(widths)), dtype=torch.float32)
    for index, (matrix, own) in enumerate(zip(matrices, out.split(widths, dim=2), strict=True)):
        kernel[(triton.cdiv(rows, block_m), triton.cdiv(matrix.outputs, tile.rows) * splits)](
            x, *_tensors(matrix), own, rows, matrix.outputs, steps, sum(widths), splits, int(alongside or index > 0),
            matrix.group, grid_constant(matrix.format), block_m, tile.rows, tile.columns, _tile_rows(matrix),
            *constants, **tuning.launch(tile.warps, min(tile.stages, 2), matrix=True, registers=registers),
        )  # fmt: skip
    return out


def dequantize(tuning: Tuning, matrix: Matrix, dtype: torch.dtype, rows: slice) -> Tensor:
    """Return the weights of `rows` as floats [rows, inputs]."""
    count, block_k = rows.stop - rows.start, math.gcd(128, matrix.inputs)
    steps = matrix.inputs // block_k
    out = matrix.data.new_empty((count, matrix.inputs), dtype=dtype)
    grid_dequantize_kernel[(steps, triton.cdiv(count, _DEQUANTIZED_ROWS))](
        *_tensors(matrix), out, rows.start, count, matrix.outputs, steps, matrix.group,
        grid_constant(matrix.format), _DEQUANTIZED_ROWS, block_k, _tile_rows(matrix), **tuning.launch(8),
    )  # fmt: skip
    return out


def _tile_rows(matrix: Matrix) -> int:
    return INTERLEAVED_ROWS if matrix.is_interleaved else 1


def _variant(tuning: Tuning, matrices: Sequence[Matrix], x: Tensor) -> _Variant:
    """Choose the kernel and its tiles for this card and these matrices."""
    half = tuning.grid_half_gemm
    if half and all(gemm_grid_half.supports(half, matrix, x) for matrix in matrices):
        return _Variant(gemm_grid_half.grid_half_gemm_kernel, half, ROW_TILES, (half.stages, tuning.ptx))
    if tuning.grid_right_gemm:
        return _Variant(grid_gemm_kernel, tuning.grid_right_gemm, ROW_TILES, (True,))
    tile = replace(tuning.gemm, columns=math.gcd(tuning.gemm.columns, x.shape[1]))
    return _Variant(grid_gemm_kernel, tile, ROW_TILES[1:], (False,))
