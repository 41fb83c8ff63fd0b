"""Multiplies a few activation rows by packed weights, and unpacks weights for the library's GEMM.

The weight tile is the left operand, so the batch is the narrow side of the matrix unit. Up to 16 rows the split of
the inputs (split-K) depends on the matrix alone, so results are batch-invariant.
"""

import math
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.kernels.matrix import Matrix
from tandem.kernels.triton import gemm_w4a16
from tandem.kernels.triton.common import (
    Pointer,
    Value,
    dot,
    pdl_begin,
    pdl_launch_dependents,
    pdl_wait,
    prefetch,
    silu,
)
from tandem.kernels.triton.tuning import Tuning

_MOST_SPLITS = 8
_COUNTED_ROWS = 64
"""Programs are counted as if each took this many outputs, so that the split does not depend on the tile."""
_SPREAD = """prmt.b32 $0, $2, 0, 0x4140; lop3.b32 $0, $0, {0}, {1}, 0xEA;
prmt.b32 $1, $2, 0, 0x4342; lop3.b32 $1, $1, {0}, {1}, 0xEA;"""
_SPREAD_LOW = tl.constexpr(_SPREAD.format("0x000F000F", "0x64006400"))
_SPREAD_HIGH = tl.constexpr(_SPREAD.format("0x00F000F0", "0x54005400"))
_SPREAD_BYTES = tl.constexpr("prmt.b32 $0, $2, 0x64, 0x4140; prmt.b32 $1, $2, 0x64, 0x4342;")


@triton.jit
def _biased_halves(small: Value) -> Value:
    """1024 + an integer below 1024, as float16: setting the exponent is cheaper than converting."""
    return (small.to(tl.uint16) | 0x6400).to(tl.float16, bitcast=True)


