"""Gets a worker group ready: at the first start, and again after each fault or sleep."""

import contextlib
import socket
import threading
import time

from tandem.contracts.components import Component
from tandem.contracts.deployment import Deployment
from tandem.engine.faults import Fault, ShortageError, changed_weights, stalled
from tandem.engine.status import LoadDisplay, ReplicaLog
from tandem.engine.worker_group import OnResult, WorkerGroup
from tandem.errors import TandemError
from tandem.host import cluster
from tandem.host.cluster import Shutdown
from tandem.host.probe_cache import HOW_TO_FORGET, ProbeCache

_START_ATTEMPTS = 3
_SHORTAGE_SECONDS = 600.0
"""How long a restart is retried while it lacks memory, files, ports or threads."""
_MAX_RETRY_DELAY = 10.0
_MIN_SILENCE_SECONDS, _SILENCE_SECONDS = 10.0, 600.0
_TRIAL_SECONDS = 240.0
_MIN_REJOIN_SECONDS, _MAX_REJOIN_SECONDS = 15.0, 60.0


class Supervisor:
    def __init__(self, deployment: Deployment, replica: int, on_result: OnResult) -> None:
        on_cpu = any(placement.card.kind == "cpu" for placement in deployment.placements)
        self.step_timeout = deployment.settings.step_timeout or (600.0 if on_cpu else 120.0)
        self._deployment = deployment
        self._replica = replica
        self._log = ReplicaLog(deployment, replica)
        self._on_result = on_result
        self._probe_cache = ProbeCache([placement.card for placement in deployment.placements])
        self.disabled = self._probe_cache.disabled()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._group: WorkerGroup | None = None
        self._listener: socket.socket | None = None
        """Kept from the first start on, so that a restart needs no free port."""
        self._first_weights: list[list[tuple[str, int]]] = []
        """By rank, as the first start loaded them."""
        self._longest_silence = 0.0
        """Between two reports of progress, in the last start that succeeded."""

    @property
    def _has_started(self) -> bool:
        return bool(self._first_weights)

    def start_workers(self, delay: float, patient: bool = True) -> WorkerGroup:
        """Replace the worker group, and block until it is ready. Raises TandemError when that seems hopeless.

        A `patient` restart waits out a shortage.
        """
        failures, shortages, last_trial = 0, 0, None
        patience_ends = time.perf_counter() + _SHORTAGE_SECONDS * patient
        for trial, reason in () if self._has_started else self.disabled.items():
            self._log.warning("Leaving out %s, because %s while trying it before (%s)", trial, reason, HOW_TO_FORGET)
        while isinstance(result := self._try_start(delay, failures, last_trial), Fault):
            fault = result
            if self._closed.is_set():
                continue
            # What has worked before gets a second chance: a card that the driver is resetting fails at anything.
            if fault.permanent and not self._has_started:
                raise TandemError(str(fault))
            if fault.shortage and self._has_started:
                shortages += 1
                if shortages > 1 and time.perf_counter() > patience_ends:
                    raise ShortageError(f"The workers failed to start {shortages} times: {fault}")
                delay = min(0.25 * 2**shortages, _MAX_RETRY_DELAY)
            elif (
                fault.trial
                and fault.trial not in self.disabled
                and (fault.trial == last_trial or not self._has_started)
            ):
                self._ban(fault.trial, fault.reason)
                continue
            else:
                failures, last_trial = failures + 1, fault.trial
                if failures == _START_ATTEMPTS:
                    raise TandemError(f"The workers failed to start {failures} times: {fault}")
                delay = float(failures**2)
            self._log.warning("The workers failed to start (%s); trying again", fault.reason)
        return result

    def stop_workers(self) -> None:
        if self._group:
            self._group.stop()

    def close(self, error: str = "") -> None:
        with self._lock:
            self._closed.set()
        if self._group:
            self._group.stop(Shutdown(error))
        if self._listener:
            with contextlib.suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)
            self._listener.close()

    def _try_start(self, delay: float, failures: int, last_trial: Component | None) -> WorkerGroup | Fault:
        self.stop_workers()
        self._closed.wait(delay)
        try:
            with self._lock:
                if self._closed.is_set():
                    raise TandemError("The server was stopped.")
                group = self._group = WorkerGroup(self._deployment, dict(self.disabled), self._on_result)
                self._listener = self._listener or self._listen()
            group.launch(*self._listener.getsockname()[:2])
            fault = self._await_ready(group, self._allowed_silence(failures), last_trial)
        except (OSError, MemoryError, RuntimeError) as error:  # The last is what a thread that cannot start raises.
            return Fault(f"the front end cannot start them: {error or type(error).__name__}", shortage=True)
        if fault:
            return fault
        weights = [status.ready.weights for status in group.ranks if status.ready]
        self._first_weights = self._first_weights or weights
        return changed_weights(self._first_weights, weights, self._deployment.folder) or group

    def _listen(self) -> socket.socket:
        listener = cluster.listen(self._deployment.settings)
        threading.Thread(target=self._accept, args=[listener], name="tandem-listener", daemon=True).start()
        return listener

    def _accept(self, listener: socket.socket) -> None:
        while not self._closed.is_set():
            try:
                connection, _ = listener.accept()
                assert self._group is not None
                self._group.accept(connection)
            except (OSError, RuntimeError):  # Closed, or out of files or threads for now.
                self._closed.wait(0.1)

    def _ban(self, trial: Component, reason: str) -> None:
        self._log.warning("Starting again without %s, because %s while trying it (%s)", trial, reason, HOW_TO_FORGET)
        self.disabled = self.disabled | {trial: reason}
        self._probe_cache.disable(trial, reason)

    def _allowed_silence(self, failures: int) -> float:
        """A restart is held to what the last start needed, and gets longer each time that it fails."""
        longest = max(_SILENCE_SECONDS, self.step_timeout)
        usual = max(self.step_timeout, 3 * self._longest_silence, _MIN_SILENCE_SECONDS)
        return min(usual * 3**failures, longest) if self._has_started else longest

    def _await_ready(self, group: WorkerGroup, silence: float, last_trial: Component | None) -> Fault | None:
        rejoining = min(max(self.step_timeout, _MIN_REJOIN_SECONDS), _MAX_REJOIN_SECONDS)
        meeting = rejoining if self._has_started else cluster.MEETING_SECONDS
        meeting_ends, longest_silence = time.perf_counter() + meeting, 0.0
        with contextlib.closing(LoadDisplay(self._deployment, self._replica)) as display:
            while not all(status.ready for status in group.ranks) or group.ended.done():
                if group.ended.done():
                    return group.fault()
                display.show(group.ranks)
                began, timeout = time.perf_counter(), silence
                if trial := next((status.trial for status in group.ranks if status.trial), None):
                    # A second hang bans the trial, so that one gets its full time.
                    timeout = _TRIAL_SECONDS if trial == last_trial else min(_TRIAL_SECONDS, silence)
                if missing := group.missing_nodes:
                    timeout = meeting_ends - began
                if group.progress_made.wait(timeout):
                    group.progress_made.clear()
                    longest_silence = max(longest_silence, 0 if missing else time.perf_counter() - began)
                elif missing:
                    raise TandemError(
                        f"Node {missing[0]} did not connect within {meeting:g} s. Check its log and link."
                    )
                else:
                    return stalled(group.ranks, timeout)
        self._longest_silence = longest_silence
        return None
