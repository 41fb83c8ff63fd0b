"""Takes every request through the HTTP layer, from its body to the engine.

A route hands its request to `Service.answer`. The body is received on the event loop. A thread then parses it, reads it
into a `GenerateRequest`, and tokenizes it. An `ActiveRequest` submits the choices to the engine and collects their
updates. A `Reply` sends them to the client, through the `Writer` of the route's API format.
"""

import asyncio
import ctypes
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request, Response

from tandem.api.active_request import ActiveRequest
from tandem.api.bodies import parse_body
from tandem.api.choice import Choice
from tandem.api.fields import GenerationFields
from tandem.api.guards.reply_memory import ReplyMemory
from tandem.api.guards.uploads import Uploads
from tandem.api.metrics.ovms import OvmsMetrics
from tandem.api.metrics.vllm import Metrics
from tandem.api.openai.response_store import ResponseStore
from tandem.api.preprocess import Preprocessor
from tandem.api.refusal_log import RefusalLog
from tandem.api.request import ChoiceRequest, GenerateRequest
from tandem.api.request_log import RequestLog
from tandem.api.streaming import ChargedResponse, Reply, Writer
from tandem.chat.conversation import Conversation
from tandem.chat.lru import BoundedCache
from tandem.chat.memory_budget import Charge, MemoryBudget
from tandem.chat.message_starts import MessageStarts, find_message_starts
from tandem.contracts.model_config import ModelConfig
from tandem.contracts.tensor_spec import GIB
from tandem.engine.interface import Engine
from tandem.errors import RequestError
from tandem.settings import EngineSettings, ServerSettings

_REQUEST_BYTES = 256 << 10
"""The memory of a request's thread and of its connection's buffers. It is charged while the request is prepared."""
_CHOICE_BYTES_PER_TOKEN = 16
"""The memory that the scheduler uses for each prompt token of each choice: the token and its cache key."""
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
"""Parameters of glibc's `mallopt`."""

Body = TypeVar("Body", bound=GenerationFields)
Result = TypeVar("Result")


