"""Describes tensors without importing torch, so that the memory plan counts exactly what a rank allocates."""

import math
from typing import NamedTuple

GIB = 2**30
ITEM_BYTES = {"uint8": 1, "float8_e4m3fn": 1, "bfloat16": 2, "float16": 2, "float32": 4, "int32": 4, "int64": 8}


class TensorSpec(NamedTuple):
    """The shape and element type of a tensor."""

    shape: tuple[int, ...]
    dtype: str
    """The type's name in torch."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]
