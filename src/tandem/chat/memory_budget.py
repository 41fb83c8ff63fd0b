"""Keeps the host memory of all requests within one limit (`--request-memory-gb`).

Each request has a `Charge`, which is passed to the code that prepares the request. The body is charged from its length.
A few things can be far larger than the body that asks for them: images, PDFs, tokens and stored responses. Each of
those is added to the charge before it is allocated.

So a request may wait for memory while it holds some. To prevent a deadlock, the budget has two pools:

- Small requests share a sixth of the budget, and any number of them are prepared at once.
- A request that outgrows the small pool moves to the large pool. Only one request at a time is prepared there, so large
  images are decoded one at a time. That request waits only for running requests, which never wait.

A running request's log probabilities may outgrow its charge. The request then takes what is free at once, or fails.
"""

import asyncio
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from tandem.chat.lru import BoundedCache
from tandem.errors import RequestError


class Charge:
    """The memory that one request holds in the budget. A charge with no budget counts nothing."""

    def __init__(self, budget: "MemoryBudget | None") -> None:
        self._budget = budget
        self.size = 0
        self.in_large_pool = False
        self.released = False

    def add(self, size: int, purpose: str) -> None:
        """Block until `size` more bytes are free, and hold them until the request ends.

        Raises a 413 if the request can never fit. `purpose` completes its message: "With ..., the request needs".
        """
        if self._budget:
            self._budget.grow(self, size, purpose).result()

    async def add_async(self, size: int, purpose: str) -> None:
        """Do the same as `add`, without blocking the event loop."""
        if self._budget and not (granted := self._budget.grow(self, size, purpose)).done():
            await asyncio.wrap_future(granted)

    def add_while_running(self, size: int, purpose: str) -> None:
        """Hold `size` more bytes without waiting. Raises a 413 if the request can never fit, or a 503 if not now."""
        if self._budget:
            self._budget.grow_now(self, size, purpose)

    def reset(self) -> None:
        """Return the request's memory and its turn in the large pool. The request may ask for memory again."""
        if self._budget:
            self._budget.reset(self)

    def subtract(self, size: int) -> None:
        if self._budget:
            self._budget.shrink(self, size)

    @contextmanager
    def borrow(self, size: int, purpose: str) -> Iterator[None]:
        """Hold `size` more bytes for the length of a `with` block."""
        self.add(size, purpose)
        try:
            yield
        finally:
            self.subtract(size)

    def release(self) -> None:
        """Return all of the request's memory to the budget. A second call does nothing."""
        if self._budget:
            self._budget.release(self)


NO_CHARGE = Charge(None)
"""The charge for work that belongs to no request."""


class MemoryBudget:
    """Grants memory to requests from the two pools, in order of arrival. Any thread may call it."""

    def __init__(self, capacity: int, caches: Sequence[BoundedCache[Any, Any]] = ()) -> None:
        """Share `capacity` bytes. `caches` use what requests leave free, and the last cache is evicted first."""
        self.capacity = capacity
        self.small_pool = capacity // 6
        self.large_pool = capacity - self.small_pool
        self._caches = caches
        self._lock = threading.RLock()
        self._small_used = 0
        self._large_used = 0
        self._preparing: Charge | None = None
        """The one request that may grow in the large pool."""
        self._waiters: dict[Charge, tuple[int, Future[None]]] = {}

    @property
    def used(self) -> int:
        return self._small_used + self._large_used

    @property
    def waiting(self) -> int:
        return len(self._waiters)

    def grow(self, charge: Charge, size: int, purpose: str) -> Future[None]:
        """Ask for `size` more bytes. The returned future completes when the charge holds them."""
        self._check_total(charge.size + size, purpose)
        granted: Future[None] = Future()
        granted.set_running_or_notify_cancel()  # The future can no longer be cancelled: only `release` ends a wait.
        with self._lock:
            if charge.released:
                raise _aborted()
            self._waiters[charge] = (size, granted)
            self._grant_waiters()
        return granted

    def grow_now(self, charge: Charge, size: int, purpose: str) -> None:
        """Give a running request `size` more bytes, or raise RequestError.

        The request may overfill the large pool by the size of the small pool. Otherwise one large upload could end an
        answer that is under way.
        """
        total = charge.size + size
        self._check_total(total, purpose)
        with self._lock:
            if charge.released:
                raise _aborted()
            if self._fits_small_pool(charge, size):
                self._resize(charge, total)
            elif self._large_used + (size if charge.in_large_pool else total) <= self.capacity:
                self._move_to_large_pool(charge, total)
            else:
                message = f"The server has no memory left for {purpose}. Send it again, or raise --request-memory-gb."
                raise RequestError(message, status=503)
            self._trim_caches()
            self._grant_waiters()

    def reset(self, charge: Charge) -> None:
        with self._lock:
            self._resize(charge, 0)
            charge.in_large_pool = False
            self.end_preparation(charge)

    def shrink(self, charge: Charge, size: int) -> None:
        with self._lock:
            self._resize(charge, max(charge.size - size, 0))
            self._grant_waiters()

    def end_preparation(self, charge: Charge) -> None:
        """Let the next large request be prepared. `charge` must not wait for memory after this call."""
        with self._lock:
            if self._preparing is charge:
                self._preparing = None
            self._grant_waiters()

    def release(self, charge: Charge) -> None:
        with self._lock:
            charge.released = True
            if charge in self._waiters:
                _, granted = self._waiters.pop(charge)
                granted.set_exception(_aborted())
            self.reset(charge)

    def _check_total(self, total: int, purpose: str) -> None:
        if total > self.large_pool:
            raise RequestError(
                f"With {purpose}, the request needs {total >> 20:,} MiB of the server's memory, and one request may "
                f"have {self.large_pool >> 20:,}. Send less, or raise --request-memory-gb.",
                status=413,
            )

    def _grant_waiters(self) -> None:
        for charge, (size, granted) in list(self._waiters.items()):
            if self._try_to_grow(charge, size):
                del self._waiters[charge]
                self._trim_caches()
                granted.set_result(None)

    def _try_to_grow(self, charge: Charge, size: int) -> bool:
        total = charge.size + size
        if self._fits_small_pool(charge, size):
            self._resize(charge, total)
            if self._preparing is charge:
                self._preparing = None
            return True

        if self._preparing is None:
            self._preparing = charge
        needed = size if charge.in_large_pool else total
        if self._preparing is not charge or self._large_used + needed > self.large_pool:
            return False
        self._move_to_large_pool(charge, total)
        return True

    def _fits_small_pool(self, charge: Charge, size: int) -> bool:
        # A small request must leave as much of the pool free as it holds, so that still smaller requests fit.
        total = charge.size + size
        return not charge.in_large_pool and self._small_used + size + total <= self.small_pool

    def _move_to_large_pool(self, charge: Charge, total: int) -> None:
        self._resize(charge, 0)
        charge.in_large_pool = True
        self._resize(charge, total)

    def _resize(self, charge: Charge, size: int) -> None:
        if charge.in_large_pool:
            self._large_used += size - charge.size
        else:
            self._small_used += size - charge.size
        charge.size = size

    def _trim_caches(self) -> None:
        free = self.capacity - self.used
        for cache in self._caches:
            cache.trim(free)
            free -= int(cache.size)


def _aborted() -> RequestError:
    return RequestError("The server gave up the request. Send it again.", status=503)
