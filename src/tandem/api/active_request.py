"""Follows a request while the engine generates its choices.

One task for each choice reads the engine's updates and turns them into deltas. The reply takes the deltas when the
client is ready for them. Deltas that wait are merged, so a slow client never slows the engine.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Callable

from tandem.api.choice import Choice, Delta
from tandem.api.guards.reply_memory import ReplyMemory
from tandem.api.metrics.vllm import Metrics
from tandem.contracts.request import Request, Update
from tandem.engine.interface import Engine, Generation
from tandem.errors import RequestError

log = logging.getLogger(__name__)

# Submitting takes time in proportion to the prompt, so other streams get a turn between long ones.
_LONG_PROMPT = 8192
_PAUSE_SECONDS = 0.001
_RETRY_SECONDS = 0.05


async def _submit_when_queue_has_room(engine: Engine, request: Request) -> Generation:
    """Submit a request, and retry while the queue is full. An answer that has begun must not fail with a 429."""
    while True:
        try:
            return engine.submit(request)
        except RequestError as error:
            if error.status != 429:
                raise
        await asyncio.sleep(_RETRY_SECONDS)


class ActiveRequest:
    """A request that is with the engine: its choices, and their output that the reply has not sent yet."""

    def __init__(
        self, model: str, choices: list[Choice], arrived_at: float, metrics: Metrics, memory: ReplyMemory
    ) -> None:
        self.id = secrets.token_hex(16)
        self.model = model
        self.created = int(time.time())
        self.arrived_at = arrived_at
        self.choices = choices
        self.memory = memory
        self.error: RequestError | None = None
        self._metrics = metrics
        self._generations: list[Generation] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._unfinished = set(choices)
        self._waiting: dict[int, Delta] = {}
        self._has_output = asyncio.Event()
        self.on_close: Callable[[ActiveRequest], None] | None = None

    @property
    def prompt_tokens(self) -> int:
        return sum(choice.prompt_tokens for choice in self.choices if choice.choice_request.first_of_prompt)

    @property
    def cached_tokens(self) -> int:
        return sum(choice.cached_tokens for choice in self.choices if choice.choice_request.first_of_prompt)

    @property
    def generated(self) -> int:
        return sum(choice.generated for choice in self.choices)

    @property
    def reasoning_tokens(self) -> int:
        return sum(choice.reasoning_tokens for choice in self.choices)

    @property
    def generating(self) -> bool:
        return bool(self._unfinished)

    @property
    def done(self) -> bool:
        """Return whether every choice has finished, and the reply has taken all of the output."""
        return not self._unfinished and not self._waiting

    async def start(self, engine: Engine) -> None:
        """Submit every choice to the engine. If one is refused, the others are cancelled."""
        if len(self.choices) > engine.max_requests:
            raise RequestError(
                f"This request needs {len(self.choices)} choices at once, and the server holds {engine.max_requests}. "
                "Ask for fewer, or raise --max-queued-requests.",
                param="n",
            )
        try:
            for choice in self.choices:
                if choice.index > 0 and choice.prompt_tokens > _LONG_PROMPT:
                    await asyncio.sleep(_PAUSE_SECONDS)
                self._generations.append(engine.submit(choice.choice_request.request))
        except BaseException:
            for generation in self._generations:
                generation.cancel()
            raise
        self._tasks = [asyncio.create_task(self._follow(choice, engine)) for choice in self.choices]

    async def next_deltas(self, deadline: float | None = None) -> list[Delta]:
        """Wait for output, and return at most one delta for each choice.

        Returns an empty list if no output comes before `deadline`, which is a time on the event loop's clock.
        """
        if not self._waiting and self._unfinished:
            self._has_output.clear()
            timer = None if deadline is None else asyncio.get_running_loop().call_at(deadline, self._has_output.set)
            await self._has_output.wait()
            if timer:
                timer.cancel()
        deltas, self._waiting = list(self._waiting.values()), {}
        return deltas

    def close(self) -> None:
        """Cancel the choices that have not finished. A second call does nothing."""
        for generation, task in zip(self._generations, self._tasks, strict=True):
            generation.cancel()
            task.cancel()
        for choice in self._unfinished:
            self._metrics.finished(choice, "error" if self.error else "abort", self.arrived_at)
        self._unfinished.clear()
        self._has_output.set()
        on_close, self.on_close = self.on_close, None
        if on_close:
            on_close(self)

    async def _updates(self, choice: Choice, engine: Engine) -> AsyncIterator[Update]:
        """Yield the updates of a choice's engine request, and then those of each request that continues it."""
        while True:
            async for update in self._generations[choice.index]:
                yield update
            if choice.continuation is None:
                return
            request, choice.continuation = choice.continuation, None
            self._generations[choice.index] = await _submit_when_queue_has_room(engine, request)

    async def _follow(self, choice: Choice, engine: Engine) -> None:
        """Turn a choice's updates into deltas until the choice finishes. An error closes the whole request."""
        try:
            async for update in self._updates(choice, engine):
                if update.finish_reason == "error":
                    raise RequestError(update.error or "The engine failed.", status=500)
                if update.finish_reason == "abort":
                    raise RequestError(update.error or "The server gave up the request. Send it again.", status=503)
                if not update.tokens and not update.finish_reason:
                    choice.prompt_logprobs = choice.prompt_logprobs or update.prompt_logprobs
                    continue
                self.memory.generated(len(update.tokens))
                previous_token_at = choice.last_token_at
                delta = choice.take(update, time.perf_counter())
                self._metrics.updated(delta, update, previous_token_at or self.arrived_at)
                if choice.index in self._waiting:
                    self._waiting[choice.index].absorb(delta)
                else:
                    self._waiting[choice.index] = delta
                self._has_output.set()
                if choice.finish_reason:
                    self._generations[choice.index].cancel()  # The engine does not check stop strings.
                    self._unfinished.discard(choice)
                    self._metrics.finished(choice, choice.finish_reason, self.arrived_at)
                    return
            raise RequestError("The engine ended the answer without a reason.", status=500)
        except RequestError as error:
            self.error = error
        except Exception:
            log.exception("Request %s failed", self.id)
            self.error = RequestError("The server failed while reading the answer. Its log has the cause.", status=500)
        self.close()
