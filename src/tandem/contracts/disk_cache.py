"""The disk cache's files, and the jobs that fill and read them.

An entry is one page or one snapshot, and has a file for each rank: HEADER, the tensors in the order of `PoolLayout`,
and a CRC-32 of the file's name and those tensors. Ranks read files and write drafts. The front end renames a draft
once every rank has written its own, and it alone deletes.
"""

from pathlib import Path

from msgspec import Struct

VERSION = 1
"""Raise it when the files change, or the meaning of any tensor in a page or a snapshot."""
HEADER = b"Tandem cache" + VERSION.to_bytes(4, "little")
CHECKSUM_BYTES = 4
DRAFT_SUFFIX = ".tmp"


class DiskJob(Struct, frozen=True, tag=True):
    """Starts after the plans sent before it, and runs beside later ones. One read and one write may be under way."""

    write: bool
    folder: str
    snapshots: list[tuple[str, int]]
    """(entry, index in the pool)."""
    pages: list[tuple[str, int]]


class DiskResult(Struct, frozen=True, tag=True):
    """From every rank, for each job."""

    write: bool
    failed: dict[str, str]
    """Entries, each with the reason."""


def entry_file(folder: str | Path, entry: str, rank: int, draft: bool = False) -> Path:
    return Path(folder, f"{entry}.{rank}{DRAFT_SUFFIX * draft}")
