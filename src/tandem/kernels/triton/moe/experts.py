"""Runs the experts of a mixture-of-experts block. `reference/moe.py` defines the operation.

The experts take two launches of the GEMM in `expert_gemm.py`: gate and up with SwiGLU, and then down. The shared expert
is part of the same launches. Each entry's result is a split of the partials, which the next norm adds in order. So
there are no atomics, and the host never waits.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from tandem.checkpoint.quant_format import BLOCK, GRIDS
from tandem.kernels.matrix import Matrix
from tandem.kernels.moe import Experts, Routing
from tandem.kernels.triton import gemm
from tandem.kernels.triton.gemm import _tensors
from tandem.kernels.triton.gemm_grid import grid_constant
from tandem.kernels.triton.moe.expert_gemm import expert_gemm_kernel, fp8_rows_kernel, group_entries_kernel
from tandem.kernels.triton.tuning import Tile, Tuning

_ROWS_AT_ONCE = 256
_FEW_ROWS = 256
"""Up to this many rows, most experts get only a few entries. A narrow tile of entries then wastes less arithmetic."""
_ROUNDED_AT_ONCE = 4096
"""About how many values one program rounds to FP8."""


class _Groups(NamedTuple):
    """The entries of each expert, in the order of their rows. The shared expert comes last."""

    entries: Tensor
    """int32 [experts + 1, rows]."""
    counts: Tensor
    """int32 [experts + 1]: how many of each expert's `entries` are filled."""


class _Input(NamedTuple):
    """The activations that one launch multiplies."""

    values: Tensor
    """[rows, width]."""
    scales: Tensor
    """float32 [rows]. The kernel reads these only if the values are FP8."""


class _Tiling(NamedTuple):
    """How the two launches divide their work among programs."""

    gate_up: Tile
    down: Tile
    entries: int
    """How many entries a program takes. With one entry, the program is a GEMV."""


def supports(experts: Experts) -> bool:
    """Return whether the GEMM can read these experts. It reads the dense GEMMs' formats, but not interleaved."""
    return all(
        not matrix.is_interleaved and (matrix.format in GRIDS or gemm.supports(matrix)) for matrix in experts.matrices
    )


def suits_gemv(tuning: Tuning, experts: Experts) -> bool:
    """Return whether the GEMV can read these experts, and may be their fastest kernel on this card."""
    gate = experts.routed.gate
    return supports(experts) and 8 * gate.data.nbytes <= tuning.expert_gemv_bits * gate.outputs * gate.inputs


def supports_fp8(experts: Experts) -> bool:
    """Return whether `grouped_fp8` can run these experts. Their widths must agree, since it rounds whole rows."""
    is_fp8 = all(matrix.format == "fp8_block" for matrix in experts.matrices)
    return is_fp8 and experts.routed.width == experts.shared.width


def indexed(tuning: Tuning, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts) -> Tensor:
    """Run the experts with programs for each entry. Returns float32 partials [experts per token + 1, rows, hidden]."""
    return _run(tuning, x, Routing(ids, weights), experts, _tiling(tuning, x, experts, is_grouped=False))


def gemv(tuning: Tuning, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts) -> Tensor:
    """Run the experts as one matrix-vector product for each entry. Returns the same partials as `indexed`."""
    return _run(tuning, x, Routing(ids, weights), experts, _Tiling(*tuning.expert_gemv, entries=1))


def grouped(tuning: Tuning, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts) -> Tensor:
    """Run the experts on tiles of their entries. The partials have the type of `x`, because they are large."""
    tiling = _tiling(tuning, x, experts, is_grouped=True)
    return _run(tuning, x, Routing(ids, weights), experts, tiling, _group(tuning, ids, experts))


def grouped_fp8(tuning: Tuning, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts) -> Tensor:
    """Do the same as `grouped`, with each GEMM's input rounded to FP8. The weights then need no unpacking."""
    tile = replace(tuning.gemm, columns=BLOCK)
    tiling = _Tiling(tile, tile, entries=64)
    return _run(tuning, x, Routing(ids, weights), experts, tiling, _group(tuning, ids, experts), fp8_inputs=True)


def _group(tuning: Tuning, ids: Tensor, experts: Experts) -> _Groups:
    (rows, per_row), count = ids.shape, experts.routed.count + 1
    groups = _Groups(ids.new_empty((count, rows)), ids.new_empty(count))
    group_entries_kernel[(count,)](
        ids, *groups, rows, per_row, triton.next_power_of_2(per_row), _ROWS_AT_ONCE, **tuning.launch(4)
    )
    return groups


