"""Offers oneDNN's GEMMs for Intel cards. Each reads the matrix in place, and keeps only small tensors of its own."""

import importlib
from collections.abc import Callable

import torch
from torch import Tensor

from tandem.kernels.gemm import Gemm, GemmBackend
from tandem.kernels.matrix import Matrix

_HALF_TYPES = (torch.float16, torch.bfloat16)


def gemms() -> list[GemmBackend]:
    """Return the oneDNN candidates. The FP8 GEMM is offered only if vllm-xpu-kernels is installed."""
    binders = {"onednn int4": _bind_int4, "onednn int8": _bind_int8}
    if _load_fp8_operator():
        binders["onednn fp8"] = _bind_fp8
    return [GemmBackend(name, bind, varies_with_rows=True) for name, bind in binders.items()]


def _int4_gemm(x: Tensor, nibbles: Tensor, group: int, scales: Tensor, zeros: Tensor) -> Tensor:
    """Call PyTorch's INT4 GEMM.

    `nibbles` is int32 [N, K/8], with the lowest nibble first. `scales` and the int8 `zeros` are [K/group, N].
    """
    return torch.ops.aten._weight_int4pack_mm_with_scales_and_zeros(x, nibbles, group, scales, zeros)


def _bind_int4(matrix: Matrix, dtype: torch.dtype) -> Gemm | None:
    if matrix.format != "int4" or dtype not in _HALF_TYPES or matrix.group % 32:
        return None
    assert matrix.scales is not None and matrix.zeros is not None
    # These must be views, not copies, because the draft head replaces rows of its matrix while the server runs.
    operands = (matrix.data.view(torch.int32), matrix.group, matrix.scales, matrix.zeros.view(torch.int8))
    return Gemm(lambda x: _int4_gemm(x, *operands)[None])


def _bind_int8(matrix: Matrix, dtype: torch.dtype) -> Gemm | None:
    if (multiply := int8_gemm(matrix, dtype)) is None:
        return None
    nibble_weights = torch.tensor([1 / 16, 1], dtype=dtype, device=matrix.data.device)
    return Gemm(
        lambda x: multiply((x[:, :, None] * nibble_weights).flatten(1), x.unflatten(1, (-1, matrix.group)).mean(2))
    )


def int8_gemm(matrix: Matrix, dtype: torch.dtype) -> Callable[[Tensor, Tensor], Tensor] | None:
    """Return a function that multiplies by an INT8 matrix with the INT4 GEMM, or None if the matrix does not suit.

    PyTorch's own INT8 GEMM is many times slower than its INT4 GEMM. So the bytes [N, K] are read as nibbles [N, 2K]. A
    byte equals low + 16 * high. Each input x therefore becomes the pair (x / 16, x), and the scale is multiplied by 16.

    oneDNN subtracts the same zero point z4 from both nibbles, which subtracts 17 * z4 from the byte. That differs from
    the true zero point by at most 8. A second, small GEMM corrects the difference, using the mean of each group of
    inputs.

    The returned function takes the pairs [rows, 2K] and the means [rows, groups].
    """
    if matrix.format != "int8" or dtype not in _HALF_TYPES or matrix.group % 16:
        return None
    if matrix.group < min(128, matrix.inputs):
        return None  # The tensors below would no longer be small.
    assert matrix.scales is not None and matrix.zeros is not None
    group, zeros = matrix.group, matrix.zeros.float()
    nibble_zeros = (zeros / 17).round()
    scales = (matrix.scales * 16).to(dtype)
    operands = (matrix.data.view(torch.int32), 2 * group, scales, nibble_zeros.to(torch.int8))
    # The correction multiplies a group's mean, because the group's sum could overflow float16.
    remainder = ((17 * nibble_zeros - zeros) * matrix.scales * group).to(dtype)
    return lambda pairs, means: _int4_gemm(pairs, *operands).addmm_(means, remainder)[None]


def _bind_fp8(matrix: Matrix, dtype: torch.dtype) -> Gemm | None:
    if matrix.format not in ("fp8_block", "fp8_row") or dtype not in _HALF_TYPES:
        return None
    assert matrix.scales is not None
    if matrix.format == "fp8_row":
        scales = matrix.scales[0]
    elif matrix.scales.shape[1] > 1:
        scales = matrix.scales.T.clone(memory_format=torch.contiguous_format)
    else:  # The operator would read a single row of scales as one scale for each output.
        scales = matrix.scales[:, 0].repeat_interleave(matrix.group)
    weights = matrix.data.view(torch.float8_e4m3fn).T
    return Gemm(lambda x: torch.ops._xpu_C.fp8_gemm_w8a16(x, weights, scales, None)[None])


def _load_fp8_operator() -> bool:
    try:
        importlib.import_module("vllm_xpu_kernels._xpu_C")
    except Exception:  # The dynamic loader fails in several ways. The loader of Intel's attention reports the error.
        return False
    return hasattr(torch.ops._xpu_C, "fp8_gemm_w8a16")
