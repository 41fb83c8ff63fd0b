"""Discovery against a stand-in `torch` package that numbers cards the way the real drivers do."""

import json
import os
import sys

import pytest

from tandem.errors import TandemError
from tandem.host import isolated
from tandem.host.env import rank_environment
from tandem.placement.devices import accelerator_kind, find_cards, named_cards

STAND_IN_TORCH = """
import json, os, time
from types import SimpleNamespace

machine = json.loads(os.environ["MACHINE"])
if machine == "hang":
    time.sleep(600)
if machine == "crash":
    os._exit(77)

def pick(cards, numbers):
    return cards if numbers is None else [cards[int(n)] for n in numbers.split(",") if n and int(n) < len(cards)]

def backend(cards, **more):
    return SimpleNamespace(
        device_count=lambda: len(cards), get_device_properties=lambda index: SimpleNamespace(**cards[index]), **more
    )

intel = pick(machine, os.environ.get("ZE_AFFINITY_MASK"))
if [card["name"] for card in intel] == ["unsupported"]:
    os._exit(1)
if sum(card.get("only_alone", False) for card in intel) > 1:
    raise RuntimeError("level_zero backend failed with error: 2147483646 (UR_RESULT_ERROR_UNKNOWN)")
unselected = len(intel)
selected = os.environ.get("ONEAPI_DEVICE_SELECTOR", "level_zero:gpu").partition(":")[2]
intel = pick(intel, None if selected == "gpu" else selected)
intel = [card for card in intel if card["device_id"] >> 8 == 0xE2] or intel
xpu = backend(intel, is_available=lambda: unselected > 0)
xpu.device_count, xpu.init = lambda: unselected, lambda: setattr(xpu, "device_count", lambda: len(intel))
cuda = backend(pick(machine, os.environ.get("CUDA_VISIBLE_DEVICES")), mem_get_info=lambda index: (2**30, 2**35))
"""


def card(name, device_id=0xE223, **more):
    return {"name": name, "uuid": name, "total_memory": 2**35, "driver_version": "1.14", "device_id": device_id, **more}


IGPU = card("integrated", 0xA780, is_integrated_gpu=True)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def install(kind, devices, **environment):
        (tmp_path / "torch").mkdir()
        (tmp_path / "torch" / "__init__.py").write_text(STAND_IN_TORCH)
        builds = {"cuda": None, "xpu": None} | ({kind: "20260000"} if kind else {})
        lines = [f"{name}: Optional[str] = {value!r}\n" for name, value in builds.items()]
        (tmp_path / "torch" / "version.py").write_text("".join(lines))
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, "torch", raising=False)
        for name in ("ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR", "CUDA_VISIBLE_DEVICES"):
            monkeypatch.delenv(name, raising=False)
        path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
        for name, value in {"PYTHONPATH": path, "MACHINE": json.dumps(devices), **environment}.items():
            monkeypatch.setenv(name, value)

    return install


def summary(found):
    return [(card.device, card.name, *card.mask.values()) for card in found]


def test_the_build_is_read_as_torch_itself_reports_it():
    import torch

    expected = "xpu" if torch.version.xpu else "cuda" if torch.version.cuda or torch.version.hip else None
    assert accelerator_kind() == expected


def test_a_cpu_build_or_cpu_devices_ask_no_driver(machine):
    machine(None, "crash")
    assert find_cards() == []
    assert [card.device for card in named_cards(["cpu", "CPU"])] == ["cpu", "cpu"]
    with pytest.raises(TandemError, match="not built for it"):
        named_cards(["xpu:0"])


def test_masks_skip_an_integrated_gpu_that_level_zero_counts_first(machine):
    machine("xpu", [IGPU, card("left"), card("right")])
    found = find_cards()
    assert summary(found) == [("xpu:0", "left", "1"), ("xpu:1", "right", "2")]
    assert [card.free_bytes for card in found] == [None, None]


def test_a_gpu_that_crashes_pytorch_does_not_hide_the_card_after_it(machine):
    machine("xpu", [card("unsupported", 0x3E92), card("arc")])
    assert summary(find_cards()) == [("xpu:0", "arc", "1")]


def test_the_users_mask_and_selector_both_narrow_the_choice(machine):
    machine("xpu", [card(name) for name in "abcd"], ZE_AFFINITY_MASK="1,2,3", ONEAPI_DEVICE_SELECTOR="level_zero:1,2")
    found = find_cards()
    assert summary(found) == [("xpu:0", "c", "2"), ("xpu:1", "d", "3")]
    environment = rank_environment(found[1], 1, 2)
    assert environment["ZE_AFFINITY_MASK"] == "3"
    assert "ONEAPI_DEVICE_SELECTOR" not in environment


@pytest.mark.parametrize("integrated", [IGPU, card("integrated", 0x64A0)], ids=["flagged", "known by its id"])
def test_an_integrated_gpu_is_used_only_when_named(machine, integrated, monkeypatch, caplog):
    machine("xpu", [integrated])
    assert find_cards() == []
    assert "--devices xpu:0" in caplog.text
    assert summary(named_cards(["xpu:0"])) == [("xpu:0", "integrated", "0")]
    monkeypatch.setenv("ZE_AFFINITY_MASK", "0")
    assert len(find_cards()) == 1


def test_nvidia_cards_follow_the_users_order_and_report_free_memory(machine):
    machine("cuda", [card(name) for name in "abc"], CUDA_VISIBLE_DEVICES="2,0")
    found = named_cards(["cuda:1", "cuda:0", "cuda:0"])
    assert summary(found) == [("cuda:1", "a", "0"), ("cuda:0", "c", "2"), ("cuda:0", "c", "2")]
    assert found[0].free_bytes == 2**30


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        (["xpu:1"], r"no xpu:1 under ZE_AFFINITY_MASK=1\. The cards are xpu:0 \(b\)"),
        (["xpu:0", "cpu"], "one kind"),
        (["gpu0"], "not a device"),
        (["xpu:-1"], "not a device"),
    ],
)
def test_a_wrong_device_is_refused_with_the_cure(machine, devices, message):
    machine("xpu", [card("a"), card("b")], ZE_AFFINITY_MASK="1")
    with pytest.raises(TandemError, match=message):
        named_cards(devices)


@pytest.mark.parametrize(("fault", "message"), [("hang", "hung"), ("crash", "exit code 77")])
def test_a_driver_that_hangs_or_crashes_gives_an_error(machine, monkeypatch, fault, message):
    machine("xpu", fault)
    if fault == "hang":
        monkeypatch.setattr(isolated, "START_SECONDS", 0.5)
    with pytest.raises(TandemError, match=f"{message}.*--devices cpu"):
        find_cards()


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, [("xpu:0", "a", "1"), ("xpu:1", "b", "2"), ("xpu:2", "c", "3")]),
        ({"ZE_AFFINITY_MASK": "2,3"}, [("xpu:0", "b", "2"), ("xpu:1", "c", "3")]),
        ({"ONEAPI_DEVICE_SELECTOR": "level_zero:1,3"}, [("xpu:0", "a", "1"), ("xpu:1", "c", "3")]),
    ],
)
def test_cards_that_fail_together_are_found_one_by_one(machine, caplog, environment, expected):
    machine("xpu", [IGPU, *(card(name, only_alone=True) for name in "abc")], **environment)
    assert summary(find_cards()) == expected
    assert "driver 1.14" in caplog.text and "UR_RESULT_ERROR_UNKNOWN" in caplog.text
    if not environment:
        assert summary(named_cards(["xpu:1"])) == expected[1:2]
