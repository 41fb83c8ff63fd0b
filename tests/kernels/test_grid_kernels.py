"""The Triton kernels for the grid formats against the reference, in Triton's interpreter."""

from dataclasses import replace

import pytest
import torch

from tandem.checkpoint.quant_format import GRIDS, QuantFormat
from tandem.kernels.gemm import concatenated
from tandem.kernels.grid import pack_codes
from tandem.kernels.matrix import Matrix
from tandem.kernels.selftest.compare import tolerance
from tandem.kernels.selftest.gemm import GemmTest

pytest.importorskip("triton", reason="Triton is not installed")

from tandem.kernels.triton import backend, gemm_grid, gemm_grid_half
from tandem.kernels.triton.tuning import Tuning, for_intel, for_nvidia

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")

NVIDIA = Tuning(num_sms=1)
HALF = replace(for_nvidia(num_sms=1, generation=8, shared_bytes=10**5), ptx=False)
INTEL = replace(for_intel(num_sms=1), large_registers=None)


def random_matrix(form, group, outputs, inputs):
    """Return a matrix as the loader gives it: interleaved if its outputs fill whole tiles."""
    return plain_matrix(form, group, outputs, inputs).interleave()


def plain_matrix(form, group, outputs, inputs):
    grid, generator = GRIDS[form], torch.Generator().manual_seed(0)
    codes = torch.randint(len(grid.levels), (outputs, inputs), generator=generator, dtype=torch.uint8)
    specs = QuantFormat(form, group, "float16").tensors(outputs, inputs, "float16")[1:]
    by_group = [(torch.randn(spec.shape, generator=generator) / 99).half() for spec in specs]
    return Matrix(form, pack_codes(grid, codes), *by_group)


@pytest.mark.parametrize(("outputs", "inputs"), [(32, 128), (96, 384), (32 * 65, 128)])
@pytest.mark.parametrize(("form", "group"), [("q4", 32), ("q5_offset", 32), ("q6", 16)])
def test_interleaving_keeps_a_matrixs_weights_and_its_memory(form, group, outputs, inputs):
    plain, same = (plain_matrix(form, group, outputs, inputs) for _ in range(2))
    matrix = same.interleave()
    assert matrix.is_interleaved and (matrix.outputs, matrix.inputs, matrix.group) == (outputs, inputs, group)
    assert (matrix.data.data_ptr(), matrix.scales.data_ptr()) == (same.data.data_ptr(), same.scales.data_ptr())
    for rows in (slice(None), slice(5, 31), torch.tensor([outputs - 1, 0, 7, 7]), torch.tensor([9])):
        assert torch.equal(matrix.dequantize(torch.float32, rows), plain.dequantize(torch.float32, rows))


@pytest.mark.parametrize("outputs", [40, 64], ids=["plain", "interleaved"])
@pytest.mark.parametrize("group", [16, 32])
@pytest.mark.parametrize("form", GRIDS)
def test_the_dequantiser_gives_the_references_weights_exactly(form, group, outputs):
    matrix, rows = random_matrix(form, group, outputs, 256), slice(3, 38)
    found = gemm_grid.dequantize(NVIDIA, matrix, torch.float16, rows)
    assert torch.equal(found, matrix.dequantize(torch.float16, rows))


@pytest.mark.parametrize(
    ("form", "group", "shape", "tuning", "dtype"),
    [
        ("q4_offset", 32, (64, 96), NVIDIA, torch.float16),
        ("q4_offset", 32, (64, 512), HALF, torch.float16),
        ("q5_offset", 32, (96, 128), NVIDIA, torch.float32),
        ("q6", 16, (70, 256), INTEL, torch.float16),
        ("iq4", 32, (96, 128), INTEL.simplified(), torch.float16),
    ],
)
def test_every_candidate_passes_the_start_up_test(form, group, shape, tuning, dtype):
    matrix = random_matrix(form, group, *shape)
    gemms = [offer.bind(matrix, dtype) for offer in backend.gemms(tuning, fp8_activations=False)]
    assert [gemm.dequantizes for gemm in gemms] == [False, True]
    assert all(GemmTest(matrix, dtype, (3, 35)).error(gemm) < tolerance(dtype) for gemm in gemms)


@pytest.mark.parametrize("group", [16, 32])
@pytest.mark.parametrize("form", GRIDS)
def test_the_float16_kernel_multiplies_by_the_references_weights_exactly(form, group):
    matrix, x = random_matrix(form, group, 32, 256), torch.eye(256, dtype=torch.float16)[::5].contiguous()
    assert gemm_grid_half.supports(HALF.grid_half_gemm, matrix, x)
    assert torch.equal(gemm_grid.gemm(HALF, [matrix], x).sum(0), matrix.dequantize(torch.float16).T[::5].float())


@pytest.mark.parametrize("tuning", [HALF, INTEL], ids=["NVIDIA", "Intel"])
@pytest.mark.parametrize("rows", [3, 13])
def test_matrices_of_different_types_write_side_by_side_into_one_result(tuning, rows):
    """Five steps of inputs do not divide evenly among NVIDIA's two splits."""
    matrices = [random_matrix("q6", 16, 32, 1280), random_matrix("iq4", 32, 64, 1280)]
    x = torch.randn(rows, 1280).half()
    right = x.float() @ torch.cat([matrix.dequantize(torch.float16) for matrix in matrices]).float().T
    decode, prefill = (
        concatenated(matrices, [offer.bind(matrix, x.dtype) for matrix in matrices]).run(x)
        for offer in backend.gemms(tuning, fp8_activations=False)
    )
    assert len(decode) > 1 and prefill.dtype == x.dtype  # Joining the results afterwards would give one float32 split.
    torch.testing.assert_close(decode.sum(0), right, atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(prefill[0].float(), right, atol=1e-2, rtol=2e-3)


def test_matrices_whose_gemms_differ_are_joined_afterwards():
    matrices = [random_matrix("q5", 32, 32, 256), Matrix("dense", torch.randn(16, 256).half())]
    x, offer = torch.randn(3, 256).half(), backend.gemms(HALF, fp8_activations=False)[0]
    found = concatenated(matrices, [offer.bind(matrix, x.dtype) for matrix in matrices]).run(x)
    right = x.float() @ torch.cat([matrix.dequantize(torch.float16) for matrix in matrices]).float().T
    torch.testing.assert_close(found[0], right, atol=1e-3, rtol=1e-4)


def test_the_start_up_test_finds_a_gemm_that_writes_only_one_of_two_matrices():
    matrix = random_matrix("q4", 32, 32, 256)
    gemm = backend.gemms(HALF, fp8_activations=False)[0].bind(matrix, torch.float16)
    faulty = replace(gemm, side_by_side=lambda _, x: torch.nn.functional.pad(gemm.run(x), (0, 32)))
    test = GemmTest(matrix, torch.float16, (3,))
    assert test.error(gemm) < tolerance(torch.float16) < test.error(faulty)
