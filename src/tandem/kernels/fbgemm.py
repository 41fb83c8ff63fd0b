"""Float32 arithmetic that reads half the bytes, for CPU ranks whose checkpoint has 16-bit weights.

FBGEMM multiplies float32 activations by float16 weights. Scaled by a power of two, 16-bit weights fit those without
rounding. Its layout is its own, so unlike a card's GEMMs this one keeps a second, half-size copy.
"""

import math
from functools import lru_cache

import psutil
import torch

from tandem.kernels.gemm import Gemm, GemmBackend
from tandem.kernels.matrix import Matrix

_LEAST_ELEMENTS = 2**18
_LEAST_INPUTS = 512
"""Smaller GEMMs cost more to call than to read."""


def gemms(planned_bytes: int) -> list[GemmBackend]:
    """The memory plan does not count the copies, so they are offered only where they are sure to fit."""
    if torch.backends.quantized.engine not in ("x86", "fbgemm") or 2 * planned_bytes >= psutil.virtual_memory().total:
        return []
    # A matrix is bound for each class of rows in turn, and needs only one copy.
    return [GemmBackend("fbgemm", lru_cache(maxsize=1)(_bind), prefill=False, copies_weights=True)]


def _bind(matrix: Matrix, dtype: torch.dtype) -> Gemm | None:
    if matrix.format != "dense" or dtype != torch.float32:
        return None
    if matrix.data.numel() < _LEAST_ELEMENTS or matrix.inputs < _LEAST_INPUTS:
        return None
    largest = float(matrix.data.abs().max())
    if not 0 < largest < math.inf:
        return None
    scale = 2.0 ** (math.frexp(largest)[1] - 15)
    scaled = matrix.data / scale
    # Only weights under 2^-32 of the largest may round, which a float32 sum cannot show.
    if (scaled.half() - scaled).abs_().max() > 2**-24:
        return None
    packed, dot = torch.ops.quantized.linear_prepack_fp16(scaled, None), torch.ops.quantized.linear_dynamic_fp16
    return Gemm(lambda x: dot(x, packed).mul_(scale)[None])
