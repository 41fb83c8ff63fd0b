"""The oneDNN GEMMs, on stand-ins that have the real operators' schemas and make the checks that their sources make.

The stand-ins unpack by themselves, so they also hold each layout to a second reading.
"""

import sys
import types

import numpy as np
import pytest
import torch

from tandem.kernels.matrix import Matrix
from tandem.kernels.onednn import gemms
from tandem.kernels.selftest.compare import relative_error, tolerance
from tandem.kernels.selftest.gemm import GemmTest
from tandem.loader.quantize import quantize

FP8_SCHEMA = "fp8_gemm_w8a16(Tensor A, Tensor B, Tensor? B_scale_, Tensor? bias_) -> Tensor"
"""As vllm-xpu-kernels 0.1.14 and 0.1.16 register it."""
HALF_TYPES = [torch.float16, torch.bfloat16]


def onednn_int4(x, words, group, scales, zeros):
    outputs, inputs = len(words), x.shape[1]
    assert x.dim() == 2 and x.dtype in HALF_TYPES
    assert (words.dtype, words.shape[1] * 8, zeros.dtype) == (torch.int32, inputs, torch.int8)
    assert group % 32 == 0 and scales.shape == zeros.shape == (inputs // group, outputs)
    assert all(tensor.is_contiguous() for tensor in (x, words, scales, zeros))
    nibbles = (words.numpy().view(np.uint32)[:, :, None] >> np.arange(0, 32, 4, dtype=np.uint32)) & 15
    values = torch.from_numpy(nibbles.reshape(outputs, inputs).astype(np.float32))
    weights = (values - zeros.T.repeat_interleave(group, 1)) * scales.float().T.repeat_interleave(group, 1)
    return (x.float() @ weights.to(x.dtype).float().T).to(x.dtype)  # oneDNN widens weights to the activations' type.


def onednn_fp8(x, weights, scales, bias):
    inputs, outputs = weights.shape
    assert x.dtype in HALF_TYPES and x.is_contiguous() and bias is None
    assert weights.dtype == torch.float8_e4m3fn and weights.stride() == (1, inputs) and scales.is_contiguous()
    if scales.dim() == 2 and len(scales) > 1:
        block = inputs // len(scales)
        scales = torch.kron(scales, torch.ones(block, block))
    else:
        assert scales.numel() == outputs
    return (x.float() @ (weights.float() * scales)).to(x.dtype)


@pytest.fixture(autouse=True)
def operators(monkeypatch):
    with (
        torch.library._scoped_library("aten", "IMPL") as aten,
        torch.library._scoped_library("_xpu_C", "DEF") as vendor,
    ):
        aten.impl("_weight_int4pack_mm_with_scales_and_zeros", onednn_int4, "CPU")
        vendor.define(FP8_SCHEMA)
        vendor.impl("fp8_gemm_w8a16", onednn_fp8, "CPU")
        monkeypatch.setitem(sys.modules, "vllm_xpu_kernels._xpu_C", types.ModuleType("_xpu_C"))
        yield


def bound(matrix, dtype):
    return [gemm for candidate in gemms() if (gemm := candidate.bind(matrix, dtype))]


def random_matrix(form, outputs, inputs, group):
    """With its real weights, worked out here from the numbers that were packed."""
    generator = torch.Generator().manual_seed(0)

    def integers(bound, *shape):
        return torch.randint(bound, shape, generator=generator, dtype=torch.int32)

    if form.startswith("fp8"):
        data = (torch.randn(outputs, inputs, generator=generator) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
        shape = (outputs // 128, inputs // 128) if form == "fp8_block" else (1, outputs)
        scales = (1 + integers(9, *shape)) * 1e-4
        spread = torch.kron(scales, torch.ones(128, 128)) if form == "fp8_block" else scales.T
        return Matrix(form, data, scales), data.double() * spread
    levels = 16 if form == "int4" else 256
    values, zeros = integers(levels, outputs, inputs), integers(levels, inputs // group, outputs)
    scales = ((integers(200, *zeros.shape) - 99.5) * (4e-3 / levels)).half()  # AutoRound's scales can be negative.
    real = (values - zeros.T.repeat_interleave(group, 1)) * scales.double().T.repeat_interleave(group, 1)
    data = values[:, 0::2] + 16 * values[:, 1::2] if form == "int4" else values
    return Matrix(form, data.byte(), scales if form == "int4" else scales.float(), zeros.byte()), real


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize(
    ("form", "outputs", "inputs", "group"),
    [
        ("int4", 40, 256, 128),
        ("int4", 40, 96, 32),
        ("int4", 40, 160, 160),
        ("int8", 600, 384, 128),
        ("int8", 600, 80, 80),
        ("fp8_block", 256, 384, 128),
        ("fp8_block", 256, 128, 128),
        ("fp8_block", 128, 256, 128),
        ("fp8_row", 40, 80, 80),
    ],
)
def test_each_packed_format_has_one_right_product(form, outputs, inputs, group, dtype):
    matrix, real = random_matrix(form, outputs, inputs, group)
    (gemm,) = bound(matrix, dtype)
    for rows in (1, 5):
        # Not centred on 0, or a mistake in the zero points would nearly cancel.
        x = (torch.randn(rows, inputs, generator=torch.Generator().manual_seed(rows)) + 1).to(dtype)
        out = gemm.run(x)
        assert out.is_contiguous()
        assert relative_error([out], [(x.double() @ real.T)[None]]) < tolerance(dtype) / 4


@pytest.mark.parametrize("scheme", ["fp8", "int8", "int4"])
def test_weights_quantised_while_loading_are_read_rightly(scheme):
    weight, x = torch.randn(256, 256, generator=torch.Generator().manual_seed(0)), torch.eye(256).half()
    (gemm,) = bound(quantize(weight, scheme), torch.float16)
    assert relative_error([gemm.run(x)[0]], [weight.T]) < {"fp8": 0.04, "int8": 0.01, "int4": 0.12}[scheme]


def test_int8_takes_activations_near_the_top_of_float16():
    matrix, real = random_matrix("int8", 16, 512, 512)
    x = torch.full((1, 512), 60_000.0).half()
    matrix.scales.mul_(0.005)
    (gemm,) = bound(matrix, torch.float16)
    assert relative_error([gemm.run(x)[0]], [x.double() @ real.T * 0.005]) < 0.02


@pytest.mark.parametrize("form", ["int4", "int8", "fp8_block", "fp8_row"])
def test_no_product_keeps_a_copy_of_the_weights(form):
    matrix, _ = random_matrix(form, 128, 256, 128)
    (gemm,) = bound(matrix, torch.float16)
    before = gemm.run(x := torch.ones(1, 256).half())
    matrix.data.view(torch.uint8).zero_()
    assert not torch.equal(gemm.run(x), before)


def test_what_onednn_cannot_take_is_left_to_other_products():
    assert not bound(Matrix("dense", torch.zeros(8, 32).half()), torch.float16)
    assert not bound(random_matrix("int4", 8, 48, 48)[0], torch.float16)
    assert not bound(random_matrix("int8", 8, 40, 40)[0], torch.float16)
    assert not any(bound(random_matrix(form, 128, 128, 128)[0], torch.float32) for form in ("int4", "int8", "fp8_row"))


def test_without_the_optional_package_only_fp8_is_lost(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm_xpu_kernels._xpu_C", None)
    assert [candidate.name for candidate in gemms()] == ["onednn int4", "onednn int8"]


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
def test_int8_with_its_inputs_written_by_the_kernels_before_it():
    backend = pytest.importorskip("tandem.kernels.triton.backend", reason="Triton is not installed")
    matrix, _ = random_matrix("int8", 64, 160, 160)
    gemm = backend.onednn_int8(backend.Tuning(num_sms=1)).bind(matrix, torch.float16)
    assert gemm.after_norm and gemm.after_swiglu
    assert GemmTest(matrix, torch.float16, (1, 5)).error(gemm) < tolerance(torch.float16)
