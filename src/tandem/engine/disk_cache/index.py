"""Tracks which entries the cache folder holds, and evicts entries when the folder is full.

An entry is *reserved* while the ranks write it, *unverified* until those ranks pass a canary, and then *durable*. Only
durable entries are read.

The engine's thread changes the index at once. A separate thread then renames and deletes the files in the same order,
so a slow disk never delays a step.
"""

import math
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from tandem.contracts.step import PAGE_TOKENS
from tandem.engine.disk_cache.folder import CacheFolder, Files, Survey
from tandem.engine.disk_cache.limits import DailyLimit, SpaceLimit, today
from tandem.engine.disk_cache.names import EntryNames, parse_entry
from tandem.errors import TandemError
from tandem.settings import EngineSettings


@dataclass(eq=False)
class Staging:
    """The entries of one group of workers that are not durable yet, and the folder that holds their files."""

    path: Path
    reserved: dict[str, Files] = field(default_factory=dict)
    unverified: set[str] = field(default_factory=set)
    in_check: set[str] = field(default_factory=set)
    """Those of `unverified` that were written before the running canary began. The canary verifies only these."""
    unrecorded_bytes: int = 0
    """These workers have written this many bytes that the daily count in `writes.json` does not include yet."""


@dataclass(eq=False)
class _Refresh:
    """A survey of the folder whose result has not reached the index yet."""

    began: float
    changed: set[str] = field(default_factory=set)
    """The entries that the index has changed since. The survey is out of date for these."""


