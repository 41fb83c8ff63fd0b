"""Runs the experts of a mixture-of-experts block. `reference/moe.py` defines the operation.

An *entry* is one row's use of one expert, numbered as in the flattened `Routing`. The experts take two launches of one
GEMM kernel: gate and up with SwiGLU, and then down. The shared expert is part of the same launches. Each entry's result
is a split of the partials, which the next norm adds in order. So there are no atomics, and the host never waits.

The GEMM finds its work in one of two ways. *Indexed*, a program takes one entry, and reads the expert that the entry
names. Nothing is sorted, and a row's result does not depend on the other rows. *Grouped*, a program takes a tile of one
expert's entries, so that a prefill reads each expert only a few times. An indexed program can also do without the
matrix unit, as a matrix-vector product (GEMV).

Each of a layer's six matrices may have its own format, as in GGUF files. The dense GEMMs' functions unpack them.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.checkpoint.quant_format import GRIDS
from tandem.kernels.matrix import Matrix
from tandem.kernels.moe import NO_EXPERT, Experts, Routing
from tandem.kernels.triton import gemm
from tandem.kernels.triton.common import Pointer, Value, dot, pdl_begin, silu
from tandem.kernels.triton.gemm import _centred_tile_gemm, _load_scales_zeros, _load_weights, _tensors
from tandem.kernels.triton.gemm_grid import grid_constant, grid_tile
from tandem.kernels.triton.moe.gemv import word_products
from tandem.kernels.triton.tuning import Tile, Tuning

_NO_EXPERT = tl.constexpr(NO_EXPERT)
_ROWS_AT_ONCE = 256
_FEW_ROWS = 256
"""Up to this many rows, most experts get only a few entries. A narrow tile of entries then wastes less arithmetic."""
_GEMV_TILE = Tile(4, 256, warps=1)
"""One warp takes four outputs, and each of its 32 threads takes eight inputs."""


class _Groups(NamedTuple):
    """The entries of each expert, in the order of their rows. The shared expert comes last."""

    entries: Tensor
    """int32 [experts + 1, rows]."""
    counts: Tensor
    """int32 [experts + 1]: how many of each expert's `entries` are filled."""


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
    inputs: Pointer, results: Pointer, exists: Value, weight: Value, expert: Value,
    data: Pointer, scales: Pointer, zeros: Pointer, up_data: Pointer, up_scales: Pointer, up_zeros: Pointer,
    COUNT: tl.constexpr, N: tl.constexpr, K: tl.constexpr, BLOCK_K: tl.constexpr,
    GROUP: tl.constexpr, FORMAT: tl.constexpr, GRID: tl.constexpr,
    UP_GROUP: tl.constexpr, UP_FORMAT: tl.constexpr, UP_GRID: tl.constexpr,
    SWIGLU: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SUBNORMAL: tl.constexpr, PTX: tl.constexpr,
) -> None:  # fmt: skip
    """Compute BLOCK_N of one expert's N outputs. `inputs` and `results` point to the start of each entry's row."""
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
        acc = silu(acc) * up if SWIGLU else acc * weight[None, :]
        tl.store(results[None, :] + columns[:, None], acc, mask=exists[None, :] & (columns[:, None] < N))


