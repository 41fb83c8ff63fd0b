"""Finds the cards without touching one: the drivers are asked in isolated processes."""

import importlib.util
import logging
import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path

import psutil
from msgspec import Struct, convert
from msgspec.structs import replace

from tandem.contracts.deployment import DeviceInfo
from tandem.errors import TandemError
from tandem.host.env import masked, without_oneapi
from tandem.host.isolated import IsolatedJob, JobResult, run_jobs
from tandem.settings import EngineSettings

_MASKS = {"xpu": ("ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR"), "cuda": ("CUDA_VISIBLE_DEVICES",)}
_EVERY_INTEL_MASK = [str(number) for number in range(16)]
_SCANS_AT_ONCE = 2

log = logging.getLogger(__name__)


class ScannedDevice(Struct):
    """A card as `probes/list_devices.py` reports it."""

    name: str
    memory_bytes: int
    driver: str
    uuid: str = ""
    integrated: bool = False
    free_bytes: int | None = None
    mask: str | None = None
    """The ZE_AFFINITY_MASK under which the card was found, if the cards had to be scanned one by one."""


def local_cards(settings: EngineSettings) -> list[DeviceInfo]:
    """Return this machine's cards: those of --devices, else all that it has, else its CPU."""
    return named_cards(settings.devices) if settings.devices else find_cards() or [cpu_card()]


def find_cards() -> list[DeviceInfo]:
    """Return the cards to use when the user names none. An integrated GPU counts only if a mask of theirs picks it."""
    kind = accelerator_kind()
    if kind is None:
        return []
    seen = _scan(kind)
    picked = any(re.search(r"\d", os.environ.get(name, "")) for name in _MASKS[kind])
    indices = [index for index, card in enumerate(seen) if not card.integrated]
    if seen and not indices:
        if picked:
            indices = list(range(len(seen)))
        else:
            log.warning("Leaving out the integrated %s. To use it, pass --devices %s:0.", seen[0].name, kind)
    if not seen:
        log.warning("PyTorch is built for %s but sees no card%s. %s", kind, _mask_note(kind), _DRIVER_ADVICE[kind])
    return list(_cards(kind, seen, indices).values())


def named_cards(devices: Sequence[str]) -> list[DeviceInfo]:
    """Return the card for each name: `cpu`, `xpu:N` or `cuda:N`.

    N counts among the cards that the user's masks leave.
    """
    parsed = [_parse(device) for device in devices]
    kinds = sorted({kind for kind, _ in parsed})
    if len(kinds) != 1:
        raise TandemError(f"--devices must name devices of one kind, not {' and '.join(kinds) or 'none'}.")
    kind = kinds[0]
    if kind == "cpu":
        return [cpu_card()] * len(devices)
    if accelerator_kind() != kind:
        build = "https://download.pytorch.org/whl/xpu" if kind == "xpu" else "PyPI or download.pytorch.org"
        raise TandemError(
            f"--devices names {kind}, but the installed PyTorch is not built for it. Install its {kind} build "
            f"from {build}, or leave out --devices."
        )
    seen = _scan(kind)
    for _, index in parsed:
        if index >= len(seen):
            there = ", ".join(f"{kind}:{number} ({card.name})" for number, card in enumerate(seen))
            found = f"The cards are {there}." if seen else f"No card was found. {_DRIVER_ADVICE[kind]}"
            raise TandemError(f"There is no {kind}:{index}{_mask_note(kind)}. {found}")
    cards = _cards(kind, seen, sorted({index for _, index in parsed}))
    return [cards[index] for _, index in parsed]


def cpu_card() -> DeviceInfo:
    memory = psutil.virtual_memory()
    name = f"CPU ({platform.machine()})"
    return DeviceInfo("cpu", name, memory.total, mask={"CUDA_VISIBLE_DEVICES": ""}, free_bytes=memory.available)


def accelerator_kind() -> str | None:
    """Return what the installed PyTorch is built for, read from its files: importing it takes seconds."""
    package = importlib.util.find_spec("torch")
    if package is None or package.origin is None:
        raise TandemError("PyTorch is not installed. The README's first command installs the build for this machine.")
    text = Path(package.origin).with_name("version.py").read_text(encoding="utf-8")
    for field, kind in (("xpu", "xpu"), ("cuda", "cuda"), ("hip", "cuda")):
        if re.search(rf"^{field}\b[^=\n]*= *['\"][^'\"]", text, re.MULTILINE):
            return kind
    return None


_DRIVER_ADVICE = {
    "xpu": "Check that Intel's Level Zero driver is installed and that this user is in the render group.",
    "cuda": "Check that nvidia-smi lists the card, and that the driver is new enough for this PyTorch.",
}


def _parse(device: str) -> tuple[str, int]:
    match = re.fullmatch(r"(cpu|xpu|cuda)(?::([0-9]{1,3}))?", device.strip().lower())
    if not match:
        raise TandemError(f"{device!r} is not a device. Write cpu, xpu:N or cuda:N, as in --devices xpu:0,xpu:1.")
    return match[1], int(match[2] or 0)


def _mask_note(kind: str) -> str:
    masks = [f"{name}={os.environ[name]}" for name in _MASKS[kind] if name in os.environ]
    return f" under {' and '.join(masks)}" if masks else ""


