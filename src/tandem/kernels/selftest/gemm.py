"""Tests a GEMM, and each of its fused forms, on the model's real weights."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from tandem.kernels.gemm import FUSED_HEAD, Gemm, reference_gemm
from tandem.kernels.matrix import Matrix
from tandem.kernels.reference.elementwise import fused_add_rms_norm, gated_norm, sum_splits, swiglu
from tandem.kernels.selftest.compare import relative_error

_NORMED_ROWS = 67
"""The norms' references work in float32, and the pools have taken most of the card by now."""
_EPS = 1e-6


class GemmTest:
    """Compares a GEMM with the reference on one of the model's matrices, at several row counts."""

    def __init__(self, matrix: Matrix, dtype: torch.dtype, batches: tuple[int, ...]) -> None:
        self._matrix = matrix
        self._dtype = dtype
        self._batches = batches

    def error(self, gemm: Gemm) -> float:
        return max(self._errors(gemm))

    def activations(self, rows: int, width: int) -> Tensor:
        generator = torch.Generator(self._matrix.data.device).manual_seed(1)
        return torch.randn((rows, width), generator=generator, device=generator.device).to(self._dtype)

    @cached_property
    def _expected(self) -> tuple[Tensor, Tensor]:
        """Gate | up rows, and the GEMM of what SwiGLU makes of them."""
        reference = reference_gemm(self._matrix)
        gate_up = self.activations(max(self._batches), 2 * self._matrix.inputs)[None]
        return gate_up, sum_splits(reference.run(swiglu(gate_up, self._dtype)))

    def _errors(self, gemm: Gemm) -> Iterator[float]:
        gate_up, right = self._expected
        x = swiglu(gate_up, self._dtype)
        for count in self._batches:
            yield relative_error([sum_splits(gemm.run(x[:count]))], [right[:count]])
            if gemm.after_swiglu:
                yield relative_error([sum_splits(gemm.after_swiglu(gate_up[:, :count]))], [right[:count]])
            if gemm.into_swiglu:
                yield relative_error([gemm.into_swiglu(x[:count])], [swiglu(right[None, :count], right.dtype)])
        if gemm.side_by_side:
            count = min(self._batches)
            twice = sum_splits(gemm.side_by_side([self._matrix] * 2, x[:count]))
            yield relative_error(list(twice.chunk(2, dim=1)), [right[:count]] * 2)
        yield from self._normed_errors(gemm, x[:_NORMED_ROWS].float())

    def _normed_errors(self, gemm: Gemm, x: Tensor) -> Iterator[float]:
        """Against the norm's reference followed by the plain GEMM."""
        partial, scale = self.activations(*x.shape)[None], self.activations(1, x.shape[1])[0].float()
        if gemm.after_norm:
            updated = x.clone()
            normed = fused_add_rms_norm(updated, partial, scale, _EPS, self._dtype)
            for normed_out in (None, torch.zeros_like(normed)):
                residual = x.clone()
                found = sum_splits(gemm.after_norm(residual, partial, scale, _EPS, normed_out))
                yield relative_error([found, residual], [sum_splits(gemm.run(normed)), updated])
                if normed_out is not None:
                    yield relative_error([normed_out], [normed])
        if gemm.after_gated_norm:
            arguments = (x.unflatten(1, (-1, FUSED_HEAD)), partial, scale[:FUSED_HEAD], _EPS)
            right = sum_splits(gemm.run(gated_norm(*arguments, self._dtype)))
            yield relative_error([sum_splits(gemm.after_gated_norm(*arguments))], [right])
