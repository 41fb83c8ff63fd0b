"""Multiplies float16 rows by a matrix in a grid format, on NVIDIA's cards, where unpacking limits the general kernel.

Each thread reads a *block* of 32 inputs for four outputs, and unpacks two weights at a time as a pair of float16.
A sum does not depend on the order of its inputs, so the tile is multiplied in the order in which the threads hold it.
No weight then has to pass from one thread to another.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.kernels.matrix import Matrix
from tandem.kernels.triton.common import Pointer, Value, pdl_begin_unless, pdl_wait, prefetch, table_word
from tandem.kernels.triton.tuning import Tile

_OUTPUTS, _WARP_INPUTS = tl.constexpr(32), tl.constexpr(128)
"""A warp's share of a tile: eight threads of four outputs each, by four blocks."""
_NEIGHBOURS = tl.constexpr(4)
"""How many neighbouring inputs Triton gives to one thread in this kernel's `tl.dot`. Another number is only slower."""
_PRMT = tl.constexpr("prmt.b32 $0, $1, $2, $3;")
_AND_OR = tl.constexpr("lop3.b32 $0, $1, $2, $3, 0xEA;")
_FMA = tl.constexpr("fma.rn.f16x2 $0, $1, $2, $3;")


@triton.jit
def _instruction(TEXT: tl.constexpr, first: Value, second: Value, third: Value) -> Value:
    """Run one PTX instruction on three int32 operands."""
    return tl.inline_asm_elementwise(TEXT, "=r,r,r,r", [first, second, third], tl.int32, True, 1)


@triton.jit
def _pick_bytes(low: Value, high: Value, selectors: Value, PTX: tl.constexpr) -> Value:
    """Pick four of the eight bytes of `low` and `high`. The lowest four nibbles of `selectors` are their numbers."""
    if PTX:
        return _instruction(_PRMT, low, high, selectors)
    else:
        picked = 0
        for place in tl.static_range(4):
            number = selectors >> 4 * place & 7
            picked |= (tl.where(number < 4, low, high) >> 8 * (number & 3) & 255) << 8 * place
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
def _look_up(codes: Value, GRID: tl.constexpr, PTX: tl.constexpr) -> Value:
    """Return the table's levels for the lowest four nibbles of `codes`, as four bytes that each hold 128 + level."""
    within_half = codes & 0x7777
    low = _pick_bytes(table_word(GRID, 0), table_word(GRID, 1), within_half, PTX)
    high = _pick_bytes(table_word(GRID, 2), table_word(GRID, 3), within_half, PTX)
    return _pick_bytes(low, high, _and_or(codes >> 1, 0x4444, 0x3210, PTX), PTX)


