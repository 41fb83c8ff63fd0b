"""Gets a worker group ready: at the first start, and again after each fault."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable

from tandem.contracts.deployment import Deployment
from tandem.contracts.step import StepOutput
from tandem.engine.faults import Fault
from tandem.engine.status import LoadDisplay
from tandem.engine.worker_group import WorkerGroup
from tandem.errors import TandemError
from tandem.host import cluster
from tandem.host.cluster import Shutdown
from tandem.host.probe_cache import HOW_TO_FORGET, ProbeCache

log = logging.getLogger("tandem")

_START_ATTEMPTS = 3
_SILENCE_SECONDS = 600.0
_TRIAL_SECONDS = 240.0
_MIN_REJOIN_SECONDS, _MAX_REJOIN_SECONDS = 15.0, 60.0


class Supervisor:
    def __init__(self, deployment: Deployment, on_result: Callable[[WorkerGroup, StepOutput], None]) -> None:
        on_cpu = any(placement.card.kind == "cpu" for placement in deployment.placements)
        self.step_timeout = deployment.settings.step_timeout or (600.0 if on_cpu else 120.0)
        self._deployment = deployment
        self._on_result = on_result
        self._probe_cache = ProbeCache([placement.card for placement in deployment.placements])
        self.banned = self._probe_cache.banned()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._group: WorkerGroup | None = None
        self._has_started = False

    def start_workers(self, delay: float) -> WorkerGroup:
        """Replace the worker group, and block until it is ready. Raises TandemError when that seems hopeless."""
        failures, last_trial = 0, None
        for trial, reason in self.banned.items() if self._group is None else ():
            log.warning("Leaving out %s, because %s while trying it before (%s)", trial, reason, HOW_TO_FORGET)
        while True:
            if self._group:
                self._group.stop()
            self._closed.wait(delay)
            with self._lock:
                if self._closed.is_set():
                    raise TandemError("The server was stopped.")
                group = self._group = WorkerGroup(self._deployment, dict(self.banned), self._on_result)
            group.launch()
            if (fault := self._await_ready(group)) is None:
                self._has_started = True
                return group
            if self._closed.is_set():
                continue
            # What has worked before gets a second chance: a card that the driver is resetting fails at anything.
            if fault.permanent and not self._has_started:
                raise TandemError(str(fault))
            if fault.trial and fault.trial not in self.banned and (fault.trial == last_trial or not self._has_started):
                self._ban(fault.trial, fault.reason)
                continue
            failures, last_trial = failures + 1, fault.trial
            if failures == _START_ATTEMPTS:
                raise TandemError(f"The workers failed to start {failures} times: {fault}")
            log.warning("The workers failed to start (%s); trying again", fault.reason)
            delay = float(failures**2)

    def close(self, error: str = "") -> None:
        with self._lock:
            self._closed.set()
        if self._group:
            self._group.stop(Shutdown(error))

    def _ban(self, trial: str, reason: str) -> None:
        log.warning("Starting again without %s, because %s while trying it (%s)", trial, reason, HOW_TO_FORGET)
        self.banned = self.banned | {trial: reason}
        self._probe_cache.ban(trial, reason)

    def _await_ready(self, group: WorkerGroup) -> Fault | None:
        rejoining = min(max(self.step_timeout, _MIN_REJOIN_SECONDS), _MAX_REJOIN_SECONDS)
        meeting = rejoining if self._has_started else cluster.MEETING_SECONDS
        meeting_ends = time.perf_counter() + meeting
        with contextlib.closing(LoadDisplay(self._deployment)) as display:
            while not all(status.ready for status in group.ranks) or group.alarm.done():
                if group.alarm.done():
                    return group.fault()
                display.show(group.ranks)
                trying = next((status for status in group.ranks if status.trial), None)
                timeout = _TRIAL_SECONDS if trying else max(_SILENCE_SECONDS, self.step_timeout)
                if missing := group.missing_nodes:
                    timeout = meeting_ends - time.perf_counter()
                if group.news.wait(timeout):
                    group.news.clear()
                elif missing:
                    raise TandemError(
                        f"Node {missing[0]} did not connect within {meeting:g} s. Check its log and link."
                    )
                else:
                    silent = trying or next(status for status in group.ranks if not status.ready)
                    activity = silent.progress.activity if silent.progress else "starting"
                    return Fault(f"rank {silent.rank} hung for {timeout:g} s ({activity})", trial=silent.trial)
        return None
