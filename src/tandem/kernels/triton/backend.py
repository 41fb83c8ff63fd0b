"""Offers the Triton kernels as candidates. Import this module only when they are wanted, because it needs Triton."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tandem.checkpoint.quant_format import GRIDS
from tandem.kernels import onednn
from tandem.kernels.gemm import Gemm, GemmBackend, RowClass, SideBySide, dequantize_and_matmul
from tandem.kernels.head import Rescore
from tandem.kernels.matrix import Matrix
from tandem.kernels.moe import MoeBackend
from tandem.kernels.triton import (
    attention,
    chunked_delta,
    dflash,
    elementwise,
    fp8_quant,
    gemm,
    gemm_grid,
    head,
    int8_inputs,
    recurrent_delta,
    rotary,
    sampling,
    steps,
)
from tandem.kernels.triton.moe import experts, routing
from tandem.kernels.triton.tuning import Tuning

FP8_GEMM_K_MULTIPLE = 512
"""PyTorch's FP8 GEMM reads scales four blocks at a time, so a matrix's inputs must be a multiple of this."""
_FP8_ARITHMETIC_ROWS = 64
"""Above this many rows, 16-bit arithmetic takes longer than reading the weights."""
_WIDEST_NORM = 8192
"""The widest row for a norm that is fused with a GEMM. One program must hold the whole row."""


def ops(tuning: Tuning) -> dict[str, Callable[..., Any]]:
    """Return the kernel for each operation, by its field name in `Ops`."""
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
        "route": routing.route,
        "sample": sampling.sample,
        "prepare_decode": steps.prepare_decode,
        "accept_drafts": steps.accept_drafts,
        "dynamic_conv": dflash.dynamic_conv,
        "top_k": dflash.top_k,
        "top_logprobs": dflash.top_logprobs,
        "select_drafts": dflash.select_drafts,
    }
    return {name: partial(kernel, tuning) for name, kernel in kernels.items()}


def gemms(tuning: Tuning, fp8_activations: bool) -> list[GemmBackend]:
    """Return the GEMM candidates. The fastest on NVIDIA's cards come first."""
    grids, unpacking = partial(gemm_grid.gemm, tuning), partial(dequantize_and_matmul, partial(_dequantize, tuning))
    candidates = [GemmBackend("triton", partial(_bind_skinny, tuning, grids), prefill=False)]
    if fp8_activations:
        candidates.append(GemmBackend("fp8 activations", partial(_bind_fp8, tuning), decode=False, tolerance=0.04))
    return [*candidates, GemmBackend("triton unpack + torch", partial(_bind_dequantizing, unpacking), decode=False)]


def moes(tuning: Tuning, fp8_activations: bool = False) -> list[MoeBackend]:
    """Return the candidates for the experts of a mixture-of-experts block.

    NVIDIA's cards take the first that serves. The grouped GEMM is first, since many rows choose each expert many times.
    """
    decodes: tuple[RowClass, ...] = ("decode", "batched decode")
    candidates = [
        MoeBackend("triton grouped", partial(experts.grouped, tuning), ("batched decode", "prefill"), experts.supports),
        MoeBackend("triton gemv", partial(experts.gemv, tuning), decodes, partial(experts.suits_gemv, tuning)),
        MoeBackend("triton indexed", partial(experts.indexed, tuning), decodes, experts.supports),
    ]
    if not fp8_activations:
        return candidates
    run = partial(experts.grouped_fp8, tuning)
    return [MoeBackend("fp8 activations", run, ("prefill",), experts.supports_fp8, tolerance=0.07), *candidates]


def rescore(tuning: Tuning) -> Rescore:
    return partial(head.rescore, tuning)


def onednn_int8(tuning: Tuning) -> GemmBackend:
    """Return oneDNN's INT8 GEMM as a candidate, with Triton kernels that write its input."""
    return GemmBackend("onednn int8 fused", partial(_bind_onednn_int8, tuning), varies_with_rows=True)


def _encoded_gemm(
    matrix: Matrix, multiply: Callable[..., Tensor], encoders: ModuleType, *leading_arguments: object
) -> Gemm:
    """Build a GEMM whose input has its own encoding, with the preceding norm or SwiGLU fused into the encoder.

    `encoders` is the module `fp8_quant` or `int8_inputs`. Each of its functions takes `leading_arguments` first, and
    returns the arguments of `multiply`.
    """

    def after(encode: Callable[..., tuple]) -> Callable[..., Tensor]:
        return lambda *arguments: multiply(*encode(*leading_arguments, *arguments))

    return Gemm(
        after(encoders.plain),
        after_swiglu=after(encoders.swiglu),
        after_norm=after(encoders.fused_add_rms_norm) if matrix.inputs <= _WIDEST_NORM else None,
        after_gated_norm=after(encoders.gated_norm) if hasattr(encoders, "gated_norm") else None,
    )


def _bind_onednn_int8(tuning: Tuning, matrix: Matrix, dtype: torch.dtype) -> Gemm | None:
    """Bind oneDNN's INT8 GEMM to a matrix that has one scale for each row, as OpenVINO's exports have."""
    if matrix.group != matrix.inputs:
        return None
    multiply = onednn.int8_gemm(matrix, dtype)
    if multiply is None:
        return None
    return _encoded_gemm(matrix, multiply, int8_inputs, tuning, dtype)


def _bind_skinny(tuning: Tuning, grids: Callable[..., Tensor], matrix: Matrix, dtype: torch.dtype) -> Gemm | None:
    if matrix.format in GRIDS:
        return Gemm(partial(grids, [matrix]), alongside=partial(grids, [matrix], alongside=True), side_by_side=grids)
    if not gemm.supports(matrix):
        return None
    run = partial(gemm.gemm, tuning, matrix)
    into_swiglu = partial(run, swiglu=True) if gemm.fuses_swiglu(tuning, matrix) else None
    return Gemm(run, into_swiglu, alongside=partial(run, alongside=True))


def _bind_dequantizing(unpacking: SideBySide, matrix: Matrix, dtype: torch.dtype) -> Gemm | None:
    if matrix.format == "dense" or not (matrix.format in GRIDS or gemm.supports(matrix)):
        return None
    return Gemm(partial(unpacking, [matrix]), side_by_side=unpacking, dequantizes=True)


def _dequantize(tuning: Tuning, matrix: Matrix, dtype: torch.dtype, rows: slice) -> Tensor:
    dequantize = gemm_grid.dequantize if matrix.format in GRIDS else gemm.dequantize
    return dequantize(tuning, matrix, dtype, rows)


def _bind_fp8(tuning: Tuning, matrix: Matrix, dtype: torch.dtype) -> Gemm | None:
    """Bind PyTorch's FP8 GEMM. Activations get a scale for each 128 inputs, as the official checkpoint intends."""
    if matrix.format != "fp8_block" or matrix.scales is None or dtype == torch.float32:
        return None
    if matrix.inputs % FP8_GEMM_K_MULTIPLE:
        return None
    scales = matrix.scales.T

    def multiply(rounded: Tensor, row_scales: Tensor, rows: int) -> Tensor:
        return torch._scaled_mm(rounded, matrix.data.T, row_scales, scales, out_dtype=dtype)[None, :rows]

    return replace(_encoded_gemm(matrix, multiply, fp8_quant, tuning), best_above_rows=_FP8_ARITHMETIC_ROWS)
