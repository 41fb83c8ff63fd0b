"""Defines the interface through which the HTTP layer reaches the engine. No method blocks."""

from collections.abc import AsyncIterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

from tandem.contracts.request import Request, Update


@dataclass(frozen=True)
class EngineStats:
    """The engine's gauges and counters at one moment, summed over the replicas."""

    running: int = 0
    waiting: int = 0
    slots_used: int = 0
    pages_used: int = 0
    """The pages that running requests hold. Pages that only the prefix cache holds count as `pages_cached`."""
    pages_cached: int = 0
    pages_total: int = 0
    snapshots_cached: int = 0
    sleeping: bool = False
    """No worker is left, and the next request will start them."""
    # The remaining fields are counters, which never decrease.
    preemptions: int = 0
    corrupted_requests: int = 0
    restarts: int = 0
    canary_runs: int = 0
    canary_failures: int = 0
    acceptance_collapses: int = 0
    step_tokens: tuple[tuple[int, int], ...] = ()
    """A histogram of step sizes: pairs of (tokens, rounded up to a power of two; number of steps)."""


class Generation(Protocol):
    """The stream of updates for one submitted request."""

    def __aiter__(self) -> AsyncIterator[Update]:
        """Yield the request's updates. The last update has a finish reason."""

    def cancel(self) -> None:
        """Stop the request and free its resources. Does nothing if the request has finished."""


class Engine(Protocol):
    """Runs requests. `AsyncEngine` implements this protocol, and so does the tests' scripted engine."""

    @property
    def max_model_len(self) -> int: ...

    @property
    def max_requests(self) -> int:
        """Return the most requests that may be open at once, running or waiting."""

    def submit(self, request: Request) -> Generation:
        """Queue a request. Call this from the event loop that will read the updates.

        Raises RequestError with status 429 if the queue is full, or 503 if the server is shutting down.
        """

    def sleep(self) -> Future[None]:
        """Stop the workers once the open requests have finished.

        The future is done when the workers have exited or are needed again. It holds a RequestError on shutdown.
        """

    def wake_up(self) -> Future[None]:
        """Start the workers. The future is done when they are up, or holds a RequestError if they cannot start."""

    def reset_prefix_cache(self) -> Future[None]:
        """Drop all cached state, on the cards, in host memory and on disk. Open requests go on, and cache nothing.

        The future is done when the files are deleted. Do not cancel it.
        """

    def unhealthy_reason(self) -> str | None:
        """Return why the engine cannot answer just now, or None if it is healthy."""

    def stats(self) -> EngineStats:
        """Return the figures that the engine last published."""

    def status(self) -> dict[str, Any]:
        """Return the engine's part of `GET /status`."""
