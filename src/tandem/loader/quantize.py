"""Quantises by rounding to nearest, and allocates the empty matrices that loading fills."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tandem.checkpoint.quant_format import BLOCK, GRIDS, QuantFormat, Quantization, quantized_format
from tandem.contracts.shard import Range
from tandem.device.tensors import dtype_name, zeroed
from tandem.kernels.grid import levels_of, nearest_codes, pack_codes
from tandem.kernels.matrix import FP8_MAX, Matrix, unpack

PIECE_ELEMENTS = 2**25
"""128 MiB in float32."""


@dataclass(frozen=True)
class RowBlock:
    """Some whole rows of a matrix, in the one form that every file format is read into."""

    quant: QuantFormat
    data: Tensor
    """Dense: floats [rows, K]. Otherwise uint8: [rows, K], or [rows, K/2] for int4, low nibble first."""
    scales: Tensor | None = None
    """[rows, groups]; an FP8 block's scale is repeated for each of its rows."""
    zeros: Tensor | None = None

    def take(self, rows: slice) -> "RowBlock":
        scales, zeros = (None if tensor is None else tensor[rows] for tensor in (self.scales, self.zeros))
        return replace(self, data=self.data[rows], scales=scales, zeros=zeros)

    def values(self, columns: Range) -> Tensor:
        """Return the real numbers in `columns`."""
        if self.scales is None:
            return self.data[:, slice(*columns)]
        groups = torch.arange(*columns, device=self.data.device) // self.quant.group
        values = unpack(self.quant.format, self.data)[:, slice(*columns)]
        if self.zeros is not None:
            values -= self.zeros[:, groups]
        return values.mul_(self.scales[:, groups])

    def copy_into(self, target: Matrix, row: int, columns: Range) -> None:
        """Writes `columns` to the rows of `target` from `row` on. Its format is this one's, cut."""
        rows = slice(row, row + len(self.data))
        if target.scales is None or self.scales is None:
            target.data[rows] = self.values(columns)
            return
        per_byte = self.quant.storage.values_per_byte
        target.data.view(torch.uint8)[rows] = self.data[:, columns.start // per_byte : columns.stop // per_byte]
        groups = torch.arange(*columns, target.group, device=self.data.device) // self.quant.group
        if target.format == "fp8_block":
            target.scales[rows.start // BLOCK : rows.stop // BLOCK] = self.scales[::BLOCK, groups]
        else:
            target.scales[:, rows] = self.scales[:, groups].T
        if target.zeros is not None and self.zeros is not None:
            target.zeros[:, rows] = self.zeros[:, groups].T


class GridRows(RowBlock):
    """Some whole rows of a matrix in a grid format. `data` has a byte for each code, so any columns can be cut out."""

    def values(self, columns: Range) -> Tensor:
        assert self.scales is not None
        groups = torch.arange(*columns, device=self.data.device) // self.quant.group
        values = levels_of(GRIDS[self.quant.format], self.data[:, slice(*columns)]).mul_(self.scales[:, groups])
        return values if self.zeros is None else values.add_(self.zeros[:, groups])

    def copy_into(self, target: Matrix, row: int, columns: Range) -> None:
        rows = slice(row, row + len(self.data))
        if target.scales is None:
            target.data[rows] = self.values(columns)
            return
        target.data[rows] = pack_codes(GRIDS[self.quant.format], self.data[:, slice(*columns)])
        groups = slice(columns.start // self.quant.group, columns.stop // self.quant.group)
        for whole, own in ((target.scales, self.scales), (target.zeros, self.zeros)):
            if whole is not None and own is not None:
                whole[:, rows] = own[:, groups].T


def piece_rows(inputs: int) -> int:
    """Return how many rows to handle at a time."""
    return max(PIECE_ELEMENTS // inputs // BLOCK, 1) * BLOCK


def zero_matrix(quant: QuantFormat, outputs: int, inputs: int, dtype: torch.dtype, device: torch.device) -> Matrix:
    """Allocate a matrix of zeros. `dtype` applies only to a dense matrix."""
    specs = quant.tensors(outputs, inputs, dtype_name(dtype))
    return Matrix(quant.format, *(zeroed(spec, device) for spec in specs))


def quantize(weight: Tensor, format: Quantization) -> Matrix:
    """Quantise `weight` [N, K] on its own device.

    fp8 has a scale for each 128 x 128 block, or for each row if blocks do not tile it. int8 has one for each row, and
    int4 for each 128 inputs (fewer if K demands it); both are asymmetric, and treat every row on its own.
    """
    outputs, inputs = weight.shape
    quant = quantized_format(format, outputs, inputs)
    matrix = zero_matrix(quant, outputs, inputs, weight.dtype, weight.device)
    step = piece_rows(inputs)
    for start in range(0, outputs, step):
        quantize_rows(weight[start : start + step], quant).copy_into(matrix, start, Range(0, inputs))
    return matrix


def quantize_rows(weight: Tensor, quant: QuantFormat) -> RowBlock:
    """Quantise some whole rows. For FP8 blocks, `weight` must hold whole blocks."""
    if quant.format == "dense":
        return RowBlock(quant, weight)
    values = weight.to(torch.float32, copy=True).unflatten(1, (-1, quant.group))
    low, high = values.amin(-1).clamp_(max=0), values.amax(-1).clamp_(min=0)
    if grid := GRIDS.get(quant.format):  # Only random weights are rounded to a grid. A file's codes are kept.
        offsets = ((high + low) / 2).half() if grid.has_offset else None
        if offsets is not None:
            values -= offsets[..., None]
        scales = (values.abs().amax(-1) / grid.levels[-1]).clamp_(min=2**-24).half()
        return GridRows(quant, nearest_codes(grid, values.div_(scales[..., None])).flatten(1), scales, offsets)
    if quant.quantization == "fp8":
        peak = torch.maximum(high, -low)
        if quant.format == "fp8_block":
            peak = peak.unflatten(0, (-1, BLOCK)).amax(1).repeat_interleave(BLOCK, 0)
        scales = (peak / FP8_MAX).clamp_(min=1e-30)
        stored = values.div_(scales[..., None]).clamp_(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
        return RowBlock(quant, stored.view(torch.uint8).flatten(1), scales)
    levels = quant.storage.max_code
    # Rounded before use, so that codes are nearest under the scale that is kept. 2^-24 is float16's least.
    scales = ((high - low) / levels).clamp_(min=2**-24).to(getattr(torch, quant.scale_type))
    zeros = (-low / scales).round_().clamp_(0, levels)
    codes = values.div_(scales[..., None]).round_().add_(zeros[..., None]).clamp_(0, levels).to(torch.uint8).flatten(1)
    if quant.storage.values_per_byte == 2:
        codes = codes[:, 0::2] | codes[:, 1::2] << 4
    return RowBlock(quant, codes, scales, zeros.to(torch.uint8))
