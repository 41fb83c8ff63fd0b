"""Holds a weight matrix on the device. All GEMMs for a format read the same tensors, so no GEMM needs a copy."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from tandem.checkpoint.quant_format import BLOCK, GRIDS, STORAGE, Format
from tandem.kernels.grid import unpack_levels

FP8_MAX = 448.0
INTERLEAVED_ROWS = 32
"""How many rows form one tile of an interleaved matrix."""
_RUN_INPUTS = 128
"""A tile's inputs are interleaved in runs of this many: four blocks of 32."""
_TILES_AT_ONCE = 64


@dataclass(frozen=True, eq=False)
class Matrix:
    """A dense or quantised weight matrix [outputs, inputs]. `QuantFormat` describes the layout of its tensors."""

    format: Format
    data: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    """An integer format's zero points, or a grid format's offsets: the weights that level zero stands for."""

    @property
    def is_interleaved(self) -> bool:
        """Return whether the tensors have the layout that `interleave` gives them."""
        return self.data.dim() == 3

    @property
    def outputs(self) -> int:
        return len(self.data) * (INTERLEAVED_ROWS if self.is_interleaved else 1)

    @property
    def inputs(self) -> int:
        if self.format in GRIDS:
            return self.data.shape[1] * self.data.itemsize * 8 // GRIDS[self.format].bits
        return self.data.shape[1] * (1 if self.format == "dense" else STORAGE[self.format].values_per_byte)

    @property
    def group(self) -> int:
        """Return how many neighbouring inputs share a scale."""
        if self.format == "fp8_block":
            return BLOCK
        return self.inputs if self.scales is None else self.inputs // self.scales.shape[-2]

    def interleave(self) -> "Matrix":
        """Rearrange a grid matrix in place, so that a GEMM reads a tile of rows as one run of memory.

        The codes become int32 [tiles, words of a row, rows of a tile], in which a tile's nibbles come before its high
        bits; `_planes` gives the order of the words. The scales and offsets become [tiles, groups, rows of a tile].
        Only the returned matrix describes this layout. A matrix in another format, or of an uneven size, is unchanged.
        """
        if self.format not in GRIDS or self.outputs % INTERLEAVED_ROWS or self.inputs % _RUN_INPUTS:
            return self
        words = self.data.view(torch.int32).unflatten(0, (-1, INTERLEAVED_ROWS))
        data = words.view(len(words), -1, INTERLEAVED_ROWS)
        for source, target in zip(words.split(_TILES_AT_ONCE), data.split(_TILES_AT_ONCE), strict=True):
            planes = zip(self._planes(target), source.clone().split(self._plane_words, 2), strict=True)
            for plane, own in planes:
                plane.copy_(own.reshape(plane.shape))

        def by_tile(by_group: Tensor) -> Tensor:
            source = by_group.unflatten(1, (-1, INTERLEAVED_ROWS)).transpose(0, 1)
            return by_group.view(source.shape).copy_(source.clone())

        return Matrix(self.format, data, *(by_tile(part) for part in (self.scales, self.zeros) if part is not None))

    def dequantize(self, dtype: torch.dtype, rows: slice | Tensor = slice(None)) -> Tensor:
        """Return the weights of `rows` as floats [rows, inputs]. `rows` is a slice, or a vector of row numbers."""
        if self.scales is None:
            return self.data[rows].to(dtype)
        if self.is_interleaved:
            return self._plain_rows(rows).dequantize(dtype)
        values = unpack(self.format, self.data.view(torch.uint8)[rows]).unflatten(1, (-1, self.group))
        if self.format in GRIDS:
            values *= self.scales[:, rows].T[..., None]
            if self.zeros is not None:
                values += self.zeros[:, rows].T[..., None]
            return values.flatten(1).to(dtype)
        if self.zeros is not None:
            values -= self.zeros[:, rows].T[..., None]
        if self.format == "fp8_block":
            scales = self.scales[torch.arange(self.outputs, device=values.device)[rows] // BLOCK]
        else:
            scales = self.scales[:, rows].T
        return values.mul_(scales[..., None]).flatten(1).to(dtype)

    def _plain_rows(self, rows: slice | Tensor) -> "Matrix":
        """Copy these rows of an interleaved matrix into a matrix that is not interleaved."""
        numbers = torch.arange(self.outputs, device=self.data.device)[rows] if isinstance(rows, slice) else rows
        tiles, places = numbers // INTERLEAVED_ROWS, numbers % INTERLEAVED_ROWS
        by_group = (part[tiles, :, places].T for part in (self.scales, self.zeros) if part is not None)
        words = torch.cat([plane[tiles, places // 4, places % 4].flatten(1) for plane in self._planes(self.data)], 1)
        return Matrix(self.format, words.view(torch.uint8), *by_group)

    @property
    def _plane_words(self) -> list[int]:
        """Return how many words of a row hold nibbles, and how many hold high bits if the grid has any."""
        return [self.inputs // 32 * bits for bits in (4, GRIDS[self.format].bits - 4) if bits]

    def _planes(self, tiles: Tensor) -> list[Tensor]:
        """View the nibbles and the high bits as [tile, row // 4, row % 4, run, block of the run, word of the block].

        In memory, the order is [tile, run, word, row // 4, block, row % 4]. A thread of NVIDIA's GEMM reads one word of
        four rows, and with this order the neighbouring threads read neighbouring bytes.
        """
        shape = (len(tiles), self.inputs // _RUN_INPUTS, -1, INTERLEAVED_ROWS // 4, 4, 4)
        planes = (plane.view(shape) for plane in tiles.split(self._plane_words, 1))
        return [plane.permute(0, 3, 5, 1, 4, 2) for plane in planes]


Weight = Matrix | tuple[Matrix, ...]
"""Projections of the same input, stacked by rows into one Matrix. They stay a tuple if their formats differ."""


def unpack(format: Format, stored: Tensor) -> Tensor:
    """Decode uint8 [rows, bytes] to float32 [rows, inputs]. Zero points and scales are not applied."""
    if grid := GRIDS.get(format):
        return unpack_levels(grid, stored)
    storage = STORAGE[format]
    if storage.values_per_byte == 2:
        stored = torch.stack((stored & 15, stored >> 4), dim=-1).flatten(1)
    if storage.max_code:  # The format stores integers.
        return stored.float()
    return _fp8_values(stored).float()


def _fp8_values(stored: Tensor) -> Tensor:
    """Read bytes as FP8 values.

    On the CPU, torch converts FP8 one value at a time. Looking up pairs of bytes in a table is about nine times as
    fast.
    """
    if stored.device.type != "cpu" or stored.shape[1] % 2:
        return stored.view(torch.float8_e4m3fn)
    pairs = _fp8_pairs().index_select(0, stored.view(torch.uint16).flatten().int())
    return pairs.view(torch.float32).view(stored.shape)


@cache
def _fp8_pairs() -> Tensor:
    """Return a table with one int64 for each pair of bytes, which holds the two FP8 values as float32."""
    return torch.arange(2**16).to(torch.uint16).view(torch.float8_e4m3fn).float().view(torch.int64)
