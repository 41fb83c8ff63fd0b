"""Multiplies float16 rows by an interleaved matrix in a grid format, on NVIDIA's cards.

There, unpacking limits the general kernel. Here each thread reads a *block* of 32 inputs for four outputs, and unpacks
two weights at a time as a pair of float16. A sum does not depend on the order of its inputs, so the tile is multiplied
in the order in which the threads hold it. No weight then has to pass from one thread to another.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.kernels.matrix import INTERLEAVED_ROWS, Matrix
from tandem.kernels.triton.common import Pointer, Value, pdl_begin_unless, pdl_wait, prefetch, table_word
from tandem.kernels.triton.tuning import Tile

_OUTPUTS, _WARP_INPUTS = tl.constexpr(INTERLEAVED_ROWS), tl.constexpr(128)
"""A warp's share of a tile: eight threads of four outputs each, by four blocks."""
_NEIGHBOURS = tl.constexpr(4)
"""How many neighbouring inputs Triton gives to one thread in this kernel's `tl.dot`. Another number is only slower."""
_PRMT = tl.constexpr("prmt.b32 $0, $1, $2, $3;")
_AND_OR = tl.constexpr("lop3.b32 $0, $1, $2, $3, 0xEA;")
_FMA = tl.constexpr("fma.rn.f16x2 $0, $1, $2, $3;")
_TIMES_ONE = tl.constexpr("{.reg .b32 one; mov.u32 one, %lanemask_eq; popc.b32 one, one; mul.lo.s32 $0, $1, one;}")


@triton.jit
def _instruction(TEXT: tl.constexpr, first: Value, second: Value, third: Value) -> Value:
    """Run one PTX instruction on three int32 operands."""
    return tl.inline_asm_elementwise(TEXT, "=r,r,r,r", [first, second, third], tl.int32, True, 1)


