"""What every route shares: the engine, the preparation of requests, and the counters."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated, TypeVar

from fastapi import Depends, Request, Response

from tandem.api.active_request import ActiveRequest
from tandem.api.bodies import parse_body, receive_body
from tandem.api.choice import Choice
from tandem.api.fields import GenerationFields
from tandem.api.metrics.ovms import OvmsMetrics
from tandem.api.metrics.vllm import Metrics
from tandem.api.openai.response_store import ResponseStore
from tandem.api.preprocess import Preprocessor
from tandem.api.request import ChoiceRequest, GenerateRequest
from tandem.api.streaming import Reply, Writer
from tandem.contracts.model_config import ModelConfig
from tandem.engine.interface import Engine
from tandem.errors import RequestError
from tandem.settings import EngineSettings, ServerSettings

log = logging.getLogger(__name__)

# Far more than cores: these threads tokenize, compile and download without the interpreter lock, and a slow
# request must not keep a quick one waiting for a thread.
_PREPROCESS_THREADS = 64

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
        self._threads = ThreadPoolExecutor(_PREPROCESS_THREADS, "prepare")
        self.responses = ResponseStore()
        self.open_requests = 0

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def model_name(self, asked: str | None) -> str:
        if asked and asked not in self.names:
            message = f"The model `{asked[:200]}` does not exist. This server has: {', '.join(self.names)}."
            raise RequestError(message, param="model", status=404, code="model_not_found")
        return asked or self.names[0]

    async def with_body(self, request: Request, shape: type[Body], work: Callable[[Body], Result]) -> Result:
        """Parses the body and does `work` on it, both off the event loop."""
        raw = await receive_body(request)
        return await asyncio.get_running_loop().run_in_executor(self._threads, lambda: work(parse_body(raw, shape)))

    async def answer(
        self,
        request: Request,
        shape: type[Body],
        read: Callable[[Body], GenerateRequest],
        writer: Callable[[Body, ActiveRequest], Writer],
    ) -> Response:
        """The whole course of a request, for a dialect given by how it reads a body and writes a reply."""
        arrived_at = time.perf_counter()
        stream = False

        def prepare(body: Body) -> tuple[Body, str, list[ChoiceRequest]]:
            nonlocal stream
            stream = bool(body.stream)
            generate = read(body)
            return body, self.model_name(generate.fields.model), self.preprocessor.choice_requests(generate)

        try:
            body, model, choice_requests = await self.with_body(request, shape, prepare)
            tokenizer, eos = self.preprocessor.tokenizer, self.config.eos_token_ids
            choices = [
                Choice(index, choice_request, tokenizer, eos) for index, choice_request in enumerate(choice_requests)
            ]
            active = ActiveRequest(model, choices, arrived_at, self.metrics)
            heartbeat = self.settings.heartbeat_seconds if stream else None
            reply = Reply(active, writer(body, active), heartbeat, self._ovms.responses[stream].inc)
            active.start(self.engine)
        except RequestError as error:
            self._ovms.rejected[stream].inc()
            if self.settings.log_requests:  # not the message, which may quote the request
                log.info("%s refused with %d", request.scope["path"], error.status)
            raise
        self.open_requests += 1
        self._ovms.accepted[stream].inc()
        self._ovms.current.inc()
        active.on_close = partial(self._closed, request.scope["path"], stream)
        return reply

    def _closed(self, path: str, stream: bool, active: ActiveRequest) -> None:
        self.open_requests -= 1
        self.metrics.closed(active.choices)
        first = active.choices[0]
        self._ovms.closed(stream, active.arrived_at, first.first_token_at, active.error is not None)
        if self.settings.log_requests:
            log.info(
                "%s %s: %d prompt tokens (%d cached), %d generated in %.2f s, %s",
                path,
                active.id[:8],
                active.prompt_tokens,
                active.cached_tokens,
                active.generated,
                time.perf_counter() - active.arrived_at,
                "error" if active.error else first.finish_reason or "abort",
            )


async def _service_of(request: Request) -> Service:
    return request.app.state.service


ServiceDep = Annotated[Service, Depends(_service_of)]
