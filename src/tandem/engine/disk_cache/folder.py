"""Renames, deletes and lists the files of the disk cache.

Ranks write an entry into a staging folder, of which each group of workers has its own. The files move up into the cache
folder only after those workers have passed a canary. So whenever a process dies, the cache folder holds only checked
state.

    tandem-cache/128-<own>-<parent>.kv.0                       a durable entry's file for rank 0
    tandem-cache/staging-<pid>-<id>/192-<own>-<parent>.kv.0.tmp
    tandem-cache/writes.json                                   the bytes written today
"""

import contextlib
import math
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
import psutil

from tandem.contracts.disk_cache import entry_file
from tandem.engine.disk_cache.names import FILE_NAME

_BLOCK_BYTES = 4096
_STAGING_NAME = re.compile(r"staging-(?P<pid>\d{1,10})-[0-9a-f]{16}")
_STALE_SECONDS = 600
"""Another server's staging folder is deleted when it has not changed for this long. Its entries wait a minute."""


class Files(NamedTuple):
    """The files of one entry: their total size on disk, and the ranks that have one."""

    nbytes: int
    ranks: tuple[int, ...]
    written_at: float = 0.0
    """The newest modification time. Only a survey fills this in."""


class WriteRecord(msgspec.Struct, frozen=True):
    """The bytes that all servers have written to the folder on one day. This is the content of `writes.json`."""

    day: str
    nbytes: int
    version: Literal[1]


class Survey(NamedTuple):
    """What the folder and its disk hold at one moment. Other servers and the user may change both at any time."""

    entries: dict[str, Files]
    """The durable entries."""
    own_staged_bytes: int
    others_staged_bytes: int
    free_bytes: int
    disk_bytes: int
    writes: WriteRecord | None


