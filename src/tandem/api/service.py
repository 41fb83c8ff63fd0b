"""What every route shares: the engine, the preparation of requests, and the counters."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request, Response

from tandem.api.active_request import ActiveRequest
from tandem.api.allocator import return_large_blocks
from tandem.api.bodies import parse_body, receive_body
from tandem.api.choice import Choice
from tandem.api.fields import GenerationFields
from tandem.api.metrics.ovms import OvmsMetrics
from tandem.api.metrics.vllm import Metrics
from tandem.api.openai.response_store import ResponseStore
from tandem.api.preprocess import Preprocessor
from tandem.api.refusal_log import RefusalLog
from tandem.api.request import GenerateRequest
from tandem.api.request_log import RequestLog
from tandem.api.streaming import Reply, Writer
from tandem.chat.conversation import Conversation
from tandem.chat.lru import BoundedCache
from tandem.chat.memory_budget import MemoryBudget, Reservation, reserve
from tandem.chat.message_starts import find_message_starts
from tandem.contracts.model_config import ModelConfig
from tandem.contracts.tensor_spec import GIB
from tandem.engine.interface import Engine
from tandem.errors import RequestError
from tandem.settings import EngineSettings, ServerSettings

_REQUEST_BYTES = 256 << 10
"""Reserved while a request is prepared, for its thread and its connection's buffers."""
_CHOICE_BYTES_PER_TOKEN = 16
"""The scheduler's cache keys and tokens."""

Body = TypeVar("Body", bound=GenerationFields)
Result = TypeVar("Result")


class Service:
    def __init__(
        self,
        engine: Engine,
        config: ModelConfig,
        folder: str,
        engine_settings: EngineSettings,
        settings: ServerSettings,
    ) -> None:
        self.engine = engine
        self.config = config
        self.engine_settings = engine_settings
        self.settings = settings
        self.names = settings.served_model_names or (engine_settings.model,)
        self.started = time.time()
        self.preprocessor = Preprocessor(config, folder, settings, engine.max_model_len)
        self.metrics = Metrics(engine, self.names[0], engine_settings, self.preprocessor.image_cache)
        self._ovms = OvmsMetrics(self.metrics.registry, self.names[0])
        tokenizer = self.preprocessor.tokenizer
        caches: list[BoundedCache[Any, Any]] = [tokenizer.segments] if tokenizer else []
        caches.append(self.preprocessor.image_cache.images)
        return_large_blocks()
        self.memory = MemoryBudget(int(settings.request_memory_gb * GIB), caches)
        # A thread for every request that the budget lets in: one that is slow, or waits for memory, blocks no other.
        self._threads = ThreadPoolExecutor(self.memory.small_pool // _REQUEST_BYTES + 1, "prepare")
        self.responses = ResponseStore()
        self.requests = RequestLog(settings.log_requests)
        self.refusals = RefusalLog(settings.log_requests)
        self.open_requests = 0

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def description(self) -> str:
        status, template = self.engine.status(), self.preprocessor.template
        call_format = self.preprocessor.default_call_format
        facts = [
            f"{status.get('weight_format')} weights",
            f"drafter {status.get('drafter') or 'off'}",
            f"{call_format.upper()} tool calls" if call_format else "no tool calls" if template else "no chat template",
            "images" if self.config.vision else "no images",
            f"a context of {self.engine.max_model_len:,} tokens",
        ]
        return f"Serving {self.names[0]}: {', '.join(facts)}"

    def model_name(self, asked: str | None) -> str:
        if asked and asked not in self.names:
            message = f"The model `{asked[:200]}` does not exist. This server has: {', '.join(self.names)}."
            raise RequestError(message, param="model", status=404, code="model_not_found")
        return asked or self.names[0]

    async def with_body(self, request: Request, shape: type[Body], work: Callable[[Body], Result]) -> Result:
        """Parses the body and does `work` on it, both off the event loop and within the memory budget."""
        reservation = Reservation(self.memory)
        try:
            return await self._prepare(request, shape, work, reservation)
        finally:
            reservation.release()

    async def _prepare(
        self, request: Request, shape: type[Body], work: Callable[[Body], Result], reservation: Reservation
    ) -> Result:
        raw = await receive_body(request, reservation)
        await reservation.grow_on_loop(_REQUEST_BYTES, "its body")

        def parse_and_work() -> Result:
            received = len(raw)
            body = parse_body(raw, shape)
            reservation.shrink(received)
            return work(body)

        def on_thread() -> Result:
            try:
                return reservation.run(parse_and_work)
            except RequestError as error:
                # Its frames hold the body, and would keep it until the garbage collector next ran.
                error.__context__ = None
                raise error.with_traceback(None) from None
            finally:
                raw.clear()
                reservation.shrink(_REQUEST_BYTES)

        return await asyncio.get_running_loop().run_in_executor(self._threads, on_thread)

    async def answer(
        self,
        request: Request,
        shape: type[Body],
        read: Callable[[Body], GenerateRequest],
        writer: Callable[[Body, ActiveRequest], Writer],
    ) -> Response:
        """The whole course of a request, for a dialect given by how it reads a body and writes a reply."""
        arrived_at = time.perf_counter()
        stream, starts = False, None

        def prepare(body: Body) -> tuple[Body, str, list[Choice]]:
            nonlocal stream, starts
            stream = bool(body.stream)
            generate = read(body)
            model, choice_requests = self.model_name(generate.fields.model), self.preprocessor.choice_requests(generate)
            tokens = sum(len(choice_request.request.prompt) for choice_request in choice_requests)
            reserve(_CHOICE_BYTES_PER_TOKEN * tokens, "its prompts times `n`")
            tokenizer, eos = self.preprocessor.tokenizer, self.preprocessor.eos_token_ids
            template, prompt = self.preprocessor.template, choice_requests[0].request.prompt
            if tokenizer and template and isinstance(source := generate.prompts[0], Conversation):
                starts = find_message_starts(source, prompt, tokenizer.control_ids, template.user_opening)
            return body, model, [Choice(index, each, tokenizer, eos) for index, each in enumerate(choice_requests)]

        reservation = Reservation(self.memory)
        try:
            body, model, choices = await self._prepare(request, shape, prepare, reservation)
            active = ActiveRequest(model, choices, arrived_at, self.metrics)
            heartbeat = self.settings.heartbeat_seconds if stream else None
            reply = Reply(active, writer(body, active), heartbeat, self._ovms.responses[stream].inc, reservation)
            await active.start(self.engine)
        except BaseException as error:
            reservation.release()
            if isinstance(error, RequestError):
                self._ovms.rejected[stream].inc()
            raise
        self.open_requests += 1
        self._ovms.accepted[stream].inc()
        self._ovms.current.inc()
        active.on_close = partial(self._closed, stream)
        self.requests.opened(active, request.scope["path"], starts)
        return reply

    def _closed(self, stream: bool, active: ActiveRequest) -> None:
        self.open_requests -= 1
        self.metrics.closed(active.choices)
        first = active.choices[0]
        self._ovms.closed(stream, active.arrived_at, first.first_token_at, active.error is not None)
        self.requests.closed(active)


async def _service_of(request: Request) -> Service:
    return request.app.state.service


ServiceDep = Annotated[Service, Depends(_service_of)]
