"""The skinny product of a few activation rows with packed weights, and unpacking for the library's product.

The weight tile is the left operand, so the batch is the narrow side of the matrix unit. The split of the inputs
depends on the matrix alone, so a row's sum is the same in any company.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.kernels.matrix import Matrix
from tandem.kernels.triton.blocks import Pointer, Value, await_predecessor, begin, multiply, release_successor, silu
from tandem.kernels.triton.tuning import Tuning

_MOST_SPLITS = 8


@triton.jit
def _biased_halves(small: Value) -> Value:
    """1024 + an integer below 1024, as float16: setting the exponent is cheaper than converting."""
    return (small.to(tl.uint16) | 0x6400).to(tl.float16, bitcast=True)


@triton.jit
def _weight_tile(
    data: Pointer, zeros: Pointer, outputs: Value, first: Value,
    N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, FORMAT: tl.constexpr, BLOCK_K: tl.constexpr,
    PTX: tl.constexpr,
) -> Value:  # fmt: skip
    """[outputs, BLOCK_K] from input `first` on: the stored values less their zero, not yet scaled."""
    if FORMAT == "int4":
        packed = tl.load(data + outputs.to(tl.int64)[:, None] * (K // 2) + first // 2 + tl.arange(0, BLOCK_K // 2))
        if PTX:
            low, high = tl.inline_asm_elementwise(
                "{ .reg .b32 t; mul.lo.u32 t, $2, 0x1001; lop3.b32 t, t, 0x000F000F, 0x64006400, 0xEA;"
                " mov.b32 {$0, $1}, t; }",
                "=h,=h,r", [packed.to(tl.uint32)], (tl.float16, tl.float16), True, 1,
            )  # fmt: skip
            tile = tl.interleave(low, high)
        else:
            tile = tl.interleave(_biased_halves(packed & 15), _biased_halves(packed >> 4))
    else:
        inputs = first + tl.arange(0, BLOCK_K)[None, :]
        places = data + outputs.to(tl.int64)[:, None] * K + inputs
        tile = tl.load(places) if K % BLOCK_K == 0 else tl.load(places, mask=inputs < K, other=0.0)
        if FORMAT == "int8":
            tile = _biased_halves(tile)
        elif FORMAT != "dense":
            tile = tile.to(tl.float16)
    if FORMAT == "int4" or FORMAT == "int8":
        tile -= _biased_halves(tl.load(zeros + (0 if GROUP == K else first // GROUP * N) + outputs))[:, None]
    return tile


@triton.jit(do_not_specialize=["rows"])
def product_kernel(
    x: Pointer, data: Pointer, scales: Pointer, zeros: Pointer, out: Pointer, rows: Value,
    N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, FORMAT: tl.constexpr, SWIGLU: tl.constexpr,
    SPLITS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    PREFETCH_LINES: tl.constexpr, PTX: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    SHARE: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K // SPLITS * BLOCK_K
    lanes = tl.arange(0, BLOCK_N)
    split = tl.program_id(1)
    if SWIGLU:  # gate and up rows alternate in the tile
        corner = tl.program_id(0) * (BLOCK_N // 2)
        outputs = corner + lanes // 2 + lanes % 2 * (N // 2)
    else:
        corner = tl.program_id(0) * BLOCK_N
        outputs = corner + lanes if N % BLOCK_N == 0 else tl.minimum(corner + lanes, N - 1)
    if OVERLAP and PREFETCH_LINES > 0:
        PER_ELEMENT: tl.constexpr = 2 if FORMAT == "int4" else 1
        head = data + (outputs.to(tl.int64) * K + split * SHARE) // PER_ELEMENT
        lines = head.to(tl.int64)[:, None] + tl.arange(0, PREFETCH_LINES)[None, :] * 128
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [lines], tl.int32, False, 1)
    await_predecessor(OVERLAP)
    release_successor(OVERLAP)

    batch = tl.program_id(2) * BLOCK_M + tl.arange(0, BLOCK_M)
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in range(0, SHARE, BLOCK_K):
        first = split * SHARE + step
        inputs = first + tl.arange(0, BLOCK_K)[:, None]
        inside = batch[None, :] < rows
        if K % BLOCK_K != 0:
            inside &= inputs < K
        activations = tl.load(x + batch[None, :] * K + inputs, mask=inside, other=0.0)
        tile = _weight_tile(data, zeros, outputs, first, N, K, GROUP, FORMAT, BLOCK_K, PTX).to(activations.dtype)
        if FORMAT == "fp8_block":
            scale = tl.load(scales + corner // GROUP * (K // GROUP) + first // GROUP)
            if SWIGLU:
                of_up = tl.load(scales + (corner + N // 2) // GROUP * (K // GROUP) + first // GROUP)
                scale = tl.where(lanes % 2 == 0, scale, of_up)[:, None]
            total += multiply(tile, activations, tl.zeros_like(total)) * scale
        elif GROUP < K:
            scale = tl.load(scales + first // GROUP * N + outputs).to(tl.float32)
            total += multiply(tile, activations, tl.zeros_like(total)) * scale[:, None]
        else:
            total = multiply(tile, activations, total)
    if FORMAT != "dense" and FORMAT != "fp8_block" and GROUP == K:
        total *= tl.load(scales + outputs).to(tl.float32)[:, None]

    if SWIGLU:
        gate, up = tl.split(tl.reshape(tl.trans(total), (BLOCK_M, BLOCK_N // 2, 2)))
        places = out + batch[:, None] * (N // 2) + corner + tl.arange(0, BLOCK_N // 2)[None, :]
        tl.store(places, silu(gate) * up, mask=batch[:, None] < rows)
    else:
        columns = corner + lanes[:, None]
        places = out + (split * rows + batch[None, :]).to(tl.int64) * N + columns
        tl.store(places, total, mask=(batch[None, :] < rows) & (columns < N))


def supports(matrix: Matrix) -> bool:
    return matrix.format == "dense" or matrix.group % 32 == 0


def fuses_swiglu(tuning: Tuning, matrix: Matrix) -> bool:
    """The epilogue needs whole sums, so the matrix must fill the card without a split."""
    whole_tiles = matrix.outputs % (256 if matrix.format == "fp8_block" else tuning.product.rows) == 0
    return whole_tiles and matrix.outputs // tuning.product.rows >= 2 * tuning.processors


def product(tuning: Tuning, matrix: Matrix, x: Tensor, swiglu: bool = False) -> Tensor:
    """Partial float32 [splits, rows, outputs]; or, through SwiGLU, [rows, outputs / 2] in the type of `x`."""
    rows, tile = x.shape[0], tuning.product
    block_k = _block_inputs(tile.columns * 2 // x.element_size() if matrix.format == "dense" else tile.columns, matrix)
    tiles, steps = triton.cdiv(matrix.outputs, tile.rows), triton.cdiv(matrix.inputs, block_k)
    splits = 1 if swiglu else _splits(tuning, tiles, steps)
    block_m = next((size for size in tuning.product_rows if size >= rows), tuning.product_rows[-1])
    if swiglu:
        out = x.new_empty((rows, matrix.outputs // 2))
    else:
        out = x.new_empty((splits, rows, matrix.outputs), dtype=torch.float32)
    share_bytes = matrix.data.shape[1] * matrix.data.element_size() // splits
    prefetch_lines = tuning.prefetch_bytes // 128 if share_bytes >= tuning.prefetch_bytes else 0
    stages = tile.stages if block_m < 32 and matrix.format != "dense" else min(tile.stages, 3)
    product_kernel[(tiles, splits, triton.cdiv(rows, block_m))](
        x, *_tensors(matrix), out, rows, matrix.outputs, matrix.inputs, matrix.group, matrix.format, swiglu,
        splits, block_m, tile.rows, block_k, prefetch_lines, tuning.ptx,
        **tuning.launch(tile.warps, stages, matrix=True),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["first_output", "count"])
def unpack_kernel(
    data: Pointer, scales: Pointer, zeros: Pointer, out: Pointer, first_output: Value, count: Value,
    N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, FORMAT: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    begin(OVERLAP)
    rows = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    outputs = first_output + tl.minimum(rows, count - 1)
    first = tl.program_id(0) * BLOCK_K
    tile = _weight_tile(data, zeros, outputs, first, N, K, GROUP, FORMAT, BLOCK_K, False)
    if FORMAT == "fp8_block":
        scale = tl.load(scales + outputs // GROUP * (K // GROUP) + first // GROUP)
    else:
        scale = tl.load(scales + first // GROUP * N + outputs).to(tl.float32)
    places = out + rows.to(tl.int64)[:, None] * K + first + tl.arange(0, BLOCK_K)[None, :]
    tl.store(places, tile.to(tl.float32) * scale[:, None], mask=rows[:, None] < count)


def unpack(tuning: Tuning, matrix: Matrix, dtype: torch.dtype, rows: slice) -> Tensor:
    """`Matrix.dequantize` in one pass."""
    count, block_k = rows.stop - rows.start, _block_inputs(128, matrix)
    out = matrix.data.new_empty((count, matrix.inputs), dtype=dtype)
    unpack_kernel[(matrix.inputs // block_k, triton.cdiv(count, 32))](
        *_tensors(matrix), out, rows.start, count,
        matrix.outputs, matrix.inputs, matrix.group, matrix.format, 32, block_k, **tuning.launch(4),
    )  # fmt: skip
    return out


def _tensors(matrix: Matrix) -> list[Tensor]:
    return [matrix.data if part is None else part for part in (matrix.data, matrix.scales, matrix.zeros)]


def _block_inputs(wanted: int, matrix: Matrix) -> int:
    """A packed tile must lie inside one group."""
    return wanted if matrix.format == "dense" else min(wanted, matrix.group & -matrix.group)


def _splits(tuning: Tuning, tiles: int, steps: int) -> int:
    divisors = [count for count in range(1, _MOST_SPLITS + 1) if steps % count == 0]
    enough = tuning.product_programs * tuning.processors
    return next((count for count in divisors if count * tiles >= enough), divisors[-1])
