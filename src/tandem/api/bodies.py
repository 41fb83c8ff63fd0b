"""Reads a request's JSON body within limits, and describes it in the OpenAPI spec."""

import asyncio
import codecs
import gc
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec
from fastapi import Request
from starlette.requests import ClientDisconnect

from tandem.api.json_size import measure_json
from tandem.chat.memory_budget import Reservation, reserve, scratch
from tandem.chat.scanning import find_all
from tandem.errors import RequestError

MAX_BODY_BYTES = 100 << 20
MAX_NESTING = 64
MAX_VALUES = 4_000_000
# Others may be waiting for the memory that an upload holds, so it may neither stall nor trickle.
STALL_SECONDS = 30.0
MIN_BYTES_PER_SECOND = 64 << 10

_PURPOSE = "its body"
_SURROGATE = re.compile(
    rb"\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(\\u[dD][89a-fA-F]\w\w)|(\xed[\xa0-\xbf][\x80-\xbf])"
)

Body = TypeVar("Body")


async def receive_body(request: Request, reservation: Reservation) -> bytearray:
    """Leaves as many bytes reserved as it returns. While it waits for them, TCP holds the client back."""
    # A web page may post a form or plain text to any address without asking; it has to ask before it posts JSON.
    if "origin" in request.headers and "json" not in request.headers.get("content-type", "").partition(";")[0]:
        raise RequestError("Send the body with `Content-Type: application/json`.", status=415)
    length = request.headers.get("content-length", "")
    declared = int(length) if length.isdecimal() else 0
    _check_length(declared)
    clock = asyncio.get_running_loop().time
    body, reserved, allowance = bytearray(), 0, STALL_SECONDS
    chunks = request.stream()
    try:
        while True:
            since = clock()
            async with asyncio.timeout(min(allowance, STALL_SECONDS)):
                chunk = await anext(chunks, b"")
            if not chunk:
                return body
            allowance += len(chunk) / MIN_BYTES_PER_SECOND - (clock() - since)
            needed = max(declared, len(body) + len(chunk))
            _check_length(needed)
            if needed > reserved:
                await reservation.grow_on_loop(needed - reserved, _PURPOSE)
                reserved = needed
            body += chunk
    except ClientDisconnect as error:
        raise RequestError("The connection closed before the body was whole.") from error
    except TimeoutError as error:
        raise RequestError("The request body stalled or came too slowly. Send it again.", status=408) from error


def _check_length(length: int) -> None:
    if length > MAX_BODY_BYTES:
        raise RequestError(f"The request body is over {MAX_BODY_BYTES >> 20} MiB.", status=413)


def parse_body(raw: bytearray, shape: type[Body]) -> Body:
    """Empties `raw`, and reserves the memory of what it returns."""
    if (encoding := json.detect_encoding(bytes(raw[:4]))) == "utf-8-sig":
        del raw[: len(codecs.BOM_UTF8)]
    elif encoding != "utf-8":
        reserve(len(raw), _PURPOSE)
        with scratch(4 * len(raw), _PURPOSE):
            raw[:] = raw.decode(encoding, "replace").encode()
    size = measure_json(raw)
    if size.values > MAX_VALUES:
        raise RequestError(f"The request body holds over {MAX_VALUES:,} values.", status=413)
    reserve(size.decoded_bytes, _PURPOSE)
    try:
        with scratch(size.scratch_bytes, _PURPOSE), _collector_paused():
            value = _decode(raw)
    except RecursionError as error:
        raise _too_deep() from error
    except (ValueError, msgspec.DecodeError) as error:
        raise RequestError(f"The request body is not valid JSON: {error}") from error
    raw.clear()
    if size.containers > MAX_NESTING:  # spares a walk over a long list of token ids
        _check_nesting(value)
    with _collector_paused():
        return convert(value, shape)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """msgspec keeps the interpreter lock for a whole call, and collections within it make that four times longer."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def convert(value: Any, shape: type[Body], within: str = "") -> Body:
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$")
        param = (within + place.rstrip("`")).lstrip(".")
        raise RequestError(f"{param or 'The request body'}: {problem[:200]}.", param=param or None) from error


def _decode(raw: bytearray) -> Any:
    try:
        return msgspec.json.decode(raw)
    except (UnicodeDecodeError, msgspec.DecodeError):
        pass  # leaving the handler frees the error, and its copy of the text
    # JavaScript clients that trim a string in the middle of a character send half a surrogate pair.
    for found in find_all(_SURROGATE, raw, 12):
        if found.lastindex:
            raw[found.start() : found.end()] = rb"\ufffd" if found[1] else "\ufffd".encode()
    return msgspec.json.decode(raw)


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
