"""Carries updates from the engine's thread to the event loops that read them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from tandem.contracts.request import Update
from tandem.scheduler.sequence import Sequence


class AsyncGeneration:
    """One request's stream of updates, read on the event loop that submitted the request."""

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
    """Pass updates to their readers. Each event loop is woken once, however many streams it has."""
    batches: dict[asyncio.AbstractEventLoop, list[tuple[AsyncGeneration, Update]]] = {}
    for sequence, update in updates:
        batches.setdefault(sequence.reader.loop, []).append((sequence.reader, update))
        if update.finish_reason:
            sequence.reader = None  # The reader's cancel function refers to the sequence. Break that cycle.
    for loop, batch in batches.items():
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(_put_updates, batch)


def _put_updates(batch: list[tuple[AsyncGeneration, Update]]) -> None:
    for generation, update in batch:
        generation.updates.put_nowait(update)
