"""Collects the hardware facts for `tandem doctor` and `tandem report`, and words them as lines and warnings."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import psutil

from tandem.cli.hardware.pci import PciCard, PcieLink, find_pci_cards, read_value
from tandem.cli.hardware.programs import Run, card_ecc, kernel_messages, run_program
from tandem.contracts.tensor_spec import GIB

_SLOW_LINK_GIGABYTES_PER_SECOND = 10
"""PCIe 3.0 x8 and 4.0 x4 are slower than this. On such links, exchanges take much of a tensor-parallel prefill."""
_SHOWN_ERRORS = 5


def read_hardware(sys_folder: Path = Path("/sys"), run: Run = run_program) -> dict[str, Any]:
    """Return what this user may read about the machine and its cards, as JSON data."""
    cards = find_pci_cards(sys_folder)
    return {
        "cores": os.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "pci_cards": msgspec.to_builtins(cards),
        "card_ecc": card_ecc(run),
        "host_ecc_errors": _host_ecc_errors(sys_folder),
        "kernel_messages": kernel_messages(run, [name for card in cards for name in (card.bus_id, *card.bridges)]),
    }


def hardware_lines(hardware: dict[str, Any]) -> Iterator[str]:
    """Yield the facts as text. What could not be read is named too, so that nobody takes it for a pass."""
    cards, ecc = _cards(hardware), hardware["card_ecc"]
    for card in cards:
        yield f"{card.bus_id}: {card.vendor} {card.device_id}, driver {card.driver or 'none'}"
        yield f"  {_describe_link(card)}"
        yield f"  BAR {_describe_bar(card)}, IOMMU {card.iommu}"
    if not cards:
        yield "PCIe links, Resizable BAR and IOMMU: not read, because the system lists no card in /sys"
    states = ", ".join(f"{state} on {bus_id}" for bus_id, state in ecc.items())
    yield f"ECC of the cards: {states or 'not read; it needs xpu-smi or nvidia-smi, and may need root'}"
    if errors := hardware["host_ecc_errors"]:
        yield f"ECC of the host's RAM: {errors['corrected']} corrected and {errors['uncorrected']} uncorrected errors"
    else:
        yield "ECC of the host's RAM: none reported"
    messages = hardware["kernel_messages"]
    if messages is None:
        yield "Kernel messages: not read; on Linux they need root or the adm group"
        return
    for title, field in (("this boot", "errors"), ("the previous boot", "errors_of_previous_boot")):
        if messages[field] or field == "errors":
            yield f"Kernel errors about the cards in {title}:{'' if messages[field] else ' none'}"
            yield from (f"  {line}" for line in messages[field][-_SHOWN_ERRORS:])


def hardware_warnings(hardware: dict[str, Any]) -> Iterator[str]:
    """Yield a warning for each fact that costs speed or memory, or that points to a fault."""
    for card in _cards(hardware):
        yield from _card_warnings(card)
        if card.vendor == "Intel" and hardware["card_ecc"].get(card.bus_id) == "enabled":
            yield (
                f"Card {card.bus_id} has ECC on, which takes an eighth of its memory. "
                "If the model does not fit, `xpu-smi config --memoryecc 0` trades that protection for the memory."
            )
    if any((hardware["host_ecc_errors"] or {}).values()):
        yield "The host's RAM has had ECC errors since the boot. Test the RAM before you suspect a card."
    messages = hardware["kernel_messages"] or {}
    if messages.get("errors") or messages.get("errors_of_previous_boot"):
        yield "The kernel has logged errors about a card. The Hardware section has the latest."


def _cards(hardware: dict[str, Any]) -> list[PciCard]:
    return msgspec.convert(hardware["pci_cards"], list[PciCard])


def _card_warnings(card: PciCard) -> Iterator[str]:
    if card.vendor == "AMD":
        return  # Beside the cards that Tandem uses, this is usually the processor's own GPU.
    if card.driver is None:
        yield f"Card {card.bus_id} has no kernel driver. Install a kernel that supports it; see docs/intel.md."
    if card.vendor == "Intel" and card.bar_bytes and card.bar_bytes < GIB:
        yield (
            f"Card {card.bus_id} has no Resizable BAR, and Intel's compute driver may not start without it. "
            "In the firmware's set-up, turn on Above 4G Decoding and Resizable BAR, and turn off CSM."
        )
    if not (card.link and card.card_limit and card.slot_limit):
        return
    possible_lanes = min(card.card_limit.lanes, card.slot_limit.lanes)
    # An idle link may run at a lower generation, so the generation under load is taken from the limits.
    under_load = PcieLink(min(card.card_limit.generation, card.slot_limit.generation), card.link.lanes)
    slowest = min(filter(None, [under_load, card.slowest_uplink]), key=lambda link: link.gigabytes_per_second)
    if slowest.gigabytes_per_second < _SLOW_LINK_GIGABYTES_PER_SECOND:
        fix = "Use a wider slot that is wired to the CPU"
        if card.link.lanes < possible_lanes:
            fix = f"The card and the slot allow x{possible_lanes}, so reseat the card or look for shared lanes"
        yield f"Card {card.bus_id} reaches the CPU through {slowest}, which slows tensor parallel. {fix}."


def _describe_link(card: PciCard) -> str:
    if not card.link:
        return "the slot's link is not shown"
    text = f"{card.link} now; the card allows {card.card_limit or 'unknown'}, the slot {card.slot_limit or 'unknown'}"
    return f"{text}; behind a {card.slowest_uplink} uplink" if card.slowest_uplink else text


def _describe_bar(card: PciCard) -> str:
    if card.bar_bytes is None:
        return "not shown"
    if card.bar_bytes < GIB:
        return f"{card.bar_bytes >> 20} MiB (Resizable BAR off)"
    return f"{card.bar_bytes // GIB} GiB (Resizable BAR on)"


def _host_ecc_errors(sys_folder: Path) -> dict[str, int] | None:
    """Return the error counts of the host's RAM, or None if no memory controller reports ECC."""
    controllers = list(sys_folder.glob("devices/system/edac/mc/mc[0-9]*"))
    if not controllers:
        return None
    files = {"corrected": "ce_count", "uncorrected": "ue_count"}
    return {kind: sum(int(read_value(one / file) or 0) for one in controllers) for kind, file in files.items()}