class Service:
    """Holds what all routes share: the engine, the preprocessor, the memory budget, the metrics and the logs."""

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
        own_names = settings.served_model_names or (engine_settings.model,)
        self.names = tuple(dict.fromkeys([*own_names, *dict(settings.model_presets)]))
        self.started = time.time()
        self.preprocessor = Preprocessor(config, folder, settings, engine.max_model_len, self.names[0])
        self.metrics = Metrics(engine, self.names[0], engine_settings, self.preprocessor.image_cache)
        self._ovms = OvmsMetrics(self.metrics.registry, self.names[0])
        tokenizer = self.preprocessor.tokenizer
        caches: list[BoundedCache[Any, Any]] = [tokenizer.segments] if tokenizer else []
        caches.append(self.preprocessor.image_cache.images)
        _return_freed_memory_to_system()
        self.memory = MemoryBudget(int(settings.request_memory_gb * GIB), caches)
        # Every request that the budget admits has a thread, so a slow or waiting request blocks no other.
        self._threads = ThreadPoolExecutor(self.memory.small_pool // _REQUEST_BYTES + 1, "prepare")
        self._uploads = Uploads()
        self.responses = ResponseStore()
        self.requests = RequestLog(settings.log_requests)
        self.refusals = RefusalLog(settings.log_requests)
        self._active: set[ActiveRequest] = set()

    @property
    def open_requests(self) -> int:
        return len(self._active)

    def is_generating(self) -> bool:
        """Tell whether any answer is unfinished. Any thread may call this.

        The engine cannot tell, because it holds no request for an answer that is about to be continued.
        """
        return any(active.generating for active in self._active.copy())

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def description(self) -> str:
        """Return the log line that tells what is being served."""
        status, template = self.engine.status(), self.preprocessor.template
        if call_format := self.preprocessor.default_call_format:
            tool_calls = f"{call_format.upper()} tool calls"
        elif template:
            tool_calls = "no tool calls"
        else:
            tool_calls = "no chat template"
        facts = [
            f"{status.get('weight_format')} weights",
            f"drafter {status.get('drafter') or 'off'}",
            tool_calls,
            "images" if self.config.vision else "no images",
            f"a context of {self.engine.max_model_len:,} tokens",
        ]
        return f"Serving {self.names[0]}: {', '.join(facts)}"

    def model_name(self, asked: str | None) -> str:
        """Return the model name for a reply. Raises a 404 if the client asked for a model that is not served."""
        if asked and asked not in self.names:
            message = f"The model `{asked[:200]}` does not exist. This server has: {', '.join(self.names)}."
            raise RequestError(message, param="model", status=404, code="model_not_found")
        return asked or self.names[0]

    async def with_body(
        self, request: Request, shape: type[Body], work: Callable[[Body, Charge], Response]
    ) -> Response:
        """Serve a request that does not use the engine: parse its body, and return what `work` makes of the body."""
        charge = Charge(self.memory)
        try:
            return ChargedResponse(await self._prepare(request, shape, work, charge), charge)
        except BaseException:
            charge.release()
            raise

    async def _prepare(
        self, request: Request, shape: type[Body], work: Callable[[Body, Charge], Result], charge: Charge
    ) -> Result:
        """Receive the body, then parse it and call `work` on a thread. Both steps block, and may wait for memory."""
        raw = await self._uploads.receive(request, charge)
        await charge.add_async(_REQUEST_BYTES, "its body")

        def on_thread() -> Result:
            try:
                return work(parse_body(raw, shape, charge), charge)
            except RequestError as error:
                # The traceback's frames hold the body, and would keep it until the garbage collector next runs.
                error.__context__ = None
                raise error.with_traceback(None) from None
            finally:
                raw.clear()
                charge.subtract(_REQUEST_BYTES)
                self.memory.end_preparation(charge)

        return await asyncio.get_running_loop().run_in_executor(self._threads, on_thread)

    async def answer(
        self,
        request: Request,
        shape: type[Body],
        read: Callable[[Body, Charge], GenerateRequest],
        writer: Callable[[Body, ActiveRequest], Writer],
    ) -> Response:
        """Prepare a request, submit it to the engine, and return the reply that will send its answer.

        The last three arguments are the API format: the type of its body, how to read a body, and how to write a reply.
        """
        arrived_at = time.perf_counter()
        stream = False  # The metrics also need this value for a request that `prepare` refuses.

        def prepare(body: Body, charge: Charge) -> tuple[Body, str, list[Choice], MessageStarts | None, ReplyMemory]:
            nonlocal stream
            stream = bool(body.stream)
            generate = read(body, charge)
            model = self.model_name(generate.fields.model)
            choice_requests = self.preprocessor.choice_requests(generate, charge)
            prompt_tokens = sum(len(each.request.prompt) for each in choice_requests)
            charge.add(_CHOICE_BYTES_PER_TOKEN * prompt_tokens, "its prompts times `n`")
            memory = ReplyMemory(generate, choice_requests, charge)
            tokenizer, eos = self.preprocessor.tokenizer, self.preprocessor.eos_token_ids
            choices = [Choice(index, each, tokenizer, eos) for index, each in enumerate(choice_requests)]
            return body, model, choices, self._message_starts(generate, choice_requests[0]), memory

        charge = Charge(self.memory)
        try:
            body, model, choices, starts, memory = await self._prepare(request, shape, prepare, charge)
            active = ActiveRequest(model, choices, arrived_at, self.metrics, memory)
            heartbeat = self.settings.heartbeat_seconds if stream else None
            reply = Reply(active, writer(body, active), heartbeat, self._ovms.responses[stream].inc)
            await active.start(self.engine)
        except BaseException as error:
            charge.release()
            if isinstance(error, RequestError):
                self._ovms.rejected[stream].inc()
            raise
        self._active.add(active)
        self._ovms.accepted[stream].inc()
        self._ovms.current.inc()
        active.on_close = partial(self._closed, stream)
        self.requests.opened(active, request.scope["path"], starts)
        return reply

    def _message_starts(self, generate: GenerateRequest, first: ChoiceRequest) -> MessageStarts | None:
        """Find where each message starts in the prompt, so that the log can name the message of a cache miss."""
        tokenizer, template, source = self.preprocessor.tokenizer, self.preprocessor.template, generate.prompts[0]
        if tokenizer is None or template is None or not isinstance(source, Conversation):
            return None
        return find_message_starts(source, first.request.prompt, tokenizer.control_ids, template.user_opening)

    def _closed(self, stream: bool, active: ActiveRequest) -> None:
        self._active.discard(active)
        self.metrics.closed(active.choices)
        first = active.choices[0]
        self._ovms.closed(stream, active.arrived_at, first.first_token_at, active.error is not None)
        self.requests.closed(active)


def _return_freed_memory_to_system() -> None:
    """Make glibc return freed blocks of 4 MiB or more to the system.

    By default, each thread's arena keeps blocks of up to 32 MiB. A few large images would then leave gigabytes behind.
    """
    if sys.platform == "linux":
        for parameter in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(parameter, 4 << 20)


async def _service_of(request: Request) -> Service:
    return request.app.state.service


ServiceDep = Annotated[Service, Depends(_service_of)]
