"""Carries updates from the engine's thread to the event loops that read them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from tandem.contracts.request import Update
from tandem.scheduler.sequence import Sequence


class AsyncGeneration:
    def __init__(self, cancel: Callable[[], None]) -> None:
        self.loop = asyncio.get_running_loop()
        self.updates: asyncio.Queue[Update] = asyncio.Queue()
        self._cancel: Callable[[], None] | None = cancel

    async def __aiter__(self) -> AsyncIterator[Update]:
        while not (update := await self.updates.get()).finish_reason:
            yield update
        self._cancel = None
        yield update

    def cancel(self) -> None:
        cancel, self._cancel = self._cancel, None
        if cancel:
            cancel()


def deliver(updates: list[tuple[Sequence, Update]]) -> None:
    """Wakes each loop once, however many streams it has."""
    batches: dict[asyncio.AbstractEventLoop, list[tuple[AsyncGeneration, Update]]] = {}
    for sequence, update in updates:
        batches.setdefault(sequence.reader.loop, []).append((sequence.reader, update))
        if update.finish_reason:
            sequence.reader = None  # The reader's way to cancel holds the sequence: break the cycle.
    for loop, batch in batches.items():
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(_hand_over, batch)


def _hand_over(batch: list[tuple[AsyncGeneration, Update]]) -> None:
    for generation, update in batch:
        generation.updates.put_nowait(update)
