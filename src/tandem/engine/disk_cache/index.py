"""Tracks which entries the cache folder holds, and evicts entries when the folder is full.

The engine's thread changes the index at once. A separate thread then renames and deletes the files in the same order,
so a slow disk never delays a step.
"""

import contextlib
import math
import os
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tandem.contracts.deployment import Deployment
from tandem.contracts.disk_cache import CHECKSUM_BYTES, HEADER, entry_file
from tandem.contracts.pools import Specs
from tandem.contracts.step import PAGE_TOKENS
from tandem.contracts.tensor_spec import GIB
from tandem.engine.disk_cache.names import FILE_NAME, EntryNames, parse_entry, pool_layouts
from tandem.errors import TandemError
from tandem.settings import EngineSettings

_BLOCK_BYTES = 4096


@dataclass(frozen=True)
class Files:
    """The files of one entry: their total size on disk, and the ranks that have one."""

    nbytes: int
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class EntrySizes:
    """The files that one replica writes for a page, and for a snapshot."""

    page: Files
    snapshot: Files


class DiskIndex:
    """The entries in the cache folder, with a limit on their total size. All replicas share one index."""

    def __init__(self, parent: str, limit: int) -> None:
        self.folder = Path(parent).expanduser().absolute() / "tandem-cache"
        self.limit = limit
        self.nbytes = 0
        """The space that the entries take, including the entries that are being written."""
        self.entries: OrderedDict[str, Files] = OrderedDict()
        """In the order of eviction: least recently used first, and a page after every entry that needs it."""
        self.unverified: defaultdict[int, set[str]] = defaultdict(set)
        """For each replica, those of `entries` that it wrote after its canary last passed."""
        self.snapshot_ends: Counter[int] = Counter()
        """How many snapshots end at each position. A lookup tries only these positions."""
        self._reserved: dict[str, Files] = {}
        """The entries that ranks are writing to temporary files."""
        self._file_thread = ThreadPoolExecutor(1, "tandem-disk")
        try:
            self._make_folder()
            self.folder.chmod(0o700)
            self._scan()
        except OSError as error:
            raise TandemError(f"Cannot use --disk-cache {parent}: {error.strerror}. Name a folder of yours.") from None
        self._make_room(0)

    def flush(self) -> Future[None]:
        """Return a future that is done when all earlier renames and deletions have happened.

        The folder is also created again, in case the user has deleted it.
        """
        return self._file_thread.submit(self._make_folder)

    def has_or_expects(self, entry: str) -> bool:
        """Return whether the entry is on disk, or some replica is writing it."""
        return entry in self.entries or entry in self._reserved

    def longest_prefix(self, names: EntryNames, limit: int, needs_snapshots: bool, resident_pages: int = 0) -> int:
        """Return the length of the longest prefix, of at most `limit` tokens, that the disk can restore.

        The first `resident_pages` pages are on the card, so the disk need not have them.
        """
        whole = resident_pages * PAGE_TOKENS
        while whole + PAGE_TOKENS <= limit and names.page(whole + PAGE_TOKENS) in self.entries:
            whole += PAGE_TOKENS
        if not needs_snapshots:
            return whole
        longest = min(limit, whole + PAGE_TOKENS - 1)  # A snapshot may end inside the page after the whole pages.
        for end in sorted((end for end in self.snapshot_ends if end <= longest), reverse=True):
            has_last_page = end % PAGE_TOKENS == 0 or names.page(end) in self.entries
            if has_last_page and names.snapshot(end) in self.entries:
                return end
        return 0

    def touch(self, entries: Iterable[str]) -> None:
        """Mark entries as just used. They will be evicted last, in the order given."""
        for entry in entries:
            if entry in self.entries:
                self.entries.move_to_end(entry)

    def reserve(self, entries: dict[str, Files]) -> bool:
        """Make room for entries that are about to be written. Returns False if they cannot fit.

        The caller must later commit or abandon each entry.
        """
        size = sum(files.nbytes for files in entries.values())
        if size + sum(files.nbytes for files in self._reserved.values()) > self.limit:
            return False
        self._make_room(size)
        self._reserved |= entries
        self.nbytes += size
        return True

    def commit(self, entry: str, replica: int) -> None:
        """Add a reserved entry that every rank of a replica has written, and give its files their final names."""
        files = self._reserved.pop(entry)
        self._add(entry, files)
        self.unverified[replica].add(entry)
        self._file_thread.submit(self._rename, entry, files)

    def abandon(self, entry: str) -> None:
        """Release a reserved entry, and delete its temporary files."""
        files = self._reserved.pop(entry)
        self.nbytes -= files.nbytes
        self._file_thread.submit(self._delete, entry, files, temporary=True)

    def remove(self, entry: str) -> None:
        """Delete an entry and its files, if the index has the entry."""
        files = self.entries.pop(entry, None)
        if files is None:
            return
        self.nbytes -= files.nbytes
        for unverified in self.unverified.values():
            unverified.discard(entry)
        name = parse_entry(entry)
        if name.is_snapshot:
            self.snapshot_ends[name.end] -= 1
            if not self.snapshot_ends[name.end]:
                del self.snapshot_ends[name.end]
        self._file_thread.submit(self._delete, entry, files, temporary=False)

    def _add(self, entry: str, files: Files) -> None:
        self.entries[entry] = files
        name = parse_entry(entry)
        if name.is_snapshot:
            self.snapshot_ends[name.end] += 1

    def _make_room(self, size: int) -> None:
        while self.nbytes + size > self.limit:
            self.remove(next(iter(self.entries)))

    def _scan(self) -> None:
        """Fill the index from the folder, and delete leftover temporary files. Other programs' files are kept."""
        found: dict[str, dict[int, os.stat_result]] = {}
        with os.scandir(self.folder) as listing:
            for file in listing:
                with contextlib.suppress(OSError):
                    if not (match := FILE_NAME.fullmatch(file.name)):
                        continue
                    if match["temporary"]:
                        os.unlink(file)
                    else:
                        found.setdefault(match["entry"], {})[int(match["rank"])] = file.stat()
        # A page is written once, so its last use is the last write of any entry that needs the page.
        leaves_first = sorted(found, key=lambda entry: parse_entry(entry)[:2], reverse=True)
        newest_child: dict[str, float] = {}
        used: dict[str, float] = {}
        for entry in leaves_first:
            name = parse_entry(entry)
            used[entry] = max(newest_child.get(name.digest, 0), *(stat.st_mtime for stat in found[entry].values()))
            newest_child[name.parent] = max(newest_child.get(name.parent, 0), used[entry])
        for entry in sorted(leaves_first, key=used.__getitem__):
            files = Files(sum(_disk_bytes(stat.st_size) for stat in found[entry].values()), tuple(found[entry]))
            self._add(entry, files)
            self.nbytes += files.nbytes

    def _make_folder(self) -> None:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)

    def _rename(self, entry: str, files: Files) -> None:
        try:
            for rank in files.ranks:
                entry_file(self.folder, entry, rank, temporary=True).replace(entry_file(self.folder, entry, rank))
        except OSError:  # A later read of the entry will fail, and remove it from the index.
            self._delete(entry, files, temporary=True)

    def _delete(self, entry: str, files: Files, temporary: bool) -> None:
        for rank in files.ranks:
            with contextlib.suppress(OSError):
                entry_file(self.folder, entry, rank, temporary=temporary).unlink()


def open_index(settings: EngineSettings) -> DiskIndex | None:
    """Open the folder that --disk-cache names, or return None if the flag is not given."""
    if not settings.disk_cache:
        return None
    return DiskIndex(settings.disk_cache, int(settings.disk_cache_gb * GIB))


def entry_sizes(deployment: Deployment) -> EntrySizes:
    layouts = pool_layouts(deployment)
    return EntrySizes(
        page=_files([layout.page() for layout in layouts]), snapshot=_files([layout.snapshot() for layout in layouts])
    )


def _files(specs_by_rank: list[Specs]) -> Files:
    sizes = [len(HEADER) + sum(spec.nbytes for spec in specs.values()) + CHECKSUM_BYTES for specs in specs_by_rank]
    return Files(nbytes=sum(map(_disk_bytes, sizes)), ranks=tuple(range(len(sizes))))


def _disk_bytes(size: int) -> int:
    """Return the space that a file of `size` bytes takes, which is a whole number of blocks."""
    return math.ceil(size / _BLOCK_BYTES) * _BLOCK_BYTES
