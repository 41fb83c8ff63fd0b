"""Packs and unpacks the codes of the grid formats in plain PyTorch. `Grid` describes the layout.

The tables of levels are kept on each device, because a graph cannot capture a copy from the host.
"""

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


def unpack_levels(grid: Grid, stored: Tensor) -> Tensor:
    """Unpack uint8 [rows, bytes] into float32 levels [rows, inputs]."""
    if grid.bits == 4:  # Looking up whole bytes needs half as many indices as looking up codes.
        return _level_pairs(grid, stored.device).index_select(0, stored.flatten().int()).view(len(stored), -1)
    low_bytes = stored.shape[1] * 4 // grid.bits
    codes = _split(stored[:, :low_bytes], 4)
    codes |= _split(stored[:, low_bytes:], grid.bits - 4) << 4
    return levels_of(grid, codes)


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
    return torch.tensor(grid.levels, dtype=torch.float32, device=device)


@cache
def _level_pairs(grid: Grid, device: torch.device) -> Tensor:
    """Return float32 [256, 2]: the levels of the two codes in each byte of a 4-bit grid."""
    levels = [*grid.levels, *[0] * (16 - len(grid.levels))]
    pairs = [(levels[byte & 15], levels[byte >> 4]) for byte in range(256)]
    return torch.tensor(pairs, dtype=torch.float32, device=device)


def _split(packed: Tensor, bits: int) -> Tensor:
    return torch.stack([packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], dim=-1).flatten(1)


def _join(fields: Tensor, bits: int) -> Tensor:
    per_byte = 8 // bits
    packed = fields[:, ::per_byte].clone(memory_format=torch.contiguous_format)
    for index in range(1, per_byte):
        packed |= fields[:, index::per_byte] << index * bits
    return packed
