"""Multiplies a tile of weights by a single row of activations, without the matrix unit.

In a decode step, each expert usually gets one row. The matrix unit needs 8 or 16 rows, and on Intel's cards the weights
must pass through shared memory to reach that unit. Here each thread keeps a *word* of eight neighbouring inputs in its
registers, for each of the tile's outputs. So the weights need no shared memory, and no thread waits for another.
"""

import triton
import triton.language as tl

from tandem.kernels.triton.common import Pointer, Value
from tandem.kernels.triton.gemm_grid import grid_codes


@triton.jit
def word_products(
    x: Value, data: Pointer, scales: Pointer, zeros: Pointer, outputs: Value, first: Value,
    N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, FORMAT: tl.constexpr, GRID: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SUBNORMAL: tl.constexpr,
) -> Value:  # fmt: skip
    """Return float32 [BLOCK_N, BLOCK_K / 8]: each word's sum of weights times `x` [1, BLOCK_K], from input `first` on.

    A word lies inside one group, so its scale and its zero are applied once, to the sum.
    """
    x = x.to(tl.float32).reshape(1, BLOCK_K // 8, 8)
    group = (first + 8 * tl.arange(0, BLOCK_K // 8)[None, :]) // GROUP
    by_group = group * N + outputs[:, None]
    if GRID != 0:
        codes, middle, unit = grid_codes(data, outputs, first, K, GRID, BLOCK_K)
        LEVEL_BITS: tl.constexpr = 8 if (GRID >> 16) & 255 else GRID & 255  # A table's levels are bytes.
        sums = _integer_sums(codes, middle, x, LEVEL_BITS, SUBNORMAL)
        sums *= tl.load(scales + by_group).to(tl.float32) * unit
        if (GRID >> 8) & 255:  # The grid has offsets.
            sums += tl.load(zeros + by_group).to(tl.float32) * tl.sum(x, 2)
    elif FORMAT == "int4" or FORMAT == "int8":
        BITS: tl.constexpr = 4 if FORMAT == "int4" else 8
        codes = (_shifted_codes(data, outputs, first, K, BITS, BLOCK_N, BLOCK_K) >> (32 - BITS)) & ((1 << BITS) - 1)
        sums = _integer_sums(codes, tl.load(zeros + by_group).to(tl.float32), x, BITS, SUBNORMAL)
        sums *= tl.load(scales + by_group).to(tl.float32)
    elif FORMAT == "dense":
        depth = first + tl.arange(0, BLOCK_K)[None, :]
        pointers = data + outputs.to(tl.int64)[:, None] * K + depth
        weights = tl.load(pointers) if K % BLOCK_K == 0 else tl.load(pointers, mask=depth < K, other=0.0)
        sums = tl.sum(weights.to(tl.float32).reshape(BLOCK_N, BLOCK_K // 8, 8) * x, 2)
    else:
        # An FP8 value's bits, moved to their places in a float16, give the value / 256. Intel's own conversion is slow.
        halves = (_shifted_codes(data, outputs, first, K, 8, BLOCK_N, BLOCK_K) >> 17) & 0xBF80
        sums = tl.sum(halves.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * x, 2)
        if FORMAT == "fp8_block":  # All of the tile's outputs lie in one row of blocks.
            by_group = tl.min(outputs) // GROUP * (K // GROUP) + group
        sums *= tl.load(scales + by_group) * 256.0
    return sums


@triton.jit
def _shifted_codes(
    data: Pointer, outputs: Value, first: Value,
    K: tl.constexpr, BITS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> Value:  # fmt: skip
    """Return int32 [BLOCK_N, BLOCK_K / 8, 8], with each weight's stored code in the top BITS bits.

    The weights are read as 32-bit integers, because Intel's compiler makes one load for each element of a byte tile.
    """
    PER_INT: tl.constexpr = 32 // BITS
    # This hint understates the alignment. A thread then loads just one word, to match the activations that it holds.
    columns = tl.multiple_of(first // PER_INT + tl.arange(0, BLOCK_K // PER_INT), 8 // PER_INT)
    rows = data.to(tl.pointer_type(tl.int32)) + outputs.to(tl.int64)[:, None] * (K // PER_INT)
    shifts = 32 - BITS * (1 + tl.arange(0, PER_INT))
    return (tl.load(rows + columns[None, :])[:, :, None] << shifts[None, None, :]).reshape(BLOCK_N, BLOCK_K // 8, 8)


@triton.jit
def _integer_sums(codes: Value, zero: Value, x: Value, BITS: tl.constexpr, SUBNORMAL: tl.constexpr) -> Value:
    """Return each word's sum of (code - zero) * x, for codes below 2^BITS. Both ways avoid a slow conversion."""
    if SUBNORMAL:
        # A nibble that is masked out of half a word is already a float32: its value times 2^(place - 149).
        places = tl.arange(0, 8)[None, None, :] % 4 * 4
        tiny = (codes << places).to(tl.float32, bitcast=True)
        factors = ((127 + 64 - places) << 23).to(tl.float32, bitcast=True)  # 2^(64 - place)
        return tl.sum(tiny * (x * factors), 2) * 2.0 ** (149 - 64) - zero * tl.sum(x, 2)
    else:
        # Setting the exponent gives 2^BITS + code.
        biased = ((codes << (23 - BITS)) | ((127 + BITS) << 23)).to(tl.float32, bitcast=True)
        return tl.sum(biased * x, 2) - ((1 << BITS) + zero) * tl.sum(x, 2)
