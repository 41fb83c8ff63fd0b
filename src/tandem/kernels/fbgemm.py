"""Offers FBGEMM's GEMM to CPU ranks that compute in float32 on a 16-bit checkpoint. It reads half as many bytes.

FBGEMM multiplies float32 activations by float16 weights. After scaling by a power of two, bfloat16 and float16 weights
fit float16 without rounding. FBGEMM has its own layout, so this GEMM keeps a second, half-size copy of the weights.
"""

import math
from functools import lru_cache

import psutil
import torch

from tandem.kernels.gemm import Gemm, GemmBackend
from tandem.kernels.matrix import Matrix

_MIN_ELEMENTS = 2**18
_MIN_INPUTS = 512
"""For a smaller matrix, FBGEMM's overhead for each call is larger than the time that it saves."""


def gemms(planned_bytes: int) -> list[GemmBackend]:
    """Return the candidate only if memory is ample, because the memory plan does not count its copies."""
    if torch.backends.quantized.engine not in ("x86", "fbgemm") or 2 * planned_bytes >= psutil.virtual_memory().total:
        return []
    # A matrix is bound once for each row class, one after the other. The cache lets those share one copy.
    return [GemmBackend("fbgemm", lru_cache(maxsize=1)(_bind), prefill=False, copies_weights=True)]


def _bind(matrix: Matrix, dtype: torch.dtype) -> Gemm | None:
    if matrix.format != "dense" or dtype != torch.float32:
        return None
    if matrix.data.numel() < _MIN_ELEMENTS or matrix.inputs < _MIN_INPUTS:
        return None
    largest = float(matrix.data.abs().max())
    if not 0 < largest < math.inf:
        return None
    scale = 2.0 ** (math.frexp(largest)[1] - 15)
    scaled = matrix.data / scale
    # Only weights below 2^-32 of the largest may be rounded. That error is too small to show in a float32 sum.
    if (scaled.half() - scaled).abs_().max() > 2**-24:
        return None
    packed, dot = torch.ops.quantized.linear_prepack_fp16(scaled, None), torch.ops.quantized.linear_dynamic_fp16
    return Gemm(lambda x: dot(x, packed).mul_(scale)[None])
