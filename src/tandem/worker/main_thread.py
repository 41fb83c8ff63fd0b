"""Keeps all submissions to a card on a rank's main thread, and keeps an idle card's memory resident.

Both matter on Windows. Intel's driver there can deadlock when several threads submit work (intel/llvm#23530). It also
moves a process's VRAM to system RAM about 70 s after that process's last work on the card.
"""

import queue
import sys
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")

ON_WINDOWS = sys.platform == "win32"
KEEP_ALIVE_SECONDS = 20.0
_URGENT_SHARE = 0.25
"""After a step, urgent calls may delay the next step by this share of the time that the step held the main thread.

A prefill can hold the thread for a second. Without this share, a read from disk would copy only a few pages a second.
"""


@dataclass(frozen=True)
class _Call:
    """Work that another thread has handed to the main thread."""

    work: Callable[[], Any]
    urgent: bool
    result: Future[Any]


class Inbox:
    """The main thread's messages. While the main thread waits for a message, it runs the calls of other threads."""

    def __init__(self) -> None:
        self.keep_alive: Callable[[], None] | None = None
        """If set, `get` calls this after each `KEEP_ALIVE_SECONDS` in which nothing came."""
        self._queue: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._messages: deque[Any] = deque()
        self._last_message_at = time.perf_counter()

    def put(self, message: object) -> None:
        self._queue.put(message)

    def call(self, work: Callable[[], T], urgent: bool) -> T:
        """Run `work` on the main thread between two messages, and return its result. Call this on other threads."""
        result: Future[T] = Future()
        self._queue.put(_Call(work, urgent, result))
        return result.result()

    def get(self) -> Any:
        """Return the next message. An error in another thread's call is raised here, and so ends the worker."""
        now = time.perf_counter()
        deadline = now + _URGENT_SHARE * (now - self._last_message_at)
        urgent = [self._take(timeout=0) for _ in range(self._queue.qsize())]
        while any(urgent) and (remaining := deadline - time.perf_counter()) > 0:
            try:
                self._take(remaining)
            except queue.Empty:
                break
        while not self._messages:
            try:
                self._take(KEEP_ALIVE_SECONDS if self.keep_alive else None)
            except queue.Empty:
                assert self.keep_alive is not None
                self.keep_alive()
        self._last_message_at = time.perf_counter()
        return self._messages.popleft()

    def _take(self, timeout: float | None) -> bool:
        """Run the next call, or set aside the next message. Returns True for an urgent call. Raises `queue.Empty`."""
        item = self._queue.get(timeout=timeout)
        if not isinstance(item, _Call):
            self._messages.append(item)
            return False
        item.result.set_result(item.work())
        return item.urgent


@dataclass
class _Delivery:
    """A function for a result thread. The main thread clears `finish` once `done` is set."""

    finish: Callable[[], Any] | None
    done: bool = False


class Deliveries:
    """Functions that wait for the card and return a result. The main thread adds them, and another thread runs them.

    The functions hold pinned tensors. When PyTorch frees such a tensor, it records an event on the card, which is a
    submission. So the main thread keeps each function until the function has run, and is the one to free it.
    """

    def __init__(self, send: Callable[[Any], None]) -> None:
        self._send = send
        self._queue: queue.SimpleQueue[_Delivery] = queue.SimpleQueue()
        self._kept: deque[_Delivery] = deque()

    def put(self, finish: Callable[[], Any]) -> None:
        self._kept.append(_Delivery(finish))
        self._queue.put(self._kept[-1])
        while self._kept and self._kept[0].done:
            self._kept.popleft().finish = None

    def run_forever(self) -> None:
        """Call the functions in order, and send each result that is not None."""
        while True:
            delivery = self._queue.get()
            assert delivery.finish is not None
            result = delivery.finish()
            delivery.done = True
            if result:
                self._send(result)