@triton.jit
def _weights(
    nibbles: Value, high_bits: Value, scales: Value, offsets: Value,
    PAIR: tl.constexpr, GRID: tl.constexpr, PTX: tl.constexpr,
) -> Value:  # fmt: skip
    """Return one of the four pairs of weights that each word of `nibbles` holds.

    A code that is put under the exponent of 1024 (0x64) is the float16 1024 + code. That is cheaper than converting it.
    """
    HIGH_BITS: tl.constexpr = (GRID & 255) - 4
    TABLE: tl.constexpr = (GRID >> 16) & 255
    UNIT: tl.constexpr = 1 / ((GRID >> 24) & 255)
    if TABLE:
        four = _look_up(nibbles >> 16 * (PAIR // 2), GRID, PTX)
        codes = _pick_bytes(four, 0x64, 0x4140 + 0x0202 * (PAIR % 2), PTX)
        bias = _pair(-(1024 + 128) * UNIT, -(1024 + 128) * UNIT)
    else:
        # Both halves get the pair's byte. The second code stays in its high nibble, under the exponent of 64 (0x54).
        codes = _and_or(_pick_bytes(nibbles, 0, 0x1111 * PAIR, PTX), 0x00F0000F, 0x54006400, PTX)
        if HIGH_BITS:  # The multiplication copies a byte of high bits to the places above both nibbles.
            FIRST_BIT: tl.constexpr = 2 * HIGH_BITS * PAIR
            copies = (high_bits >> FIRST_BIT // 8 * 8 & 255) * (1 << 4 | 1 << 24 - HIGH_BITS)
            codes = _and_or(copies >> FIRST_BIT % 8, ((1 << HIGH_BITS) - 1) * (1 << 4 | 1 << 24), codes, PTX)
        bias = _pair(-1024.0 - (8 << HIGH_BITS), -64.0 - (8 << HIGH_BITS))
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
def _load_groups(pointers: Pointer, group_pitch: Value, GROUP: tl.constexpr) -> Value:
    """Load the scales or offsets of each thread's four outputs. Each is twice in an int32 [output and thread, word]."""
    first = _load_by_thread(pointers)
    second = _load_by_thread(pointers + group_pitch) if GROUP == 16 else first
    words = _four(first, first, second, second)
    halves = _four(words, words >> 16, words >> 32, words >> 48).to(tl.int16).to(tl.float16, bitcast=True)
    return _pair(halves, halves).permute(3, 4, 0, 1, 2).reshape(4 * first.shape[0], 4)


@triton.jit
def _load_high_bits(pointers: Pointer, HIGH_BITS: tl.constexpr) -> Value:
    """Load a block's fifth and sixth bits, as int32 [output and thread, word]."""
    bits = _load_by_thread(pointers.to(tl.pointer_type(tl.int32 if HIGH_BITS == 1 else tl.int64)))
    words = _four(bits, bits >> 8 * HIGH_BITS, bits >> 16 * HIGH_BITS, bits >> 24 * HIGH_BITS)
    return words.to(tl.int32).reshape(pointers.shape[0], 4)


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
    STAGES: tl.constexpr, PTX: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply BLOCK_M rows by BLOCK_N of a matrix's outputs. The arguments are those of `grid_gemm_kernel`.

    Each warp takes inputs of its own, and the warps' sums are added last.
    """
    tl.static_assert(BLOCK_N == _OUTPUTS)
    BITS: tl.constexpr = GRID & 255
    OFFSET: tl.constexpr = (GRID >> 8) & 255
    WARPS: tl.constexpr = BLOCK_K // _WARP_INPUTS
    THREADS: tl.constexpr = 32 * WARPS
    BLOCKS: tl.constexpr = BLOCK_K // 32
    first_row, split, tile = tl.program_id(0) * BLOCK_M, tl.program_id(1) % splits, tl.program_id(1) // splits
    start, stop = split * steps // splits, (split + 1) * steps // splits
    words = tl.arange(0, 4)[None, :]

    # In each of the next two ranges, the position modulo THREADS is the thread.
    each = tl.arange(0, 4 * THREADS)
    output, block = tile * BLOCK_N + _lane_row(each) * 4 + each // THREADS, _block(each, THREADS)
    weight_row = data.to(tl.pointer_type(tl.int32)) + output.to(tl.int64) * (steps * BLOCKS * BITS)
    nibble_words = (weight_row + block * 4)[:, None] + words
    high_words = weight_row + steps * BLOCKS * 4 + block * (BITS - 4)

    each = tl.arange(0, THREADS)
    group_pitch = outputs // 4  # Four outputs' scales are read as one int64.
    groups = _block(each, THREADS) * (32 // GROUP) * group_pitch + tile * (BLOCK_N // 4) + _lane_row(each)
    scales, offsets = scales.to(tl.pointer_type(tl.int64)), offsets.to(tl.pointer_type(tl.int64))

    batch = first_row + tl.arange(0, BLOCK_M)[:, None]
    first_inputs = x + batch * steps * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]

    if PDL:
        prefetch(weight_row + start * BLOCKS * 4)
    pdl_begin_unless(alongside, PDL)
    acc = tl.zeros((WARPS, BLOCK_N, BLOCK_M), tl.float32)
    for step in tl.range(start, stop, num_stages=STAGES):
        nibbles = tl.load(nibble_words + step * BLOCKS * 4)
        high_bits = _load_high_bits(high_words + step * BLOCKS * (BITS - 4), BITS - 4) if BITS > 4 else 0
        group = groups + step * (BLOCK_K // GROUP) * group_pitch
        scale = _load_groups(scales + group, group_pitch, GROUP)
        offset = _load_groups(offsets + group, group_pitch, GROUP) if OFFSET else 0
        weights = _four(
            _weights(nibbles, high_bits, scale, offset, 0, GRID, PTX),
            _weights(nibbles, high_bits, scale, offset, 1, GRID, PTX),
            _weights(nibbles, high_bits, scale, offset, 2, GRID, PTX),
            _weights(nibbles, high_bits, scale, offset, 3, GRID, PTX),
        )
        inputs = tl.load(first_inputs + step * BLOCK_K, mask=batch < rows, other=0.0)
        inputs = inputs.reshape(BLOCK_M, WARPS, 4, 32 // _NEIGHBOURS, _NEIGHBOURS).permute(1, 3, 2, 4, 0)
        acc = tl.dot(_operand(weights, BLOCK_N, WARPS), inputs.reshape(WARPS, _WARP_INPUTS, BLOCK_M), acc)

    result = tl.sum(acc, 0).reshape(4, 8, BLOCK_M).permute(2, 1, 0).reshape(BLOCK_M, BLOCK_N)
    pointers = out + (split * rows + batch).to(tl.int64) * pitch + tile * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    tl.store(pointers, result, mask=batch < rows)
    if alongside != 0:
        pdl_wait(PDL)


@triton.jit
def _lane_row(thread: Value) -> Value:
    """Return which of its warp's eight rows a thread has."""
    return thread // 4 % 8


@triton.jit
def _block(thread: Value, THREADS: tl.constexpr) -> Value:
    """Return which of a step's blocks a thread reads."""
    return thread % THREADS // 32 * 4 + thread % 4


def supports(tile: Tile, matrix: Matrix, x: Tensor) -> bool:
    return x.dtype == torch.float16 and matrix.outputs % tile.rows == 0 and matrix.inputs % tile.columns == 0
