"""A timing taken on a busy card must not cost the graphs, or results that are the same in any batch."""

import pytest
import torch

from tandem.device.accelerator import Accelerator
from tandem.device.graphs import Recorder
from tandem.device.parallel import Mesh
from tandem.host.probe_cache import ProbeCache
from tandem.kernels.gemm import Product, ProductCandidate
from tandem.kernels.matrix import Matrix
from tandem.kernels.ops import Operations
from tandem.placement.prepare import prepare
from tandem.settings import EngineSettings
from tandem.worker.autotune import Contest
from tandem.worker.kernel_selection import KernelChoice
from tests.support.checkpoints import write_checkpoint


class BusyCard(Accelerator):
    """Its kernels are right, but seem to take a minute. Time is counted, not waited for."""

    fastest_kernels_are_known = False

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

    def triton_kernels(self, fp8_activations):
        operations = {name: self.delayed(getattr(Operations(), name)) for name in ("rotate_and_store", "swiglu")}
        product = ProductCandidate(
            "triton", lambda matrix, _: Product(self.delayed(lambda x: (x @ matrix.data.T)[None]))
        )
        runner_up = ProductCandidate("second", lambda matrix, _: Product(lambda x: (x @ matrix.data.T)[None]))
        return operations, [product, runner_up]


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    return prepare(EngineSettings(str(write_checkpoint(tmp_path_factory.mktemp("model"))), devices=("cpu",)))


@pytest.fixture
def choose(deployment, tmp_path_factory, monkeypatch):
    def choice(card, graphs):
        monkeypatch.setenv("TANDEM_CACHE_DIR", str(tmp_path_factory.mktemp("records")))
        placement = deployment.placements[0]
        contest = Contest(card, Mesh(placement.shard, Recorder(card)), ProbeCache([placement.card]), {}, lambda _: None)
        return KernelChoice(deployment, placement.shard, card, contest, graphs)

    return choice


@pytest.mark.parametrize(("graphs", "rotation"), [(True, "triton"), (False, "torch")])
def test_a_quicker_reference_wins_unless_it_would_rule_out_graphs(choose, graphs, rotation):
    choice = choose(BusyCard(), graphs)
    choice.operations()
    assert (choice.names["swiglu"], choice.names["rotate_and_store"]) == ("torch", rotation)


def test_known_fast_operations_are_not_raced(choose):
    card = BusyCard()
    card.fastest_kernels_are_known = True
    choice = choose(card, graphs=False)
    choice.operations()
    assert choice.names["swiglu"] == choice.names["rotate_and_store"] == "triton"


def test_known_fast_products_serve_in_their_order_and_the_choice_shows_in_the_fingerprint(choose):
    fingerprints = set()
    for known_fast, winner in ((True, "triton"), (False, "second")):
        card = BusyCard()
        card.fastest_kernels_are_known = known_fast
        choice = choose(card, graphs=False)
        choice.bind(Matrix("dense", torch.randn(32, 64)))
        assert (choice.names["decode dense product"], choice.names["prefill dense product"]) == (winner, winner)
        fingerprints.add(choice.fingerprint)
    assert len(fingerprints) == 2
