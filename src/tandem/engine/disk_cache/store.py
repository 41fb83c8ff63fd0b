"""What the reader and the writer of one replica share: the index, the entries' names and sizes, and the jobs."""

import math
import time
from array import array
from collections.abc import Callable
from concurrent.futures import Future

from tandem.contracts.deployment import Deployment
from tandem.contracts.disk_cache import CHECKSUM_BYTES, HEADER, DiskJob, DiskResult
from tandem.contracts.messages import Ready
from tandem.contracts.pools import Specs
from tandem.contracts.step import PAGE_TOKENS
from tandem.engine.disk_cache.index import DiskIndex, Files, disk_bytes
from tandem.engine.disk_cache.names import EntryNames, model_digest, pool_layouts


class PendingJob:
    def __init__(self, job: DiskJob, settled: Future[None], then: Callable[[dict[str, str]], None]) -> None:
        self.job = job
        self.settled = settled
        self.then = then
        """Gets the entries that failed on any rank."""
        self.created_at = time.perf_counter()
        self.sent = False
        self.overdue = False
        """The disk hangs, and nothing waits for it any longer."""
        self.results: list[DiskResult] = []


class DiskStore:
    def __init__(self, index: DiskIndex, deployment: Deployment, timeout: float, wake: Callable[[], None]) -> None:
        """`wake` has the engine take a turn."""
        layouts = pool_layouts(deployment)
        self.index = index
        self.page = _files([layout.page() for layout in layouts])
        self.snapshot = _files([layout.snapshot() for layout in layouts])
        self.needs_snapshots = deployment.capacity.needs_snapshots
        self._deployment = deployment
        self._jobs: dict[bool, PendingJob] = {}
        """By `DiskJob.write`."""
        self._model = ""
        self._timeout = timeout
        self._wake = wake

    def reset(self, readies: list[Ready]) -> None:
        """For new workers. Only now is it certain that nobody still writes the old ones' drafts."""
        for entry, _ in self.writing.job.snapshots + self.writing.job.pages if self.writing else ():
            self.index.abandon(entry)
        self._jobs.clear()
        self._model = model_digest(self._deployment, readies)

    @property
    def reading(self) -> PendingJob | None:
        return self._jobs.get(False)

    @property
    def writing(self) -> PendingJob | None:
        return self._jobs.get(True)

    @property
    def deadline(self) -> float:
        return min((job.created_at + self._timeout for job in self._jobs.values() if not job.overdue), default=math.inf)

    def names(self, salt: str, keys: "array[int]") -> EntryNames:
        return EntryNames(self._model, salt, keys)

    def longest_prefix(self, names: EntryNames, limit: int, pages_in_hand: int = 0) -> int:
        """How many tokens, up to `limit`, can be put together from the disk and that many leading pages."""
        entries, whole = self.index.entries, pages_in_hand * PAGE_TOKENS
        while whole + PAGE_TOKENS <= limit and names.page(whole + PAGE_TOKENS) in entries:
            whole += PAGE_TOKENS
        if not self.needs_snapshots:
            return whole
        ends = sorted(end for end in self.index.snapshot_ends if end <= min(limit, whole + PAGE_TOKENS - 1))
        for end in reversed(ends):
            if names.snapshot(end) in entries and (end % PAGE_TOKENS == 0 or names.page(end) in entries):
                return end
        return 0

    def start(
        self,
        write: bool,
        snapshots: list[tuple[str, int]],
        pages: list[tuple[str, int]],
        then: Callable[[dict[str, str]], None],
    ) -> None:
        settled = self.index.settled()
        self._jobs[write] = PendingJob(DiskJob(write, str(self.index.folder), snapshots, pages), settled, then)
        settled.add_done_callback(lambda _: self._wake())

    def send_jobs(self, send: Callable[[DiskJob], None]) -> None:
        for pending in self._jobs.values():
            if not pending.sent and pending.settled.done():
                pending.sent = True
                send(pending.job)

    def mark_overdue(self) -> bool:
        """Returns whether any job has just become so."""
        now = time.perf_counter()
        late = [job for job in self._jobs.values() if not job.overdue and now >= job.created_at + self._timeout]
        for job in late:
            job.overdue = True
        return bool(late)

    def take(self, result: DiskResult) -> None:
        pending = self._jobs[result.write]
        pending.results.append(result)
        if len(pending.results) == len(self.page.ranks):
            del self._jobs[result.write]
            pending.then({entry: why for one in pending.results for entry, why in one.failed.items()})


def _files(by_rank: list[Specs]) -> Files:
    sizes = [len(HEADER) + sum(spec.nbytes for spec in specs.values()) + CHECKSUM_BYTES for specs in by_rank]
    return Files(sum(map(disk_bytes, sizes)), tuple(range(len(sizes))))