@triton.jit
def _load_weights(
    data: Pointer, outputs: Value, first: Value, K: tl.constexpr, FORMAT: tl.constexpr, BLOCK_K: tl.constexpr
) -> Value:
    """BLOCK_K inputs of each output from `first` on, as they are stored."""
    PACKED: tl.constexpr = 2 if FORMAT == "int4" else 1
    columns = first // PACKED + tl.arange(0, BLOCK_K // PACKED)[None, :]
    ptrs = data + outputs.to(tl.int64)[:, None] * (K // PACKED) + columns
    return tl.load(ptrs) if K % BLOCK_K == 0 else tl.load(ptrs, mask=columns < K, other=0.0)


@triton.jit
def _nibbles(packed: Value, zero: Value, PTX: tl.constexpr) -> tuple:
    """Return the even and the odd inputs of an INT4 tile, less `zero`.

    Interleaving the two costs more than all the rest.
    """
    if PTX:  # two values to an instruction; the high nibble stays where it is, under the exponent of 64
        even = tl.inline_asm_elementwise(_SPREAD_LOW, "=&r,=&r,r", [packed], tl.float16, True, 4)
        odd = tl.inline_asm_elementwise(_SPREAD_HIGH, "=&r,=&r,r", [packed], tl.float16, True, 4)
        return even - (1024.0 + zero), odd - (64.0 + zero)
    else:
        return _biased_halves(packed & 15) - (1024.0 + zero), _biased_halves(packed >> 4) - (1024.0 + zero)


@triton.jit
def _unpack(stored: Value, zero: Value, FORMAT: tl.constexpr, PTX: tl.constexpr) -> Value:
    """Return a packed tile's values as float16, which holds them exactly. `zero` is subtracted from integers."""
    if FORMAT == "int4":
        even, odd = _nibbles(stored, zero, PTX)
        return tl.interleave(even, odd)
    elif FORMAT == "int8" and PTX:
        return tl.inline_asm_elementwise(_SPREAD_BYTES, "=&r,=&r,r", [stored], tl.float16, True, 4) - (1024.0 + zero)
    elif FORMAT == "int8":
        return _biased_halves(stored) - (1024.0 + zero)
    else:
        return stored if FORMAT == "dense" else stored.to(tl.float16)


@triton.jit
def _ones_like(tile: Value, PTX: tl.constexpr) -> Value:
    if PTX:  # seemingly made from the tile, to get its register layout; only then are activations fetched ahead
        return tl.inline_asm_elementwise("mov.b32 $0, 0x3C003C00; // $1", "=r,r", [tile], tl.float16, True, 2)
    else:
        return tl.full(tile.shape, 1.0, tl.float16)


@triton.jit
def _tile_gemm(
    x: Pointer, data: Pointer, zero: Value, outputs: Value, batch: Value, rows: Value, first: Value, acc: Value,
    K: tl.constexpr, FORMAT: tl.constexpr, BLOCK_K: tl.constexpr, PTX: tl.constexpr,
) -> Value:  # fmt: skip
    """Zeros come off afterwards, times the inputs' sum, which leaves the tile in the layout that it was read in."""
    dtype: tl.constexpr = x.dtype.element_ty
    inside = batch[None, :] < rows
    if FORMAT == "int4":
        pairs = batch[None, :] * (K // 2) + first // 2 + tl.arange(0, BLOCK_K // 2)[:, None]
        if dtype == tl.float32:
            even_x = tl.load(x + 2 * pairs, mask=inside, other=0.0)
            odd_x = tl.load(x + 2 * pairs + 1, mask=inside, other=0.0)
        else:
            both = tl.load(x.to(tl.pointer_type(tl.uint32)) + pairs, mask=inside, other=0)
            even_x = both.to(tl.uint16).to(dtype, bitcast=True)
            odd_x = (both >> 16).to(tl.uint16).to(dtype, bitcast=True)
        even, odd = _nibbles(_load_weights(data, outputs, first, K, FORMAT, BLOCK_K), 8.0, PTX)
        ones = _ones_like(even, PTX).to(dtype)
        sums = dot(ones, odd_x, dot(ones, even_x, tl.zeros_like(acc)))
        acc = dot(odd.to(dtype), odd_x, dot(even.to(dtype), even_x, acc))
        return acc - sums * (zero.to(tl.float32) - 8.0)[:, None]
    else:
        inputs = first + tl.arange(0, BLOCK_K)[:, None]
        if K % BLOCK_K != 0:
            inside &= inputs < K
        activations = tl.load(x + batch[None, :] * K + inputs, mask=inside, other=0.0)
        tile = _unpack(_load_weights(data, outputs, first, K, FORMAT, BLOCK_K), 128.0, FORMAT, PTX)
        acc = dot(tile.to(dtype), activations, acc)
        if FORMAT == "int8":
            sums = dot(_ones_like(tile, PTX).to(dtype), activations, tl.zeros_like(acc))
            acc -= sums * (zero.to(tl.float32) - 128.0)[:, None]
        return acc


@triton.jit
def _centred_tile_gemm(
    stored: Value, zero: Value, activations: Value, acc: Value, FORMAT: tl.constexpr, PTX: tl.constexpr
) -> Value:
    """Do the same as `_tile_gemm`, with the zeros subtracted from the weights. That halves the matrix unit's work."""
    tile = _unpack(stored, zero.to(tl.float16)[:, None], FORMAT, PTX)
    return dot(tile.to(activations.dtype), tl.trans(activations), acc)


@triton.jit
def _load_scales_zeros(
    scales: Pointer, zeros: Pointer, outputs: Value, first: Value,
    N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, FORMAT: tl.constexpr,
) -> tuple:  # fmt: skip
    """Return each output's scale and zero at input `first`, where the format has them."""
    scale, zero = outputs, outputs
    group = 0 if GROUP == K else tl.minimum(first, K - 1) // GROUP
    if FORMAT == "fp8_block":
        scale = tl.load(scales + outputs // GROUP * (K // GROUP) + group)
    elif FORMAT != "dense":
        scale = tl.load(scales + group * N + outputs)
    if FORMAT == "int4" or FORMAT == "int8":
        zero = tl.load(zeros + group * N + outputs)
    return scale, zero


@triton.jit(do_not_specialize=["rows"])
def gemm_kernel(
    x: Pointer, data: Pointer, scales: Pointer, zeros: Pointer, out: Pointer, rows: Value,
    N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, FORMAT: tl.constexpr, SWIGLU: tl.constexpr,
    SPLITS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, UNROLL: tl.constexpr,
    CENTRED: tl.constexpr, TMA: tl.constexpr, ALONGSIDE: tl.constexpr, PTX: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply a few rows by one tile's outputs of the weights.

    With TMA, `x` and `data` are the descriptors that `_descriptors` makes.
    """
    PACKED: tl.constexpr = 2 if FORMAT == "int4" else 1
    SHARE: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K // SPLITS * BLOCK_K
    lanes = tl.arange(0, BLOCK_N)
    split, tile_index = tl.program_id(0) % SPLITS, tl.program_id(0) // SPLITS
    if SWIGLU:  # gate and up rows alternate in the tile
        block_start = tile_index * (BLOCK_N // 2)
        outputs = block_start + lanes // 2 + lanes % 2 * (N // 2)
    else:
        block_start = tile_index * BLOCK_N
        outputs = block_start + lanes if N % BLOCK_N == 0 else tl.minimum(block_start + lanes, N - 1)
    if PDL and (FORMAT != "dense" and not TMA):
        lines = tl.minimum(tl.arange(0, 2) * 128, SHARE // PACKED - 1)
        prefetch(data + (outputs.to(tl.int64) * K + split * SHARE)[:, None] // PACKED + lines[None, :])
    if PDL and (FORMAT == "int4" and TMA):
        groups = tl.minimum(tl.arange(0, 64) * GROUP, SHARE - 1) + split * SHARE
        halves = tl.minimum(block_start + tl.arange(0, 2) * (N // 2 if SWIGLU else BLOCK_N // 2), N - 1)
        prefetch(scales + groups[:, None] // GROUP * N + halves[None, :])
        prefetch(zeros + groups[:, None] // GROUP * N + halves[None, :])
    if not ALONGSIDE:  # otherwise the GEMM before this one has waited for the same input
        pdl_wait(PDL)
    if not SWIGLU:  # a GEMM that started now would crowd onto whichever processors came free first
        pdl_launch_dependents(PDL)

    batch = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    # The compiler fetches tiles ahead, but not loads as small as these: they are a turn ahead by hand.
    scale, zero = _load_scales_zeros(scales, zeros, outputs, split * SHARE, N, K, GROUP, FORMAT)
    for step in tl.range(0, SHARE, BLOCK_K, loop_unroll_factor=UNROLL):
        first = split * SHARE + step
        next_scale, next_zero = _load_scales_zeros(scales, zeros, outputs, first + BLOCK_K, N, K, GROUP, FORMAT)
        part = tl.zeros_like(acc) if GROUP < K else acc
        if TMA:
            if FORMAT == "int4":  # with zeros from the turn before, the tile would pass through shared memory again
                zero = tl.load(zeros + first // GROUP * N + outputs)
            stored = data.load([block_start, 0, first // PACKED]).reshape(BLOCK_N, BLOCK_K // PACKED)
            part = _centred_tile_gemm(stored, zero, x.load([tl.program_id(1) * BLOCK_M, first]), part, FORMAT, PTX)
        elif CENTRED:
            stored = _load_weights(data, outputs, first, K, FORMAT, BLOCK_K)
            inputs = x + batch[:, None] * K + first + tl.arange(0, BLOCK_K)[None, :]
            activations = tl.load(inputs, mask=batch[:, None] < rows, other=0.0)
            part = _centred_tile_gemm(stored, zero, activations, part, FORMAT, PTX)
        else:
            part = _tile_gemm(x, data, zero, outputs, batch, rows, first, part, K, FORMAT, BLOCK_K, PTX)
        if GROUP < K:
            # Scaling centred tiles first would be quicker, but Triton 3.6 has compiled that to wrong sums.
            acc += part * scale.to(tl.float32)[:, None]
            scale, zero = next_scale, next_zero
        else:
            acc = part
    if FORMAT != "dense" and GROUP == K:
        acc *= scale.to(tl.float32)[:, None]

    if SWIGLU:
        pdl_launch_dependents(PDL)
        gate, up = tl.split(tl.reshape(tl.trans(acc), (BLOCK_M, BLOCK_N // 2, 2)))
        ptrs = out + batch[:, None] * (N // 2) + block_start + tl.arange(0, BLOCK_N // 2)[None, :]
        tl.store(ptrs, silu(gate) * up, mask=batch[:, None] < rows)
    else:
        columns = block_start + lanes[:, None]
        ptrs = out + (split * rows + batch[None, :]).to(tl.int64) * N + columns
        tl.store(ptrs, acc, mask=(batch[None, :] < rows) & (columns < N))
    if ALONGSIDE:  # the next kernel waits for this one alone
        pdl_wait(PDL)


def supports(matrix: Matrix) -> bool:
    return matrix.format == "dense" or matrix.group % 32 == 0


def fuses_swiglu(tuning: Tuning, matrix: Matrix) -> bool:
    """Return whether the GEMM can apply SwiGLU itself.

    That needs whole sums, so the matrix must fill the card without a split.
    """
    whole_tiles = matrix.outputs % (256 if matrix.format == "fp8_block" else _COUNTED_ROWS) == 0
    return whole_tiles and matrix.outputs // _COUNTED_ROWS >= 2 * tuning.num_sms


def split_k(tuning: Tuning, matrix: Matrix, rows: int = 1) -> int:
    steps = triton.cdiv(matrix.inputs, _block_inputs(tuning.gemm.columns, matrix))
    divisors = [count for count in range(1, _MOST_SPLITS + 1) if steps % count == 0]
    tiles = triton.cdiv(matrix.outputs, _COUNTED_ROWS)
    wanted = tuning.gemm_programs(matrix.format, rows) * tuning.num_sms
    return next((count for count in divisors if count * tiles >= wanted), divisors[-1])


def row_tile(tuning: Tuning, rows: int) -> int:
    """Return how many activation rows a program takes."""
    return next((size for size in tuning.gemm_rows if size >= rows), tuning.gemm_rows[-1])


def gemm(tuning: Tuning, matrix: Matrix, x: Tensor, swiglu: bool = False, alongside: bool = False) -> Tensor:
    """Partial float32 [splits, rows, outputs]; or, through SwiGLU, [rows, outputs / 2] in the type of `x`."""
    rows, splits = x.shape[0], 1 if swiglu else split_k(tuning, matrix, len(x))
    if swiglu:
        out = x.new_empty((rows, matrix.outputs // 2))
    else:
        out = x.new_empty((splits, rows, matrix.outputs), dtype=torch.float32)
    launch(tuning, matrix, x, out, swiglu, alongside)
    return out


def launch(tuning: Tuning, matrix: Matrix, x: Tensor, out: Tensor, swiglu: bool, alongside: bool) -> None:
    rows, splits = len(x), 1 if swiglu else len(out)
    if not alongside and gemm_w4a16.supports(tuning, matrix, x):
        gemm_w4a16.launch(tuning, matrix, x, out, swiglu)
        return
    block_m = row_tile(tuning, rows)
    if x.dtype == torch.float32:  # its tiles would not fit in shared memory
        tuning = replace(tuning, tma=False)
    programs = matrix.outputs // _COUNTED_ROWS * splits
    tile = tuning.gemm_tile(matrix.format, matrix.group < matrix.inputs, block_m, programs)
    block_k = _block_inputs(tile.columns, matrix, splits)
    unroll, stages = tile.unroll, tile.stages
    if triton.cdiv(matrix.inputs, block_k) // splits % unroll:  # as many tiles in flight, one at a time
        unroll, stages = 1, 1 + (stages - 1) * unroll
    data, scales, zeros = _tensors(matrix)
    operands = _descriptors(x, data, (block_m, tile.rows, block_k), swiglu) if tile.tma else (x, data)
    gemm_kernel[(triton.cdiv(matrix.outputs, tile.rows) * splits, triton.cdiv(rows, block_m))](
        *operands, scales, zeros, out, rows, matrix.outputs, matrix.inputs, matrix.group, matrix.format, swiglu,
        splits, block_m, tile.rows, block_k, unroll, tile.centred, tile.tma, alongside and tuning.pdl, tuning.ptx,
        **tuning.launch(tile.warps, stages, matrix=True),
    )  # fmt: skip


@triton.jit
def locate_tile(first_output: Value, count: Value, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr) -> tuple:
    """Locate this program's tile, in a launch that dequantises `count` outputs from `first_output` on.

    Returns the tile's rows in the result, its outputs in the matrix, and its first input.
    """
    rows = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    return rows, first_output + tl.minimum(rows, count - 1), tl.program_id(0) * BLOCK_K


@triton.jit
def tile_pointers(out: Pointer, rows: Value, first: Value, K: Value, BLOCK_K: tl.constexpr) -> Pointer:
    """Return the addresses in `out` [count, K] of the tile that `locate_tile` found."""
    return out + rows.to(tl.int64)[:, None] * K + first + tl.arange(0, BLOCK_K)[None, :]


@triton.jit(do_not_specialize=["first_output", "count"])
def dequantize_kernel(
    data: Pointer, scales: Pointer, zeros: Pointer, out: Pointer, first_output: Value, count: Value,
    N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, FORMAT: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_begin(PDL)
    rows, outputs, first = locate_tile(first_output, count, BLOCK_N, BLOCK_K)
    scale, zero = _load_scales_zeros(scales, zeros, outputs, first, N, K, GROUP, FORMAT)
    stored = _load_weights(data, outputs, first, K, FORMAT, BLOCK_K)
    tile = _unpack(stored, zero.to(tl.float16)[:, None], FORMAT, False).to(tl.float32)
    pointers = tile_pointers(out, rows, first, K, BLOCK_K)
    tl.store(pointers, tile * scale.to(tl.float32)[:, None], mask=rows[:, None] < count)


def dequantize(tuning: Tuning, matrix: Matrix, dtype: torch.dtype, rows: slice) -> Tensor:
    """Do the same as `Matrix.dequantize`, in one pass over memory."""
    count, block_k = rows.stop - rows.start, _block_inputs(128, matrix)
    out = matrix.data.new_empty((count, matrix.inputs), dtype=dtype)
    dequantize_kernel[(matrix.inputs // block_k, triton.cdiv(count, 32))](
        *_tensors(matrix), out, rows.start, count,
        matrix.outputs, matrix.inputs, matrix.group, matrix.format, 32, block_k, **tuning.launch(4),
    )  # fmt: skip
    return out


def _tensors(matrix: Matrix) -> list[Tensor]:
    return [matrix.data if part is None else part for part in (matrix.data, matrix.scales, matrix.zeros)]


def _descriptors(x: Tensor, data: Tensor, block: tuple[int, int, int], swiglu: bool) -> tuple:
    """Return the TMA descriptors of both operands.

    `block` is (rows, outputs, inputs). The weights are seen as [outputs / 2, gate|up, bytes], or as one half.
    """
    from triton.tools.tensor_descriptor import TensorDescriptor  # older builds of Intel's Triton lack it

    (rows, outputs, inputs), halves = block, 2 if swiglu else 1
    weights = data.unflatten(0, (halves, -1)).transpose(0, 1)
    weight_block = [outputs // halves, halves, inputs * data.shape[1] // x.shape[1]]
    return TensorDescriptor.from_tensor(x, [rows, inputs]), TensorDescriptor.from_tensor(weights, weight_block)


def _block_inputs(wanted: int, matrix: Matrix, splits: int = 1) -> int:
    """Return how many inputs a tile takes. A packed tile must lie inside one group, and inside one split."""
    return wanted if matrix.format == "dense" else math.gcd(wanted, matrix.group, matrix.inputs // splits)
