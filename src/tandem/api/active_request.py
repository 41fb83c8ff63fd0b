"""One request's choices while the engine works on them."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Callable

from tandem.api.choice import Choice, Delta
from tandem.api.metrics.vllm import Metrics
from tandem.contracts.request import Request, Update
from tandem.engine.interface import Engine, Generation
from tandem.errors import RequestError

log = logging.getLogger(__name__)

# Submitting takes time in proportion to the prompt, so other streams get a turn between long ones.
_LONG_PROMPT = 8192
_PAUSE_SECONDS = 0.001
_RETRY_SECONDS = 0.05


async def _submit_patiently(engine: Engine, request: Request) -> Generation:
    """An answer that has begun waits for a place in a full queue."""
    while True:
        try:
            return engine.submit(request)
        except RequestError as error:
            if error.status != 429:
                raise
        await asyncio.sleep(_RETRY_SECONDS)


class ActiveRequest:
    """Reads the engine's updates as they come, however slowly the client reads. What waits is bounded by max_tokens."""

    def __init__(self, model: str, choices: list[Choice], arrived_at: float, metrics: Metrics) -> None:
        self.id = secrets.token_hex(16)
        self.model = model
        self.created = int(time.time())
        self.arrived_at = arrived_at
        self.choices = choices
        self.error: RequestError | None = None
        self._metrics = metrics
        self._generations: list[Generation] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._unfinished = set(choices)
        self._waiting: dict[int, Delta] = {}
        self._news = asyncio.Event()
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
    def over(self) -> bool:
        """Nothing more will come, and nothing waits."""
        return not self._unfinished and not self._waiting

    async def start(self, engine: Engine) -> None:
        if len(self.choices) > engine.max_requests:
            raise RequestError(
                f"This request needs {len(self.choices)} choices at once, and the server holds {engine.max_requests}. "
                "Ask for fewer, or raise --max-queued-requests.",
                param="n",
            )
        try:
            for choice in self.choices:
                if choice.index and choice.prompt_tokens > _LONG_PROMPT:
                    await asyncio.sleep(_PAUSE_SECONDS)
                self._generations.append(engine.submit(choice.choice_request.request))
        except BaseException:
            for generation in self._generations:
                generation.cancel()
            raise
        self._tasks = [asyncio.create_task(self._follow(choice, engine)) for choice in self.choices]

    async def next_deltas(self, deadline: float | None = None) -> list[Delta]:
        """At most one for each choice; none at `deadline`, which is on the event loop's clock."""
        if not self._waiting and self._unfinished:
            self._news.clear()
            alarm = None if deadline is None else asyncio.get_running_loop().call_at(deadline, self._news.set)
            await self._news.wait()
            if alarm:
                alarm.cancel()
        deltas, self._waiting = list(self._waiting.values()), {}
        return deltas

    def close(self) -> None:
        """Gives up whatever is unfinished. Harmless the second time."""
        for generation, task in zip(self._generations, self._tasks, strict=True):
            generation.cancel()
            task.cancel()
        for choice in self._unfinished:
            self._metrics.finished(choice, "error" if self.error else "abort", self.arrived_at)
        self._unfinished.clear()
        self._news.set()
        on_close, self.on_close = self.on_close, None
        if on_close:
            on_close(self)

    async def _updates(self, choice: Choice, engine: Engine) -> AsyncIterator[Update]:
        """Of the choice's request, and then of each request that continues it."""
        while True:
            async for update in self._generations[choice.index]:
                yield update
            if choice.continuation is None:
                return
            request, choice.continuation = choice.continuation, None
            self._generations[choice.index] = await _submit_patiently(engine, request)

    async def _follow(self, choice: Choice, engine: Engine) -> None:
        try:
            async for update in self._updates(choice, engine):
                if update.finish_reason == "error":
                    raise RequestError(update.error or "The engine failed.", status=500)
                if update.finish_reason == "abort":
                    raise RequestError(update.error or "The server gave up the request. Send it again.", status=503)
                if not update.tokens and not update.finish_reason:
                    choice.prompt_logprobs = choice.prompt_logprobs or update.prompt_logprobs
                    continue
                previous_token_at = choice.last_token_at
                delta = choice.take(update, time.perf_counter())
                self._metrics.updated(delta, update, previous_token_at or self.arrived_at)
                if (earlier := self._waiting.setdefault(choice.index, delta)) is not delta:
                    earlier.absorb(delta)
                self._news.set()
                if choice.finish_reason:
                    self._generations[choice.index].cancel()  # the engine does not know of stop strings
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
