"""NVIDIA's GEMM of a few float16 rows with INT4 weights, where the general one is bound by unpacking.

A nibble masked out of its word is already a float16: a subnormal one, which these matrix units take as it is. So
unpacking costs five instructions for eight weights. Each warp takes a group of inputs of its own, which makes the
reads of a row whole cache lines and lets 32 outputs share the work on the activations.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.kernels.matrix import Matrix
from tandem.kernels.triton.common import Pointer, Value, pdl_launch_dependents, pdl_wait, prefetch, silu
from tandem.kernels.triton.tuning import Tuning

_OUTPUTS, _GROUP, _WARPS = tl.constexpr(32), tl.constexpr(128), tl.constexpr(2)
_ROW_TILES, _MOST_ROWS = (1, 4, 8, 16), 16
_REGISTERS = 96
"""With more, a processor holds eight programs where a large matrix needs nine, and the rest run afterwards."""
_TURNS_IN_FLIGHT = 15
_MASKS = tl.constexpr(
    tuple(f"shr.u32 $0, $1, {byte}; and.b32 $0, $0, {mask};" for byte in (0, 8) for mask in (0x000F000F, 0x00F000F0))
)


@triton.jit
def _first_output(lane: Value, tile: Value, N: tl.constexpr, SWIGLU: tl.constexpr) -> Value:
    """Return the first of a thread's four neighbouring outputs.

    The matrix unit gives rows lane, lane + 8, ... to one thread.
    """
    return tile * (_OUTPUTS // 2) + lane % 4 * 4 + lane // 4 * (N // 2) if SWIGLU else tile * _OUTPUTS + lane * 4


@triton.jit
def _spread(fours: Value, BITS: tl.constexpr, BATCH: tl.constexpr) -> Value:
    """Lay out each thread's word of four scales or zeros as [warp, output, batch]. No value has to leave its thread."""
    fours = fours.reshape(_WARPS, 8, 4)
    scales_zeros = tl.join(tl.join(fours, fours >> 2 * BITS), tl.join(fours >> BITS, fours >> 3 * BITS))
    scales_zeros = scales_zeros.to(tl.uint16 if BITS == 16 else tl.uint8).permute(0, 3, 4, 1, 2)
    scales_zeros = scales_zeros.reshape(_WARPS, _OUTPUTS, 1, 4, 1).broadcast_to(_WARPS, _OUTPUTS, BATCH // 8, 4, 2)
    return scales_zeros.reshape(_WARPS, _OUTPUTS, BATCH)


@triton.jit
def _nibble(words: Value, INDEX: tl.constexpr, PTX: tl.constexpr) -> Value:
    """Return one nibble of each word as float16: its value times 2^-24 if INDEX is even, else times 2^-20."""
    if PTX:  # two words to an instruction
        return tl.inline_asm_elementwise(_MASKS[INDEX], "=r,r", [words], tl.float16, True, 2)
    else:
        return ((words >> INDEX // 2 * 8) & (15 << INDEX % 2 * 4)).to(tl.uint16).to(tl.float16, bitcast=True)


@triton.jit
def _input(fours: Value, INDEX: tl.constexpr) -> Value:
    return (fours >> 16 * INDEX).to(tl.uint16).to(tl.float16, bitcast=True)


@triton.jit(do_not_specialize=["rows"])
def gemm_w4a16_kernel(
    x: Pointer, data: Pointer, scales: Pointer, zeros: Pointer, out: Pointer, rows: Value,
    N: tl.constexpr, K: tl.constexpr, SWIGLU: tl.constexpr, SPLITS: tl.constexpr, ROWS: tl.constexpr,
    STAGES: tl.constexpr, PTX: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    SHARE: tl.constexpr = K // _GROUP // SPLITS
    WORDS: tl.constexpr = _GROUP // 4
    BATCH: tl.constexpr = ROWS if ROWS > 8 else 8
    first_row, split, tile = tl.program_id(0) * ROWS, tl.program_id(1) % SPLITS, tl.program_id(1) // SPLITS
    lanes, warps, threads = tl.arange(0, _OUTPUTS), tl.arange(0, _WARPS)[:, None, None], tl.arange(0, 32 * _WARPS)
    outputs, own_rows = _first_output(lanes % 8, tile, N, SWIGLU) + lanes // 8, first_row + tl.arange(0, ROWS)
    weight_rows = data.to(tl.pointer_type(tl.uint16)) + outputs.to(tl.int64) * (K // 4) + split * SHARE * WORDS
    weights = weight_rows[None, :, None] + (warps * WORDS + tl.arange(0, WORDS)[None, None, :])
    inputs = x.to(tl.pointer_type(tl.uint64)) + own_rows[None, None, :] * (K // 4)
    inputs += (split * SHARE + warps) * WORDS + tl.arange(0, WORDS)[None, :, None]
    scales_zeros = ((split * SHARE + threads // 32) * N + _first_output(threads // 4 % 8, tile, N, SWIGLU)) // 4
    scale_words = scales.to(tl.pointer_type(tl.uint64)) + scales_zeros
    zero_words = zeros.to(tl.pointer_type(tl.uint32)) + scales_zeros
    if PDL:
        prefetch(weight_rows)
    pdl_wait(PDL)
    if not SWIGLU:  # as in the general GEMM
        pdl_launch_dependents(PDL)

    acc = tl.zeros((_WARPS, _OUTPUTS, BATCH), tl.float32)
    for group in tl.range(0, SHARE, _WARPS, num_stages=STAGES):
        left = _WARPS if SHARE % _WARPS == 0 else SHARE - group
        words = tl.load(weights + group * WORDS, mask=warps < left, other=0)
        fours = tl.load(inputs + group * WORDS, mask=(warps < left) & (own_rows[None, None, :] < rows), other=0)
        scale = _spread(tl.load(scale_words + group * (N // 4), mask=threads < 32 * left, other=0), 16, BATCH)
        zero = _spread(tl.load(zero_words + group * (N // 4), mask=threads < 32 * left, other=0), 8, BATCH)
        if ROWS < BATCH:  # repeated rows take no room in shared memory, as padding would
            fours = fours[:, :, :, None].broadcast_to(_WARPS, WORDS, ROWS, BATCH // ROWS)
            fours = fours.permute(0, 1, 3, 2).reshape(_WARPS, WORDS, BATCH)
        # Each of a word's four nibbles meets every fourth input.
        x0, x1, x2, x3 = _input(fours, 0), _input(fours, 1), _input(fours, 2), _input(fours, 3)
        low = tl.dot(_nibble(words, 2, PTX), x2, tl.dot(_nibble(words, 0, PTX), x0))
        high = tl.dot(_nibble(words, 3, PTX), x3, tl.dot(_nibble(words, 1, PTX), x1))
        ones = tl.full(words.shape, 1.0, tl.float16)
        sums = tl.dot(ones, x3, tl.dot(ones, x2, tl.dot(ones, x1, tl.dot(ones, x0))))
        part = low * 16777216.0 + high * 1048576.0 - sums * zero.to(tl.float32)
        acc += part * scale.to(scales.dtype.element_ty, bitcast=True).to(tl.float32)

    result = tl.sum(acc, 0).reshape(4, 8, BATCH).permute(2, 1, 0).reshape(BATCH, _OUTPUTS)
    batch = first_row + tl.arange(0, BATCH)[:, None]
    if SWIGLU:
        pdl_launch_dependents(PDL)
        gate, up = tl.split(result.reshape(BATCH, 2, _OUTPUTS // 2).permute(0, 2, 1))
        ptrs = out + batch * (N // 2) + tile * (_OUTPUTS // 2) + tl.arange(0, _OUTPUTS // 2)[None, :]
        tl.store(ptrs, silu(gate) * up, mask=batch < rows)
    else:
        ptrs = out + (split * rows + batch).to(tl.int64) * N + tile * _OUTPUTS + lanes[None, :]
        tl.store(ptrs, result, mask=batch < rows)


def supports(tuning: Tuning, matrix: Matrix, x: Tensor) -> bool:
    fits = matrix.format == "int4" and matrix.group == _GROUP.value and matrix.outputs % _OUTPUTS.value == 0
    return fits and x.dtype == torch.float16 and tuning.raw_nibbles and len(x) <= _MOST_ROWS


def launch(tuning: Tuning, matrix: Matrix, x: Tensor, out: Tensor, swiglu: bool) -> None:
    splits = 1 if swiglu else len(out)
    rows, programs = len(x), matrix.outputs // _OUTPUTS.value * splits
    row_tile = next((size for size in _ROW_TILES if size >= rows), _ROW_TILES[-1])
    # The fewer programs share a processor, the further ahead each must read.
    stages = 1 + min(max(round(_TURNS_IN_FLIGHT * tuning.num_sms / programs), 2), 4)
    gemm_w4a16_kernel[(triton.cdiv(rows, row_tile), programs)](
        x, matrix.data, matrix.scales, matrix.zeros, out, rows,
        matrix.outputs, matrix.inputs, swiglu, splits, row_tile, stages, tuning.ptx,
        **tuning.launch(_WARPS.value, registers=_REGISTERS if row_tile <= 8 else None),
    )  # fmt: skip