@triton.jit
def _pick_bytes(low: Value, high: Value, selectors: Value, PTX: tl.constexpr) -> Value:
    """Pick four of the eight bytes of `low` and `high`. The lowest four nibbles of `selectors` are their numbers.

    A number from 8 on fills its place with the sign bit of the byte whose number is 8 less.
    """
    if PTX:
        return _instruction(_PRMT, low, high, selectors)
    else:
        picked = 0
        for place in tl.static_range(4):
            number = selectors >> 4 * place & 15
            byte = tl.where(number % 8 < 4, low, high) >> 8 * (number % 4) & 255
            picked |= tl.where(number < 8, byte, byte // 128 * 255) << 8 * place
        return picked


@triton.jit
def _and_or(bits: Value, mask: Value, other: Value, PTX: tl.constexpr) -> Value:
    """Return `bits & mask | other` in one instruction. The compiler makes two of it when both are constants."""
    return _instruction(_AND_OR, bits, mask, other) if PTX else bits & mask | other


@triton.jit
def _halves(pairs: Value) -> Value:
    """Return the two float16 in each int32, along a new last axis."""
    return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(tl.float16, bitcast=True)


@triton.jit
def _pair(low: Value, high: Value) -> Value:
    """Return the int32 that holds these two numbers as float16."""
    low_bits = tl.cast(tl.cast(low, tl.float16), tl.uint16, bitcast=True)
    high_bits = tl.cast(tl.cast(high, tl.float16), tl.uint16, bitcast=True)
    return low_bits.to(tl.int32) | high_bits.to(tl.int32) << 16


@triton.jit
def _multiply_add(pairs: Value, factors: Value, terms: Value, PTX: tl.constexpr) -> Value:
    """Return `pairs * factors + terms` for both float16 of each int32, rounded once."""
    if PTX:
        return _instruction(_FMA, pairs, factors, terms)
    else:
        zeros = tl.zeros_like(pairs)
        exact = _halves(pairs).to(tl.float32) * _halves(zeros + factors) + _halves(zeros + terms)
        low, high = tl.split(exact)
        return _pair(low, high)


@triton.jit
def _in_register(constant: Value, PTX: tl.constexpr) -> Value:
    """Hide a constant from the compiler, which would otherwise copy the constant to a register before every use."""
    return tl.inline_asm_elementwise(_TIMES_ONE, "=r,r", [constant], tl.int32, True, 1) if PTX else constant


@triton.jit
def _look_up(nibbles: Value, HALF: tl.constexpr, GRID: tl.constexpr, PTX: tl.constexpr) -> Value:
    """Return the table's levels for the four nibbles in one half of each word, as bytes that each hold 128 + level.

    Each half of the table is searched for a level's distance from the eighth level. Every distance is below 128, so the
    half that does not have the code gives 0.
    """
    eighth = _pick_bytes(table_word(GRID, 1), 0, 0x3333, False)
    lowest, low = _in_register(eighth - table_word(GRID, 0), PTX), eighth - table_word(GRID, 1)
    high, highest = _in_register(table_word(GRID, 2) - eighth, PTX), table_word(GRID, 3) - eighth
    below = _pick_bytes(lowest, low, nibbles >> 16 * HALF, PTX)
    above = _pick_bytes(high, highest, (nibbles ^ ~0x77777777) >> 16 * HALF, PTX)
    return eighth - below + above


@triton.jit
def _weights(
    nibbles: Value, high_bits: Value, scales: Value, offsets: Value,
    PAIR: tl.constexpr, GRID: tl.constexpr, PTX: tl.constexpr,
) -> Value:  # fmt: skip
    """Return one of the four pairs of weights that each word of `nibbles` holds.

    With a table, a pair is two neighbouring inputs. Otherwise a pair is inputs PAIR and PAIR + 4, which share a mask.
    A code that is put under the exponent of 1024 (0x64) is the float16 1024 + code. That is cheaper than converting it.
    """
    HIGH_BITS: tl.constexpr = (GRID & 255) - 4
    TABLE: tl.constexpr = (GRID >> 16) & 255
    UNIT: tl.constexpr = 1 / ((GRID >> 24) & 255)
    if TABLE:
        four = _look_up(nibbles, PAIR // 2, GRID, PTX)
        codes = _pick_bytes(four, 0x64, 0x4140 + 0x0202 * (PAIR % 2), PTX)
        bias = _pair(-(1024 + 128) * UNIT, -(1024 + 128) * UNIT)
    else:
        # Odd pairs stay in their bytes' high nibbles, under the exponent of 64 (0x54).
        PLACE: tl.constexpr = 4 * (PAIR % 2)
        codes = _and_or(nibbles >> 8 * (PAIR // 2), 0x000F000F << PLACE, 0x54005400 if PLACE else 0x64006400, PTX)
        if HIGH_BITS:
            # Each half of the word gets the high bits of its own four inputs.
            halves = (high_bits & 255) * 0x1001 if HIGH_BITS == 1 else _pick_bytes(high_bits, 0, 0x4140, PTX)
            MASK: tl.constexpr = ((1 << HIGH_BITS) - 1) * 0x10001 << PLACE + 4
            codes = _and_or(halves << PLACE + 4 - HIGH_BITS * PAIR, MASK, codes, PTX)
        MIDDLE: tl.constexpr = (64.0 if PLACE else 1024.0) + (8 << HIGH_BITS)
        bias = _pair(-MIDDLE, -MIDDLE)
    return _multiply_add(_multiply_add(codes, _pair(UNIT, UNIT), bias, PTX), scales, offsets, PTX)


@triton.jit
def _four(first: Value, second: Value, third: Value, fourth: Value) -> Value:
    """Stack four tensors along two new last axes, each of size two."""
    return tl.join(tl.join(first, third), tl.join(second, fourth))


@triton.jit
def _load_by_thread(pointers: Pointer) -> Value:
    """Load one value for each thread in turn. Triton would otherwise give neighbouring values to the same thread."""
    return tl.load(tl.max_contiguous(pointers, 1))


@triton.jit
def _load_groups(pointers: Pointer, GROUP: tl.constexpr) -> Value:
    """Load the scales or offsets of each thread's four outputs. Each is twice in an int32 [output and thread, word]."""
    first = _load_by_thread(pointers)
    second = _load_by_thread(pointers + _OUTPUTS // 4) if GROUP == 16 else first
    words = _four(first, first, second, second)
    halves = _four(words, words >> 16, words >> 32, words >> 48).to(tl.int16).to(tl.float16, bitcast=True)
    return _pair(halves, halves).permute(3, 4, 0, 1, 2).reshape(4 * first.shape[0], 4)


@triton.jit
def _load_high_bits(pointers: Pointer, HIGH_BITS: tl.constexpr) -> Value:
    """Load a block's fifth and sixth bits, as int32 [output and thread, word]."""
    first = tl.load(pointers)
    second = tl.load(pointers + 4 * _OUTPUTS) if HIGH_BITS == 2 else first >> 16
    words = _four(first, first >> 8 * HIGH_BITS, second, second >> 8 * HIGH_BITS)
    return words.permute(1, 0, 2, 3).reshape(4 * pointers.shape[0], 4)


@triton.jit
def _operand(pairs: Value, ROWS: tl.constexpr, WARPS: tl.constexpr) -> Value:
    """View the blocks that the threads hold as [warp, row, input]. A warp's threads are eight rows by four blocks."""
    held = _halves(pairs).reshape(ROWS // 8, WARPS, 8, 4, 32 // _NEIGHBOURS, _NEIGHBOURS)
    return held.permute(1, 0, 2, 4, 3, 5).reshape(WARPS, ROWS, _WARP_INPUTS)


@triton.jit(do_not_specialize=["rows", "outputs", "steps", "pitch", "splits", "alongside"])
def grid_half_gemm_kernel(
    x: Pointer, data: Pointer, scales: Pointer, offsets: Pointer, out: Pointer,
    rows: Value, outputs: Value, steps: Value, pitch: Value, splits: Value, alongside: Value,
    GROUP: tl.constexpr, GRID: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    TILE: tl.constexpr, STAGES: tl.constexpr, PTX: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply BLOCK_M rows by BLOCK_N of a matrix's outputs. The arguments are those of `grid_gemm_kernel`.

    Each warp takes inputs of its own, and the warps' sums are added last.
    """
    tl.static_assert(BLOCK_N == _OUTPUTS and TILE == _OUTPUTS)
    BITS: tl.constexpr = GRID & 255
    OFFSET: tl.constexpr = (GRID >> 8) & 255
    TABLE: tl.constexpr = (GRID >> 16) & 255
    WARPS: tl.constexpr = BLOCK_K // _WARP_INPUTS
    THREADS: tl.constexpr = 32 * WARPS
    BLOCKS: tl.constexpr = BLOCK_K // 32
    first_row, split, tile = tl.program_id(0) * BLOCK_M, tl.program_id(1) % splits, tl.program_id(1) // splits
    start, stop = split * steps // splits, (split + 1) * steps // splits

    # A step reads this many words of each kind. A word of scales or offsets is an int64, for four outputs.
    NIBBLE_WORDS: tl.constexpr = BLOCKS * 4 * TILE
    HIGH_WORDS: tl.constexpr = BLOCKS * (BITS - 4) * TILE
    GROUP_WORDS: tl.constexpr = BLOCK_K // GROUP * TILE // 4
    tile_nibbles = data + tile.to(tl.int64) * steps * (NIBBLE_WORDS + HIGH_WORDS)
    tile_high_bits = tile_nibbles + steps * NIBBLE_WORDS

    # A load takes one word of a block for a thread's four outputs. A position modulo THREADS is the thread.
    threads, each, four_outputs = tl.arange(0, THREADS), tl.arange(0, 4 * THREADS), tl.arange(0, 4)[None, :]
    nibble_words = (_first_word(each % THREADS, 4) + each // THREADS * 4 * TILE)[:, None] + four_outputs
    high_words = _first_word(threads, BITS - 4)[:, None] + four_outputs
    groups = tile * steps * GROUP_WORDS + _block(threads, THREADS) * (32 // GROUP * TILE // 4) + _lane_row(threads)
    scales, offsets = scales.to(tl.pointer_type(tl.int64)), offsets.to(tl.pointer_type(tl.int64))

    batch = first_row + tl.arange(0, BLOCK_M)[:, None]
    first_inputs = x + batch * steps * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]

    if PDL:  # Fetch the first step's cache lines, which hold 32 int32 each.
        prefetch(tile_nibbles + start * NIBBLE_WORDS + threads * 32 % NIBBLE_WORDS)
        if BITS > 4:
            prefetch(tile_high_bits + start * HIGH_WORDS + threads * 32 % HIGH_WORDS)
        prefetch(scales + groups + start * GROUP_WORDS)
        if OFFSET:
            prefetch(offsets + groups + start * GROUP_WORDS)
    pdl_begin_unless(alongside, PDL)
    acc = tl.zeros((WARPS, BLOCK_N, BLOCK_M), tl.float32)
    for step in tl.range(start, stop, num_stages=STAGES):
        by_word = tl.load(tile_nibbles + step * NIBBLE_WORDS + nibble_words).reshape(4, THREADS, 4)
        nibbles = by_word.permute(2, 1, 0).reshape(4 * THREADS, 4)
        high_bits = _load_high_bits(tile_high_bits + step * HIGH_WORDS + high_words, BITS - 4) if BITS > 4 else 0
        scale = _load_groups(scales + groups + step * GROUP_WORDS, GROUP)
        offset = _load_groups(offsets + groups + step * GROUP_WORDS, GROUP) if OFFSET else 0
        weights = _four(
            _weights(nibbles, high_bits, scale, offset, 0, GRID, PTX),
            _weights(nibbles, high_bits, scale, offset, 1, GRID, PTX),
            _weights(nibbles, high_bits, scale, offset, 2, GRID, PTX),
            _weights(nibbles, high_bits, scale, offset, 3, GRID, PTX),
        )
        inputs = tl.load(first_inputs + step * BLOCK_K, mask=batch < rows, other=0.0)
        if not TABLE:  # Put the inputs in the order of the weights' pairs.
            inputs = inputs.reshape(BLOCK_M, BLOCK_K // 8, 2, 4).permute(0, 1, 3, 2)
        inputs = inputs.reshape(BLOCK_M, WARPS, 4, 32 // _NEIGHBOURS, _NEIGHBOURS).permute(1, 3, 2, 4, 0)
        acc = tl.dot(_operand(weights, BLOCK_N, WARPS), inputs.reshape(WARPS, _WARP_INPUTS, BLOCK_M), acc)

    result = tl.sum(acc, 0).reshape(4, 8, BLOCK_M).permute(2, 1, 0).reshape(BLOCK_M, BLOCK_N)
    pointers = out + (split * rows + batch).to(tl.int64) * pitch + tile * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    tl.store(pointers, result, mask=batch < rows)
    if alongside != 0:
        pdl_wait(PDL)


@triton.jit
def _first_word(thread: Value, BLOCK_WORDS: tl.constexpr) -> Value:
    """Return where a thread's first four words lie in a step. The threads of a warp read neighbouring words."""
    return thread // 32 * BLOCK_WORDS * 4 * _OUTPUTS + thread % 32 * 4


@triton.jit
def _lane_row(thread: Value) -> Value:
    """Return which of its warp's eight rows a thread has."""
    return thread // 4 % 8


@triton.jit
def _block(thread: Value, THREADS: tl.constexpr) -> Value:
    """Return which of a step's blocks a thread reads."""
    return thread % THREADS // 32 * 4 + thread % 4


def supports(tile: Tile, matrix: Matrix, x: Tensor) -> bool:
    return x.dtype == torch.float16 and matrix.is_interleaved and matrix.inputs % tile.columns == 0
