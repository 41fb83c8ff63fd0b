"""The hardware readers, on saved system files."""

import sys
from pathlib import Path

import pytest
import yaml

from tandem.cli.hardware.programs import card_ecc, kernel_messages, run_program
from tandem.cli.hardware.summary import hardware_lines, hardware_warnings, read_hardware

SAVED = yaml.safe_load((Path(__file__).parent / "samples/two-b70s.yaml").read_text(encoding="utf-8"))
COLUMNS = ("vendor", "device", "class", "current_link_speed", "current_link_width", "max_link_speed", "max_link_width")
FIRST_CONNECTOR = "bus/pci/devices/0000:01:00.0"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def add_device(root, path, values):
    folder = root / "devices/pci0000:00" / path
    write(folder, dict(zip(COLUMNS, values, strict=True)))
    (root / "bus/pci/devices").mkdir(parents=True, exist_ok=True)
    (root / "bus/pci/devices" / folder.name).symlink_to(folder)


@pytest.fixture
def root(tmp_path):
    if sys.platform == "win32":
        pytest.skip("sysfs names hold colons")
    for path, values in SAVED["devices"].items():
        add_device(tmp_path, path, values)
    write(tmp_path, SAVED["files"])
    for name, target in SAVED["links"].items():
        (tmp_path / name).symlink_to(tmp_path / target)
    return tmp_path


def programs(outputs):
    return lambda command: outputs.get(" ".join(command))


def warnings_about(root, bus_id):
    return [warning for warning in hardware_warnings(read_hardware(root, programs({}))) if bus_id in warning]


def test_two_b70s_are_described_by_their_slots_and_not_by_their_inner_bridges(root):
    lines = list(hardware_lines(read_hardware(root, programs(SAVED["programs"]))))
    assert lines[:8] == [
        "0000:03:00.0: Intel 0xe223, driver xe",
        "  PCIe 5.0 x16 now; the card allows PCIe 5.0 x16, the slot PCIe 5.0 x16",
        "  BAR 32 GiB (Resizable BAR on), IOMMU translating",
        "0000:09:00.0: Intel 0xe223, driver xe",
        "  PCIe 4.0 x8 now; the card allows PCIe 5.0 x16, the slot PCIe 4.0 x8; behind a PCIe 4.0 x4 uplink",
        "  BAR 256 MiB (Resizable BAR off), IOMMU passthrough",
        "ECC of the cards: enabled on 0000:03:00.0, disabled on 0000:09:00.0",
        "ECC of the host's RAM: 0 corrected and 0 uncorrected errors",
    ]


def test_each_problem_gets_one_warning(root):
    warnings = hardware_warnings(read_hardware(root, programs(SAVED["programs"])))
    expected = ["03:00.0 has ECC on", "09:00.0 has no Resizable BAR", "through PCIe 4.0 x4", "kernel has logged errors"]
    assert all(words in warning for words, warning in zip(expected, warnings, strict=True))


def test_only_the_kernels_messages_about_the_cards_and_their_bridges_are_kept(root):
    messages = read_hardware(root, programs(SAVED["programs"]))["kernel_messages"]
    assert len(messages["latest"]) == 5 and "SerialNumber" not in str(messages) and "nvme" not in str(messages)
    expected = ["Small BAR", "Engine reset", "DMAR"]
    assert all(words in line for words, line in zip(expected, messages["errors"], strict=True))
    assert "Uncorrectable" in messages["errors_of_previous_boot"][0]


def test_an_idle_or_sleeping_link_is_no_problem_but_lost_lanes_are(root):
    write(root / FIRST_CONNECTOR, {"current_link_speed": "2.5 GT/s"})
    assert warnings_about(root, "03:00.0") == []
    write(root / FIRST_CONNECTOR, {"current_link_speed": "Unknown", "current_link_width": "63"})
    assert warnings_about(root, "03:00.0") == []
    assert "  the slot's link is not shown" in hardware_lines(read_hardware(root, programs({})))
    write(root / FIRST_CONNECTOR, {"current_link_speed": "32.0 GT/s PCIe", "current_link_width": "1"})
    (warning,) = warnings_about(root, "03:00.0")
    assert "PCIe 5.0 x1" in warning and "allow x16" in warning


def test_a_card_without_a_switch_and_one_in_a_virtual_machine(root):
    port = ["0x1b36", "0x000c", "0x060400", "16.0 GT/s PCIe", "16", "16.0 GT/s PCIe", "32"]
    for number, card in (
        ("a", ["0x10de", "0x2335", "0x030200", *port[3:6], "16"]),
        ("b", SAVED["devices"]["0000:00:01.0/0000:01:00.0/0000:02:01.0/0000:03:00.0"]),
    ):
        add_device(root, f"0000:00:1{number}.0", port)
        add_device(root, f"0000:00:1{number}.0/0000:2{number}:00.0", card)
    nvidia, arc = read_hardware(root, programs({}))["pci_cards"][2:]
    assert (nvidia["link"], nvidia["slowest_uplink"], nvidia["iommu"]) == ({"generation": 4, "lanes": 16}, None, "off")
    assert (arc["link"], arc["bar_bytes"]) == (None, None)
    assert ["no kernel driver" in warning for warning in warnings_about(root, "2b:00.0")] == [True]


def test_errors_in_the_hosts_ram_get_a_warning(root):
    write(root, {"devices/system/edac/mc/mc1/ce_count": "7"})
    assert any("host's RAM" in warning for warning in hardware_warnings(read_hardware(root, programs({}))))


def test_a_system_that_shows_nothing_says_so_and_warns_of_nothing(tmp_path):
    hardware = read_hardware(tmp_path, programs({"xpu-smi discovery -j": "Error: no permission"}))
    assert sum("not read" in line for line in hardware_lines(hardware)) == 3
    assert list(hardware_warnings(hardware)) == []


def test_nvidias_ecc_and_errors_and_a_user_who_may_read_only_the_journal():
    run = programs(
        {
            "nvidia-smi --query-gpu=pci.bus_id,ecc.mode.current --format=csv,noheader": (
                "00000000:1B:00.0, Enabled\r\n00000000:2B:00.0, [N/A]\r\n"
            ),
            "journalctl --dmesg --quiet --no-pager --no-hostname --lines=20000 --boot=0": (
                "Mar 02 09:14:07 kernel: NVRM: Xid (PCI:0000:1b:00): 79, GPU has fallen off the bus.\n"
            ),
        }
    )
    assert card_ecc(run) == {"0000:1b:00.0": "enabled"}
    assert "Xid" in kernel_messages(run, [])["errors"][0]


def test_a_missing_or_failing_program_gives_nothing():
    assert run_program(["tandem-no-such-program"]) is None
    assert run_program([sys.executable, "-c", "print(1); raise SystemExit(1)"]) is None
    assert run_program([sys.executable, "-c", "print(1)"]).strip() == "1"
