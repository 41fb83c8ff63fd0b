"""The start-up proof of a product covers every form that the layers may call."""

from dataclasses import replace

import pytest
import torch

from tandem.kernels.matrix import Matrix
from tandem.kernels.product_trial import ProductTrial
from tandem.kernels.reference.elementwise import add_norm
from tests.support.products import FUSED_FORMS, fused_product

MATRIX = Matrix("dense", torch.randn(64, 256, generator=torch.Generator().manual_seed(0)) / 16)
RIGHT = fused_product(MATRIX, torch.float32, into_swiglu=True)


def error_of(product):
    return ProductTrial(MATRIX, torch.float32, (1, 70)).error(product)


def test_a_right_product_passes():
    assert error_of(RIGHT) < 1e-5


@pytest.mark.parametrize("form", ["run", "into_swiglu", *FUSED_FORMS])
def test_any_one_wrong_form_fails(form):
    wrong = replace(RIGHT, **{form: lambda *arguments: getattr(RIGHT, form)(*arguments) * 1.1})
    assert error_of(wrong) > 0.09


def test_a_fused_norm_that_leaves_the_residual_behind_fails():
    def forgetful(residual, *arguments):
        return RIGHT.run(add_norm(residual.clone(), *arguments, torch.float32))

    assert error_of(replace(RIGHT, from_norm=forgetful)) > 0.1