@triton.jit(do_not_specialize=["rows"])
def expert_gemm_kernel(
    x: Pointer, out: Pointer, ids: Pointer, weights: Pointer, entries: Pointer, counts: Pointer, rows: Value,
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
        inputs, results = x + row.to(tl.int64) * X_PITCH, out + entry.to(tl.int64) * OUT_PITCH
    else:
        inputs = x + entry.to(tl.int64) * X_PITCH
        results = out + (entry % PER_ROW * rows + row).to(tl.int64) * OUT_PITCH
    if expert == EXPERTS:
        _expert_tile(
            inputs, results, exists, weight, 0,
            shared_data, shared_scales, shared_zeros, shared_up_data, shared_up_scales, shared_up_zeros,
            1, SHARED_N, SHARED_K, SHARED_BLOCK_K, SHARED_GROUP, SHARED_FORMAT, SHARED_GRID,
            SHARED_UP_GROUP, SHARED_UP_FORMAT, SHARED_UP_GRID, SWIGLU, BLOCK_M, BLOCK_N, SUBNORMAL, PTX,
        )  # fmt: skip
    elif (expert != _NO_EXPERT) & (expert < EXPERTS):
        _expert_tile(
            inputs, results, exists, weight, expert, data, scales, zeros, up_data, up_scales, up_zeros,
            EXPERTS, N, K, BLOCK_K, GROUP, FORMAT, GRID, UP_GROUP, UP_FORMAT, UP_GRID,
            SWIGLU, BLOCK_M, BLOCK_N, SUBNORMAL, PTX,
        )  # fmt: skip


def supports(experts: Experts) -> bool:
    """Return whether the GEMM can read these experts. It reads every matrix that one of the dense GEMMs reads."""
    return all(matrix.format in GRIDS or gemm.supports(matrix) for matrix in experts.matrices)


def indexed(tuning: Tuning, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts) -> Tensor:
    """Run the experts with programs for each entry. Returns float32 partials [experts per token + 1, rows, hidden]."""
    return _run(tuning, x, Routing(ids, weights), experts, *_tile(tuning, x, experts, is_grouped=False))


def gemv(tuning: Tuning, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts) -> Tensor:
    """Run the experts as one matrix-vector product for each entry. Returns the same partials as `indexed`."""
    return _run(tuning, x, Routing(ids, weights), experts, _GEMV_TILE, block_m=1)


def grouped(tuning: Tuning, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts) -> Tensor:
    """Run the experts on tiles of their entries. The partials have the type of `x`, because they are large."""
    (rows, per_row), count = ids.shape, experts.routed.count + 1
    groups = _Groups(ids.new_empty((count, rows)), ids.new_empty(count))
    group_entries_kernel[(count,)](
        ids, *groups, rows, per_row, triton.next_power_of_2(per_row), _ROWS_AT_ONCE, **tuning.launch(4)
    )
    return _run(tuning, x, Routing(ids, weights), experts, *_tile(tuning, x, experts, is_grouped=True), groups)


def _run(
    tuning: Tuning,
    x: Tensor,
    routing: Routing,
    experts: Experts,
    tile: Tile,
    block_m: int,
    groups: _Groups | None = None,
) -> Tensor:
    """Launch gate and up, and then down. A program takes `block_m` entries; with one entry, the program is a GEMV."""
    is_gemv = block_m == 1
    (rows, per_row), routed, shared = routing.ids.shape, experts.routed, experts.shared
    activated = x.new_empty((rows * per_row, max(routed.width, shared.width)))
    out = x.new_empty((per_row, rows, routed.hidden), dtype=x.dtype if groups else torch.float32)
    # Each expert's last tile may be partly empty, so this many tiles are always enough.
    tiles = rows * per_row // block_m + routed.count + 1 if groups else rows * per_row

    def launch(source: Tensor, target: Tensor, matrices: tuple[Matrix, ...], swiglu: bool) -> None:
        """Run one GEMM.

        `matrices` are the routed experts' pair and the shared expert's pair. Only SwiGLU reads all four.
        """
        # Intel's compiler unrolls the short loop of a GEMV's down, which would then spill out of the usual registers.
        needs_large_registers = not (is_gemv and swiglu)
        expert_gemm_kernel[(triton.cdiv(target.shape[-1], tile.rows), tiles)](
            source, target, *routing, *(groups or (routing.ids, routing.ids)), rows,
            *(tensor for matrix in matrices for tensor in _tensors(matrix)),
            *_constants(matrices[:2], routed.count, tile, is_gemv), *_constants(matrices[2:], 1, tile, is_gemv),
            routed.count, triton.next_power_of_2(routed.count + 1), per_row, source.shape[-1], target.shape[-1],
            swiglu, groups is not None, block_m, tile.rows, tuning.raw_nibbles, tuning.ptx,
            **tuning.launch(tile.warps, tile.stages, matrix=needs_large_registers),
        )  # fmt: skip

    launch(x, activated, (routed.gate, routed.up, shared.gate, shared.up), swiglu=True)
    launch(activated, out, (routed.down, routed.down, shared.down, shared.down), swiglu=False)
    return out


def _constants(pair: tuple[Matrix, ...], count: int, tile: Tile, is_gemv: bool) -> list[int | str]:
    """Return the kernel's arguments from N to UP_GRID, for two matrices of `count` experts that one loop reads."""
    block_k = tile.columns
    encodings: list[int | str] = []
    for matrix in pair:
        encodings += [matrix.group, matrix.format, grid_constant(matrix.format)]
        if matrix.format == "dense":
            continue
        if is_gemv or matrix.format in GRIDS:  # These tiles may hold several groups, but must end inside the row.
            block_k = math.gcd(block_k, matrix.inputs)
        else:  # The whole tile is scaled at once, so the tile must lie inside one group.
            block_k = math.gcd(block_k, matrix.group)
    return [pair[0].outputs // count, pair[0].inputs, block_k, *encodings]


def _tile(tuning: Tuning, x: Tensor, experts: Experts, is_grouped: bool) -> tuple[Tile, int]:
    """Return the weight tile, and how many entries a tile has. NVIDIA's sizes were timed on an H200, Intel's never.

    An indexed program has one entry, so it takes the matrix unit's narrowest tile.
    """
    narrowest = tuning.gemm_rows[0]
    if tuning.packed_gemm is None:
        if not is_grouped:
            return tuning.gemm, narrowest
        # A grid's tile is built in float32. With the usual number of warps, Intel's compiler spills registers.
        has_grid = any(matrix.format in GRIDS for matrix in experts.matrices)
        warps = 2 * tuning.gemm.warps if has_grid else tuning.gemm.warps
        return replace(tuning.gemm, warps=warps), tuning.gemm_rows[-1]
    # Gate and up are fetched together. The short tiles keep both within the shared memory of every NVIDIA card.
    columns = 128 // x.dtype.itemsize
    if is_grouped:
        return replace(tuning.gemm, columns=columns), 16 if len(x) <= _FEW_ROWS else 64
    return replace(tuning.packed_gemm, columns=2 * columns, stages=4), narrowest
