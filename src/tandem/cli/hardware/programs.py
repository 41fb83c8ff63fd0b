"""Asks the system's own programs for the cards' ECC state and for the kernel's messages about the cards."""

import contextlib
import json
import re
import subprocess
from collections.abc import Callable, Sequence

Run = Callable[[Sequence[str]], str | None]
"""Runs a command and returns its output, or None if the command is missing, is not allowed, fails or hangs."""

_TIMEOUT_SECONDS = 20
_KEPT_LINES = 30
_JOURNAL = ("journalctl", "--dmesg", "--quiet", "--no-pager", "--no-hostname", "--lines=20000")
_CARD_LINE = re.compile(r"NVRM:|\[xe\]|\[i915\]")
"""Marks a message about a card that need not have the card's bus id: NVIDIA's, and the calls in a stack."""
_ERROR_LINE = re.compile(
    r"\*ERROR\*|engine reset|timedout job|CAT error|fault response|wedged|GPU HANG|coredump has been created"
    r"|\bXid\b|fallen off the bus|AER:.*error|PCIe Bus Error|IO_PAGE_FAULT|DMAR:.*fault|failed to resize|small BAR",
    re.IGNORECASE,
)


def run_program(command: Sequence[str]) -> str | None:
    """Run a real command, as `Run` describes."""
    try:
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_SECONDS, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return result.stdout.decode("utf-8", "replace")


def card_ecc(run: Run) -> dict[str, str]:
    """Return `enabled` or `disabled` by bus id, for each card whose maker's program is installed and knows."""
    states = {}
    table = run(["nvidia-smi", "--query-gpu=pci.bus_id,ecc.mode.current", "--format=csv,noheader"]) or ""
    for line in table.lower().splitlines():
        bus_id, _, state = line.partition(", ")
        states[bus_id[-12:]] = state.strip()  # nvidia-smi writes eight digits for the domain, and the kernel four.
    with contextlib.suppress(ValueError, LookupError, TypeError):
        for card in json.loads(run(["xpu-smi", "discovery", "-j"]) or "")["device_list"]:
            config = json.loads(run(["xpu-smi", "config", "-d", str(card["device_id"]), "-j"]) or "{}")
            states[card["pci_bdf_address"].lower()] = str(config.get("memory_ecc_current_state")).lower()
    return {bus_id: state for bus_id, state in states.items() if state in ("enabled", "disabled")}


def kernel_messages(run: Run, bus_ids: Sequence[str]) -> dict[str, list[str]] | None:
    """Return the kernel's last messages about these PCI devices, or None if this user may not read the kernel's log.

    The errors of the previous boot are included, because a card's fault often ends in a reboot.
    """
    log = run(["dmesg"]) or run([*_JOURNAL, "--boot=0"])
    if not log:
        return None
    lines = _about_cards(log, bus_ids)
    earlier = _about_cards(run([*_JOURNAL, "--boot=-1"]) or "", bus_ids)
    return {
        "latest": lines[-_KEPT_LINES:],
        "errors": list(filter(_ERROR_LINE.search, lines))[-_KEPT_LINES:],
        "errors_of_previous_boot": list(filter(_ERROR_LINE.search, earlier))[-_KEPT_LINES:],
    }


def _about_cards(log: str, bus_ids: Sequence[str]) -> list[str]:
    # Intel's IOMMU names a device without its domain, as in `Request device [03:00.0]`.
    names = [*bus_ids, *(f"[{bus_id.partition(':')[2]}]" for bus_id in bus_ids)]
    return [line[:300] for line in log.splitlines() if _CARD_LINE.search(line) or any(name in line for name in names)]
