import pytest
import torch

from tandem.kernels import fbgemm
from tandem.kernels.matrix import Matrix

pytestmark = pytest.mark.skipif(not fbgemm.gemms(0), reason="this PyTorch has no FBGEMM")


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [1e-6, 0.02, 3000])
def test_sixteen_bit_weights_keep_float32_accuracy(stored, size):
    weights, x = (torch.randn(520, 512) * size).to(stored).float(), torch.randn(3, 512)
    found = fbgemm.gemms(0)[0].bind(Matrix("dense", weights), torch.float32).run(x)[0]
    right = x.double() @ weights.double().T
    assert (found - right).norm() / right.norm() < 1e-6


def test_weights_that_would_be_rounded_are_declined():
    assert fbgemm.gemms(0)[0].bind(Matrix("dense", torch.randn(520, 512)), torch.float32) is None
