"""Every Triton kernel against its reference, in Triton's interpreter.

The interpreter's bfloat16 arithmetic is wrong, so that type is proved on cards only, at start-up.
"""

from dataclasses import fields, replace

import pytest
import torch

from tandem.contracts.pools import SAMPLING_COLUMNS
from tandem.kernels import metadata as column
from tandem.kernels.matrix import Matrix
from tandem.kernels.metadata import SamplingRows, SamplingTables, Spans
from tandem.kernels.ops import Ops
from tandem.kernels.reference.elementwise import sum_splits, swiglu
from tandem.kernels.reference.head import rescore
from tandem.kernels.selftest.compare import relative_error, tolerance
from tandem.kernels.selftest.ops import OpTestCases
from tandem.loader.quantize import quantize
from tests.support.op_cases import HALF, SMALL, kernel_error

pytest.importorskip("triton", reason="Triton is not installed")

from tandem.kernels.triton import attention, backend, fp8_quant, gemm, gemm_w4a16
from tandem.kernels.triton import head as rescoring
from tandem.kernels.triton.tuning import Tile, Tuning, for_intel, for_nvidia

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")

NVIDIA = Tuning(num_sms=1, attention_splits=4)
INTEL = replace(for_intel(num_sms=1), attention_splits=4, large_registers=None, isa="")
OPERATIONS = [field.name for field in fields(Ops)]


def error_of(name, shapes, tuning):
    return kernel_error(name, shapes, backend.ops(tuning)[name])


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize(("shapes", "tuning"), [(SMALL, NVIDIA), (HALF, INTEL)], ids=["float32", "float16"])
def test_operation_matches_its_reference(name, shapes, tuning):
    assert error_of(name, shapes, tuning) < (2e-5 if shapes.dtype == torch.float32 else tolerance(shapes.dtype))


@pytest.mark.parametrize("name", ["decode_attention", "prefill_attention"])
def test_attention_reads_an_fp8_cache(name):
    assert error_of(name, replace(HALF, kv_dtype=torch.float8_e4m3fn, context=100), NVIDIA) < tolerance(torch.float16)


@pytest.mark.parametrize("name", ["recurrent_delta", "chunked_delta"])
def test_delta_rule_keeps_a_16_bit_state(name):
    assert error_of(name, replace(SMALL, state_dtype=torch.float16), NVIDIA) < tolerance(torch.float16)


def test_attention_gives_a_row_the_same_bits_without_the_drafts_after_it():
    queries, qkv, heads, cache, spans = OpTestCases(HALF, torch.device("cpu")).make("decode_attention").arguments
    attend = backend.ops(NVIDIA)["decode_attention"]
    whole = attend(queries, qkv, heads, cache, spans)
    alone = attend(queries, qkv, heads, cache, replace(spans, length=spans.length.clamp(max=1)))
    first_rows = spans.offset[spans.length > 0]
    assert torch.equal(whole[first_rows], alone[first_rows])


@pytest.mark.parametrize("query_len", [1, 4])
@pytest.mark.parametrize("name", ["decode_attention", "recurrent_delta"])
def test_shorter_spans_match_the_reference(name, query_len):
    assert kernel_error(name, SMALL, backend.ops(NVIDIA)[name], query_len) < 2e-5


@pytest.mark.parametrize("longest", [16, 20])
def test_the_delta_rule_normalises_every_token_of_the_longest_span(longest):
    assert error_of("recurrent_delta", replace(SMALL, query_lens=(1, longest)), NVIDIA) < 2e-5


def test_the_delta_rules_self_test_meets_both_register_limits_on_an_h200():
    shapes, h200 = replace(SMALL, key_heads=16, value_heads=48), for_nvidia(132, 9, 232_448)
    cases = OpTestCases(shapes, torch.device("cpu")).make_all("recurrent_delta")
    spans = [case.arguments[3] for case in cases]
    assert {h200.walk_registers(48 * len(span.slot), span.max_query_len) for span in spans} == {128, None}


