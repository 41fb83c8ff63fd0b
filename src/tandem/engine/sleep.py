"""Decides when the workers stop to free their cards, and when they start again.

The server sleeps after the idle timeout or `POST /sleep`, once every replica is idle. A request or `POST /wake_up`
wakes all replicas.
"""

import logging
import math
import time
from concurrent.futures import Future

from tandem.engine.core import EngineCore
from tandem.engine.replica_state import ReplicaState
from tandem.errors import RequestError
from tandem.scheduler.sequence import Sequence

log = logging.getLogger("tandem")


class Sleep:
    """The idle timer, and the sleep and wake-up calls that wait for an answer. Only the engine's thread uses it."""

    def __init__(self, cores: list[EngineCore], idle_timeout: float) -> None:
        self.deadline = math.inf
        """When the idle timeout runs out."""
        self._cores = cores
        self._idle_timeout = idle_timeout if idle_timeout > 0 else math.inf
        self._sleep_calls: list[Future[None]] = []
        self._wake_calls: list[Future[None]] = []
        self._open_at_sleep_call: list[Sequence] = []
        """The requests that were open when sleep was asked for."""

    @property
    def asleep(self) -> bool:
        """Return whether the server sleeps, and every worker has exited."""
        states = [core.state for core in self._cores]
        return not any(state.uses_cards for state in states) and ReplicaState.SLEEPING in states

    def ask_to_sleep(self, call: Future[None]) -> None:
        """Sleep once the open requests have finished. `call` is answered when the workers have exited."""
        self._sleep_calls.append(call)
        self._open_at_sleep_call = [sequence for core in self._cores for sequence in core.scheduler.sequences]

    def ask_to_wake(self, call: Future[None]) -> None:
        """Wake up, and cancel any sleep that was asked for. `call` is answered when the workers are up."""
        _answer(self._sleep_calls)
        self._wake_calls.append(call)
        self._wake()

    def advance(self) -> None:
        """Wake the replicas if there are requests. If all replicas are idle, run the timer or put them to sleep."""
        if any(core.load for core in self._cores):
            self._wake()
        elif not all(core.idle for core in self._cores) or not any(core.state.is_up for core in self._cores):
            self.deadline = math.inf
        elif time.perf_counter() >= self.deadline or (self._sleep_calls and not self._wake_calls):
            log.info("Going to sleep: the workers end, and the next request starts them again")
            self.deadline = math.inf
            for core in self._cores:
                core.sleep()
        elif self.deadline == math.inf:
            self.deadline = time.perf_counter() + self._idle_timeout

    def answer_calls(self, asleep: bool) -> bool:
        """Answer the calls whose wait is over. Returns True if `advance` should run again at once.

        `asleep` is the value that the engine has published. A caller that gets its answer then reads the same value.
        """
        if self._sleep_calls:
            # A request that came after the call would wake the server at once, so the workers are not stopped.
            earlier_finished = all(sequence.finished for sequence in self._open_at_sleep_call)
            needed_again = earlier_finished and any(core.load for core in self._cores)
            if asleep or needed_again:
                self._open_at_sleep_call = []
                _answer(self._sleep_calls)
        if not self._wake_calls or any(core.state.is_coming_up for core in self._cores):
            return False
        if any(core.state.is_up for core in self._cores):
            _answer(self._wake_calls)
        else:
            _answer(self._wake_calls, error="The workers could not start. The server's log has the cause.")
        return True

    def close(self, reason: str) -> None:
        """Fail every waiting call."""
        _answer(self._sleep_calls, reason)
        _answer(self._wake_calls, reason)

    def _wake(self) -> None:
        self.deadline = math.inf
        if any(core.state.is_asleep for core in self._cores):
            log.info("Waking up")
            for core in self._cores:
                core.wake()


def _answer(calls: list[Future[None]], error: str | None = None) -> None:
    """Complete and remove each call, with a 503 error if `error` is given."""
    while calls:
        call = calls.pop()
        if not call.set_running_or_notify_cancel():
            continue
        if error:
            call.set_exception(RequestError(error, status=503))
        else:
            call.set_result(None)
