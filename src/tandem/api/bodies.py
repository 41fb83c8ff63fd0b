"""Reads a request's JSON body within limits, and describes it in the OpenAPI spec."""

import json
from typing import Any, TypeVar

import msgspec
from fastapi import Request
from starlette.requests import ClientDisconnect

from tandem.errors import RequestError

MAX_BODY_BYTES = 100 << 20
MAX_NESTING = 64
MAX_VALUES = 4_000_000

Body = TypeVar("Body")


async def receive_body(request: Request) -> bytes:
    # A web page may post a form or plain text to any address without asking; it has to ask before it posts JSON.
    if "origin" in request.headers and "json" not in request.headers.get("content-type", "").partition(";")[0]:
        raise RequestError("Send the body with `Content-Type: application/json`.", status=415)
    too_large = RequestError(f"The request body is over {MAX_BODY_BYTES >> 20} MiB.", status=413)
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect as error:
        raise RequestError("The connection closed before the body was whole.") from error
    return bytes(body)


def parse_body(raw: bytes, shape: type[Body]) -> Body:
    if len(raw) > MAX_VALUES and sum(map(raw.count, (b",", b"[", b"{"))) > MAX_VALUES:
        raise RequestError(f"The request body holds over {MAX_VALUES:,} values.", status=413)
    try:
        value = _decode(raw)
    except RecursionError as error:
        raise _too_deep() from error
    except (ValueError, msgspec.DecodeError) as error:
        raise RequestError(f"The request body is not valid JSON: {error}") from error
    if raw.count(b"[") + raw.count(b"{") > MAX_NESTING:  # spares a walk over a long list of token ids
        _check_nesting(value)
    return convert(value, shape)


def convert(value: Any, shape: type[Body], within: str = "") -> Body:
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$")
        param = (within + place.rstrip("`")).lstrip(".")
        raise RequestError(f"{param or 'The request body'}: {problem[:200]}.", param=param or None) from error


def _decode(raw: bytes) -> Any:
    try:
        return msgspec.json.decode(raw)
    except msgspec.DecodeError:
        # JavaScript clients that trim a string in the middle of a character send half a surrogate pair.
        text = json.dumps(json.loads(raw), ensure_ascii=False, allow_nan=False)
        return msgspec.json.decode(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))


def _check_nesting(value: Any) -> None:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if type(child) is dict or type(child) is list]
        if not level:
            return
    raise _too_deep()


def _too_deep() -> RequestError:
    return RequestError(f"The request body is nested more than {MAX_NESTING} levels deep.")


def described(shape: type) -> dict[str, Any]:
    """A route's `openapi_extra`. The schema itself is among the spec's components."""
    schema = {"$ref": f"#/components/schemas/{shape.__name__}"}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def component_schemas(shapes: list[type]) -> dict[str, Any]:
    return msgspec.json.schema_components(shapes, ref_template="#/components/schemas/{name}")[1]
