"""The PyTorch fallbacks against the references, eagerly and replayed from a recorded graph over other inputs."""

from dataclasses import replace

import pytest
import torch

from tandem.device.accelerator import Accelerator
from tandem.device.graphs import GraphCapturer
from tandem.kernels.backends import NATIVE, REFERENCE, SDPA
from tandem.kernels.selftest.compare import relative_error, tolerance
from tandem.kernels.selftest.ops import OpTestCases
from tandem.worker.graph_break import GraphBreak
from tests.support.op_cases import HALF, SMALL, kernel_error
from tests.support.stand_in_card import record_graphs

FP8_CACHE = replace(HALF, kv_dtype=torch.float8_e4m3fn)
KERNELS = {**NATIVE.ops, **SDPA.ops}
RETURN_PAIRS = {"top_logprobs", "route"}


@pytest.mark.parametrize("name", sorted(KERNELS))
@pytest.mark.parametrize("shapes", [SMALL, HALF, FP8_CACHE], ids=["float32", "float16", "FP8 cache"])
def test_a_fallback_matches_its_reference(name, shapes):
    for query_len in OpTestCases(shapes, torch.device("cpu")).query_lens(name):
        error = kernel_error(name, shapes, KERNELS[name], query_len)
        assert error < (2e-5 if shapes is SMALL else tolerance(shapes.dtype))


def test_a_step_of_nothing_but_padding_leaves_the_cache_alone():
    *inputs, cache, spans, dtype = OpTestCases(SMALL, torch.device("cpu")).make("rope_and_cache").arguments
    before = cache.pages.normal_().clone()
    NATIVE.ops["rope_and_cache"](*inputs, cache, replace(spans, length=spans.length * 0), dtype)
    assert torch.equal(cache.pages, before)


@pytest.mark.parametrize(
    ("backend", "name"),
    [(backend, name) for backend in (NATIVE, REFERENCE) for name in sorted(NATIVE.ops.keys() - RETURN_PAIRS)],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_graph_follows_its_spans_whether_it_holds_the_operation_or_breaks_around_it(monkeypatch, backend, name):
    record_graphs(monkeypatch.setattr)
    capturer, cases = GraphCapturer(Accelerator("cpu")), OpTestCases(SMALL, torch.device("cpu"))
    kernel = GraphBreak(capturer, backend.ops[name]) if name in backend.needs_host else backend.ops[name]
    mine, right = cases.make(name), cases.make(name)
    [spans] = [one for given in mine.arguments if hasattr(one := getattr(given, "spans", given), "num_known")]
    lengths, gdn = spans.length.clone(), mine.arguments[2]
    memories = [gdn.state, gdn.input_ring, gdn.gate_ring] if name == "recurrent_delta" else []
    saved = [memory.clone() for memory in memories]

    spans.length.zero_()
    out = torch.empty_like(kernel(*mine.arguments))
    spans.forget()
    graph = capturer.capture(lambda: out.copy_(kernel(*mine.arguments)))
    graph.replay()
    spans.length.copy_(lengths)
    for memory, before in zip(memories, saved, strict=True):
        memory.copy_(before)
    graph.replay()
    assert relative_error(mine.observe(out), right.observe(REFERENCE.ops[name](*right.arguments))) < 2e-5
