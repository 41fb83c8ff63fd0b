"""When the workers end to free their cards, and when they start again. It all happens on the engine's thread."""

import logging
import math
import time
from concurrent.futures import Future

from tandem.engine.core import EngineCore
from tandem.errors import RequestError
from tandem.scheduler.sequence import Sequence

log = logging.getLogger("tandem")


class Sleep:
    def __init__(self, cores: list[EngineCore], idle_timeout: float) -> None:
        self.deadline = math.inf
        """When the idle timeout runs out."""
        self._cores = cores
        self._idle_timeout = idle_timeout or math.inf
        self._sleep_calls: list[Future[None]] = []
        self._wake_calls: list[Future[None]] = []
        self._awaited: list[Sequence] = []
        """The requests that were open when sleep was asked for."""

    @property
    def asleep(self) -> bool:
        """No worker is left."""
        return not any(core.has_workers for core in self._cores) and any(core.sleep_state for core in self._cores)

    def ask_to_sleep(self, call: Future[None]) -> None:
        self._sleep_calls.append(call)
        self._awaited = [sequence for core in self._cores for sequence in core.scheduler.sequences]

    def ask_to_wake(self, call: Future[None]) -> None:
        _settle(self._sleep_calls)
        self._wake_calls.append(call)
        self._wake()

    def advance(self) -> None:
        if any(core.load for core in self._cores):
            self._wake()
        elif not all(core.quiet for core in self._cores) or not any(core.serving for core in self._cores):
            self.deadline = math.inf
        elif time.perf_counter() >= self.deadline or (self._sleep_calls and not self._wake_calls):
            log.info("Going to sleep: the workers end, and the next request starts them again")
            self.deadline = math.inf
            for core in self._cores:
                core.sleep()
        elif self.deadline == math.inf:
            self.deadline = time.perf_counter() + self._idle_timeout

    def answer_calls(self, asleep: bool) -> bool:
        """`asleep` is what callers will now be told. Returns whether `advance` has more to do at once."""
        if self._sleep_calls:
            # A later request would wake the server at once, so it spares the workers their restart.
            overtaken = all(sequence.finished for sequence in self._awaited) and any(core.load for core in self._cores)
            if asleep or overtaken:
                self._awaited = []
                _settle(self._sleep_calls)
        if not self._wake_calls or any(core.starting for core in self._cores):
            return False
        woke = any(core.serving for core in self._cores)
        _settle(self._wake_calls, None if woke else "The workers could not start. The server's log has the cause.")
        return True

    def close(self, reason: str) -> None:
        _settle(self._sleep_calls, reason)
        _settle(self._wake_calls, reason)

    def _wake(self) -> None:
        self.deadline = math.inf
        if any(core.sleep_state for core in self._cores):
            log.info("Waking up")
            for core in self._cores:
                core.wake()


def _settle(calls: list[Future[None]], error: str | None = None) -> None:
    while calls:
        call = calls.pop()
        if not call.set_running_or_notify_cancel():
            continue
        if error:
            call.set_exception(RequestError(error, status=503))
        else:
            call.set_result(None)
