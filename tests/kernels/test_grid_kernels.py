"""The Triton kernels for the grid formats against the reference, in Triton's interpreter."""

from dataclasses import replace

import pytest
import torch

from tandem.checkpoint.quant_format import GRIDS, QuantFormat
from tandem.kernels.grid import pack_codes
from tandem.kernels.matrix import Matrix
from tandem.kernels.selftest.compare import tolerance
from tandem.kernels.selftest.gemm import GemmTest

pytest.importorskip("triton", reason="Triton is not installed")

from tandem.kernels.triton import backend, gemm_grid
from tandem.kernels.triton.tuning import Tuning, for_intel

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")

NVIDIA = Tuning(num_sms=1)
INTEL = replace(for_intel(num_sms=1), large_registers=None)


def random_matrix(form, group, outputs, inputs):
    grid, generator = GRIDS[form], torch.Generator().manual_seed(0)
    codes = torch.randint(len(grid.levels), (outputs, inputs), generator=generator, dtype=torch.uint8)
    specs = QuantFormat(form, group, "float16").tensors(outputs, inputs, "float16")[1:]
    by_group = [(torch.randn(spec.shape, generator=generator) / 99).half() for spec in specs]
    return Matrix(form, pack_codes(grid, codes), *by_group)


@pytest.mark.parametrize("group", [16, 32])
@pytest.mark.parametrize("form", GRIDS)
def test_the_dequantiser_gives_the_references_weights_exactly(form, group):
    matrix, rows = random_matrix(form, group, 40, 192), slice(3, 38)
    found = gemm_grid.dequantize(NVIDIA, matrix, torch.float16, rows)
    assert torch.equal(found, matrix.dequantize(torch.float16, rows))


@pytest.mark.parametrize(
    ("form", "group", "inputs", "tuning", "dtype"),
    [
        ("q4_offset", 32, 512, NVIDIA, torch.float16),
        ("q5_offset", 32, 96, NVIDIA, torch.float32),
        ("q6", 16, 256, INTEL, torch.float16),
        ("iq4", 32, 128, INTEL.simplified(), torch.float16),
    ],
)
def test_every_candidate_passes_the_start_up_test(form, group, inputs, tuning, dtype):
    matrix = random_matrix(form, group, 70, inputs)
    gemms = [offer.bind(matrix, dtype) for offer in backend.gemms(tuning, fp8_activations=False)]
    assert [gemm.dequantizes for gemm in gemms] == [False, True]
    assert all(GemmTest(matrix, dtype, (3, 35)).error(gemm) < tolerance(dtype) for gemm in gemms)
