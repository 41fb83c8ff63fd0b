"""The choice of layout and link, with imagined cards and a scripted link trial."""

import subprocess
import sys

import pytest
from msgspec.structs import replace

from tandem.contracts.deployment import DeviceInfo, Transports
from tandem.engine.status import fixed_status
from tandem.errors import TandemError
from tandem.host import cluster
from tandem.host.env import worker_environment
from tandem.host.probe_cache import clear_probe_cache
from tandem.placement import devices, link_probe, prepare
from tandem.placement.link_probe import LinkResult
from tandem.settings import EngineSettings
from tests.support.models.checkpoints import write_checkpoint

GIB = 2**30
ARCS = [
    DeviceInfo(f"xpu:{index}", "Arc Pro B70", 32 * GIB, mask={"ZE_AFFINITY_MASK": str(index)}) for index in range(4)
]


def measured(latency_us, rate=9):
    """On a card that reads the small test model as slowly as a B70 reads a large one."""
    return LinkResult(latency_us=latency_us, gigabytes_per_second=rate, memory_gigabytes_per_second=0.04)


GOOD, BAD = measured(40), LinkResult("an eager all-reduce gave 3 wrong values")
SLOW = measured(5000)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(write_checkpoint(tmp_path_factory.mktemp("model")))


class Machine:
    def __init__(self, folder):
        self.folder, self.cards, self.trials = folder, ARCS[:2], []
        self.eager = self.graphs = GOOD
        self.hosts = dict.fromkeys(("shm", "shm-staged", "gloo"), SLOW) | {"shm-polling": measured(6000)}
        self.host_trials, self.working_setting = [], None

    def run_link_test(self, cards, test):
        if test.link != "device":
            self.host_trials.append(test.link)
            return self.hosts[test.link]
        self.trials.append(test)
        if self.working_setting not in (None, test.setting):
            return BAD
        link_result = self.graphs if test.graphs else self.eager
        return link_result() if callable(link_result) else link_result

    def named(self, names):
        return [devices.cpu_card() if name == "cpu" else self.cards[int(name[-1])] for name in names]

    def prepare(self, tp=None, pp=None, devices=None, **more):
        sizes = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp}
        devices = devices and tuple(devices.split(","))
        return prepare.prepare(EngineSettings(self.folder, devices=devices, **sizes, **more))


