"""Routes that describe the server: health, status, models and metrics."""

import asyncio
import os
import re
import time
from dataclasses import asdict
from typing import Any

from fastapi import APIRouter, Response
from prometheus_client import generate_latest

from tandem import __version__
from tandem.api.errors import json_response
from tandem.api.service import Service, ServiceDep
from tandem.chat.fill_in import can_fill_in
from tandem.errors import RequestError

STATUS_VERSION = 1
_RELEVANT_VARIABLE = re.compile(
    r"(TANDEM|VLLM|ZES?|ONEAPI|SYCL|UR|CCL|FI|NCCL|GLOO|TRITON|PYTORCH|TORCH\w*)_\w+|CUDA_VISIBLE_DEVICES|OMP_NUM_THREADS"
)
_SECRET_VARIABLE = re.compile("KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH")

router = APIRouter()
models_router = APIRouter()


@router.head("/health", include_in_schema=False)
@router.get("/health")
@router.get("/v2/health/ready")
async def health(service: ServiceDep) -> Response:
    if unhealthy_reason := service.engine.unhealthy_reason():
        raise RequestError(unhealthy_reason, status=503)
    return json_response({"status": "ok"})


@router.head("/", include_in_schema=False)
@router.head("/ping", include_in_schema=False)
@router.get("/ping")
@router.post("/ping")
@router.get("/v2/health/live")
async def ping() -> Response:
    return json_response({"status": "alive"})


@router.get("/version")
async def version() -> Response:
    return json_response({"version": __version__})


@router.get("/load")
async def load(service: ServiceDep) -> Response:
    return json_response({"server_load": service.open_requests})


@router.post("/reset_prefix_cache")
async def reset_prefix_cache(service: ServiceDep) -> Response:
    await asyncio.shield(asyncio.wrap_future(service.engine.reset_prefix_cache()))
    return json_response({"success": True})


@router.get("/metrics")
async def metrics(service: ServiceDep) -> Response:
    return Response(generate_latest(service.metrics.registry), media_type="text/plain; version=0.0.4")


@router.get("/status")
async def status(service: ServiceDep) -> Response:
    environment = {
        name: value
        for name, value in sorted(os.environ.items())
        if _RELEVANT_VARIABLE.fullmatch(name)
        and not _SECRET_VARIABLE.search(name)
        and value.isprintable()
        and "://" not in value
    }
    own = {
        "status_version": STATUS_VERSION,
        "version": __version__,
        "model": service.engine_settings.model,
        "served_model_names": service.names,
        "max_model_len": service.engine.max_model_len,
        "vision": service.config.vision is not None,
        "tool_call_format": service.preprocessor.default_call_format,
        "reasoning": bool(service.preprocessor.template and service.preprocessor.template.thinks),
        "fill_in": can_fill_in(service.preprocessor.tokenizer),
        "presets": service.preprocessor.describe_presets(),
        "requires_key": bool(service.settings.api_keys),
        "trouble": service.engine.unhealthy_reason(),
        "uptime_seconds": round(time.time() - service.started, 3),
        "launch_arguments": service.settings.launch_arguments,
        "environment": environment,
        "stats": asdict(service.engine.stats()),
        "totals": asdict(service.metrics.totals),
        "requests": {"running": service.requests.running(), "recent": list(service.requests.recent)},
        "open_requests": service.open_requests,
        "request_memory": {
            "used_bytes": service.memory.used,
            "total_bytes": service.memory.capacity,
            "waiting": service.memory.waiting,
        },
    }
    return json_response(own | service.engine.status())


@router.get("/v1/config")
async def ovms_config(service: ServiceDep) -> Response:
    unhealthy_reason = service.engine.unhealthy_reason()
    state = {
        "version": "1",
        "state": "LOADING" if unhealthy_reason else "AVAILABLE",
        "status": {"error_code": "UNKNOWN" if unhealthy_reason else "OK", "error_message": unhealthy_reason or "OK"},
    }
    return json_response({name: {"model_version_status": [state]} for name in service.names})


@models_router.get("/models")
async def list_models(service: ServiceDep) -> Response:
    return json_response({"object": "list", "data": [_model_card(service, name) for name in service.names]})


@models_router.get("/models/{name:path}")
async def get_model(name: str, service: ServiceDep) -> Response:
    return json_response(_model_card(service, service.model_name(name)))


def _model_card(service: Service, name: str) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": int(service.started),
        "owned_by": "tandem",
        "root": service.engine_settings.model,
        "parent": None,
        "max_model_len": service.engine.max_model_len,
    }
