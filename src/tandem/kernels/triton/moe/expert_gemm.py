"""Holds the kernels that multiply a mixture's rows by their experts. `experts.py` launches these kernels.

An *entry* is one row's use of one expert, numbered as in the flattened `Routing`. The GEMM finds its work in one of two
ways. *Indexed*, a program takes one entry, and reads the expert that the entry names. Nothing is sorted, and a row's
result does not depend on the other rows. *Grouped*, a program takes a tile of one expert's entries, so that a prefill
reads each expert only a few times. An indexed program can also do without the matrix unit, as a matrix-vector product
(GEMV).

Each of a layer's six matrices may have its own format, as in GGUF files. The dense GEMMs' functions unpack them.
"""

import triton
import triton.language as tl

from tandem.kernels.matrix import FP8_MAX
from tandem.kernels.moe import NO_EXPERT
from tandem.kernels.triton.common import Pointer, Value, dot, pdl_begin, silu
from tandem.kernels.triton.gemm import _centred_tile_gemm, _load_scales_zeros, _load_weights
from tandem.kernels.triton.gemm_grid import grid_tile
from tandem.kernels.triton.moe.gemv import word_products

_NO_EXPERT, _FP8_MAX = tl.constexpr(NO_EXPERT), tl.constexpr(FP8_MAX)


@triton.jit(do_not_specialize=["rows"])
def fp8_rows_kernel(
    x: Pointer, out: Pointer, scales: Pointer, rows: Value,
    WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_WIDTH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Round rows to FP8. A row has only one scale, so that the GEMM's loop does not have to gather scales."""
    pdl_begin(PDL)
    row = (tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)).to(tl.int64)[:, None]
    columns = tl.arange(0, BLOCK_WIDTH)[None, :]
    inside = (row < rows) & (columns < WIDTH)
    values = tl.load(x + row * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-10)[:, None] / _FP8_MAX
    tl.store(out + row * WIDTH + columns, values * (1.0 / scale), mask=inside)
    tl.store(scales + row, scale, mask=row < rows)


@triton.jit(do_not_specialize=["rows"])
def group_entries_kernel(
    ids: Pointer, entries: Pointer, counts: Pointer, rows: Value,
    PER_ROW: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_ROWS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """List one expert's entries in each program. A row has at most one entry for the expert."""
    pdl_begin(PDL)
    expert, place = tl.program_id(0), tl.arange(0, BLOCK_K)[None, :]
    count = 0
    first = 0
    while first < rows:
        row = first + tl.arange(0, BLOCK_ROWS)[:, None]
        entry = row * PER_ROW + place
        named = tl.load(ids + entry, mask=(row < rows) & (place < PER_ROW), other=_NO_EXPERT)
        own = tl.max(tl.where(named == expert, entry, -1), axis=1)
        found = (own >= 0).to(tl.int32)
        tl.store(entries + expert * rows + count + tl.cumsum(found, 0) - 1, own, mask=own >= 0)
        count += tl.sum(found)
        first += BLOCK_ROWS
    tl.store(counts + expert, count)


@triton.jit
def _grouped_tile(
    entries: Pointer, counts: Pointer, rows: Value, tile: Value,
    EXPERTS: tl.constexpr, BLOCK_EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr,
) -> tuple:  # fmt: skip
    """Return a tile's expert, its entries, and which of them exist. A spare tile gets an expert beyond the last."""
    index = tl.arange(0, BLOCK_EXPERTS)
    count = tl.load(counts + index, mask=index <= EXPERTS, other=0)
    tiles = (count + BLOCK_M - 1) // BLOCK_M
    is_earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32))
    place = (tile - tl.sum(tl.where(is_earlier, tiles, 0))) * BLOCK_M + tl.arange(0, BLOCK_M)
    exists = place < tl.sum(tl.where(index == expert, count, 0))
    return expert, tl.load(entries + expert * rows + place, mask=exists, other=0), exists