@pytest.fixture
def machine(folder, monkeypatch, tmp_path):
    machine = Machine(folder)
    monkeypatch.setenv("TANDEM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(devices, "find_cards", lambda: machine.cards)
    monkeypatch.setattr(devices, "named_cards", machine.named)
    monkeypatch.setattr(link_probe, "run_link_test", machine.run_link_test)
    monkeypatch.setattr(link_probe, "sys", type("Linux", (), {"platform": "linux"}))
    return machine


def outline(deployment):
    shard = deployment.placements[0].shard
    status = fixed_status(deployment, [])
    return shard.tp_size, shard.stages, status["link"], status["link_in_graphs"]


def test_two_cards_with_a_proved_link_get_tensor_parallel(machine):
    deployment = machine.prepare()
    assert outline(deployment) == (2, 1, "device", True)
    assert [placement.card for placement in deployment.placements] == ARCS[:2]
    assert [check.passed for check in deployment.checks if "device" in check.subject] == [True, True]
    assert "predicted at" in deployment.reason and "device takes 40 us" in deployment.reason


def test_a_link_that_fails_only_in_graphs_is_used_outside_them(machine):
    machine.graphs = BAD
    assert outline(machine.prepare()) == (2, 1, "device", False)


def test_eager_serving_does_not_risk_the_graph_trial(machine):
    assert outline(machine.prepare(enforce_eager=True)) == (2, 1, "device", False)
    assert [test.graphs for test in machine.trials] == [False]


def test_a_failed_link_steps_down_as_far_as_the_flags_allow(machine):
    machine.eager = BAD
    chosen = machine.prepare()
    assert outline(chosen) == (1, 2, "host", False)
    assert BAD.error in chosen.reason and not any(c.passed for c in chosen.checks if "device" in c.subject)
    assert outline(machine.prepare(tp=2)) == (2, 1, "host", False)
    for tp in (None, 2):
        with pytest.raises(TandemError, match=r"--link device cannot be honoured.*wrong values.*--forget"):
            machine.prepare(tp=tp, link="device")
    assert [test.setting for test in machine.trials] == ["default", "tcp", "peers visible", "ring"]


def test_a_result_holds_until_it_is_forgotten_or_a_link_setting_changes(machine, monkeypatch):
    machine.prepare()
    assert all(check.remembered for check in machine.prepare().checks)
    assert len(machine.trials) == 2
    monkeypatch.setenv("CCL_TOPO_P2P_ACCESS", "0")
    machine.prepare()
    clear_probe_cache()
    machine.prepare()
    assert len(machine.trials) == 6


def test_a_probe_that_never_returned_is_not_repeated(machine):
    starts_meanwhile = []
    machine.eager = lambda: starts_meanwhile.append(machine.prepare()) or GOOD
    machine.prepare()
    (after_the_freeze,) = starts_meanwhile
    assert outline(after_the_freeze) == (1, 2, "host", False)
    assert "wedged" in after_the_freeze.reason and "--forget" in after_the_freeze.reason


def test_the_plan_counts_graphs_for_the_link_that_was_chosen(machine):
    whole = machine.prepare(tp=2)
    clear_probe_cache()
    machine.graphs = BAD
    cut = machine.prepare(tp=2)
    assert (whole.transports.segmented, cut.transports.segmented) == (False, True)
    assert whole.placements[0].graph_segments < cut.placements[0].graph_segments <= 1200
    assert whole.capacity.pages > cut.capacity.pages


def test_an_interrupt_or_a_full_card_is_not_held_against_the_link(machine):
    def interrupt():
        raise KeyboardInterrupt

    machine.eager = interrupt
    with pytest.raises(KeyboardInterrupt):
        machine.prepare()
    machine.eager = LinkResult("rank 0 crashed with exit code 1 (OutOfMemoryError: XPU out of memory)")
    assert machine.prepare().transports.link == "host"
    machine.eager = GOOD
    assert machine.prepare().transports.link == "device"


@pytest.mark.parametrize(
    ("flags", "expected", "why"),
    [
        ({"link": "host"}, (1, 2), "--link host"),
        ({"devices": "xpu:0,xpu:0"}, (1, 2), "share a card"),
        ({"devices": "xpu:0,xpu:0", "tp": 2}, (2, 1), "share a card"),
        ({"devices": "cpu,cpu"}, (1, 2), "CPU"),
        ({"devices": "cpu", "tp": 2, "pp": 2}, (2, 2), "CPU"),
        ({"pp": 2}, (1, 2), "as asked"),
        ({"layer_partition": (1, 3)}, (1, 2), "as asked"),
        ({"devices": "xpu:0,xpu:1", "tp": 1}, (1, 2), "as asked"),
    ],
)
def test_the_device_link_is_probed_only_where_it_could_serve(machine, flags, expected, why):
    deployment = machine.prepare(**flags)
    assert outline(deployment) == (*expected, "host", False)
    assert why in deployment.reason and not machine.trials


@pytest.mark.parametrize(
    ("results", "layout", "transports"),
    [
        ({}, (1, 2, "host", False), ("shm", "shm")),
        ({"shm": measured(60), "shm-polling": measured(20)}, (2, 1, "host", True), ("shm-polling", "shm")),
        ({"shm": measured(60), "shm-polling": measured(300)}, (2, 1, "host", False), ("shm", "shm")),
        ({"shm": measured(60), "shm-polling": BAD}, (2, 1, "host", False), ("shm", "shm")),
        ({"shm": BAD, "shm-staged": measured(60)}, (2, 1, "host", False), ("shm-staged", "shm-staged")),
        ({"shm": BAD, "shm-staged": BAD}, (1, 2, "host", False), ("gloo", "gloo")),
    ],
)
def test_windows_gets_the_fastest_exact_host_link_and_the_faster_layout(
    machine, monkeypatch, results, layout, transports
):
    monkeypatch.setattr(link_probe.sys, "platform", "win32")
    machine.hosts |= results
    deployment = machine.prepare()
    assert outline(deployment) == layout and "Windows" in deployment.reason and not machine.trials
    assert (deployment.transports.decode, deployment.transports.host) == transports
    fastest = min(link.step_ms for link in deployment.link_measurements if link.step_ms)
    assert (fastest <= deployment.pipeline_step_ms) == (layout[0] == 2)


@pytest.mark.parametrize(("rate", "overlap"), [(9, True), (200, False)])
def test_the_device_link_must_earn_decode_and_prefill_separately(machine, rate, overlap):
    machine.eager = machine.graphs = measured(40, rate)
    assert machine.prepare().transports == Transports("device", "shm", overlap, in_graphs=True)
    clear_probe_cache()
    machine.hosts["shm-polling"] = measured(15)
    assert machine.prepare().transports == Transports("shm-polling", "shm", True, in_graphs=True)
    assert machine.prepare(link="device").transports.decode == "device"


@pytest.mark.parametrize(("setting", "in_graphs"), [("tcp", True), ("peers visible", True), ("ring", False)])
def test_the_workers_get_the_setting_under_which_xccl_passed(machine, setting, in_graphs):
    machine.working_setting = setting
    deployment = machine.prepare()
    assert outline(deployment) == (2, 1, "device", in_graphs)
    environment = worker_environment(deployment, deployment.placements[1])
    assert (environment["FI_PROVIDER"], environment.get("CCL_ALLREDUCE") == "ring") == ("tcp", setting == "ring")
    cards = (environment["ZE_AFFINITY_MASK"], environment.get("ONEAPI_DEVICE_SELECTOR"))
    assert cards == (("0,1", "level_zero:1") if setting == "peers visible" else ("1", None))


def test_a_named_transport_is_used_or_refused(machine):
    assert machine.prepare(tp=2, link="shm-staged").transports.decode == "shm-staged"
    machine.hosts["shm-polling"] = BAD
    with pytest.raises(TandemError, match=r"--link shm-polling cannot be honoured.*wrong values"):
        machine.prepare(tp=2, link="shm-polling")


@pytest.mark.parametrize(
    ("found", "why"), [(ARCS[:3], "does not divide"), ([ARCS[0], replace(ARCS[1], memory_bytes=12 * GIB)], "differ")]
)
def test_cards_that_tensor_parallel_does_not_suit_get_a_pipeline(machine, found, why):
    machine.cards = found
    deployment = machine.prepare()
    assert outline(deployment) == (1, len(found), "host", False) and why in deployment.reason


def test_one_size_is_completed_from_the_devices_but_not_from_the_cards_found(machine):
    machine.cards = ARCS
    assert outline(machine.prepare(tp=2, devices="xpu:0,xpu:1,xpu:2,xpu:3")) == (2, 2, "device", True)
    assert outline(machine.prepare(tp=2))[:2] == (2, 1)
    assert outline(machine.prepare(tp=1)) == (1, 1, "none", False)


def test_with_no_card_ranks_run_on_the_cpu(machine):
    machine.cards = []
    assert outline(machine.prepare()) == (1, 1, "none", False)
    assert [placement.card.device for placement in machine.prepare(pp=3).placements] == ["cpu"] * 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tp": 4}, "needs 4 cards, but there are only 2.*--devices xpu:0,xpu:1,xpu:0,xpu:1"),
        ({"tp": 2, "devices": "xpu:0"}, "multiple of 2 devices, but --devices names 1"),
        ({"tp": 2, "pp": 1, "devices": "cpu,cpu,cpu,cpu"}, "needs 2 devices, but --devices names 4"),
        ({"tp": 0}, "from 1 to"),
        ({"pp": 2, "layer_partition": (1, 1, 2)}, "3 entries"),
        ({"tp": 3, "devices": "cpu"}, "cannot be split"),
        ({"tp": 2, "devices": "cpu", "link": "device"}, "CPU ranks have no device link"),
    ],
)
def test_a_layout_that_cannot_be_is_refused_with_the_numbers(machine, flags, message):
    with pytest.raises(TandemError, match=message):
        machine.prepare(**flags)