def test_among_many_spans_a_long_span_takes_several_small_tiles(monkeypatch):
    monkeypatch.setattr(attention, "_FEW_SPANS", 1)
    assert error_of("decode_attention", replace(HALF, heads=6, kv_heads=1, context=100), NVIDIA) < tolerance(
        torch.float16
    )


def test_attention_takes_a_wide_tile_for_seven_drafts_of_six_grouped_heads():
    assert error_of("decode_attention", replace(HALF, heads=6, kv_heads=1), NVIDIA) < tolerance(torch.float16)


@pytest.mark.parametrize("name", INTEL.attention_rivals())
def test_every_tiling_that_races_on_intel_reads_both_kinds_of_cache(name):
    rival = replace(INTEL.attention_rivals()[name], attention_run=64)
    for op, kv_dtype in (("decode_attention", torch.float16), ("mtp_attention", torch.float8_e4m3fn)):
        shapes = replace(HALF, heads=6, kv_heads=1, context=150, kv_dtype=kv_dtype)
        assert error_of(op, shapes, rival) < tolerance(torch.float16)


@pytest.fixture
def few_groups(monkeypatch):
    """The interpreter runs one program after another, so it is quicker with fewer of them."""
    monkeypatch.setattr(rescoring, "_GROUPS", rescoring.tl.constexpr(32))


