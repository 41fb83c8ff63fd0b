"""A weight bound to the products that serve it."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from tandem.kernels.gemm import Gemm
from tandem.kernels.matrix import Matrix, Weight
from tandem.kernels.reference.elementwise import sum_splits

SKINNY_ROWS = 128
"""Up to here a prefill is bound by reading the weights too, so it takes the decode product."""


@dataclass(frozen=True)
class Linear:
    is_decode: Gemm
    long: Gemm

    def gemm(self, rows: int, decoding: bool) -> Gemm:
        return self.is_decode if decoding or rows <= SKINNY_ROWS else self.long

    def __call__(self, x: Tensor, decoding: bool) -> Tensor:
        """Partial [splits, rows, outputs]."""
        return self.gemm(x.shape[0], decoding).run(x)


class Binder(Protocol):
    def __call__(self, matrix: Matrix, replicated: bool = False, decode_only: bool = False) -> Linear: ...


def bind_weight(weight: Weight, bind: Binder) -> Linear:
    if isinstance(weight, Matrix):
        return bind(weight)
    context = [bind(matrix) for matrix in weight]
    return Linear(_side_by_side([part.is_decode for part in context]), _side_by_side([part.long for part in context]))


def _side_by_side(gemms: list[Gemm]) -> Gemm:
    return Gemm(lambda x: torch.cat([sum_splits(gemm.run(x)) for gemm in gemms], dim=1)[None])
