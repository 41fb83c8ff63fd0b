import pytest
import torch

from tandem.kernels.matrix import Matrix


@pytest.mark.parametrize("inputs", [256, 255])
def test_every_fp8_code_unpacks_to_its_value_in_either_byte_of_a_pair(inputs):
    codes = torch.stack([torch.arange(256).roll(shift)[:inputs] for shift in range(3)]).byte().view(torch.float8_e4m3fn)
    matrix = Matrix("fp8_row", codes, torch.tensor([[1.0, 2.0, 4.0]]))
    right = codes.float() * matrix.scales.T
    for rows in (slice(None), slice(1, 3), torch.tensor([2, 0])):
        torch.testing.assert_close(matrix.dequantize(torch.float32, rows), right[rows], rtol=0, atol=0, equal_nan=True)
