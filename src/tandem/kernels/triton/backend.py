"""The Triton kernels as candidates. Importing this needs Triton; nothing else in the package does."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tandem.kernels import onednn
from tandem.kernels.gemm import Gemm, GemmBackend, dequantize_and_matmul
from tandem.kernels.matrix import Matrix
from tandem.kernels.triton import (
    attention,
    chunked_delta,
    dflash,
    elementwise,
    fp8_quant,
    gemm,
    int8_inputs,
    recurrent_delta,
    rotary,
    sampling,
    steps,
)
from tandem.kernels.triton.tuning import Tuning

FP8_GEMM_K_MULTIPLE = 512
"""The library takes scales four blocks at a time."""
_FP8_ARITHMETIC_ROWS = 64
"""Beyond this, 16-bit arithmetic takes longer than reading the weights."""
_WIDEST_NORM = 8192
"""A program holds a whole row."""


def ops(tuning: Tuning) -> dict[str, Callable[..., Any]]:
    """By the names of `Ops`."""
    kernels: dict[str, Callable[..., Any]] = {
        "sum_splits": elementwise.sum_splits,
        "fused_add_rms_norm": elementwise.fused_add_rms_norm,
        "swiglu": elementwise.swiglu,
        "gated_norm": elementwise.gated_norm,
        "rope_and_cache": rotary.rope_and_cache,
        "decode_attention": attention.decode_attention,
        "mtp_attention": attention.decode_attention,
        "window_attention": attention.decode_attention,
        "prefill_attention": attention.prefill_attention,
        "split_prefill_attention": attention.split_prefill_attention,
        "recurrent_delta": recurrent_delta.recurrent_delta,
        "chunked_delta": chunked_delta.chunked_delta,
        "sample": sampling.sample,
        "prepare_decode": steps.prepare_decode,
        "accept_drafts": steps.accept_drafts,
        "dynamic_conv": dflash.dynamic_conv,
        "top_k": dflash.top_k,
        "select_drafts": dflash.select_drafts,
    }
    return {name: partial(kernel, tuning) for name, kernel in kernels.items()}


def gemms(tuning: Tuning, fp8_activations: bool) -> list[GemmBackend]:
    """The quickest on NVIDIA's cards come first."""
    candidates = [GemmBackend("triton", partial(_bind_skinny, tuning), prefill=False)]
    if fp8_activations:
        candidates.append(GemmBackend("fp8 activations", partial(_bind_fp8, tuning), decode=False, tolerance=0.04))
    return [*candidates, GemmBackend("triton unpack + torch", partial(_bind_dequantizing, tuning), decode=False)]


def onednn_int8(tuning: Tuning) -> GemmBackend:
    return GemmBackend("onednn int8 fused", partial(_bind_onednn_int8, tuning))


def _bind_onednn_int8(tuning: Tuning, matrix: Matrix, dtype: torch.dtype) -> Gemm | None:
    """For one scale to a row, as in OpenVINO's exports."""
    multiply = onednn.int8_gemm(matrix, dtype) if matrix.group == matrix.inputs else None
    if multiply is None:
        return None

    def after(make: Callable[..., tuple[Tensor, Tensor]], *arguments: object) -> Tensor:
        return multiply(*make(tuning, dtype, *arguments))

    return Gemm(
        partial(after, int8_inputs.plain),
        after_swiglu=partial(after, int8_inputs.swiglu),
        after_norm=partial(after, int8_inputs.fused_add_rms_norm) if matrix.inputs <= _WIDEST_NORM else None,
    )


def _bind_skinny(tuning: Tuning, matrix: Matrix, dtype: torch.dtype) -> Gemm | None:
    if not gemm.supports(matrix):
        return None
    run = partial(gemm.gemm, tuning, matrix)
    into_swiglu = partial(run, swiglu=True) if gemm.fuses_swiglu(tuning, matrix) else None
    return Gemm(run, into_swiglu, alongside=partial(run, alongside=True))


def _bind_dequantizing(tuning: Tuning, matrix: Matrix, dtype: torch.dtype) -> Gemm | None:
    if matrix.format == "dense" or not gemm.supports(matrix):
        return None
    return Gemm(partial(dequantize_and_matmul, partial(gemm.dequantize, tuning, matrix), matrix), dequantizes=True)


def _bind_fp8(tuning: Tuning, matrix: Matrix, dtype: torch.dtype) -> Gemm | None:
    """The library's FP8 GEMM, with a scale for each row and 128 inputs, as the official checkpoint intends."""
    if matrix.format != "fp8_block" or matrix.scales is None or dtype == torch.float32:
        return None
    if matrix.inputs % FP8_GEMM_K_MULTIPLE:
        return None
    scales = matrix.scales.T

    def after(make: Callable[..., fp8_quant.Fp8Activations], *arguments: object) -> Tensor:
        rounded, row_scales, rows = make(tuning, *arguments)
        return torch._scaled_mm(rounded, matrix.data.T, row_scales, scales, out_dtype=dtype)[None, :rows]

    return Gemm(
        partial(after, fp8_quant.plain),
        after_swiglu=partial(after, fp8_quant.swiglu),
        after_norm=partial(after, fp8_quant.fused_add_rms_norm) if matrix.inputs <= _WIDEST_NORM else None,
        after_gated_norm=partial(after, fp8_quant.gated_norm),
        best_above_rows=_FP8_ARITHMETIC_ROWS,
    )