class CacheFolder:
    """The cache folder on disk. The methods block, so after start-up only the index's file thread calls them."""

    def __init__(self, parent: str) -> None:
        self.path = Path(parent).expanduser().absolute() / "tandem-cache"
        self._listed: dict[str, os.stat_result] = {}
        """The entries' files at the last survey. A file never changes, so a survey examines only the new files."""
        self._entries: dict[str, Files] = {}
        self._undeleted: set[Path] = set()
        """Files whose deletion failed, as it does on Windows while a rank reads them. Each survey tries again."""

    def open(self) -> Survey:
        """Create the folder, delete what dead servers left unverified, and return the first survey."""
        self._make()
        self.path.chmod(0o700)
        for path in self.path.iterdir():
            if match := _STAGING_NAME.fullmatch(path.name):
                pid = int(match["pid"])
                # In a container, a new server has the same pid as the last one.
                if pid == os.getpid() or pid not in psutil.pids():
                    self.delete_staging(path)
        return self.survey(own_stagings=[])

    def new_staging_path(self) -> Path:
        """Return a path for a staging folder that no other workers will use. This method does not touch the disk."""
        return self.path / f"staging-{os.getpid()}-{secrets.token_hex(8)}"

    def make_staging(self, staging: Path) -> None:
        """Create a staging folder, unless it exists."""
        with contextlib.suppress(OSError):  # The ranks will meet the same error, and report it.
            self._make()
            staging.mkdir(0o700, exist_ok=True)

    def record_writes(self, staging: Path, day: str, nbytes: int) -> None:
        """Add `nbytes` to the daily count in `writes.json`. The new file is first written in the staging folder."""
        self.make_staging(staging)
        with contextlib.suppress(OSError):  # The index keeps its own count.
            earlier = self._read_writes()
            if earlier and earlier.day == day:
                nbytes += earlier.nbytes
            temporary = staging / "writes.json"
            temporary.write_bytes(msgspec.json.encode(WriteRecord(day, nbytes, version=1)))
            temporary.replace(self.path / "writes.json")

    def make_durable(self, staging: Path, entries: dict[str, Files]) -> None:
        """Move entries from a staging folder to their final names."""
        for entry, files in entries.items():
            try:
                for rank in files.ranks:
                    entry_file(staging, entry, rank, temporary=True).replace(entry_file(self.path, entry, rank))
            except OSError:  # The next survey removes the entry from the index.
                self.delete_staged(staging, entry, files)
                self.delete(entry, files)

    def delete(self, entry: str, files: Files) -> None:
        """Delete the files of a durable entry."""
        self._unlink(entry_file(self.path, entry, rank) for rank in files.ranks)

    def delete_staged(self, staging: Path, entry: str, files: Files) -> None:
        self._unlink(entry_file(staging, entry, rank, temporary=True) for rank in files.ranks)

    def delete_staging(self, staging: Path) -> None:
        """Delete a staging folder with its entries. What cannot be deleted now becomes stale, and goes later."""
        shutil.rmtree(staging, ignore_errors=True)

    def delete_all(self) -> None:
        """Delete every durable entry, including those of other servers. Other programs' files are kept."""
        self._make()
        self._unlink(self.path / name for name in os.listdir(self.path) if FILE_NAME.fullmatch(name))

    def survey(self, own_stagings: list[Path]) -> Survey:
        """List the folder, and measure the free space. The folder is created again if the user has deleted it."""
        self._make()
        self._unlink(list(self._undeleted))
        names = set(os.listdir(self.path)) - {path.name for path in self._undeleted}
        new_names = names - self._listed.keys()
        self._update_entries(gone=self._listed.keys() - names, new=new_names)
        own_bytes = others_bytes = 0
        for staging in (self.path / name for name in new_names if _STAGING_NAME.fullmatch(name)):
            with contextlib.suppress(OSError):  # The other server may be moving or deleting the files.
                if staging in own_stagings:
                    own_bytes += _bytes_in(staging)
                elif time.time() - staging.stat().st_mtime > _STALE_SECONDS:
                    self.delete_staging(staging)
                else:
                    others_bytes += _bytes_in(staging)
        usage = shutil.disk_usage(self.path)
        return Survey(
            entries=dict(self._entries),
            own_staged_bytes=own_bytes,
            others_staged_bytes=others_bytes,
            free_bytes=usage.free,
            disk_bytes=usage.total,
            writes=self._read_writes(),
        )

    def _update_entries(self, gone: set[str], new: set[str]) -> None:
        """Update the record of the entries from the names that have left and joined the folder."""
        ranks: dict[str, set[int]] = {}
        for name in gone | new:
            match = FILE_NAME.fullmatch(name)
            if not match:
                continue
            if name in gone:
                del self._listed[name]
            elif match["temporary"]:  # Only staging folders hold temporary files that are in use.
                self._unlink([self.path / name])
            else:
                with contextlib.suppress(OSError):
                    self._listed[name] = (self.path / name).stat()
            ranks.setdefault(match["entry"], set()).add(int(match["rank"]))
        for entry, changed in ranks.items():
            known = self._entries.pop(entry, Files(0, ())).ranks
            names = {rank: entry_file("", entry, rank).name for rank in sorted(changed.union(known))}
            stats = {rank: self._listed[name] for rank, name in names.items() if name in self._listed}
            if stats:
                self._entries[entry] = Files(
                    nbytes=sum(disk_bytes(stat.st_size) for stat in stats.values()),
                    ranks=tuple(stats),
                    written_at=max(stat.st_mtime for stat in stats.values()),
                )

    def _make(self) -> None:
        self.path.mkdir(0o700, parents=True, exist_ok=True)

    def _read_writes(self) -> WriteRecord | None:
        try:
            return msgspec.json.decode((self.path / "writes.json").read_bytes(), type=WriteRecord)
        except (OSError, ValueError, msgspec.DecodeError):
            return None

    def _unlink(self, paths: Iterable[Path]) -> None:
        for path in paths:
            try:
                path.unlink(missing_ok=True)
                self._undeleted.discard(path)
            except OSError:
                self._undeleted.add(path)


def disk_bytes(size: int) -> int:
    """Return the space that a file of `size` bytes takes, which is a whole number of blocks."""
    return math.ceil(size / _BLOCK_BYTES) * _BLOCK_BYTES


def _bytes_in(folder: Path) -> int:
    with os.scandir(folder) as listing:
        return sum(disk_bytes(file.stat().st_size) for file in listing)
