"""Defines the disk cache's file format, and the jobs that write and read the files.

An entry is one page or one snapshot, and has one file for each rank. A file holds HEADER, the tensors in the order of
`PoolLayout`, and a CRC-32 of the file's name and those tensors.

Ranks write only temporary files. The front end renames an entry's files once every rank has written its own and has
passed a canary. Only the front end deletes files.
"""

from pathlib import Path

from msgspec import Struct

VERSION = 1
"""Raise this when the file format changes, or the meaning of any tensor in a page or a snapshot."""
HEADER = b"Tandem cache" + VERSION.to_bytes(4, "little")
CHECKSUM_BYTES = 4
TEMPORARY_SUFFIX = ".tmp"


class DiskJob(Struct, frozen=True, tag=True):
    """An order to every rank to write entries to disk, or to read them onto the card.

    A job starts after the plans that were sent before it, and runs beside later plans. At most one read and one write
    are under way.
    """

    write: bool
    folder: str
    snapshots: list[tuple[str, int]]
    """Like `pages`, pairs of an entry's name and its index in the pool on the card."""
    pages: list[tuple[str, int]]
    host_snapshots: list[tuple[str, int]] = []
    """Like `host_pages`, pairs whose indexes are in the host cache's pools. Only a write has these."""
    host_pages: list[tuple[str, int]] = []


class DiskResult(Struct, frozen=True, tag=True):
    """One rank's answer to a `DiskJob`."""

    write: bool
    failed: dict[str, str]
    """The entries that the rank could not read or write, each with the reason."""


def entry_file(folder: str | Path, entry: str, rank: int, *, temporary: bool = False) -> Path:
    """Return the path of one rank's file of an entry."""
    suffix = TEMPORARY_SUFFIX if temporary else ""
    return Path(folder, f"{entry}.{rank}{suffix}")
