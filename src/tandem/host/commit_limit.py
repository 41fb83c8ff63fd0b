"""Checks that Windows can commit the memory that a server needs.

Windows backs every allocation with RAM or with space in the page file, and that includes allocations in VRAM. The sum
of the two is the commit limit. So a model that fills two 32 GB cards can fail to load while both cards have room.
"""

import ctypes
import math
import os
import re
import shutil
import sys
from collections.abc import Iterable
from dataclasses import dataclass

from tandem.contracts.tensor_spec import GIB
from tandem.errors import TandemError

_MIB = 1 << 20
_ESTIMATE_ERROR = 0.1
"""The need is an estimate, so a start is refused only if it would fail even with this share less."""
_HEADROOM_BYTES = 8 * GIB
"""What the advised size of the page file leaves for programs that start later."""
_MEMORY_SETTINGS = r"SYSTEM\CurrentControlSet\Control\Session Manager\Memory Management"
WHERE_TO_SET = "SystemPropertiesAdvanced > Performance > Settings > Advanced > Virtual memory"


@dataclass(frozen=True)
class CommitLimit:
    """The state of Windows's commit accounting, in bytes."""

    ram: int
    limit: int
    """RAM plus the present size of the page files."""
    available: int
    """The part of `limit` that no program has committed."""
    growth: int
    """How much the page files can still grow."""


def commit_bytes(host_bytes: int, ranks: Iterable[tuple[str, int]]) -> int:
    """Return what a layout commits: its host RAM and its VRAM. `ranks` holds each rank's device and total bytes.

    The result is 0 for CPU ranks, whose memory plan already fits the free RAM.
    """
    vram = sum(size for device, size in ranks if device != "cpu")
    return host_bytes + vram if vram else 0


def check_commit_limit(needed: int) -> str | None:
    """Return a warning if `needed` bytes cannot be committed now. Raises TandemError if they clearly never can."""
    commit = read_commit_limit()
    if commit is None or needed <= commit.available:
        return None
    page_file = commit.limit - commit.ram + needed - commit.available + _HEADROOM_BYTES
    cause = (
        f"Windows counts VRAM against its commit limit, which is RAM plus the page file. This server needs about "
        f"{needed / GIB:.0f} GiB; {commit.available / GIB:.0f} of {commit.limit / GIB:.0f} GiB are free, and the page "
        f"file can grow by {commit.growth / GIB:.0f} GiB."
    )
    cure = (
        f"set the page file's initial size to {math.ceil(page_file / GIB) * 1024} MB ({WHERE_TO_SET}), "
        "or lower --gpu-memory-utilization or --host-cache-gb."
    )
    if needed * (1 - _ESTIMATE_ERROR) > commit.available + commit.growth:
        raise TandemError(f"{cause} To start, {cure}")
    return f"{cause} If loading runs out of memory, {cure}"


def commit_warning(needed: int) -> str | None:
    """Return the message of `check_commit_limit`, whether that message is a warning or a refusal."""
    try:
        return check_commit_limit(needed)
    except TandemError as error:
        return str(error)


def read_commit_limit() -> CommitLimit | None:
    """Return this machine's commit accounting, or None if the machine does not run Windows or does not answer."""
    if sys.platform != "win32":
        return None
    import winreg

    # MEMORYSTATUSEX: its 32-bit length and load, then RAM (total, free), commit (limit, free) and three more figures.
    status = (ctypes.c_uint64 * 8)(64)
    if not ctypes.windll.kernel32.GlobalMemoryStatusEx(status):
        return None
    ram, limit, available = status[1], status[3], status[4]
    try:
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _MEMORY_SETTINGS) as key:
            page_files = winreg.QueryValueEx(key, "PagingFiles")[0]
    except OSError:
        page_files = [r"?:\pagefile.sys"]  # Windows's default
    return CommitLimit(ram, limit, available, page_file_growth(page_files, ram, limit - ram))


def page_file_growth(page_files: Iterable[str], ram: int, present_size: int) -> int:
    r"""Return how much the page files can grow, given their settings in the registry.

    `C:\pagefile.sys 4096 8192` has an initial and a largest size in MiB. With zeros or no sizes, Windows lets the file
    grow to three times RAM, but to no more than an eighth of its volume. The drive `?` is Windows's own choice.
    """
    largest = free = 0
    for setting in page_files:
        if not (match := re.search(r"([a-z?]:)\\\S+(?:\s+\d+\s+(\d+))?", setting, re.IGNORECASE)):
            continue
        drive = os.environ.get("SYSTEMDRIVE", "C:") if match[1] == "?:" else match[1]
        try:
            volume = shutil.disk_usage(drive + "\\")
        except OSError:
            continue
        largest += int(match[2] or 0) * _MIB or min(max(3 * ram, 4 * GIB), volume.total // 8)
        free += volume.free
    return max(0, min(largest - present_size, free))
