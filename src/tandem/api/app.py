"""Builds the FastAPI application from the routes, the access checks and the error handlers."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.openapi.utils import get_openapi
from starlette.exceptions import HTTPException

from tandem import __version__
from tandem.api import info, page, sleep, tokens
from tandem.api.anthropic import messages
from tandem.api.anthropic.messages_request import MessagesRequest
from tandem.api.bodies import component_schemas
from tandem.api.errors import error_response
from tandem.api.guards.auth import RequireKey
from tandem.api.guards.origins import RefuseForeignPages
from tandem.api.llama_cpp import infill
from tandem.api.metrics.throughput import log_periodically
from tandem.api.openai import chat, completions, responses
from tandem.api.openai.chat_request import ChatBatchRequest, ChatRequest
from tandem.api.openai.responses_request import ResponsesRequest
from tandem.api.openai.unserved import advice_for
from tandem.api.service import Service
from tandem.contracts.model_config import ModelConfig
from tandem.engine.interface import Engine
from tandem.errors import RequestError
from tandem.settings import EngineSettings, ServerSettings

log = logging.getLogger(__name__)

_BODIES: list[type] = [
    ChatRequest,
    ChatBatchRequest,
    completions.CompletionRequest,
    infill.InfillRequest,
    ResponsesRequest,
    MessagesRequest,
    tokens.TokenizeRequest,
    tokens.DetokenizeRequest,
    tokens.OvmsTokenizeRequest,
]


def create_app(
    engine: Engine, config: ModelConfig, folder: str, engine_settings: EngineSettings, settings: ServerSettings
) -> FastAPI:
    """Build the application. Raises TandemError if the tokenizer, template or generation config cannot be used."""
    service = Service(engine, config, folder, engine_settings, settings)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        log.info("%s", service.description())
        periodic_log = asyncio.create_task(
            log_periodically(engine, service.metrics.totals, service.requests, service.refusals)
        )
        yield
        periodic_log.cancel()
        service.close()

    # The interactive docs are off because they load scripts from the internet.
    app = FastAPI(lifespan=lifespan, docs_url=None, redoc_url=None)
    app.state.service = service
    for prefix in ("/v1", "/v3", ""):
        for router in (chat.router, completions.router, responses.router, messages.router, info.models_router):
            app.include_router(router, prefix=prefix, include_in_schema=prefix == "/v1")
    app.include_router(infill.router)
    app.include_router(tokens.router)
    app.include_router(info.router)
    app.include_router(sleep.router)
    app.include_router(page.router)
    app.openapi = lambda: _specification(app)  # type: ignore[method-assign]

    for kind in (RequestError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)
    if settings.api_keys:
        app.add_middleware(RequireKey, settings=settings, refusals=service.refusals)
    if settings.allowed_origins:  # Added later, so that it runs earlier: a browser's preflight has no API key.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "retry-after"],
        )
    app.add_middleware(RefuseForeignPages, settings=settings, refusals=service.refusals)
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    """Turn any exception from a route into an error response in the route's API format."""
    path = request.scope["path"]
    refusals = request.app.state.service.refusals
    if isinstance(error, RequestError):
        refusals.refused(path, error)
        return error_response(error, path)
    if isinstance(error, HTTPException):
        refusals.refused(path, RequestError(f"{error.detail} ({request.method})", status=error.status_code))
        message = f"{error.detail}: {request.method} {path[:200]}. {advice_for(path)}"
        response = error_response(RequestError(message, status=error.status_code), path)
        response.headers.update(error.headers or {})
        return response
    return error_response(RequestError("The server failed. Its log has the cause.", status=500), path)


def _specification(app: FastAPI) -> dict[str, Any]:
    if app.openapi_schema is None:
        specification = get_openapi(title="Tandem", version=__version__, routes=app.routes)
        specification.setdefault("components", {}).setdefault("schemas", {}).update(component_schemas(_BODIES))
        app.openapi_schema = specification
    return app.openapi_schema
