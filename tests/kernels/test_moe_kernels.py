"""The kernels of a mixture-of-experts block against the reference. Triton's run in its interpreter."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import pytest
import torch

from tandem.checkpoint.gguf.block_types import BLOCK_TYPES
from tandem.contracts.model_config import MoeConfig
from tandem.contracts.shard import Range
from tandem.device.accelerator import Accelerator
from tandem.device.graphs import GraphCapturer
from tandem.kernels.matrix import Matrix
from tandem.kernels.moe import NO_EXPERT, ExpertBank, Experts
from tandem.kernels.native import moe as native
from tandem.kernels.reference import moe as reference
from tandem.kernels.selftest.compare import WrongResultError, relative_error
from tandem.kernels.selftest.moe import MoeTest
from tandem.kernels.selftest.ops import OpTestCases
from tandem.kernels.triton.tuning import Tile, Tuning, for_intel
from tandem.loader.quantize import quantize, quantize_rows, zero_matrix
from tests.support.models.checkpoints import MOE, write_checkpoint
from tests.support.models.gguf_files import Converter, write_gguf
from tests.support.models.loading import load_all
from tests.support.op_cases import SMALL, kernel_error
from tests.support.stand_in_card import record_graphs

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")

LAYOUTS = {
    # Hidden, then the width and format of the routed experts and of the shared one. Three formats are gate, up, down.
    "dense, awkward sizes": (72, 40, "dense", 88, "dense"),
    "fp8 blocks": (256, 128, "fp8", 128, "fp8"),
    "int4, narrow dense shared": (256, 64, "int4", 24, "dense"),
    "int8, fp8 rows": (96, 32, "int8", 64, "fp8"),
    "six GGUF types": (128, 64, ("Q4_K", "IQ4_XS", "Q6_K"), 32, ("Q5_K", "Q3_K", "IQ2_S")),
    "GGUF beside other formats": (96, 32, ("Q8_0", "Q6_K", "Q5_K"), 40, ("IQ3_XXS", "dense", "dense")),
}


def make_matrix(values, form, dtype):
    if form == "dense":
        return Matrix("dense", values.to(dtype))
    if form not in BLOCK_TYPES:
        return quantize(values, form)
    quant = BLOCK_TYPES[form].quant
    matrix = zero_matrix(quant, *values.shape, dtype, values.device)
    quantize_rows(values, quant).copy_into(matrix, 0, Range(0, matrix.inputs))
    return matrix


def make_experts(layout, dtype, count=3):
    hidden, width, form, shared_width, shared_form = LAYOUTS[layout] if isinstance(layout, str) else layout
    generator = torch.Generator().manual_seed(0)

    def bank(count, width, form):
        def matrix(outputs, inputs, form):
            return make_matrix(torch.randn(count * outputs, inputs, generator=generator) * inputs**-0.5, form, dtype)

        gate, up, down = (form,) * 3 if isinstance(form, str) else form
        return ExpertBank(matrix(width, hidden, gate), matrix(width, hidden, up), matrix(hidden, width, down))

    return Experts(bank(count, width, form), bank(1, shared_width, shared_form))


def triton_kernel(name, card, **changes):
    pytest.importorskip("triton", reason="Triton is not installed")
    from tandem.kernels.triton.moe import experts, routing

    tunings = {"NVIDIA": Tuning(1, packed_gemm=Tile(64, 128)), "Intel": replace(for_intel(1), large_registers=None)}
    return partial(getattr(routing if name == "route" else experts, name), replace(tunings[card], **changes))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("name", "card", "dtype", "rows"),
    [("indexed", "NVIDIA", torch.float16, 2), ("grouped", "Intel", torch.float32, 7)],
    ids=["indexed", "grouped"],
)
def test_triton_matches_the_reference_in_every_format(layout, name, card, dtype, rows):
    MoeTest(make_experts(layout, dtype), 2, dtype).check(triton_kernel(name, card), (rows,))


def wide_gemv(subnormal=False):
    """Return the GEMV with more outputs to a program. The interpreter runs one program at a time, and slowly."""
    return triton_kernel("gemv", "Intel", expert_gemv=(Tile(32, 256), Tile(64, 128)), raw_nibbles=subnormal)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_gemv_matches_the_reference_in_every_format(layout):
    MoeTest(make_experts(layout, torch.float32), 2, torch.float32).check(wide_gemv(), (2,))


@pytest.mark.parametrize("size", [1e-6, 1.0, 1e6])
@pytest.mark.parametrize("layout", ["int4, narrow dense shared", "GGUF beside other formats"])
def test_the_gemv_reads_codes_as_subnormal_numbers_at_any_size_of_input(layout, size):
    x, *rest = MoeTest(make_experts(layout, torch.float32), 1, torch.float32).arguments(1)
    found, expected = (kernel(size * x, *rest).sum(0) for kernel in (wide_gemv(subnormal=True), reference.moe))
    assert relative_error([found], [expected]) < 1e-4


def test_fp8_activations_stay_within_their_tolerance_whatever_the_size_of_a_row(monkeypatch):
    pytest.importorskip("triton", reason="Triton is not installed")
    from tandem.kernels.triton import backend
    from tandem.kernels.triton.moe.experts import _round_to_fp8

    def rounded_by_torch(tuning, x):
        """Keep the kernel's scales, and check its values. The interpreter rounds a few values to FP8 wrongly."""
        found = _round_to_fp8(tuning, x)
        values = (x / found.scales[:, None]).to(torch.float8_e4m3fn)
        assert (values.float() == found.values.float())[0].float().mean() > 0.9
        return found._replace(values=values)

    monkeypatch.setattr("tandem.kernels.triton.moe.experts._round_to_fp8", rounded_by_torch)
    offer, experts = backend.moes(Tuning(1), fp8_activations=True)[0], make_experts("fp8 blocks", torch.float16)
    assert offer.serves(experts, "prefill") and not offer.serves(experts, "batched decode")
    assert not offer.serves(make_experts((256, 128, "fp8", 256, "fp8"), torch.float16), "prefill")
    x, ids, weights, _ = MoeTest(experts, 2, torch.float16).arguments(6)
    x *= torch.tensor([0.1, 1, 30, torch.nan, 1, 0.3])[:, None]
    ids[3] = NO_EXPERT
    found, expected = (kernel(x, ids, weights, experts).float().sum(0) for kernel in (offer.run, reference.moe))
    real = [0, 1, 2, 4, 5]
    assert 0.01 < relative_error(list(found[real]), list(expected[real])) < offer.tolerance


