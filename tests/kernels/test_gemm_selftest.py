"""The start-up proof of a GEMM covers every form that the layers may call."""

from dataclasses import replace

import pytest
import torch

from tandem.kernels.matrix import Matrix
from tandem.kernels.reference.elementwise import swiglu
from tandem.kernels.selftest.gemm import GemmTest
from tests.support.gemms import FUSED_FORMS, fused_gemm

MATRIX = Matrix("dense", torch.randn(64, 256, generator=torch.Generator().manual_seed(0)) / 16)
PLAIN = fused_gemm(MATRIX, torch.float32, set())
RIGHT = replace(PLAIN, into_swiglu=lambda x: swiglu(PLAIN.run(x), torch.float32))


def error_of(gemm):
    return GemmTest(MATRIX, torch.float32, (1, 70)).error(gemm)


def test_a_right_product_passes():
    assert error_of(RIGHT) < 1e-5


@pytest.mark.parametrize("form", ["run", "into_swiglu", *sorted(FUSED_FORMS)])
def test_any_one_wrong_form_fails(form):
    wrong = replace(RIGHT, **{form: lambda *arguments: getattr(RIGHT, form)(*arguments) * 1.1})
    assert error_of(wrong) > 0.09


@pytest.mark.parametrize("forgotten", ["residual", "kept"])
def test_a_fused_norm_that_leaves_one_of_its_outputs_unwritten_fails(forgotten):
    def forgetful(residual, update, scale, eps, kept):
        residual, kept = (residual.clone(), kept) if forgotten == "residual" else (residual, None)
        return RIGHT.after_norm(residual, update, scale, eps, kept)

    assert error_of(replace(RIGHT, after_norm=forgetful)) > 0.1
