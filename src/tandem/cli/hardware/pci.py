"""Reads each card's PCIe link, memory window (BAR) and IOMMU mode from Linux's sysfs.

An Arc card holds a small PCIe switch, and its GPU sits behind that switch:

    root port 00:01.1  --  upstream port 01:00.0  --  downstream port 02:01.0  --  GPU 03:00.0
                  the slot's link                 inside the card: always reads 2.5 GT/s x1

So the link that matters is read from the switch's upstream port, not from the GPU.
"""

import re
from dataclasses import dataclass
from pathlib import Path

_VENDORS = {"0x8086": "Intel", "0x10de": "NVIDIA", "0x1002": "AMD"}
_DISPLAY_CLASS = "0x03"
_INTEGRATED_INTEL_GPU = "0000:00:02."
_ARC_SWITCH_IDS = ("0x4f", "0xe2")
"""How the device ids of the switches inside Arc A and Arc B cards begin."""
_BUS_ID = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_GENERATIONS = {2.5: 1, 5.0: 2, 8.0: 3, 16.0: 4, 32.0: 5, 64.0: 6}
"""The PCIe generation for each speed in GT/s."""
_WIDTHS = ("1", "2", "4", "8", "12", "16", "32")
"""A sleeping device reports other widths, such as 0, 63 or 255."""
_BARS = 6
_IOMMU_MODES = {"identity": "passthrough", "DMA": "translating", "DMA-FQ": "translating"}


@dataclass(frozen=True)
class PcieLink:
    """The speed and the width of one PCIe link."""

    generation: int
    lanes: int

    @property
    def gigabytes_per_second(self) -> float:
        """Return the link's approximate bandwidth in each direction."""
        return self.lanes * 2**self.generation / 8

    def __str__(self) -> str:
        return f"PCIe {self.generation}.0 x{self.lanes}"


@dataclass(frozen=True)
class PciCard:
    """A graphics card as the kernel sees it. A value is None where the system does not show it."""

    bus_id: str
    vendor: str
    device_id: str
    driver: str | None
    bridges: list[str]
    """The bus ids of the bridges between the CPU and the card's GPU, starting at the CPU."""
    link: PcieLink | None
    """The slot's link now. An idle card may lower its speed to save power."""
    card_limit: PcieLink | None
    slot_limit: PcieLink | None
    slowest_uplink: PcieLink | None
    """The slowest link between the slot and the CPU, if the slot is behind a chipset or a switch."""
    bar_bytes: int | None
    """The size of the largest BAR, through which the CPU reaches the card's memory."""
    iommu: str


def find_pci_cards(sys_folder: Path) -> list[PciCard]:
    """Return the graphics cards, even those that have no driver. The list is empty on Windows and under WSL."""
    return [
        _read_card(entry.resolve())
        for entry in sorted(sys_folder.glob("bus/pci/devices/*"))
        if read_value(entry / "class").startswith(_DISPLAY_CLASS)
        and read_value(entry / "vendor") in _VENDORS
        and not entry.name.startswith(_INTEGRATED_INTEL_GPU)
    ]


def read_value(file: Path) -> str:
    """Return the text of a sysfs file, or an empty string if the system does not show the file."""
    try:
        return file.read_text(encoding="ascii", errors="replace").strip()
    except OSError:
        return ""


def _read_card(gpu: Path) -> PciCard:
    bridges = [parent for parent in reversed(gpu.parents) if _BUS_ID.fullmatch(parent.name)]
    connector = gpu  # The device at the card's end of the slot's link.
    while _is_arc_switch(connector.parent):
        connector = connector.parent
    vendor, driver = _VENDORS[read_value(gpu / "vendor")], gpu / "driver"
    # A virtual machine is given the GPU without the card's switch, so it can see only the link inside the card.
    hidden = vendor == "Intel" and connector == gpu
    uplinks = [_link(bridge, "current") for bridge in bridges if bridge in connector.parent.parents]
    return PciCard(
        bus_id=gpu.name,
        vendor=vendor,
        device_id=read_value(gpu / "device"),
        driver=driver.resolve().name if driver.exists() else None,
        bridges=[bridge.name for bridge in bridges],
        link=None if hidden else _link(connector, "current"),
        card_limit=None if hidden else _link(connector, "max"),
        slot_limit=None if hidden else _link(connector.parent, "max"),
        slowest_uplink=min(filter(None, uplinks), key=lambda link: link.gigabytes_per_second, default=None),
        bar_bytes=_largest_bar(gpu),
        iommu=_iommu_mode(gpu),
    )


def _is_arc_switch(bridge: Path) -> bool:
    return read_value(bridge / "vendor") == "0x8086" and read_value(bridge / "device").startswith(_ARC_SWITCH_IDS)


def _link(device: Path, which: str) -> PcieLink | None:
    """Return a device's `current` or `max` link. The speed reads like `16.0 GT/s PCIe`, `8 GT/s` or `Unknown`."""
    speed = re.match(r"(\d+(?:\.\d+)?) GT/s", read_value(device / f"{which}_link_speed"))
    width = read_value(device / f"{which}_link_width")
    if not speed or float(speed[1]) not in _GENERATIONS or width not in _WIDTHS:
        return None
    return PcieLink(_GENERATIONS[float(speed[1])], int(width))


def _largest_bar(gpu: Path) -> int | None:
    """Return the size of the largest BAR. The first lines of `resource` have each BAR's start, end and flags."""
    ranges = re.findall(r"^(0x\w+) (0x\w+) ", read_value(gpu / "resource"), re.MULTILINE)[:_BARS]
    return max((int(end, 16) - int(start, 16) + 1 for start, end in ranges if int(end, 16)), default=None)


def _iommu_mode(gpu: Path) -> str:
    if not (gpu / "iommu_group").exists():
        return "off"
    return _IOMMU_MODES.get(read_value(gpu / "iommu_group" / "type"), "on")