@pytest.mark.parametrize(
    ("form", "first"), [("int4", "gemv"), ("Q6_K", "gemv"), ("fp8", "indexed"), ("dense", "indexed")]
)
def test_nvidias_cards_decode_with_the_gemv_only_where_weights_have_few_bits(form, first):
    pytest.importorskip("triton", reason="Triton is not installed")
    from tandem.kernels.triton import backend, tuning

    experts = make_experts((128, 128, form, 128, form), torch.float16, count=1)
    nvidia, intel = (
        [offer.name for offer in backend.moes(tiles) if offer.serves(experts, "decode")]
        for tiles in (tuning.for_nvidia(1, 9, 10**6), tuning.for_intel(1))
    )
    assert nvidia[0] == f"triton {first}" and intel == ["triton gemv", "triton indexed"]


@pytest.mark.parametrize("form", ["int4", "fp8", "Q4_K"])
def test_the_gemv_adds_up_tiles_that_hold_several_groups(form):
    experts = make_experts((512, 128, form, 128, form), torch.float16, count=2)
    MoeTest(experts, 1, torch.float16).check(wide_gemv(), (1,))


def test_the_gemv_reads_every_finite_fp8_value():
    experts = make_experts((32, 32, "fp8", 32, "fp8"), torch.float32, count=1)
    codes = torch.arange(32 * 32).remainder(256).to(torch.uint8).view(32, 32)
    for smallest_only in (False, True):
        stored = codes & 0x87 if smallest_only else codes.masked_fill(codes & 0x7F == 0x7F, 0)
        for bank in (experts.routed, experts.shared):
            bank.down.data.view(torch.uint8).copy_(stored)
        MoeTest(experts, 1, torch.float32).check(triton_kernel("gemv", "Intel"), (1,))


def test_triton_is_offered_for_every_gguf_type_in_every_row_class():
    pytest.importorskip("triton", reason="Triton is not installed")
    from tandem.kernels.triton import backend, tuning

    offers, names = backend.moes(tuning.for_intel(1)), list(BLOCK_TYPES)
    for gate, up in pairwise([*names, names[0]]):
        experts = make_experts((32, 32, (gate, up, gate), 32, up), torch.float16, count=1)
        for rows in ("decode", "batched decode", "prefill"):
            assert any(offer.serves(experts, rows) for offer in offers), (gate, up, rows)


def test_two_ranks_keep_a_gguf_files_experts_packed_and_their_sum_is_the_unpacked_models(tmp_path):
    """The routed experts' width is cut at 32 of 96. The shared expert's is cut inside a group, so its down is dense."""
    sizes = {"moe_intermediate_size": 96, "shared_expert_intermediate_size": 32}
    converter = Converter(write_checkpoint(tmp_path / "original", layers=1, mtp=False, **MOE | sizes))
    types = {"ffn_gate_exps": "Q4_1", "ffn_up_exps": "Q5_0"}
    path = write_gguf(
        tmp_path / "model.gguf",
        converter.fields(),
        converter.converted(),
        lambda name: types.get(name.split(".")[-2], "Q5_1"),
    )
    halves = [rank.layers[0].mlp.experts for rank in load_all(path, tp=2)[2]]
    for half in halves:
        assert not any(matrix.is_interleaved for matrix in half.matrices)
        formats = [matrix.format for matrix in half.matrices]
        assert formats == ["q4_offset", "q5", "q5_offset", "q5_offset", "q5_offset", "dense"]
    whole = load_all(converter.unpack([path], tmp_path / "unpacked"))[2][0].layers[0].mlp.experts
    x, ids, weights, _ = MoeTest(whole, 2, torch.float32).arguments(1)
    found = sum(triton_kernel("indexed", "Intel")(x, ids, weights, half).sum(0) for half in halves)
    assert relative_error([found], [reference.moe(x, ids, weights, whole)[0]]) < 2e-3


