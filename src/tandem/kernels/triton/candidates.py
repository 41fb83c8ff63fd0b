"""The Triton kernels as candidates. Importing this needs Triton; nothing else in the package does."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tandem.kernels.matrix import Matrix
from tandem.kernels.products import Product, ProductCandidate, unpack_and_multiply
from tandem.kernels.triton import attention, chunked_delta, elementwise, product, recurrent_delta, rotary, sampling
from tandem.kernels.triton.tuning import Tuning

FP8_PRODUCT_INPUTS = 512
"""The library takes scales four blocks at a time."""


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
    }
    return {name: partial(kernel, tuning) for name, kernel in kernels.items()}


def products(tuning: Tuning, fp8_activations: bool) -> list[ProductCandidate]:
    candidates = [
        ProductCandidate("triton", partial(_bind_skinny, tuning), long=False),
        ProductCandidate("triton unpack + torch", partial(_bind_unpacking, tuning), short=False),
    ]
    if fp8_activations:
        candidates.append(ProductCandidate("fp8 activations", partial(_bind_fp8, tuning), short=False, tolerance=0.04))
    return candidates


def _bind_skinny(tuning: Tuning, matrix: Matrix, dtype: torch.dtype) -> Product | None:
    if not product.supports(matrix):
        return None
    run = partial(product.product, tuning, matrix)
    into_swiglu = partial(run, swiglu=True) if product.fuses_swiglu(tuning, matrix) else None
    return Product(run, into_swiglu, alongside=partial(run, alongside=True))


def _bind_unpacking(tuning: Tuning, matrix: Matrix, dtype: torch.dtype) -> Product | None:
    if matrix.format == "dense" or not product.supports(matrix):
        return None
    return Product(partial(unpack_and_multiply, partial(product.unpack, tuning, matrix), matrix))


def _bind_fp8(tuning: Tuning, matrix: Matrix, dtype: torch.dtype) -> Product | None:
    """The library's FP8 product, with a scale for each row and 128 inputs, as the official checkpoint intends."""
    if matrix.format != "fp8_block" or matrix.scales is None or dtype == torch.float32:
        return None
    if matrix.inputs % FP8_PRODUCT_INPUTS:
        return None
    scales = matrix.scales.T

    def run(x: Tensor, through_swiglu: bool = False) -> Tensor:
        rounded, row_scales = elementwise.to_fp8(tuning, x, through_swiglu)
        return torch._scaled_mm(rounded, matrix.data.T, row_scales, scales, out_dtype=dtype)[None, : x.shape[0]]

    def from_swiglu(gate_up: Tensor) -> Tensor:
        return run(gate_up[0] if gate_up.shape[0] == 1 else gate_up.sum(0), through_swiglu=True)

    return Product(run, from_swiglu=from_swiglu)
