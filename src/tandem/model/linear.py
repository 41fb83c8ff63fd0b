"""A weight bound to the products that serve it."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from tandem.kernels.gemm import Product
from tandem.kernels.matrix import Matrix, Weight
from tandem.kernels.reference.elementwise import total

SHORT_ROWS = 128
"""Up to here a prefill is bound by reading the weights too, so it takes the decode product."""


@dataclass(frozen=True)
class Linear:
    short: Product
    long: Product

    def product(self, rows: int, decoding: bool) -> Product:
        return self.short if decoding or rows <= SHORT_ROWS else self.long

    def __call__(self, x: Tensor, decoding: bool) -> Tensor:
        """Partial [splits, rows, outputs]."""
        return self.product(x.shape[0], decoding).run(x)


class Binder(Protocol):
    def __call__(self, matrix: Matrix, replicated: bool = False, decode_only: bool = False) -> Linear: ...


def bind_weight(weight: Weight, bind: Binder) -> Linear:
    if isinstance(weight, Matrix):
        return bind(weight)
    parts = [bind(matrix) for matrix in weight]
    return Linear(_side_by_side([part.short for part in parts]), _side_by_side([part.long for part in parts]))


def _side_by_side(products: list[Product]) -> Product:
    return Product(lambda x: torch.cat([total(product.run(x)) for product in products], dim=1)[None])
