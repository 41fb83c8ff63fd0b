"""vLLM's routes for sleep mode, which frees the cards. We ignore `level` and `tags`: sleep always ends the workers."""

import asyncio

from fastapi import APIRouter, Response

from tandem.api.errors import json_response
from tandem.api.service import ServiceDep
from tandem.errors import RequestError

router = APIRouter()


@router.get("/is_sleeping")
async def is_sleeping(service: ServiceDep) -> Response:
    return json_response({"is_sleeping": service.engine.stats().sleeping})


@router.post("/sleep")
async def sleep(service: ServiceDep) -> Response:
    if not service.engine_settings.enable_sleep_mode:
        raise RequestError("This server does not sleep when asked. Start it with --enable-sleep-mode.")
    await asyncio.shield(asyncio.wrap_future(service.engine.sleep()))
    return await is_sleeping(service)


@router.post("/wake_up")
async def wake_up(service: ServiceDep) -> Response:
    await asyncio.shield(asyncio.wrap_future(service.engine.wake_up()))
    return await is_sleeping(service)
