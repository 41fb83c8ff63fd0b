"""Starts a replica's workers: at first, and again after each fault or sleep.

A start that fails is tried again. If a rank crashed or hung while it tested a component, such as a kernel or graphs,
that component is disabled for the next attempt and for later servers on the same cards.
"""

import contextlib
import socket
import threading
import time

from tandem.contracts.components import Component
from tandem.contracts.deployment import Deployment
from tandem.engine.fault_record import SaveFault, fault_record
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
"""The bounds on how long starting ranks may report no progress."""
_SELF_TEST_SECONDS = 240.0
"""The longest that the test of one component may take."""
_MIN_REJOIN_SECONDS, _MAX_REJOIN_SECONDS = 15.0, 60.0


class Supervisor:
    """Owns one replica's worker group, and the socket that the workers connect to.

    Its methods block, so the core runs them on a separate thread. `close` may be called from any thread.
    """

    def __init__(self, deployment: Deployment, replica: int, on_result: OnResult, save_fault: SaveFault | None) -> None:
        on_cpu = any(placement.card.kind == "cpu" for placement in deployment.placements)
        self.step_timeout = deployment.settings.step_timeout or (600.0 if on_cpu else 120.0)
        self._deployment = deployment
        self._replica = replica
        self._log = ReplicaLog(deployment, replica)
        self._on_result = on_result
        self._save_fault = save_fault
        self._unsaved_fault: Fault | None = None
        self._saving = threading.Lock()
        self._probe_cache = ProbeCache([placement.card for placement in deployment.placements])
        self.disabled = self._probe_cache.disabled()
        """The components that workers must not use, each with the reason. Other threads read it, so never mutate it."""
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._group: WorkerGroup | None = None
        self._listener: socket.socket | None = None
        """The socket that workers connect to. It stays open after the first start, so a restart needs no free port."""
        self._first_weights: list[list[tuple[str, int]]] = []
        """Each rank's `Ready.weights` at the first start. A restart must load the same weights."""
        self._longest_silence = 0.0
        """The longest time between two reports of progress, in the last start that succeeded."""

    @property
    def _has_started(self) -> bool:
        return bool(self._first_weights)

    def start_workers(self, delay: float, wait_for_resources: bool) -> WorkerGroup:
        """Replace the worker group after `delay` seconds, and block until the new group is ready.

        Raises TandemError when further attempts seem useless. A restart that lacks memory or another resource raises
        ShortageError: after ten minutes with `wait_for_resources`, and otherwise at its second attempt.
        """
        if not self._has_started:
            for component, reason in self.disabled.items():
                self._log.warning(
                    "Leaving out %s, because %s while trying it before (%s)", component, reason, HOW_TO_FORGET
                )
        shortage_deadline = time.perf_counter()
        if wait_for_resources:
            shortage_deadline += _SHORTAGE_SECONDS
        failures = shortages = 0
        suspect: Component | None = None  # The component under test in the last failure.
        while isinstance(result := self._try_start(delay, failures, suspect), Fault):
            fault = result
            if self._closed.is_set():
                continue  # The next attempt raises.
            self.note_fault(fault)
            # After a successful start, a permanent fault is retried too: while the driver resets a card, anything on
            # that card can fail.
            if fault.permanent and not self._has_started:
                raise TandemError(str(fault))
            if fault.shortage and self._has_started:
                shortages += 1
                if shortages > 1 and time.perf_counter() > shortage_deadline:
                    raise ShortageError(f"The workers failed to start {shortages} times: {fault}")
                delay = min(0.25 * 2**shortages, _MAX_RETRY_DELAY)
            elif fault.under_test and self._should_disable(fault.under_test, suspect):
                self._disable(fault.under_test, fault)
                continue
            else:
                failures += 1
                suspect = fault.under_test
                if failures == _START_ATTEMPTS:
                    raise TandemError(f"The workers failed to start {failures} times: {fault}")
                delay = float(failures**2)
            self._log.warning("The workers failed to start (%s); trying again", fault.reason)
        return result

    def note_fault(self, fault: Fault) -> None:
        """Have the fault's record saved just before the current workers are stopped. This method does not block."""
        self._unsaved_fault = fault

    def stop_workers(self) -> None:
        self._save_noted_fault()
        if self._group:
            self._group.stop()

    def close(self, error: str = "") -> None:
        """Stop the workers permanently, and interrupt any start. Other nodes exit with `error`, if there is one."""
        with self._lock:
            self._closed.set()
        self._save_noted_fault()
        if self._group:
            self._group.stop(Shutdown(error))
        if self._listener:
            with contextlib.suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)
            self._listener.close()

    def _save_noted_fault(self) -> None:
        """Save the record of the noted fault. The lock keeps another thread from killing the workers meanwhile."""
        with self._saving:
            fault, self._unsaved_fault = self._unsaved_fault, None
            if fault and self._group and self._save_fault:
                self._save_fault(fault_record(fault, self._group, self._deployment, self._replica))

    def _try_start(self, delay: float, failures: int, suspect: Component | None) -> WorkerGroup | Fault:
        """Make one attempt to start the workers. Returns the ready group, or else the fault."""
        self.stop_workers()
        self._closed.wait(delay)
        try:
            with self._lock:
                if self._closed.is_set():
                    raise TandemError("The server was stopped.")
                group = self._group = WorkerGroup(self._deployment, dict(self.disabled), self._on_result)
                self._listener = self._listener or self._listen()
            group.launch(*self._listener.getsockname()[:2])
            fault = self._await_ready(group, self._allowed_silence(failures), suspect)
        except (OSError, MemoryError, RuntimeError) as error:  # RuntimeError: a thread could not be started.
            return Fault(f"the front end cannot start them: {str(error) or type(error).__name__}", shortage=True)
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
            except (OSError, RuntimeError):  # The listener was closed, or files or threads ran out for now.
                self._closed.wait(0.1)

    def _should_disable(self, component: Component, suspect: Component | None) -> bool:
        """Return whether to disable a component whose test has just crashed or hung a rank.

        At the first start, one failure is enough. Later the component has worked before, so it must fail twice.
        """
        if component in self.disabled:
            return False
        return not self._has_started or component == suspect

    def _disable(self, component: Component, fault: Fault) -> None:
        reason = fault.reason
        self._log.warning(
            "Starting again without %s, because %s while trying it (%s)", component, reason, HOW_TO_FORGET
        )
        self.disabled = self.disabled | {component: reason}
        if not fault.shortage:  # Another program may have held the memory, so the next start tries again.
            self._probe_cache.disable(component, reason)

    def _allowed_silence(self, failures: int) -> float:
        """Return how long the starting ranks may report no progress before they count as hung.

        The limit for a restart is based on what the last start needed, and triples with each failure.
        """
        longest = max(_SILENCE_SECONDS, self.step_timeout)
        if not self._has_started:
            return longest
        usual = max(self.step_timeout, 3 * self._longest_silence, _MIN_SILENCE_SECONDS)
        return min(usual * 3**failures, longest)

    def _allowed_join_time(self) -> float:
        """Return how long other nodes may take to connect. At a restart they are running already, so it is shorter."""
        if not self._has_started:
            return cluster.MEETING_SECONDS
        return min(max(self.step_timeout, _MIN_REJOIN_SECONDS), _MAX_REJOIN_SECONDS)

    def _await_ready(self, group: WorkerGroup, silence: float, suspect: Component | None) -> Fault | None:
        """Block until every rank is ready. Returns the fault instead if a rank fails or hangs."""
        join_seconds = self._allowed_join_time()
        join_deadline = time.perf_counter() + join_seconds
        longest_silence = 0.0
        with contextlib.closing(LoadDisplay(self._deployment, self._replica)) as display:
            while not group.ended.done() and not all(status.ready for status in group.ranks):
                display.show(group.ranks)
                began = time.perf_counter()
                if missing := group.missing_nodes:
                    if not group.progress_made.wait(join_deadline - began):
                        raise TandemError(
                            f"Node {missing[0]} did not connect within {join_seconds:g} s. Check its log and link."
                        )
                else:
                    timeout = _progress_timeout(group, silence, suspect)
                    if not group.progress_made.wait(timeout):
                        return stalled(group.ranks, timeout)
                    longest_silence = max(longest_silence, time.perf_counter() - began)
                group.progress_made.clear()
        if group.ended.done():
            return group.fault()
        self._longest_silence = longest_silence
        return None


def _progress_timeout(group: WorkerGroup, silence: float, suspect: Component | None) -> float:
    """Return how long to wait for the next report of progress, given what the ranks are doing now."""
    under_test = next((status.under_test for status in group.ranks if status.under_test), None)
    if under_test is None:
        return silence
    if under_test == suspect:
        return _SELF_TEST_SECONDS  # A second hang would disable the component, so its test gets the full time.
    return min(_SELF_TEST_SECONDS, silence)
