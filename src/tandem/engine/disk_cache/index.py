"""Which entries the folder holds, and which go when it is full. All replicas share one index.

The engine's thread decides, and a thread of the index's own then renames and deletes, in that order.
"""

import contextlib
import os
from collections import Counter, OrderedDict
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tandem.contracts.disk_cache import entry_file
from tandem.contracts.tensor_spec import GIB
from tandem.engine.disk_cache.names import FILE_NAME, parse
from tandem.errors import TandemError
from tandem.settings import EngineSettings

_BLOCK_BYTES = 4096


def disk_bytes(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


@dataclass(frozen=True)
class Files:
    nbytes: int
    ranks: tuple[int, ...]


class DiskIndex:
    def __init__(self, parent: str, limit: int) -> None:
        self.folder = Path(parent).expanduser().absolute() / "tandem-cache"
        self.limit = limit
        self.nbytes = 0
        """Of the entries and the drafts."""
        self.entries: OrderedDict[str, Files] = OrderedDict()
        """Least recently used first, and a page after all that builds on it."""
        self.drafts: dict[str, Files] = {}
        self.snapshot_ends: Counter[int] = Counter()
        self._files = ThreadPoolExecutor(1, "tandem-disk")
        try:
            self._make_folder()
            self.folder.chmod(0o700)
            self._scan()
        except OSError as error:
            raise TandemError(f"Cannot use --disk-cache {parent}: {error.strerror}. Name a folder of yours.") from None
        self._make_room(0)

    def settled(self) -> Future[None]:
        """Done when the files are as the index says, in a folder that is made again if it has gone."""
        return self._files.submit(self._make_folder)

    def touch(self, entries: Iterable[str]) -> None:
        for entry in entries:
            if entry in self.entries:
                self.entries.move_to_end(entry)

    def reserve(self, drafts: dict[str, Files]) -> bool:
        """Make room for drafts, each of which must later be committed or abandoned."""
        size = sum(files.nbytes for files in drafts.values())
        if size + sum(files.nbytes for files in self.drafts.values()) > self.limit:
            return False
        self._make_room(size)
        self.drafts |= drafts
        self.nbytes += size
        return True

    def commit(self, entry: str) -> None:
        files = self.drafts.pop(entry)
        self._add(entry, files)
        self._files.submit(self._rename, entry, files)

    def abandon(self, entry: str) -> None:
        files = self.drafts.pop(entry)
        self.nbytes -= files.nbytes
        self._files.submit(self._delete, entry, files, draft=True)

    def remove(self, entry: str) -> None:
        if files := self.entries.pop(entry, None):
            self.nbytes -= files.nbytes
            end, is_snapshot, _, _ = parse(entry)
            if is_snapshot:
                self.snapshot_ends[end] -= 1
                if not self.snapshot_ends[end]:
                    del self.snapshot_ends[end]
            self._files.submit(self._delete, entry, files, draft=False)

    def _add(self, entry: str, files: Files) -> None:
        self.entries[entry] = files
        end, is_snapshot, _, _ = parse(entry)
        if is_snapshot:
            self.snapshot_ends[end] += 1

    def _make_room(self, size: int) -> None:
        while self.nbytes + size > self.limit:
            self.remove(next(iter(self.entries)))

    def _scan(self) -> None:
        """Files with other names are not ours, and stay."""
        found: dict[str, dict[int, os.stat_result]] = {}
        with os.scandir(self.folder) as listing:
            for file in listing:
                with contextlib.suppress(OSError):
                    if not (match := FILE_NAME.fullmatch(file.name)):
                        continue
                    if match[2]:
                        os.unlink(file)
                    else:
                        found.setdefault(match[1], {})[int(file.name.rpartition(".")[2])] = file.stat()
        # A page is written once, so it counts as used when the newest entry that builds on it was written.
        leaves_first = sorted(found, key=lambda entry: parse(entry)[:2], reverse=True)
        newest_child: dict[str, float] = {}
        used: dict[str, float] = {}
        for entry in leaves_first:
            _, _, own, parent = parse(entry)
            used[entry] = max(newest_child.get(own, 0), *(stat.st_mtime for stat in found[entry].values()))
            newest_child[parent] = max(newest_child.get(parent, 0), used[entry])
        for entry in sorted(leaves_first, key=used.__getitem__):
            files = Files(sum(disk_bytes(stat.st_size) for stat in found[entry].values()), tuple(found[entry]))
            self._add(entry, files)
            self.nbytes += files.nbytes

    def _make_folder(self) -> None:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)

    def _rename(self, entry: str, files: Files) -> None:
        try:
            for rank in files.ranks:
                entry_file(self.folder, entry, rank, draft=True).replace(entry_file(self.folder, entry, rank))
        except OSError:  # The entry will be a miss.
            self._delete(entry, files, draft=True)

    def _delete(self, entry: str, files: Files, draft: bool) -> None:
        for rank in files.ranks:
            with contextlib.suppress(OSError):
                entry_file(self.folder, entry, rank, draft).unlink()


def open_index(settings: EngineSettings) -> DiskIndex | None:
    return DiskIndex(settings.disk_cache, int(settings.disk_cache_gb * GIB)) if settings.disk_cache else None
