"""oneDNN's GEMMs for Intel cards. Each reads a matrix's data where it lies, with only small tensors beside it."""

import importlib
from collections.abc import Callable

import torch
from torch import Tensor

from tandem.kernels.gemm import Gemm, GemmBackend
from tandem.kernels.matrix import Matrix

_HALF_TYPES = (torch.float16, torch.bfloat16)


def gemms() -> list[GemmBackend]:
    candidates = [GemmBackend("onednn int4", _bind_int4), GemmBackend("onednn int8", _bind_int8)]
    if _load_fp8_operator():
        candidates.append(GemmBackend("onednn fp8", _bind_fp8))
    return candidates


def _int4_gemm(x: Tensor, nibbles: Tensor, group: int, scales: Tensor, zeros: Tensor) -> Tensor:
    """`nibbles` is int32 [N, K/8], lowest first; `scales` and int8 `zeros` are [K/group, N]."""
    return torch.ops.aten._weight_int4pack_mm_with_scales_and_zeros(x, nibbles, group, scales, zeros)


def _bind_int4(matrix: Matrix, dtype: torch.dtype) -> Gemm | None:
    if matrix.format != "int4" or dtype not in _HALF_TYPES or matrix.group % 32:
        return None
    assert matrix.scales is not None and matrix.zeros is not None
    # Views only, so that rows which are replaced later (as the draft head's are) take effect.
    operands = (matrix.data.view(torch.int32), matrix.group, matrix.scales, matrix.zeros.view(torch.int8))
    return Gemm(lambda x: _int4_gemm(x, *operands)[None])


def _bind_int8(matrix: Matrix, dtype: torch.dtype) -> Gemm | None:
    if (multiply := int8_gemm(matrix, dtype)) is None:
        return None
    worth = torch.tensor([1 / 16, 1], dtype=dtype, device=matrix.data.device)
    return Gemm(lambda x: multiply((x[:, :, None] * worth).flatten(1), x.unflatten(1, (-1, matrix.group)).mean(2)))


def int8_gemm(matrix: Matrix, dtype: torch.dtype) -> Callable[[Tensor, Tensor], Tensor] | None:
    """PyTorch's own INT8 GEMM is many times slower than its INT4 one, so the bytes are read as INT4 [N, 2K].

    A byte is low + 16 * high, so each input x meets its two nibbles as (x / 16, x), under 16 times the scale. oneDNN
    takes one zero z4 from both nibbles, which is 17 * z4 from the byte. What is left of the true zero is at most 8,
    and goes with the sum of the group's inputs. The result takes those pairs [rows, 2K], and each group's mean.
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
    # It multiplies the group's mean, since the sum could overflow float16.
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
    else:  # The operator takes a single row of scales to be one for each output.
        scales = matrix.scales[:, 0].repeat_interleave(matrix.group)
    weights = matrix.data.view(torch.float8_e4m3fn).T
    return Gemm(lambda x: torch.ops._xpu_C.fp8_gemm_w8a16(x, weights, scales, None)[None])


def _load_fp8_operator() -> bool:
    try:
        importlib.import_module("vllm_xpu_kernels._xpu_C")
    except Exception:  # in the dynamic loader, in several ways; loading the package's attention reports it
        return False
    return hasattr(torch.ops._xpu_C, "fp8_gemm_w8a16")