@pytest.mark.parametrize("tuning", [replace(NVIDIA, num_sms=16), INTEL], ids=["three splits", "one split"])
def test_rescoring_gives_the_whole_heads_bits_to_every_logit_that_its_reference_replaces(tuning, few_groups):
    """Each tile's sum of integers is exact in any order. The tiles differ in size, so the order of tiles matters."""
    generator = torch.Generator().manual_seed(0)
    head, hidden = (torch.randint(-99, 100, (rows, 700), generator=generator).half() for rows in (700, 3))
    hidden *= 16.0 ** -(torch.arange(700) // 128)
    hidden[1] = torch.nan
    whole = backend.ops(tuning)["sum_splits"](gemm.gemm(tuning, Matrix("dense", head), hidden), torch.float32)
    errors, screened = torch.rand(700, generator=generator), whole + 50
    screened[:, -9:] = -torch.inf
    found, expected = screened.clone(), screened.clone()
    backend.rescore(tuning)(found, hidden, head, errors)
    rescore(expected, hidden, head, errors)
    needed, replaced = (expected != screened)[::2], (found != screened)[::2]
    assert needed.sum() > 40 and replaced[needed].all() and replaced.sum() < 4 * needed.sum()
    assert torch.equal(found[::2][replaced], whole[::2][replaced])
    assert found[1, :-9].isnan().all() and found[:, -9:].isneginf().all()


@pytest.mark.parametrize(("value", "rescored"), [(1.0, 1100), (0.0, 0)], ids=["all tokens", "a row of zeros"])
def test_rescoring_takes_any_number_of_tokens(value, rescored, few_groups):
    head, hidden, logits = torch.ones((1100, 16)), torch.full((1, 16), value), torch.full((1, 1100), 3.0)
    backend.rescore(NVIDIA)(logits, hidden, head, torch.ones(1100))
    assert (logits == 16 * value).sum() == rescored


def matrix_of(form, outputs, inputs, dtype):
    weight = torch.randn(outputs, inputs, generator=torch.Generator().manual_seed(0))
    weight *= torch.linspace(0.02, 0.2, outputs)[:, None] * torch.linspace(1, 3, inputs)
    return Matrix("dense", weight.to(dtype)) if form == "dense" else quantize(weight, form)


@pytest.mark.parametrize(
    ("form", "outputs", "inputs"),
    [("dense", 70, 200), ("fp8", 256, 256), ("fp8", 72, 96), ("int8", 72, 256), ("int4", 128, 256), ("int4", 64, 96)],
)
@pytest.mark.parametrize(("rows", "tuning"), [(3, replace(NVIDIA, num_sms=4)), (37, INTEL)], ids=["few", "many"])
def test_gemm_matches_the_real_weights(form, outputs, inputs, rows, tuning):
    matrix, x = matrix_of(form, outputs, inputs, torch.float16), torch.randn(rows, inputs).half()
    real = matrix.dequantize(torch.float32)
    right = x.float() @ real.T
    assert relative_error([sum_splits(gemm.gemm(tuning, matrix, x))], [right]) < 1e-5
    if outputs % 64 == 0:
        fused = gemm.gemm(tuning, matrix, x, swiglu=True)
        assert relative_error([fused], [swiglu(right[None], torch.float32)]) < 1e-3
    if form != "dense":
        assert torch.equal(gemm.dequantize(tuning, matrix, torch.float32, slice(5, outputs)), real[5:])


@pytest.mark.parametrize("scale_type", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("inputs", "num_sms"), [(512, 1), (768, 2), (384, 1)], ids=["even", "split", "odd"])
def test_subnormal_nibbles_match_the_real_weights_in_every_row_tile(inputs, num_sms, scale_type):
    tuning = replace(NVIDIA, num_sms=num_sms, raw_nibbles=True)
    matrix = matrix_of("int4", 128, inputs, torch.float16)
    matrix, x = replace(matrix, scales=matrix.scales.to(scale_type)), torch.randn(13, inputs).half()
    right = x.float() @ matrix.dequantize(torch.float32).T
    for rows in (1, 3, 7, 13):
        assert gemm_w4a16.supports(tuning, matrix, x[:rows])
        assert relative_error([sum_splits(gemm.gemm(tuning, matrix, x[:rows]))], [right[:rows]]) < 1e-5
        fused = gemm.gemm(tuning, matrix, x[:rows], swiglu=True)
        assert relative_error([fused], [swiglu(right[None, :rows], torch.float32)]) < 1e-3


@pytest.mark.parametrize("maker", ["plain", "swiglu", "fused_add_rms_norm", "gated_norm"])
def test_fp8_activations_are_scaled_by_row_and_group(maker):
    x = torch.randn(5, 384) * torch.logspace(-3, 0, 5)[:, None] * torch.linspace(1, 9, 384)
    arguments = {
        "plain": (x,),
        "swiglu": (torch.randn(2, 5, 768),),
        "fused_add_rms_norm": (x, torch.randn(2, 5, 384) * 0.01, torch.randn(384), 1e-6),
        "gated_norm": (x.view(5, 3, 128), torch.randn(2, 5, 512), torch.randn(128), 1e-6),
    }[maker]
    source = arguments[0].clone()
    right = x if maker == "plain" else getattr(Ops(), maker)(source, *arguments[1:], torch.float32)
    kept = [torch.empty_like(x)] if maker == "fused_add_rms_norm" else []
    rounded, scales, rows = getattr(fp8_quant, maker)(NVIDIA, *arguments, *kept)
    assert all(torch.allclose(normed, right, atol=1e-5) for normed in kept)
    assert rows == 5 and torch.allclose(arguments[0], source, atol=1e-6)
    assert torch.allclose(scales[:5], right.unflatten(1, (-1, 128)).abs().amax(-1) / 448, rtol=1e-4)
    assert scales[5:].isfinite().all() and not rounded[5:].float().any()
    # The median, because the interpreter rounds a few values to FP8 wrongly.
    restored = rounded[:5].float() * scales[:5].repeat_interleave(128, 1)
    assert ((restored - right) / right).abs().median() < 0.04


@pytest.mark.parametrize("name", ["prepare_decode", "accept_drafts"])
def test_bookkeeping_is_exact(name):
    assert error_of(name, SMALL, NVIDIA) == 0


@pytest.mark.parametrize(
    ("top_k", "top_p", "levels"), [(1, 1, 0), (20, 0.95, 0), (64, 0.5, 0), (0, 0.3, 0), (0, 1, 0), (5, 1, 4)]
)
def test_sampling_from_a_shortlist_of_many_groups(top_k, top_p, levels):
    """`levels` makes most logits tie, which no shortcut can hold."""
    generator, count, width = torch.Generator().manual_seed(top_k), 2, 128 * 90 + 5
    logits = torch.randn(1, count, width, generator=generator) * 4
    if levels:
        logits = logits.round().clamp(max=levels)
    columns = torch.randperm(width + 50, generator=generator)[:width]
    columns[::7] = -1
    floats, integers = torch.zeros(count, SAMPLING_COLUMNS), torch.zeros(count, SAMPLING_COLUMNS).long()
    floats[:, column.TEMPERATURE], floats[:, column.TOP_P], integers[:, column.TOP_K] = 1.3, top_p, top_k
    integers[:, column.SEED_LOW] = torch.arange(count)
    tables = SamplingTables(floats, integers, torch.zeros(count, width + 50).int(), torch.zeros(count, width + 50))
    index, ones = torch.arange(count), torch.ones(count).long()
    spans = Spans.without_drafts(
        slot=index, start=index * 9, length=ones, offset=index, max_query_len=1, is_decode=True
    )
    rows = SamplingRows(spans, columns=columns)
    assert torch.equal(backend.ops(NVIDIA)["sample"](logits, tables, rows), Ops().sample(logits, tables, rows))


def test_chunks_of_one_repeated_key_stay_exact():
    """The triangular system is at its worst when every key is the same and nothing decays."""
    results = []
    for run in (
        backend.ops(replace(NVIDIA, chunked=Tile(16, 64)))["chunked_delta"],
        Ops().chunked_delta,
    ):
        qkvz, ba, gdn, spans = OpTestCases(HALF, torch.device("cpu")).make("chunked_delta").arguments
        qkvz[..., : 2 * HALF.key_dim] = qkvz[0, 0, : 2 * HALF.key_dim].clone()
        results.append(run(qkvz, ba.fill_(8), replace(gdn, decay_rate=gdn.decay_rate * 1e-6), spans))
    assert relative_error(results[:1], results[1:]) < 0.01


@pytest.mark.parametrize("name", ["decode_attention", "prefill_attention", "sample"])
def test_the_plain_configuration_is_right_where_it_takes_other_paths(name):
    assert error_of(name, replace(HALF, context=100), INTEL.simplified()) < tolerance(torch.float16)


@pytest.mark.parametrize("tma", [False, True])
@pytest.mark.parametrize(
    ("form", "rows"), [("int8", 3), ("int8", 12), ("int8", 20), ("int4", 20), ("int4", 70), ("fp8", 20), ("fp8", 130)]
)
def test_nvidias_tiles_for_each_row_count_match_the_real_weights(form, rows, tma):
    tuning = replace(for_nvidia(1, 8, 2**18), ptx=False, tma=tma)
    matrix, x = matrix_of(form, 256, 256, torch.float16), torch.randn(rows, 256).half()
    bound, right = backend.gemms(tuning, False)[0].bind(matrix, x.dtype), x.float() @ matrix.dequantize(torch.float32).T
    assert relative_error([sum_splits(bound.run(x))], [right]) < 1e-5
    assert relative_error([bound.into_swiglu(x)], [swiglu(right[None], torch.float32)]) < 1e-3


@pytest.mark.parametrize(
    ("form", "outputs", "inputs", "rows"),
    [("int8", 64, 768, 3), ("int4", 72, 192, 20), ("int4", 72, 96, 40)],
    ids=["a wide tile would straddle splits", "groups of 64", "groups of 32"],
)
def test_nvidias_tiles_fit_uneven_splits_and_small_groups(form, outputs, inputs, rows):
    tuning = replace(for_nvidia(1, 8, 2**18), ptx=False, tma=True)
    matrix, x = matrix_of(form, outputs, inputs, torch.float16), torch.randn(rows, inputs).half()
    partials = gemm.gemm(tuning, matrix, x)
    assert len(partials) > 1 or form == "int4"
    assert relative_error([sum_splits(partials)], [x.float() @ matrix.dequantize(torch.float32).T]) < 1e-5