class DiskIndex:
    """The entries in the cache folder, with the limits on their size. All replicas share one index.

    `post` runs a function on the engine's thread. `file_thread` must run its tasks one at a time, in order.
    """

    def __init__(
        self, settings: EngineSettings, post: Callable[[Callable[[], None]], None], file_thread: Executor
    ) -> None:
        assert settings.disk_cache is not None
        self.space_limit = SpaceLimit(settings)
        self.daily_limit = DailyLimit(settings)
        self.nbytes = 0
        """The space that the entries take, including the reserved entries."""
        self.entries: OrderedDict[str, Files] = OrderedDict()
        """The durable and the unverified entries, in the order of eviction: least recently used first, and a page after
        every entry that needs it."""
        self.unverified: dict[str, Staging] = {}
        self.snapshot_ends: Counter[int] = Counter()
        """How many snapshots end at each position. A lookup tries only these positions."""
        self.refreshed_at = time.perf_counter()
        """When the latest finished refresh began."""
        self._folder = CacheFolder(settings.disk_cache)
        self._post = post
        self._file_thread = file_thread
        self._stagings: list[Staging] = []
        self._refreshes: list[_Refresh] = []
        try:
            self._apply(self._folder.open(), changed=set())
        except OSError as error:
            raise TandemError(
                f"Cannot use --disk-cache {settings.disk_cache}: {error.strerror}. Name a folder of yours."
            ) from None

    @property
    def path(self) -> Path:
        return self._folder.path

    # Lookups

    def has_or_expects(self, entry: str) -> bool:
        """Return whether the entry is on disk, or some replica is writing it."""
        return entry in self.entries or any(entry in staging.reserved for staging in self._stagings)

    def longest_prefix(
        self, names: EntryNames, limit: int, needs_snapshots: bool, staging: Staging, resident_pages: int = 0
    ) -> int:
        """Return the length of the longest prefix, of at most `limit` tokens, that the disk can restore.

        The unverified entries of `staging` count, and those of other workers do not. The first `resident_pages` pages
        are on the card, so the disk need not have them.
        """

        def has(entry: str) -> bool:
            return entry in self.entries and self.unverified.get(entry, staging) is staging

        whole = resident_pages * PAGE_TOKENS
        while whole + PAGE_TOKENS <= limit and has(names.page(whole + PAGE_TOKENS)):
            whole += PAGE_TOKENS
        if not needs_snapshots:
            return whole
        longest = min(limit, whole + PAGE_TOKENS - 1)  # A snapshot may end inside the page after the whole pages.
        for end in sorted((end for end in self.snapshot_ends if end <= longest), reverse=True):
            has_last_page = end % PAGE_TOKENS == 0 or has(names.page(end))
            if has_last_page and has(names.snapshot(end)):
                return end
        return 0

    def touch(self, entries: Iterable[str]) -> None:
        """Mark entries as just used. They will be evicted last, in the order given."""
        for entry in entries:
            if entry in self.entries:
                self.entries.move_to_end(entry)

    def flush(self) -> Future[None]:
        """Return a future that is done when all earlier renames and deletions have happened."""
        return self._file_thread.submit(lambda: None)

    # An entry's way from reserved to durable

    def open_staging(self) -> Staging:
        staging = Staging(self._folder.new_staging_path())
        self._stagings.append(staging)
        return staging

    def discard_staging(self, staging: Staging) -> None:
        """Delete a staging folder with all of its entries. Ranks that still write to the folder do no harm."""
        self.record_writes(staging)
        self._stagings.remove(staging)
        self.nbytes -= sum(files.nbytes for files in staging.reserved.values())
        for entry in staging.unverified:
            del self.unverified[entry]
            self._pop(entry)
        self._file_thread.submit(self._folder.delete_staging, staging.path)

    def reserve(self, staging: Staging, entries: dict[str, Files]) -> bool:
        """Make room for entries that are about to be written. Returns False if a limit forbids the write.

        The caller must later commit or abandon each entry, or discard the staging folder.
        """
        size = sum(files.nbytes for files in entries.values())
        reserved = sum(files.nbytes for one in self._stagings for files in one.reserved.values())
        if size + reserved > self.space_limit.nbytes or not self.daily_limit.allows(size):
            return False
        self.evict(self.nbytes + size - self.space_limit.nbytes)
        staging.reserved |= entries
        self.nbytes += size
        self.daily_limit.count(size)
        staging.unrecorded_bytes += size
        self._file_thread.submit(self._folder.make_staging, staging.path)
        return True

    def record_writes(self, staging: Staging) -> None:
        """Add the bytes that these workers have written to the daily count in `writes.json`, which all servers read.

        Call this between conversations. On a busy disk, replacing that file can take seconds, and the next job waits.
        """
        if nbytes := staging.unrecorded_bytes:
            staging.unrecorded_bytes = 0
            self._file_thread.submit(self._folder.record_writes, staging.path, today(), nbytes)

    def commit(self, staging: Staging, entry: str) -> None:
        """Add a reserved entry that every rank has written. The entry is then unverified."""
        files = staging.reserved.pop(entry)
        self.nbytes -= files.nbytes
        self._add(entry, files)
        self.unverified[entry] = staging
        staging.unverified.add(entry)

    def abandon(self, staging: Staging, entry: str) -> None:
        """Release a reserved entry, and delete its files."""
        files = staging.reserved.pop(entry)
        self.nbytes -= files.nbytes
        self._file_thread.submit(self._folder.delete_staged, staging.path, entry, files)

    def make_durable(self, staging: Staging) -> None:
        """Make the entries in `staging.in_check` durable, because their workers have passed the canary."""
        verified = {entry: self.entries[entry] for entry in staging.in_check}
        if not verified:
            return
        for entry in verified:
            del self.unverified[entry]
            self._note_change(entry)
        staging.unverified -= staging.in_check
        staging.in_check.clear()
        self._file_thread.submit(self._folder.make_durable, staging.path, verified)
        self.refresh()  # Another server may have filled the folder meanwhile.

    # Deleting

    def remove(self, entry: str) -> None:
        """Delete an entry and its files, if the index has the entry."""
        if entry not in self.entries:
            return
        files = self._pop(entry)
        if staging := self.unverified.pop(entry, None):
            staging.unverified.remove(entry)
            staging.in_check.discard(entry)
            self._file_thread.submit(self._folder.delete_staged, staging.path, entry, files)
        else:
            self._file_thread.submit(self._folder.delete, entry, files)

    def evict(self, nbytes: int) -> None:
        """Delete the least recently used entries, until `nbytes` are freed or no entry is left."""
        target = self.nbytes - nbytes
        while self.nbytes > target and self.entries:
            self.remove(next(iter(self.entries)))

    def clear(self) -> Future[None]:
        """Delete every durable entry. The future is done when the files are gone."""
        for entry in self.entries.keys() - self.unverified.keys():
            self._pop(entry)
        self._refreshes.clear()  # Their surveys may list entries that are about to be deleted.
        return self._file_thread.submit(self._folder.delete_all)

    # Following what others do to the folder

    @property
    def refreshing_since(self) -> float:
        """Return when the oldest unfinished refresh began, or infinity if there is none."""
        return self._refreshes[0].began if self._refreshes else math.inf

    def refresh(self) -> None:
        """Start updating the index and the limits from the disk, which the user and other servers also change."""
        refresh = _Refresh(began=time.perf_counter())
        self._refreshes.append(refresh)
        survey = self._file_thread.submit(self._folder.survey, [staging.path for staging in self._stagings])
        survey.add_done_callback(lambda _: self._post(partial(self._finish_refresh, refresh, survey)))

    def _finish_refresh(self, refresh: _Refresh, survey: Future[Survey]) -> None:
        if refresh not in self._refreshes:
            return
        self._refreshes.remove(refresh)
        self.refreshed_at = refresh.began
        # If the folder cannot be listed, the next write fails too, and logs the reason.
        if not isinstance(survey.exception(), OSError):
            self._apply(survey.result(), refresh.changed)

    def _apply(self, survey: Survey, changed: set[str]) -> None:
        """Make the durable entries equal to those of the survey, except the `changed` ones, and enforce the limit."""
        for entry, files in list(self.entries.items()):
            found = survey.entries.get(entry)
            differs = found is None or found.ranks != files.ranks
            if differs and entry not in changed and entry not in self.unverified:
                self._pop(entry)
        unknown = survey.entries.keys() - self.entries.keys() - changed
        new = {entry: survey.entries[entry] for entry in unknown if not self.has_or_expects(entry)}
        for entry in _in_eviction_order(new):
            self._add(entry, new[entry])
        self.space_limit.update(survey)
        self.daily_limit.update(survey)
        self.evict(self.nbytes - self.space_limit.nbytes)

    def _add(self, entry: str, files: Files) -> None:
        self.entries[entry] = files
        self.nbytes += files.nbytes
        name = parse_entry(entry)
        if name.is_snapshot:
            self.snapshot_ends[name.end] += 1

    def _pop(self, entry: str) -> Files:
        """Remove an entry from the index, and leave its files alone."""
        files = self.entries.pop(entry)
        self.nbytes -= files.nbytes
        self._note_change(entry)
        name = parse_entry(entry)
        if name.is_snapshot:
            self.snapshot_ends[name.end] -= 1
            if not self.snapshot_ends[name.end]:
                del self.snapshot_ends[name.end]
        return files

    def _note_change(self, entry: str) -> None:
        for refresh in self._refreshes:
            refresh.changed.add(entry)


def _in_eviction_order(entries: dict[str, Files]) -> list[str]:
    """Sort entries that were found on disk by their last use.

    A page is written once, so its last use is the last write of any entry that needs the page.
    """
    leaves_first = sorted(entries, key=parse_entry, reverse=True)
    newest_child: dict[str, float] = {}
    used: dict[str, float] = {}
    for entry in leaves_first:
        name = parse_entry(entry)
        used[entry] = max(newest_child.get(name.digest, 0), entries[entry].written_at)
        newest_child[name.parent] = max(newest_child.get(name.parent, 0), used[entry])
    return sorted(leaves_first, key=used.__getitem__)
