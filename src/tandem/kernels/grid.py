"""Packs and unpacks the codes of the grid formats in plain PyTorch. `Grid` describes the layout."""

from functools import cache

import torch
from torch import Tensor

from tandem.checkpoint.quant_format import Grid


def pack_codes(grid: Grid, codes: Tensor) -> Tensor:
    """Pack uint8 codes [rows, inputs] into uint8 [rows, bytes]."""
    low = _join(codes & 15, 4)
    if grid.bits == 4:
        return low
    return torch.cat([low, _join(codes >> 4, grid.bits - 4)], dim=1)


def unpack_codes(grid: Grid, stored: Tensor) -> Tensor:
    """Unpack uint8 [rows, bytes] into uint8 codes [rows, inputs]."""
    low_bytes = stored.shape[1] * 4 // grid.bits
    codes = _split(stored[:, :low_bytes], 4)
    if grid.bits > 4:
        codes |= _split(stored[:, low_bytes:], grid.bits - 4) << 4
    return codes


def levels_of(grid: Grid, codes: Tensor) -> Tensor:
    """Return each code's level as float32."""
    if grid.table is None:
        return codes.float().sub_(grid.middle)
    return _levels(grid, codes.device).index_select(0, codes.flatten().int()).view(codes.shape)


def nearest_codes(grid: Grid, levels: Tensor) -> Tensor:
    """Return the uint8 code of the level that is nearest to each of these float32 numbers."""
    own = _levels(grid, levels.device)
    return torch.bucketize(levels, (own[:-1] + own[1:]) / 2, out_int32=True).to(torch.uint8)


@cache
def _levels(grid: Grid, device: torch.device) -> Tensor:
    """Return a grid's levels on a device. The tensor is kept, because a graph cannot capture a copy from the host."""
    return torch.tensor(grid.levels, dtype=torch.float32, device=device)


def _split(packed: Tensor, bits: int) -> Tensor:
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)
    return (packed[..., None] >> shifts & (1 << bits) - 1).flatten(1)


def _join(fields: Tensor, bits: int) -> Tensor:
    per_byte = 8 // bits
    packed = fields[:, ::per_byte].clone(memory_format=torch.contiguous_format)
    for index in range(1, per_byte):
        packed |= fields[:, index::per_byte] << index * bits
    return packed
