"""The scheduler's simulation with the real disk tier under it. Every copy, result and rename comes at a random time."""

import math
from collections import Counter, deque
from concurrent.futures import Future
from functools import partial

from tandem.contracts.disk_cache import DiskResult
from tandem.contracts.messages import Ready
from tandem.contracts.tensor_spec import GIB
from tandem.engine.disk_cache.index import DiskIndex
from tandem.engine.disk_cache.tier import DiskTier
from tests.support.simulated.engine import deployment
from tests.support.simulated.scheduler import Simulation
from tests.support.simulated.worker import PAGE_BYTES


class LateThread:
    """An executor whose tasks run in order, when the test says so."""

    def __init__(self):
        self.tasks = deque()

    def submit(self, function, *arguments):
        future = Future()
        self.tasks.append(lambda: future.set_result(function(*arguments)))
        return future

    def run_all(self):
        while self.tasks:
            self.tasks.popleft()()


class DiskSimulation(Simulation):
    """Plays the engine's core. The rank is sometimes corrupted, and then crashes or fails its next canary."""

    def __init__(self, folder, dice, stages=1, caching=True, corruption_rate=0.003, **pools):
        super().__init__(stages, caching, **pools)
        self.dice = dice
        self.seen = Counter()
        self.hold_results = False
        self.held_results = []
        self._corruption_rate = corruption_rate
        self._limit = dice.choice([12, 60, 1000]) * PAGE_BYTES
        self._deployment = deployment(1, pools=pools, disk_cache=str(folder), disk_cache_gb=self._limit / GIB)
        self._pace = dice.choice([0.2, 0.6, 0.9])
        self._start_server()
        self._attach()

    def plan(self):
        super().plan()
        self.disk.advance(self._send)

    def step(self):
        self.plan()
        self._run_disk()
        busy = super().step()
        self._run_disk()
        self._run_canary()
        if self.dice.random() < self._corruption_rate:
            self.rank.corrupted = True
        assert self.disk.index.nbytes <= self._limit
        disk_busy = self.disk.writing or self.disk.has_unverified or self.disk.holds_pages or self._files.tasks
        return bool(busy or disk_busy or self.scheduler.queue.changed)

    def restart(self, crash_score=0):
        if self.dice.random() < 0.5:
            self.disk.detach()
        else:  # The front end is killed too, so its queued renames never happen.
            self.seen["new server"] += 1
            self._start_server()
        caused_by_request = super().restart(crash_score)
        self._attach()
        return caused_by_request

    def reset_cache(self):
        super().reset_cache()
        self.disk.reset()
        deleted = self.disk.index.clear()
        self._files.run_all()  # The caller waits for this.
        assert deleted.done()

    def assert_index_matches_folder(self):
        index = self.disk.index
        assert {path.name.removesuffix(".0") for path in index.path.glob("*.0")} == set(index.entries)
        assert index.nbytes == sum(files.nbytes for files in index.entries.values())
        assert not list(index.path.rglob("*.tmp"))

    def _start_server(self):
        self._files = LateThread()
        index = DiskIndex(self._deployment.settings, lambda event: event(), self._files)
        self.disk = DiskTier(index, self._deployment, math.inf, lambda: None)

    def _attach(self):
        self._disk_jobs = []
        self._canary_will_pass = None
        self.disk.attach([Ready(0, 0, 0, 0, {}, 0, [])], self.scheduler)

    def _send(self, job):
        """A job may start as soon as the plans that were sent before it have run."""
        failed = {}
        actions = deque(partial(self._copy, entry, copy, failed) for entry, copy in self.rank.disk_copies(job))
        actions.append(partial(self._answer, DiskResult(job.write, failed)))
        self._disk_jobs.append((len(self.plans), actions))
        self.seen["write" if job.write else "read"] += 1
        self.seen["write from the host"] += bool(job.host_pages or job.host_snapshots)
        self.seen["corrupted write"] += job.write and self.rank.corrupted

    def _copy(self, entry, copy, failed):
        try:
            copy()
        except FileNotFoundError:  # The entry was evicted, or its staging folder was discarded.
            failed[entry] = "no such file"

    def _answer(self, result):
        if self.hold_results:
            self.held_results.append(result)
            return
        before = self.disk.restored_tokens
        self.disk.on_result(result)
        self.seen["restored tokens"] += self.disk.restored_tokens - before

    def _run_disk(self):
        while self.held_results and not self.hold_results:
            self._answer(self.held_results.pop(0))
        while self._files.tasks and self.dice.random() < 0.8:
            self._files.tasks.popleft()()
        for plans_before, actions in self._disk_jobs:
            may_start = plans_before <= len(self.plans) - len(self.in_flight)
            while may_start and actions and self.dice.random() < self._pace:
                actions.popleft()()
        self._disk_jobs = [job for job in self._disk_jobs if job[1]]

    def _run_canary(self):
        """A canary that began before the rank was corrupted still passes."""
        if self._canary_will_pass is None:
            if self.dice.random() < 0.05 or self.disk.canary_deadline == 0:
                self.disk.on_canary_started()
                self._canary_will_pass = not self.rank.corrupted
        elif self.dice.random() < 0.1:
            if self._canary_will_pass:
                self._canary_will_pass = None
                self.disk.on_canary_passed(clean=True)
            else:
                self.restart()