@triton.jit
def _add_tile(
    acc: Value, activations: Value, data: Pointer, scales: Pointer, zeros: Pointer, outputs: Value, first: Value,
    N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, FORMAT: tl.constexpr, GRID: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SUBNORMAL: tl.constexpr, PTX: tl.constexpr,
) -> Value:  # fmt: skip
    """Add the product of one tile of weights with `activations` to `acc` [outputs, entries].

    In a GEMV, `acc` is [outputs, words of inputs]. Threads then exchange their sums only once, after the last tile.
    """
    if activations.shape[0] == 1:
        acc += word_products(
            activations, data, scales, zeros, outputs, first, N, K, GROUP, FORMAT, GRID, BLOCK_N, BLOCK_K, SUBNORMAL
        )
    elif activations.dtype == tl.float8e4nv:  # The weights are FP8 blocks, and the whole tile lies in one block.
        part = tl.dot(_load_weights(data, outputs, first, K, FORMAT, BLOCK_K), tl.trans(activations))
        acc += part * tl.load(scales + tl.min(outputs) // GROUP * (K // GROUP) + first // GROUP)
    elif GRID != 0:
        weights = grid_tile(data, scales, zeros, outputs, first, N, K, GROUP, GRID, BLOCK_N, BLOCK_K)
        acc = dot(weights.to(activations.dtype), tl.trans(activations), acc)
    else:
        scale, zero = _load_scales_zeros(scales, zeros, outputs, first, N, K, GROUP, FORMAT)
        stored = _load_weights(data, outputs, first, K, FORMAT, BLOCK_K)
        if FORMAT == "dense":
            acc = _centred_tile_gemm(stored, zero, activations, acc, FORMAT, PTX)
        else:
            part = _centred_tile_gemm(stored, zero, activations, tl.zeros_like(acc), FORMAT, PTX)
            acc += part * scale.to(tl.float32)[:, None]
    return acc


@triton.jit
def _expert_tile(
    inputs: Pointer, input_scales: Pointer, results: Pointer, exists: Value, weight: Value, expert: Value,
    data: Pointer, scales: Pointer, zeros: Pointer, up_data: Pointer, up_scales: Pointer, up_zeros: Pointer,
    COUNT: tl.constexpr, N: tl.constexpr, K: tl.constexpr, BLOCK_K: tl.constexpr,
    GROUP: tl.constexpr, FORMAT: tl.constexpr, GRID: tl.constexpr,
    UP_GROUP: tl.constexpr, UP_FORMAT: tl.constexpr, UP_GRID: tl.constexpr,
    SWIGLU: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SUBNORMAL: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    """Compute BLOCK_N of one expert's N outputs. `inputs` and `results` point to the start of each entry's row.

    `input_scales` points to each row's scale, which only FP8 inputs have.
    """
    if tl.program_id(0) * BLOCK_N < N:  # The launch is sized for the wider of the routed and the shared expert.
        columns = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
        outputs = expert * N + (columns if N % BLOCK_N == 0 else tl.minimum(columns, N - 1))
        acc = tl.zeros((BLOCK_N, BLOCK_K // 8 if BLOCK_M == 1 else BLOCK_M), tl.float32)
        up = tl.zeros_like(acc)
        for first in range(0, K, BLOCK_K):
            depth = first + tl.arange(0, BLOCK_K)[None, :]
            inside = exists[:, None] if K % BLOCK_K == 0 else exists[:, None] & (depth < K)
            x = tl.load(inputs[:, None] + depth, mask=inside, other=0.0)
            acc = _add_tile(
                acc, x, data, scales, zeros, outputs, first,
                COUNT * N, K, GROUP, FORMAT, GRID, BLOCK_N, BLOCK_K, SUBNORMAL, PTX,
            )  # fmt: skip
            if SWIGLU:
                up = _add_tile(
                    up, x, up_data, up_scales, up_zeros, outputs, first,
                    COUNT * N, K, UP_GROUP, UP_FORMAT, UP_GRID, BLOCK_N, BLOCK_K, SUBNORMAL, PTX,
                )  # fmt: skip
        if BLOCK_M == 1:
            acc, up = tl.sum(acc, 1, keep_dims=True), tl.sum(up, 1, keep_dims=True)
        if inputs.dtype.element_ty == tl.float8e4nv:
            input_scale = tl.load(input_scales)[None, :]
            acc, up = acc * input_scale, up * input_scale
        acc = silu(acc) * up if SWIGLU else acc * weight[None, :]
        tl.store(results[None, :] + columns[:, None], acc, mask=exists[None, :] & (columns[:, None] < N))


@triton.jit(do_not_specialize=["rows"])
def expert_gemm_kernel(
    x: Pointer, x_scales: Pointer, out: Pointer,
    ids: Pointer, weights: Pointer, entries: Pointer, counts: Pointer, rows: Value,
    data: Pointer, scales: Pointer, zeros: Pointer, up_data: Pointer, up_scales: Pointer, up_zeros: Pointer,
    shared_data: Pointer, shared_scales: Pointer, shared_zeros: Pointer,
    shared_up_data: Pointer, shared_up_scales: Pointer, shared_up_zeros: Pointer,
    N: tl.constexpr, K: tl.constexpr, BLOCK_K: tl.constexpr,
    GROUP: tl.constexpr, FORMAT: tl.constexpr, GRID: tl.constexpr,
    UP_GROUP: tl.constexpr, UP_FORMAT: tl.constexpr, UP_GRID: tl.constexpr,
    SHARED_N: tl.constexpr, SHARED_K: tl.constexpr, SHARED_BLOCK_K: tl.constexpr,
    SHARED_GROUP: tl.constexpr, SHARED_FORMAT: tl.constexpr, SHARED_GRID: tl.constexpr,
    SHARED_UP_GROUP: tl.constexpr, SHARED_UP_FORMAT: tl.constexpr, SHARED_UP_GRID: tl.constexpr,
    EXPERTS: tl.constexpr, BLOCK_EXPERTS: tl.constexpr, PER_ROW: tl.constexpr,
    X_PITCH: tl.constexpr, OUT_PITCH: tl.constexpr, SWIGLU: tl.constexpr, GROUPED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SUBNORMAL: tl.constexpr, PTX: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply the entries by their experts' matrices.

    With SWIGLU, x [rows, hidden] becomes out [entries, width]. Otherwise that result becomes weighted partials.
    """
    pdl_begin(PDL)
    if GROUPED:
        expert, entry, exists = _grouped_tile(entries, counts, rows, tl.program_id(1), EXPERTS, BLOCK_EXPERTS, BLOCK_M)
    else:
        expert = tl.load(ids + tl.program_id(1))
        entry = tl.program_id(1) + tl.zeros((BLOCK_M,), tl.int32)
        exists = tl.arange(0, BLOCK_M) == 0
    weight = tl.load(weights + entry)
    row = entry // PER_ROW
    if SWIGLU:
        input_row, result_row = row, entry
    else:
        input_row, result_row = entry, entry % PER_ROW * rows + row
    inputs, results = x + input_row.to(tl.int64) * X_PITCH, out + result_row.to(tl.int64) * OUT_PITCH
    if expert == EXPERTS:
        _expert_tile(
            inputs, x_scales + input_row, results, exists, weight, 0,
            shared_data, shared_scales, shared_zeros, shared_up_data, shared_up_scales, shared_up_zeros,
            1, SHARED_N, SHARED_K, SHARED_BLOCK_K, SHARED_GROUP, SHARED_FORMAT, SHARED_GRID,
            SHARED_UP_GROUP, SHARED_UP_FORMAT, SHARED_UP_GRID, SWIGLU, BLOCK_M, BLOCK_N, SUBNORMAL, PTX,
        )  # fmt: skip
    elif (expert != _NO_EXPERT) & (expert < EXPERTS):
        _expert_tile(
            inputs, x_scales + input_row, results, exists, weight, expert,
            data, scales, zeros, up_data, up_scales, up_zeros,
            EXPERTS, N, K, BLOCK_K, GROUP, FORMAT, GRID, UP_GROUP, UP_FORMAT, UP_GRID,
            SWIGLU, BLOCK_M, BLOCK_N, SUBNORMAL, PTX,
        )  # fmt: skip
