"""A timing taken on a busy card must not cost the graphs, or results that are the same in any batch."""

import json
from pathlib import Path

import pytest
import torch

from tandem.device.accelerator import Accelerator
from tandem.device.parallel import ParallelGroups
from tandem.host.probe_cache import ProbeCache
from tandem.kernels import backends
from tandem.kernels.gemm import Gemm, GemmBackend
from tandem.kernels.matrix import Matrix
from tandem.kernels.ops import Ops
from tandem.placement import link_probe
from tandem.placement.prepare import prepare
from tandem.settings import EngineSettings
from tandem.worker.autotune import Autotuner
from tandem.worker.kernel_selection import KernelSelector
from tests.support.checkpoints import write_checkpoint


class BusyCard(Accelerator):
    """Its kernels are right, but seem to take a minute. Time is counted, not waited for."""

    skips_timing = False

    def __init__(self):
        super().__init__("cpu")
        self.clock = 0.0

    def delayed(self, kernel):
        def run(*arguments):
            self.clock += 60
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
        return backends.Backend("triton", ops, [gemm, runner_up])


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    return prepare(EngineSettings(str(write_checkpoint(tmp_path_factory.mktemp("model"))), devices=("cpu",)))


@pytest.fixture
def choose(deployment, tmp_path_factory, monkeypatch):
    def choice(card, graphs, files=()):
        monkeypatch.setenv("TANDEM_CACHE_DIR", str(tmp_path_factory.mktemp("records")))
        placement = deployment.placements[0]
        cache = ProbeCache([placement.card])
        cache.path.mkdir(parents=True)
        for name, content in dict(files).items():
            (cache.path / name).write_text(json.dumps(content), encoding="utf-8")
        monkeypatch.setattr(backends, "backend_loaders", lambda *_: {"Triton": card.backend})
        groups = ParallelGroups(placement.shard, card)
        autotuner = Autotuner(card, groups, cache, cache.banned(), lambda _: None)
        return KernelSelector(deployment, placement.shard, card, groups, autotuner, graphs)

    return choice


@pytest.mark.parametrize(("graphs", "rotation"), [(True, "triton"), (False, "torch")])
def test_a_quicker_reference_wins_unless_it_would_rule_out_graphs(choose, graphs, rotation):
    choice = choose(BusyCard(), graphs)
    choice.select_ops()
    assert (choice.names["swiglu"], choice.names["rotate_and_store"]) == ("torch", rotation)


def test_known_fast_operations_are_not_raced(choose):
    card = BusyCard()
    card.skips_timing = True
    choice = choose(card, graphs=False)
    choice.select_ops()
    assert choice.names["swiglu"] == choice.names["rotate_and_store"] == "triton"


def test_known_fast_products_serve_in_their_order_and_the_choice_shows_in_the_fingerprint(choose):
    fingerprints = set()
    for known_fast, winner in ((True, "triton"), (False, "second")):
        card = BusyCard()
        card.skips_timing = known_fast
        choice = choose(card, graphs=False)
        for is_decode in (True, False):
            choice.select_gemm(Matrix("dense", torch.randn(32, 64)), is_decode)
        assert (choice.names["decode dense product"], choice.names["prefill dense product"]) == (winner, winner)
        fingerprints.add(choice.fingerprint)
    assert len(fingerprints) == 2


def test_what_the_first_release_remembered_still_holds(choose, deployment, monkeypatch):
    """Its files name as winners kernels that would lose today's race, and ban one that would win."""
    files = json.loads(Path(__file__).with_name("probe_cache_v1.json").read_text(encoding="utf-8"))
    choice = choose(BusyCard(), graphs=False, files=files)
    choice.select_ops()
    choice.select_gemm(Matrix("dense", torch.randn(32, 64)), is_decode=True)
    assert choice.names["swiglu"] == choice.names["decode dense product"] == "triton"
    assert choice.names["rotate_and_store"] == "torch"

    monkeypatch.setattr(link_probe, "link_variables", lambda _: {})
    link = link_probe.probe_link([deployment.placements[0].card] * 2, link_probe.LinkTest("device", 2, 64, "bfloat16"))
    assert (link.error, link.remembered) == ("rank 1 hung for 90 s while connecting", True)
