"""A timing taken on a busy card must not cost the graphs, or results that are the same in any batch."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tandem.contracts.components import GEMM, KernelCandidate, KernelKey
from tandem.device.accelerator import Accelerator
from tandem.device.graphs import GraphCapturer
from tandem.device.parallel import ParallelGroups
from tandem.engine.fallback_warnings import fallback_warnings
from tandem.host.probe_cache import ProbeCache
from tandem.kernels import backends
from tandem.kernels.gemm import Gemm, GemmBackend
from tandem.kernels.matrix import Matrix
from tandem.kernels.ops import Ops
from tandem.placement.prepare import prepare
from tandem.settings import EngineSettings
from tandem.worker.autotune import Autotuner
from tandem.worker.contexts import model_context
from tandem.worker.kernel_selection import KernelSelector
from tests.support.models.checkpoints import write_checkpoint
from tests.support.op_cases import SMALL


class BusyCard(Accelerator):
    """Its kernels are right, but seem slow. Time is counted, not waited for."""

    skips_timing = False

    def __init__(self):
        super().__init__("cpu")
        self.clock = 0.0
        self.libraries = {}

    def delayed(self, kernel):
        def run(*arguments):
            self.clock += 0.01
            return kernel(*arguments)

        return run

    def seconds(self, work, repeats=5):
        began = self.clock
        work()
        return self.clock - began

    def backend(self):
        ops = {name: self.delayed(getattr(Ops(), name)) for name in ("rope_and_cache", "swiglu")}
        gemm = GemmBackend("triton", lambda matrix, _: Gemm(self.delayed(lambda x: (x @ matrix.data.T)[None])))
        runner_up = GemmBackend("second", lambda matrix, _: Gemm(lambda x: (x @ matrix.data.T)[None]))
        return [backends.Backend("triton", ops, [gemm, runner_up])]


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    return prepare(EngineSettings(str(write_checkpoint(tmp_path_factory.mktemp("model"))), devices=("cpu",)))


@pytest.fixture
def choose(deployment, tmp_path_factory, monkeypatch):
    def choice(card, graphs, folder=None):
        monkeypatch.setenv("TANDEM_CACHE_DIR", str(folder or tmp_path_factory.mktemp("records")))
        placement = deployment.placements[0]
        cache = ProbeCache([placement.card])
        monkeypatch.setattr(backends, "backend_loaders", lambda *_: {"Triton": card.backend} | card.libraries)
        groups = ParallelGroups(placement.shard, card)
        autotuner = Autotuner(card, groups, cache, cache.disabled(), lambda _: None)
        selector = KernelSelector(deployment, card, groups, autotuner, GraphCapturer(card) if graphs else None)
        model_context(deployment, placement.shard, selector, groups)
        selector.failed = [str(check.subject) for check in autotuner.checks if not check.passed]
        return selector

    def capture(self, work):
        return SimpleNamespace(replay=work)

    monkeypatch.setattr(GraphCapturer, "capture", capture)
    return choice


@pytest.mark.parametrize(("graphs", "rotation"), [(True, "triton"), (False, "torch")])
def test_a_quicker_reference_wins_unless_it_would_break_the_graph(choose, graphs, rotation):
    choice = choose(BusyCard(), graphs)
    assert (choice.names["swiglu"], choice.names["rope_and_cache"]) == ("torch", rotation)


@pytest.mark.parametrize("kv_dtype", [torch.float32, torch.float8_e4m3fn])
def test_attention_tilings_race_with_8_rows_at_a_long_context_on_the_cache_that_will_serve(choose, kv_dtype):
    card, longest = BusyCard(), SMALL.context + SMALL.query_lens[-1]

    def tiling(when_short, when_long):
        def attend(queries, qkv, heads, cache, spans):
            is_long = spans.start.max() > 5 * longest and spans.length.tolist() == [8]
            card.clock += when_long if is_long and cache.pages.dtype == kv_dtype else when_short
            return Ops().decode_attention(queries, qkv, heads, cache, spans)

        return {"decode_attention": attend}

    rivals = [backends.Backend("short", tiling(0.1, 0.2)), backends.Backend("long", tiling(0.2, 0.1))]
    selector = choose(card, graphs=True)
    selector._backends[:0] = rivals
    selector.select_ops(replace(SMALL, kv_dtype=kv_dtype), ["decode_attention"])
    assert selector._choices[-1].backend == "long"


def test_known_fast_operations_are_not_benchmarked(choose):
    card = BusyCard()
    card.skips_timing = True
    choice = choose(card, graphs=False)
    assert choice.names["swiglu"] == choice.names["rope_and_cache"] == "triton"


def test_known_fast_gemms_serve_in_their_order_and_the_choice_shows_in_the_fingerprint(choose):
    fingerprints = set()
    for known_fast, winner in ((True, "triton"), (False, "second")):
        card = BusyCard()
        card.skips_timing = known_fast
        choice = choose(card, graphs=False)
        for rows in ("decode", "prefill"):
            choice.select_gemm(torch.float32, Matrix("dense", torch.randn(32, 64)), rows)
        assert (choice.names["decode dense gemm"], choice.names["prefill dense gemm"]) == (winner, winner)
        fingerprints.add(choice.fingerprint)
    assert len(fingerprints) == 2


def test_a_winner_is_remembered_even_if_the_text_of_its_key_is_reworded(choose, tmp_path, monkeypatch):
    idle = BusyCard()
    idle.skips_timing = True
    assert choose(idle, graphs=False, folder=tmp_path).names["swiglu"] == "triton"
    monkeypatch.setattr(KernelKey, "__str__", lambda key: f"the [{key.op}] kernel")
    # A new benchmark on the busy card would choose the reference.
    assert choose(BusyCard(), graphs=False, folder=tmp_path).names["the [swiglu] kernel"] == "triton"


def test_a_gemm_that_crashed_is_disabled_at_every_shape_of_its_row_class(choose, deployment, tmp_path, monkeypatch):
    monkeypatch.setenv("TANDEM_CACHE_DIR", str(tmp_path))
    crashed = KernelCandidate(KernelKey(GEMM, "decode", "dense"), "triton")
    ProbeCache([deployment.placements[0].card]).disable(crashed, "it crashed")
    card = BusyCard()
    card.skips_timing = True
    choice = choose(card, graphs=False, folder=tmp_path)
    for rows, outputs in (("decode", 32), ("decode", 48), ("prefill", 32)):
        choice.select_gemm(torch.float32, Matrix("dense", torch.randn(outputs, 64)), rows)
    assert (choice.names["decode dense gemm"], choice.names["prefill dense gemm"]) == ("second", "triton")


def card_with(*offers):
    card = BusyCard()
    card.skips_timing, card.backend = True, lambda: list(offers)
    return card


def no_compiler(*arguments):
    raise RuntimeError("Failed to find C++ compiler")


def test_a_failure_is_tried_again_at_the_next_start_and_a_fallback_serves_meanwhile(choose, tmp_path):
    calls = []
    plain = backends.Backend("plain", {"swiglu": lambda *given: calls.append(1) or Ops().swiglu(*given)}, fallback=True)
    broken, repaired = (backends.Backend("triton", {"swiglu": kernel}) for kernel in (no_compiler, Ops().swiglu))
    for _ in range(2):
        choice = choose(card_with(broken, plain), graphs=False, folder=tmp_path)
        assert (choice.names["swiglu"], choice.failed) == ("plain", ["swiglu: triton"])
    choice = choose(card_with(repaired, plain), graphs=False, folder=tmp_path)
    assert (choice.names["swiglu"], choice.failed) == ("triton", [])
    calls.clear()
    assert choose(card_with(repaired, plain), graphs=False).names["swiglu"] == "triton" and not calls


def test_a_capture_that_fails_while_timing_does_not_stop_the_start(choose, monkeypatch):
    monkeypatch.setattr(GraphCapturer, "capture", no_compiler)
    choice = choose(BusyCard(), graphs=True)
    choice.select_gemm(torch.float32, Matrix("dense", torch.randn(32, 64)), "decode")
    assert choice.names["decode dense gemm"] == "triton"
    assert "swiglu: triton" in choice.failed


def test_gemms_are_benchmarked_at_the_row_counts_that_they_will_serve(choose):
    card = BusyCard()

    def offer(name, seconds):
        def run(matrix, x):
            card.clock += seconds(len(x))
            return (x @ matrix.data.T)[None]

        return GemmBackend(name, lambda matrix, _: Gemm(lambda x: run(matrix, x)))

    offers = [offer("by row", lambda rows: rows * 1e-8), offer("flat", lambda rows: 2e-7)]
    card.backend = lambda: [backends.Backend("others", gemms=offers)]
    choice = choose(card, graphs=False)
    for rows in ("decode", "batched decode"):
        choice.select_gemm(torch.float32, Matrix("dense", torch.randn(32, 64)), rows)
    assert (choice.names["decode dense gemm"], choice.names["batched decode dense gemm"]) == ("by row", "flat")


def plain_gemm(name, before=lambda rows: None, **traits):
    def run(matrix, x):
        before(len(x))
        return (x @ matrix.data.T)[None]

    return GemmBackend(name, lambda matrix, _: Gemm(lambda x: run(matrix, x)), **traits)


@pytest.mark.parametrize("failing", [range(129, 289), range(129, 257), range(161, 257)])
def test_a_prefill_gemm_that_raises_only_at_middle_sizes_does_not_serve(choose, failing):
    def needs_opencl(rows):
        if rows in failing:
            raise RuntimeError("could not create a primitive")

    offers = backends.Backend("others", gemms=[plain_gemm("onednn", needs_opencl), plain_gemm("triton")])
    choice = choose(card_with(offers), graphs=False)
    for rows in ("decode", "prefill"):
        choice.select_gemm(torch.float32, Matrix("dense", torch.randn(32, 64)), rows)
    assert (choice.names["decode dense gemm"], choice.names["prefill dense gemm"]) == ("onednn", "triton")
    (warning,) = fallback_warnings(choice._autotuner.checks)
    assert "prefill dense gemm: onednn" in warning and "intel-opencl-icd" in warning


@pytest.mark.parametrize(("seconds", "winner"), [(0.009, "triton"), (0.005, "onednn")])
def test_a_gemm_that_varies_with_the_batch_must_be_clearly_faster_to_decode(choose, seconds, winner):
    card = BusyCard()
    card.seconds = lambda work, repeats=5: (setattr(card, "clock", 1.0), work(), card.clock)[-1]
    offers = [
        plain_gemm("onednn", lambda _: setattr(card, "clock", seconds), varies_with_rows=True),
        plain_gemm("triton", lambda _: setattr(card, "clock", 0.01)),
    ]
    card.backend = lambda: [backends.Backend("others", gemms=offers)]
    choice = choose(card, graphs=False)
    for rows in ("decode", "prefill"):
        choice.select_gemm(torch.float32, Matrix("dense", torch.randn(32, 64)), rows)
    assert (choice.names["decode dense gemm"], choice.names["prefill dense gemm"]) == (winner, "onednn")


def test_a_winner_chosen_while_a_library_was_missing_is_benchmarked_again(choose, tmp_path):
    slow = BusyCard()
    slow.libraries = {"the matrix engines in Triton": no_compiler}
    assert choose(slow, graphs=False, folder=tmp_path).names["swiglu"] == "torch"
    repaired = BusyCard()
    repaired.skips_timing = True
    assert choose(repaired, graphs=False, folder=tmp_path).names["swiglu"] == "triton"


def test_a_top_k_that_is_wrong_once_in_its_self_test_does_not_serve(choose):
    calls = []

    def wrong_once(logprobs, count):
        calls.append(count)
        return Ops().top_logprobs(logprobs[:, :-1] if len(calls) == 1 else logprobs, count)

    choice = choose(card_with(backends.Backend("triton", {"top_logprobs": wrong_once}), backends.NATIVE), graphs=False)
    assert (choice.names["top_logprobs"], choice.failed) == ("native", ["top_logprobs: triton"])


@pytest.mark.parametrize(("needs_16_bits", "failed"), [(frozenset(), 1), (frozenset({"swiglu"}), 0)])
def test_a_kernel_that_needs_16_bits_is_not_tried_in_float32(deployment, choose, needs_16_bits, failed):
    def too_large(*_):
        raise RuntimeError("out of resource: shared memory")

    card = BusyCard()
    card.backend = lambda: [backends.Backend("triton", {"swiglu": too_large}, needs_16_bits=needs_16_bits)]
    assert deployment.dtype == "float32"
    assert len(choose(card, graphs=False).failed) == failed
