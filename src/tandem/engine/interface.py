"""The engine as the HTTP layer sees it. No method blocks."""

from collections.abc import AsyncIterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

from tandem.contracts.request import Request, Update


@dataclass(frozen=True)
class EngineStats:
    running: int = 0
    waiting: int = 0
    slots_used: int = 0
    pages_used: int = 0
    """Held by live requests; pages that only the cache holds are not counted."""
    pages_cached: int = 0
    pages_total: int = 0
    snapshots_cached: int = 0
    sleeping: bool = False
    """No worker is left, and the next request will start them."""
    # The rest only ever grow.
    preemptions: int = 0
    corrupted_requests: int = 0
    restarts: int = 0
    canary_runs: int = 0
    canary_failures: int = 0
    acceptance_collapses: int = 0
    step_tokens: tuple[tuple[int, int], ...] = ()
    """(tokens in a step, rounded up to a power of two; how many such steps)."""


class Generation(Protocol):
    def __aiter__(self) -> AsyncIterator[Update]:
        """Updates, up to and including the one with a finish reason."""

    def cancel(self) -> None:
        """Free the request's resources. Harmless once it has finished."""


class Engine(Protocol):
    @property
    def max_model_len(self) -> int: ...

    @property
    def max_requests(self) -> int:
        """How many may be open at once, running or waiting."""

    def submit(self, request: Request) -> Generation:
        """Call from the event loop that will read the updates. Raises RequestError: 429 when full, 503 when closing."""

    def sleep(self) -> Future[None]:
        """End the workers once the open requests have finished. Done when they are gone, or needed again."""

    def wake_up(self) -> Future[None]:
        """Done when there are workers. Either future may hold a RequestError."""

    def unhealthy_reason(self) -> str | None:
        """Why the engine cannot answer just now, or None when it is healthy."""

    def stats(self) -> EngineStats: ...

    def status(self) -> dict[str, Any]:
        """The engine's part of `GET /status`."""
