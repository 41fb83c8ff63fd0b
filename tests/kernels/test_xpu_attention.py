"""Intel's attention, through a stand-in that has the schema of vllm-xpu-kernels 0.1.14 and the kernel's habits."""

from dataclasses import replace

import pytest
import torch

from tandem.kernels import xpu_attention
from tandem.kernels.selftest.compare import tolerance
from tandem.kernels.selftest.ops import OpTestCases
from tests.support.op_cases import HALF, kernel_error

SCHEMA = (
    "varlen_fwd(Tensor q, Tensor k, Tensor v, Tensor!? out, Tensor cu_seqlens_q, Tensor cu_seqlens_k, "
    "Tensor? seqused_k, Tensor? leftpad_k, Tensor? block_table, Tensor? alibi_slopes, int max_seqlen_q, "
    "int max_seqlen_k, float p_dropout, Tensor? k_scale, Tensor? v_scale, float softmax_scale, Tensor? softmax_sink, "
    "bool zero_tensors, bool is_causal, int window_size_left, int window_size_right, float softcap, "
    "bool return_softmax, Generator? gen, int? num_splits, bool mix_batch, Tensor? splits_per_seq, Tensor? work_list) "
    "-> Tensor[]"
)
GATED = replace(HALF, gated=True)


def varlen_fwd(q, k, v, out, cu_seqlens_q, cu_seqlens_k, seqused_k, leftpad_k, block_table, alibi, *rest):
    """It reads whole pages, and masks their scores but not their values."""
    max_seqlen_q, max_seqlen_k, _, _, _, scale, _, _, is_causal, *_ = rest
    for indices in (cu_seqlens_q, cu_seqlens_k, seqused_k, block_table):
        assert indices.dtype == torch.int32 and indices.is_contiguous()
    assert k.stride(3) == v.stride(3) == 1 and k.shape[1] == 64 and seqused_k.max() <= max_seqlen_k
    assert cu_seqlens_q.diff().max() <= max_seqlen_q and (max_seqlen_q > 1) == is_causal
    for low, high, used, pages in zip(cu_seqlens_q[:-1], cu_seqlens_q[1:], seqused_k, block_table, strict=True):
        keys, values = (
            x[pages[: -(-used // 64)]].flatten(0, 1).repeat_interleave(q.shape[1] // x.shape[2], 1).float()
            for x in (k, v)
        )
        scores = torch.einsum("qhd,khd->hqk", q[low:high].float(), keys) * scale
        unseen = torch.arange(len(keys)) > torch.arange(used - (high - low), used)[:, None]
        out[low:high] = torch.einsum("hqk,khd->qhd", scores.masked_fill(unseen, -torch.inf).softmax(2), values)
    return [out.clone(), out.new_empty(0)]


@pytest.fixture(scope="module", autouse=True)
def operator():
    library = torch.library.Library("_vllm_fa2_C", "DEF")
    library.define(SCHEMA)
    library.impl("varlen_fwd", varlen_fwd, "CPU")
    yield
    library._destroy()


@pytest.mark.parametrize("name", ["decode_attention", "prefill_attention", "split_prefill_attention"])
@pytest.mark.parametrize("shapes", [HALF, GATED], ids=["plain", "gated"])
def test_it_matches_the_reference_over_pages_with_nan_in_their_tails(name, shapes):
    assert kernel_error(name, shapes, xpu_attention.attend) < tolerance(torch.float16)


@pytest.mark.parametrize("name", ["decode_attention", "prefill_attention"])
def test_the_stand_in_would_spread_stale_values(monkeypatch, name):
    tails = xpu_attention._unwritten_tails
    monkeypatch.setattr(xpu_attention, "_unwritten_tails", lambda *given: (tails(*given)[0], torch.tensor(False)))
    assert kernel_error(name, HALF, xpu_attention.attend) == torch.inf


@pytest.mark.parametrize("all_empty", [False, True])
def test_nothing_that_a_sequence_has_written_is_zeroed(all_empty):
    *inputs, cache, spans = OpTestCases(HALF, torch.device("cpu")).make("decode_attention").arguments
    before = cache.pages.clone()
    xpu_attention.attend(*inputs, cache, replace(spans, length=spans.length * (not all_empty)))
    assert torch.equal(cache.pages[before.isfinite()], before[before.isfinite()])
