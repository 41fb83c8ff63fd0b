"""Maps memory that the ranks of one machine share.

The memory is private to the user, and is freed with its last process.

On Linux it is an anonymous file, so it takes nothing of /dev/shm, which Docker keeps to 64 MB, and no crash can leave
a name behind. On Windows it is a named section of the paging file, which the system removes with its last handle.
"""

import mmap
import os
import platform
import secrets
import sys

from tandem.host.rendezvous import Rendezvous

_ALIGNMENT = 1 << 16
"""A whole number of pages on either system, as drivers require of memory that they register."""


class SharedMemoryError(RuntimeError):
    """Raised on every rank of the group alike."""


def shared_memory_obstacle() -> str | None:
    if sys.platform not in ("linux", "win32"):
        return "shared memory is used only on Linux and Windows"
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return "the shared-memory link relies on the order in which x86 processors store"
    return None


def share(group: Rendezvous, size: int) -> mmap.mmap:
    """Return one fresh, zeroed mapping that the group's ranks share. All of them must call this together."""
    size = -(-size // _ALIGNMENT) * _ALIGNMENT
    memory, name, error = None, None, None
    if group.rank == 0:
        try:
            memory, name = _create(size)
        except OSError as failure:
            error = str(failure)
    if (name := group.all_gather(name)[0]) and group.rank:
        try:
            memory = _attach(name, size)
        except OSError as failure:
            error = str(failure)
    if errors := list(filter(None, group.all_gather(error))):
        raise SharedMemoryError(f"{size >> 10:,} KiB of memory could not be shared ({errors[0]})")
    assert memory is not None
    return memory


if sys.platform == "win32":

    def _create(size: int) -> tuple[mmap.mmap, str]:
        name = f"Local\\tandem-{secrets.token_hex(16)}"
        return _attach(name, size), name

    def _attach(name: str, size: int) -> mmap.mmap:
        return mmap.mmap(-1, size, tagname=name)

else:

    def _create(size: int) -> tuple[mmap.mmap, str]:
        descriptor = os.memfd_create(f"tandem-{secrets.token_hex(4)}")  # stays open, for the others to find
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, size)
        return mmap.mmap(descriptor, size), f"/proc/{os.getpid()}/fd/{descriptor}"

    def _attach(name: str, size: int) -> mmap.mmap:
        with open(name, "r+b") as file:
            return mmap.mmap(file.fileno(), size)