def _scan(kind: str) -> list[ScannedDevice]:
    """Return the devices that a process sees under the user's own masks."""
    (result,) = _scan_under(kind, [{}])
    if result.reports:
        return convert(result.reports[0], list[ScannedDevice])
    failure = result.error or "gave no answer"
    if kind == "xpu" and (seen := _scan_each_alone()):
        log.warning(
            "Asking Intel's driver %s for all cards at once %s. Each card works alone, which is how Tandem uses them. "
            "Releases 25.44 to 26.09 are reported to fail so (intel/compute-runtime#921); upgrade the driver.",
            seen[0].driver,
            failure,
        )
        return seen
    raise TandemError(
        f"Asking the {kind} driver for its cards {failure}. "
        f"{_DRIVER_ADVICE[kind]} To run without a card, pass --devices cpu."
    )


def _scan_each_alone() -> list[ScannedDevice]:
    """Scan the Intel cards one mask at a time, and return what a joint scan would have shown."""
    masks = _selected(_mask_entries("xpu") or _EVERY_INTEL_MASK)
    seen: list[ScannedDevice] = []
    for first in range(0, len(masks), _SCANS_AT_ONCE):
        batch = masks[first : first + _SCANS_AT_ONCE]
        results = _scan_under("xpu", [{"ZE_AFFINITY_MASK": mask} for mask in batch])
        found = [
            replace(convert(result.reports[0][0], ScannedDevice), mask=mask)
            for mask, result in zip(batch, results, strict=True)
            if any(result.reports)
        ]
        seen += found
        if not found or results[-1].reports == [[]]:  # The masks have gone past the last card.
            break
    return [card for card in seen if not card.integrated] or seen


def _selected(masks: list[str]) -> list[str]:
    """Return the masks of the cards that ONEAPI_DEVICE_SELECTOR leaves, or none if its syntax is beyond a list."""
    selector = os.environ.get("ONEAPI_DEVICE_SELECTOR", "").strip()
    if not re.search(r"[\d!]", selector):
        return masks
    if not (match := re.fullmatch(r"level_zero:(\d+(?:,\d+)*)", selector)):
        return []
    numbers = {int(number) for number in match[1].split(",")}
    return [mask for number, mask in enumerate(masks) if number in numbers]


def _mask_entries(kind: str) -> list[str]:
    return [entry.strip() for entry in os.environ.get(_MASKS[kind][0], "").split(",") if entry.strip()]


def _scan_under(kind: str, masks: Sequence[dict[str, str]]) -> list[JobResult]:
    environment = without_oneapi(os.environ) if kind == "xpu" else os.environ
    return run_jobs(
        [IsolatedJob("tandem.probes.list_devices", kind, masked(mask, environment)) for mask in masks], timeout=10
    )


def _cards(kind: str, seen: list[ScannedDevice], indices: list[int]) -> dict[int, DeviceInfo]:
    variable = _MASKS[kind][0]
    entries = _mask_entries(kind)
    if kind == "cuda":
        masks = {index: entries[index] if entries else str(index) for index in indices}
    else:
        masks = _intel_masks(seen, indices, entries or _EVERY_INTEL_MASK)
    return {
        index: DeviceInfo(
            device=f"{kind}:{index}",
            name=seen[index].name,
            memory_bytes=seen[index].memory_bytes,
            driver=seen[index].driver,
            mask={variable: mask},
            free_bytes=seen[index].free_bytes,
        )
        for index, mask in masks.items()
    }


def _intel_masks(seen: list[ScannedDevice], indices: list[int], candidates: list[str]) -> dict[int, str]:
    """Return the ZE_AFFINITY_MASK that shows each card alone, found by trying masks and comparing UUIDs.

    Level Zero's numbers are not PyTorch's: PyTorch skips an integrated GPU when there is a discrete one, and counts
    only what ONEAPI_DEVICE_SELECTOR leaves.
    """
    masks = {index: card.mask for index, card in enumerate(seen) if card.mask is not None}
    while candidates and not masks.keys() >= set(indices):
        batch, candidates = candidates[: len(seen)], candidates[len(seen) :]
        results = _scan_under("xpu", [{"ZE_AFFINITY_MASK": mask} for mask in batch])
        for mask, result in zip(batch, results, strict=True):
            view = convert(result.reports[0], list[ScannedDevice]) if result.reports else []
            # Cards that report the same UUID are paired with their masks in order.
            matches = [index for index, card in enumerate(seen) if view and card.uuid == view[0].uuid]
            if unmasked := [index for index in matches if index not in masks]:
                masks[unmasked[0]] = mask
        # A crash is no reason to stop: the mask may have shown an integrated GPU that PyTorch cannot open.
        if all(result.reports == [[]] for result in results):
            break
    if lost := [index for index in indices if index not in masks]:
        raise TandemError(
            f"No value of ZE_AFFINITY_MASK shows xpu:{lost[0]} ({seen[lost[0]].name}) alone{_mask_note('xpu')}. "
            "Set ZE_AFFINITY_MASK to the cards' Level Zero numbers, such as 0,1, and unset ONEAPI_DEVICE_SELECTOR."
        )
    return {index: masks[index] for index in indices}
