"""One bound on the memory of all requests: their bodies, text, tokens and images.

Code that is about to allocate in proportion to a request says so first, with `reserve` or `scratch`. Both wait until
the memory is free, and raise a 413 if it never can be. Outside `Reservation.run` they do nothing.

A request learns its needs as it goes, so it waits while it holds memory. Two pools keep that from deadlocking:

- Any number of requests grow in the small pool. Each must leave as much free as it holds, so that smaller ones pass.
- One request at a time grows in the large pool, in order of arrival. It waits only for requests that are with the
  engine already, and those need no more.
"""

import asyncio
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from tandem.chat.lru import BoundedCache
from tandem.errors import RequestError

Result = TypeVar("Result")

_SMALL_POOL_SHARE = 1 / 6
_current: ContextVar["Reservation | None"] = ContextVar("reservation", default=None)


def reserve(size: int, purpose: str) -> None:
    """Takes `size` bytes until the request ends. `purpose` completes "With ..., the request needs"."""
    if reservation := _current.get():
        reservation.grow(size, purpose).result()


@contextmanager
def scratch(size: int, purpose: str) -> Iterator[None]:
    """Takes `size` bytes for the length of the block."""
    reserve(size, purpose)
    try:
        yield
    finally:
        if reservation := _current.get():
            reservation.shrink(size)


class Reservation:
    """One request's part of the budget."""

    def __init__(self, budget: "MemoryBudget") -> None:
        self._budget = budget
        self.size = 0
        self.large = False
        self.released = False

    def grow(self, size: int, purpose: str) -> Future[None]:
        return self._budget.grow(self, size, purpose)

    async def grow_on_loop(self, size: int, purpose: str) -> None:
        granted = self.grow(size, purpose)
        if granted.done():
            return granted.result()
        await asyncio.wrap_future(granted)

    def shrink(self, size: int) -> None:
        self._budget.shrink(self, size)

    def run(self, work: Callable[[], Result]) -> Result:
        """Charges what `work` reserves to this request, which may not grow afterwards."""
        token = _current.set(self)
        try:
            return work()
        finally:
            _current.reset(token)
            self._budget.settle(self)

    def release(self) -> None:
        """Harmless the second time."""
        self._budget.release(self)


class MemoryBudget:
    def __init__(self, capacity: int, caches: Sequence[BoundedCache[Any, Any]] = ()) -> None:
        """`caches` live in whatever requests leave free. The last gives way first."""
        self.capacity = capacity
        self.small_pool = int(capacity * _SMALL_POOL_SHARE)
        self.large_pool = capacity - self.small_pool
        self._caches = caches
        self._lock = threading.RLock()
        self._small_used = self._large_used = 0
        self._growing: Reservation | None = None
        """Whose turn it is in the large pool."""
        self._waiters: dict[Reservation, tuple[int, Future[None]]] = {}

    @property
    def used(self) -> int:
        return self._small_used + self._large_used

    @property
    def waiting(self) -> int:
        return len(self._waiters)

    def grow(self, reservation: Reservation, size: int, purpose: str) -> Future[None]:
        if (total := reservation.size + size) > self.large_pool:
            raise RequestError(
                f"With {purpose}, the request needs {total >> 20:,} MiB of the server's memory, and one request may "
                f"have {self.large_pool >> 20:,}. Send less, or raise --request-memory-gb.",
                status=413,
            )
        granted: Future[None] = Future()
        granted.set_running_or_notify_cancel()  # only `release` ends a wait
        with self._lock:
            if reservation.released:
                raise _given_up()
            if self._take(reservation, size):
                granted.set_result(None)
                self._trim_caches()
                self._wake()  # it may have left the small pool
            else:
                self._waiters[reservation] = (size, granted)
        return granted

    def shrink(self, reservation: Reservation, size: int) -> None:
        with self._lock:
            self._resize(reservation, max(reservation.size - size, 0), reservation.large)
            self._wake()

    def settle(self, reservation: Reservation) -> None:
        with self._lock:
            if self._growing is reservation:
                self._growing = None
                if self._fits_small_pool(reservation, reservation.size):
                    self._resize(reservation, reservation.size, large=False)
            self._wake()

    def release(self, reservation: Reservation) -> None:
        with self._lock:
            reservation.released = True
            if waiter := self._waiters.pop(reservation, None):
                waiter[1].set_exception(_given_up())
            self._resize(reservation, 0, large=False)
            self.settle(reservation)

    def _take(self, reservation: Reservation, size: int) -> bool:
        total = reservation.size + size
        if not reservation.large and self._fits_small_pool(reservation, total):
            self._resize(reservation, total, large=False)
            if self._growing is reservation:
                self._growing = None
            return True
        self._growing = self._growing or reservation
        others = self._large_used - reservation.size * reservation.large
        if self._growing is not reservation or others + total > self.large_pool:
            return False
        self._resize(reservation, total, large=True)
        return True

    def _fits_small_pool(self, reservation: Reservation, total: int) -> bool:
        others = self._small_used - reservation.size * (not reservation.large)
        return others + 2 * total <= self.small_pool

    def _resize(self, reservation: Reservation, size: int, large: bool) -> None:
        self._large_used += size * large - reservation.size * reservation.large
        self._small_used += size * (not large) - reservation.size * (not reservation.large)
        reservation.size, reservation.large = size, large

    def _wake(self) -> None:
        woken = True
        while woken:  # one that changes pools makes room for those before it
            woken = False
            for reservation, (size, granted) in list(self._waiters.items()):
                if self._take(reservation, size):
                    del self._waiters[reservation]
                    self._trim_caches()
                    granted.set_result(None)
                    woken = True

    def _trim_caches(self) -> None:
        free = self.capacity - self.used
        for cache in self._caches:
            cache.trim(free)
            free -= int(cache.size)


def _given_up() -> RequestError:
    return RequestError("The server gave up the request. Send it again.", status=503)