def test_memory_that_other_programs_hold_is_left_to_them(machine):
    machine.cards = [DeviceInfo("cuda:0", "H100", 80 * GIB, free_bytes=79 * GIB)]
    assert 60 * GIB < machine.prepare().placements[0].planned_bytes < 72 * GIB
    machine.cards = [replace(machine.cards[0], free_bytes=20 * GIB)]
    assert 10 * GIB < machine.prepare().placements[0].planned_bytes < 20 * GIB
    machine.cards = [replace(machine.cards[0], free_bytes=0)]
    with pytest.raises(TandemError, match=r"Other programs hold 80\.0 GiB of cuda:0"):
        machine.prepare()


def test_ranks_are_dealt_to_the_machines_in_order(machine, monkeypatch):
    monkeypatch.setattr(cluster, "remote_cards", lambda settings: [ARCS[:2]])
    deployment = machine.prepare(tp=2, pp=2, nnodes=2)
    assert [placement.node for placement in deployment.placements] == [0, 0, 1, 1]
    assert deployment.transports.link == "host"
    assert [(one.node, one.card.device) for one in machine.prepare(pp=2, nnodes=2).placements] == [
        (0, "xpu:0"),
        (1, "xpu:0"),
    ]
    with pytest.raises(TandemError, match="2 machines cannot share"):
        machine.prepare(pp=3, nnodes=2)


def test_preparing_does_not_import_torch(folder):
    program = (
        "import sys; from tandem.placement.prepare import EngineSettings, prepare\n"
        "prepare(EngineSettings(sys.argv[1], devices=('cpu', 'cpu'))); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, folder], check=True)