def _round_to_fp8(tuning: Tuning, x: Tensor) -> _Input:
    (rows, width), block_width = x.shape, triton.next_power_of_2(x.shape[1])
    block_rows = triton.cdiv(_ROUNDED_AT_ONCE, block_width)
    out, scales = torch.empty_like(x, dtype=torch.float8_e4m3fn), x.new_empty(rows, dtype=torch.float32)
    fp8_rows_kernel[(triton.cdiv(rows, block_rows),)](
        x, out, scales, rows, width, block_rows, block_width, **tuning.launch(4)
    )
    return _Input(out, scales)


def _run(
    tuning: Tuning,
    x: Tensor,
    routing: Routing,
    experts: Experts,
    tiling: _Tiling,
    groups: _Groups | None = None,
    fp8_inputs: bool = False,
) -> Tensor:
    """Launch gate and up, and then down."""
    is_gemv = tiling.entries == 1
    (rows, per_row), routed, shared = routing.ids.shape, experts.routed, experts.shared
    # Each expert's last tile may be partly empty, so this many tiles are always enough.
    tiles = rows * per_row // tiling.entries + routed.count + 1 if groups else rows * per_row

    def encode(values: Tensor) -> _Input:
        return _round_to_fp8(tuning, values) if fp8_inputs else _Input(values, scales=values)

    def launch(source: _Input, target: Tensor, matrices: tuple[Matrix, ...], tile: Tile, swiglu: bool) -> Tensor:
        """Run one GEMM, and return `target`.

        `matrices` are the routed experts' pair and the shared expert's pair. Only SwiGLU reads all four.
        """
        # Intel's compiler unrolls the short loop of a GEMV's down, which would then spill out of the usual registers.
        needs_large_registers = not (is_gemv and swiglu)
        expert_gemm_kernel[(triton.cdiv(target.shape[-1], tile.rows), tiles)](
            *source, target, *routing, *(groups or (routing.ids, routing.ids)), rows,
            *(tensor for matrix in matrices for tensor in _tensors(matrix)),
            *_constants(matrices[:2], routed.count, tile, is_gemv), *_constants(matrices[2:], 1, tile, is_gemv),
            routed.count, triton.next_power_of_2(routed.count + 1), per_row, source.values.shape[1], target.shape[-1],
            swiglu, groups is not None, tiling.entries, tile.rows, tuning.raw_nibbles, tuning.ptx,
            **tuning.launch(tile.warps, tile.stages, matrix=needs_large_registers),
        )  # fmt: skip
        return target

    gate_up, down = (routed.gate, routed.up, shared.gate, shared.up), (routed.down,) * 2 + (shared.down,) * 2
    # Activations that have been rounded are freed before the partials are allocated, as the memory plan expects.
    widest = max(routed.width, shared.width)
    activated = encode(launch(encode(x), x.new_empty((rows * per_row, widest)), gate_up, tiling.gate_up, swiglu=True))
    partials = x.new_empty((per_row, rows, routed.hidden), dtype=x.dtype if groups else torch.float32)
    return launch(activated, partials, down, tiling.down, swiglu=False)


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


def _tiling(tuning: Tuning, x: Tensor, experts: Experts, is_grouped: bool) -> _Tiling:
    """Return the tiles for the matrix unit. NVIDIA's sizes were timed on an H200, and Intel's never.

    An indexed program has one entry, so it takes the matrix unit's narrowest tile.
    """
    # Gate and up are fetched together. The short tiles keep both within the shared memory of every NVIDIA card.
    columns = 128 // x.dtype.itemsize
    if tuning.packed_gemm and is_grouped:
        tile, entries = replace(tuning.gemm, columns=columns), 16 if len(x) <= _FEW_ROWS else 64
    elif tuning.packed_gemm:
        tile, entries = replace(tuning.packed_gemm, columns=2 * columns, stages=4), tuning.gemm_rows[0]
    elif is_grouped:
        # A grid's tile is built in float32. With the usual number of warps, Intel's compiler spills registers.
        has_grid = any(matrix.format in GRIDS for matrix in experts.matrices)
        warps = 2 * tuning.gemm.warps if has_grid else tuning.gemm.warps
        tile, entries = replace(tuning.gemm, warps=warps), tuning.gemm_rows[-1]
    else:
        tile, entries = tuning.gemm, tuning.gemm_rows[0]
    return _Tiling(tile, tile, entries)
