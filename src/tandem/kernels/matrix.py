"""A weight matrix as it lies on the device. Each format has one layout, which all of its products share."""

from dataclasses import dataclass
from functools import cache
from typing import Literal

import torch
from torch import Tensor

Format = Literal["dense", "fp8_block", "fp8_row", "int8", "int4"]
FP8_BLOCK = 128
FP8_MAX = 448.0


@dataclass(frozen=True, eq=False)
class Matrix:
    """N outputs by K inputs, with G inputs to a group. Every tensor is contiguous.

    format     data                                scales                     zeros
    dense      [N, K] in the activations' type
    fp8_block  [N, K] e4m3, both multiples of 128  float32 [N/128, K/128]
    fp8_row    [N, K] e4m3                         float32 [1, N]
    int8       [N, K] uint8                        float32 [K/G, N]           uint8 [K/G, N]
    int4       [N, K/2] uint8, low nibble first    16-bit float [K/G, N]      uint8 [K/G, N]

    The real weight is (stored - zero) * scale. G is a multiple of 32, or K itself.
    """

    format: Format
    data: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None

    @property
    def outputs(self) -> int:
        return self.data.shape[0]

    @property
    def inputs(self) -> int:
        return self.data.shape[1] * (2 if self.format == "int4" else 1)

    @property
    def group(self) -> int:
        """How many neighbouring inputs share a scale."""
        if self.format == "fp8_block":
            return FP8_BLOCK
        return self.inputs if self.scales is None else self.inputs // self.scales.shape[0]

    def dequantize(self, dtype: torch.dtype, rows: slice | Tensor = slice(None)) -> Tensor:
        """The real weights of `rows` (a slice, or a vector of row numbers): [rows, K]."""
        if self.scales is None:
            return self.data[rows].to(dtype)
        stored = self.data.view(torch.uint8)[rows]
        if self.format == "int4":
            stored = torch.stack((stored & 15, stored >> 4), dim=-1).flatten(1)
        elif self.format != "int8":
            stored = _fp8_values(stored)
        values = stored.float().unflatten(1, (-1, self.group))
        if self.zeros is not None:
            values -= self.zeros[:, rows].T[..., None]
        if self.format == "fp8_block":
            scales = self.scales[torch.arange(self.outputs, device=stored.device)[rows] // FP8_BLOCK]
        else:
            scales = self.scales[:, rows].T
        return values.mul_(scales[..., None]).flatten(1).to(dtype)


Weight = Matrix | tuple[Matrix, ...]
"""Projections of one input are stacked by rows into one Matrix, or stay a tuple where their formats differ."""


def _fp8_values(stored: Tensor) -> Tensor:
    """On the CPU torch converts FP8 one value at a time; looking up pairs of bytes is about nine times as fast."""
    if stored.device.type != "cpu" or stored.shape[1] % 2:
        return stored.view(torch.float8_e4m3fn)
    pairs = _fp8_pairs().index_select(0, stored.view(torch.uint16).flatten().int())
    return pairs.view(torch.float32).view(stored.shape)


@cache
def _fp8_pairs() -> Tensor:
    """For every two bytes, their two float32 values in one int64."""
    return torch.arange(2**16).to(torch.uint16).view(torch.float8_e4m3fn).float().view(torch.int64)