def test_the_grouped_gemm_takes_experts_with_many_tiles_and_experts_with_none():
    experts = make_experts("int8, fp8 rows", torch.float16, count=4)
    x, ids, weights, _ = MoeTest(experts, 2, torch.float16).arguments(260)
    ids[:, 0], ids[:, 1], ids[:64, 1] = 3, 0, 2
    found = triton_kernel("grouped", "NVIDIA")(x, ids, weights, experts).float().sum(0)
    assert relative_error([found], [reference.moe(x, ids, weights, experts)[0]]) < 2e-3


@pytest.mark.parametrize("name", ["indexed", "gemv"])
def test_a_decode_kernel_gives_a_row_the_same_bits_in_any_company(name):
    kernel = wide_gemv() if name == "gemv" else triton_kernel(name, "Intel")
    x, ids, weights, experts = MoeTest(make_experts("int8, fp8 rows", torch.float16), 2, torch.float16).arguments(3)
    assert torch.equal(kernel(x, ids, weights, experts)[:, 2:], kernel(x[2:], ids[2:], weights[2:], experts))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("memory", [2**28, 1], ids=["at once", "one expert at a time"])
def test_the_fallback_matches_the_reference_with_few_rows_and_with_many(monkeypatch, layout, memory):
    monkeypatch.setattr(native, "DEQUANT_BYTES", memory)
    MoeTest(make_experts(layout, torch.float16, count=7), 2, torch.float16).check(native.moe, (1, 3, 20))


@pytest.mark.parametrize("rows", [2, 20])
def test_a_graph_of_the_fallback_follows_new_logits_and_spans(monkeypatch, rows):
    record_graphs(monkeypatch.setattr)
    experts = make_experts("int4, narrow dense shared", torch.float32, count=7)
    spans = OpTestCases(SMALL, torch.device("cpu")).make("route").arguments[2]
    x, logits = torch.randn(rows, experts.routed.hidden), torch.zeros(1, rows, 8)
    out, lengths = torch.zeros(1, *x.shape), spans.length.clone()
    spans.length.zero_()
    graph = GraphCapturer(Accelerator("cpu")).capture(
        lambda: out.copy_(native.moe(x, *native.route(logits, 2, spans), experts))
    )
    spans.length.copy_(lengths)
    logits.normal_()
    graph.replay()
    expected = reference.moe(x, *reference.route(logits, 2, replace(spans)), experts)
    assert expected.any() and relative_error([out], [expected]) < 2e-5


def swapped_experts(x, ids, weights, experts):
    return reference.moe(x, torch.where((ids == 0) | (ids == 1), 1 - ids, ids), weights, experts)


def no_shared_expert(x, ids, weights, experts):
    return reference.moe(x, ids[:, :-1], weights[:, :-1], experts)


def leaking_padding(x, ids, weights, experts):
    return reference.moe(x + 0 * x.roll(1, 0), ids, weights, experts)


@pytest.mark.parametrize("kernel", [swapped_experts, no_shared_expert, leaking_padding])
def test_the_self_test_fails_a_wrong_kernel(kernel):
    with pytest.raises(WrongResultError):
        MoeTest(make_experts("fp8 blocks", torch.bfloat16), 2, torch.bfloat16).check(kernel, (13,))


@pytest.fixture(params=["native", "triton"])
def route(request):
    return native.route if request.param == "native" else triton_kernel("route", "NVIDIA")


@pytest.mark.parametrize(("experts", "chosen"), [(256, 8), (4, 4), (5, 1)])
def test_routing_matches_the_reference_at_other_sizes(route, experts, chosen):
    assert kernel_error("route", replace(SMALL, moe=MoeConfig(experts, chosen, 32)), route) < 2e-5


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 0.0])
def test_any_logits_give_a_real_row_distinct_experts_and_a_padding_row_none(route, value):
    logits, chosen, spans = OpTestCases(SMALL, torch.device("cpu")).make("route").arguments
    ids, weights = route(logits.fill_(value), chosen, spans)
    assert ids[0].tolist() == [0, 1, 2, SMALL.moe.experts]
    assert (ids[1] == NO_EXPERT).all() and not weights[1].any()
