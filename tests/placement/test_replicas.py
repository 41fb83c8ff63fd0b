import pytest

from tandem.contracts.deployment import DeviceInfo
from tandem.contracts.tensor_spec import GIB
from tandem.errors import TandemError
from tandem.host import env
from tandem.placement import prepare, replicas
from tandem.placement.replicas import prepare_replicas, split_devices
from tandem.settings import EngineSettings
from tests.support.models.checkpoints import write_checkpoint


def cards(*names):
    return [DeviceInfo(name, "Card", 32 * GIB, free_bytes=20 * GIB) for name in names]


FOUR = ("xpu:0", "xpu:1", "xpu:2", "xpu:3")


@pytest.mark.parametrize(
    ("present", "settings", "subsets"),
    [
        (FOUR[:2], {}, [FOUR[:1], FOUR[1:2]]),
        (FOUR, {}, [FOUR[:2], FOUR[2:]]),
        (FOUR, {"tensor_parallel_size": 1}, [FOUR[:1], FOUR[1:2]]),
        (FOUR, {"tensor_parallel_size": 2, "devices": FOUR}, [FOUR[:2], FOUR[2:]]),
        (("cpu",), {"layer_partition": (1, 3)}, [("cpu", "cpu")] * 2),
    ],
)
def test_neighbouring_devices_form_a_replica(present, settings, subsets):
    found = split_devices(EngineSettings("m", data_parallel_size=2, **settings), cards(*present))
    assert [tuple(card.device for card in subset) for subset in found] == subsets


@pytest.mark.parametrize(
    ("present", "settings", "message"),
    [
        (FOUR[:1], {}, "-dp 2 needs 2 cards, but this machine has 1.* --devices xpu:0,xpu:0"),
        (FOUR[:2], {"tensor_parallel_size": 2}, "needs 4 cards.* --devices xpu:0,xpu:0,xpu:1,xpu:1"),
        (FOUR[:3], {"devices": FOUR[:3]}, "a multiple of 2 devices, but --devices names 3"),
        (FOUR, {"nnodes": 2}, "Replicas share one machine"),
    ],
)
def test_too_few_devices_are_refused_with_a_cure(monkeypatch, present, settings, message):
    monkeypatch.setattr(replicas, "local_cards", lambda _: cards(*present))
    with pytest.raises(TandemError, match=message):
        prepare_replicas(EngineSettings("m", data_parallel_size=2, **settings))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(write_checkpoint(tmp_path_factory.mktemp("model")))


def test_replicas_on_one_card_divide_what_is_free_of_it(monkeypatch, folder):
    for module in (replicas, prepare):
        monkeypatch.setattr(module, "local_cards", lambda settings: cards(*settings.devices))
    monkeypatch.setattr(replicas, "check_commit_limit", lambda needed: None)  # Windows would count the made-up cards.

    def planned(*devices):
        deployments = prepare_replicas(EngineSettings(folder, devices=devices, data_parallel_size=2, host_cache_gb=4))
        assert [one.settings.host_cache_gb for one in deployments] == [2, 2]
        return [one.placements[0].planned_bytes / GIB for one in deployments]

    assert all(16 < size < 20 for size in planned("xpu:0", "xpu:1"))
    assert all(6 < size < 10 for size in planned("xpu:0", "xpu:0"))


def test_replicas_on_the_cpu_divide_its_cores(monkeypatch, folder):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(env, "_usable_cores", lambda: 8)
    deployments = prepare_replicas(
        EngineSettings(folder, devices=("cpu",), data_parallel_size=2, pipeline_parallel_size=2)
    )
    assert [[placement.threads for placement in one.placements] for one in deployments] == [[2, 2], [2, 2]]
