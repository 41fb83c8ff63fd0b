"""The Triton kernels as candidates. Importing this needs Triton; nothing else in the package does."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tandem.kernels.gemm import Product, ProductCandidate, unpack_and_multiply
from tandem.kernels.matrix import Matrix
from tandem.kernels.triton import (
    attention,
    chunked_delta,
    elementwise,
    fp8_quant,
    gemm,
    recurrent_delta,
    rotary,
    sampling,
    steps,
)
from tandem.kernels.triton.tuning import Tuning

FP8_PRODUCT_INPUTS = 512
"""The library takes scales four blocks at a time."""
_WIDEST_NORM = 8192
"""A program holds a whole row."""


def operations(tuning: Tuning) -> dict[str, Callable[..., Any]]:
    """By the names of `Operations`."""
    kernels: dict[str, Callable[..., Any]] = {
        "total": elementwise.total,
        "add_norm": elementwise.add_norm,
        "swiglu": elementwise.swiglu,
        "gated_norm": elementwise.gated_norm,
        "rotate_and_store": rotary.rotate_and_store,
        "short_attention": attention.short_attention,
        "long_attention": attention.long_attention,
        "recurrent_delta": recurrent_delta.recurrent_delta,
        "chunked_delta": chunked_delta.chunked_delta,
        "sample": sampling.sample,
        "open_step": steps.open_step,
        "close_step": steps.close_step,
    }
    return {name: partial(kernel, tuning) for name, kernel in kernels.items()}


def products(tuning: Tuning, fp8_activations: bool) -> list[ProductCandidate]:
    """The quickest on NVIDIA's cards come first."""
    candidates = [ProductCandidate("triton", partial(_bind_skinny, tuning), long=False)]
    if fp8_activations:
        candidates.append(ProductCandidate("fp8 activations", partial(_bind_fp8, tuning), short=False, tolerance=0.04))
    return [*candidates, ProductCandidate("triton unpack + torch", partial(_bind_unpacking, tuning), short=False)]


def _bind_skinny(tuning: Tuning, matrix: Matrix, dtype: torch.dtype) -> Product | None:
    if not gemm.supports(matrix):
        return None
    run = partial(gemm.product, tuning, matrix)
    into_swiglu = partial(run, swiglu=True) if gemm.fuses_swiglu(tuning, matrix) else None
    return Product(run, into_swiglu, alongside=partial(run, alongside=True))


def _bind_unpacking(tuning: Tuning, matrix: Matrix, dtype: torch.dtype) -> Product | None:
    if matrix.format == "dense" or not gemm.supports(matrix):
        return None
    return Product(partial(unpack_and_multiply, partial(gemm.unpack, tuning, matrix), matrix))


def _bind_fp8(tuning: Tuning, matrix: Matrix, dtype: torch.dtype) -> Product | None:
    """The library's FP8 product, with a scale for each row and 128 inputs, as the official checkpoint intends."""
    if matrix.format != "fp8_block" or matrix.scales is None or dtype == torch.float32:
        return None
    if matrix.inputs % FP8_PRODUCT_INPUTS:
        return None
    scales = matrix.scales.T

    def after(make: Callable[..., fp8_quant.Rounded], *arguments: object) -> Tensor:
        rounded, row_scales, rows = make(tuning, *arguments)
        return torch._scaled_mm(rounded, matrix.data.T, row_scales, scales, out_dtype=dtype)[None, :rows]

    return Product(
        partial(after, fp8_quant.plain),
        from_swiglu=partial(after, fp8_quant.swiglu),
        from_norm=partial(after, fp8_quant.add_norm) if matrix.inputs <= _WIDEST_NORM else None,
        from_gated_norm=partial(after, fp8_quant.gated_norm),
    )
