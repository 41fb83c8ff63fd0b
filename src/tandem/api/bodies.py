"""Reads a request's JSON body within limits, and describes it in the OpenAPI spec."""

import asyncio
import codecs
import gc
import json
import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec
from fastapi import Request
from starlette.requests import ClientDisconnect

from tandem.api.misplaced_fields import refuse_misplaced
from tandem.chat.memory_budget import Charge
from tandem.chat.scanning import find_all
from tandem.errors import RequestError

MAX_BODY_BYTES = 100 << 20
MAX_NESTING = 64
MAX_VALUES = 4_000_000
# Others may be waiting for the memory that an upload holds, so an upload that stops or is too slow gets a 408.
STALL_SECONDS = 30.0
MIN_BYTES_PER_SECOND = 64 << 10

_PURPOSE = "its body"
# Each of these marks, outside a string, stands for a value of about this many bytes, with its copies in our own types.
_BYTES_PER_MARK = {b",": 56, b":": 48, b"[": 200, b"{": 400}
_SCAN_BYTES = 1 << 18
# Matches an escaped backslash or a whole surrogate pair, to skip them. The groups match half a pair, escaped or raw.
_SURROGATE = re.compile(
    rb"\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(\\u[dD][89a-fA-F]\w\w)|(\xed[\xa0-\xbf][\x80-\xbf])"
)

Body = TypeVar("Body")


async def receive_body(request: Request, charge: Charge) -> bytearray:
    """Read the body, and add its length to `charge`. While the request waits for memory, TCP pauses the client."""
    # A browser lets any web page post a form or plain text to us. It posts JSON only after a CORS preflight.
    if "origin" in request.headers and "json" not in request.headers.get("content-type", "").partition(";")[0]:
        raise RequestError("Send the body with `Content-Type: application/json`.", status=415)
    length = request.headers.get("content-length", "")
    declared = int(length) if length.isdecimal() else 0
    _check_length(declared)
    clock = asyncio.get_running_loop().time
    body, charged, seconds_left = bytearray(), 0, STALL_SECONDS
    chunks = request.stream()
    try:
        while True:
            since = clock()
            async with asyncio.timeout(min(seconds_left, STALL_SECONDS)):
                chunk = await anext(chunks, b"")
            if not chunk:
                return body
            seconds_left += len(chunk) / MIN_BYTES_PER_SECOND - (clock() - since)
            needed = max(declared, len(body) + len(chunk))
            _check_length(needed)
            if needed > charged:
                await charge.add_async(needed - charged, _PURPOSE)
                charged = needed
            body += chunk
    except ClientDisconnect as error:
        raise RequestError("The connection closed before the body was whole.") from error
    except TimeoutError as error:
        raise RequestError("The request body stalled or came too slowly. Send it again.", status=408) from error


def _check_length(length: int) -> None:
    if length > MAX_BODY_BYTES:
        raise RequestError(f"The request body is over {MAX_BODY_BYTES >> 20} MiB.", status=413)


def parse_body(raw: bytearray, shape: type[Body], charge: Charge) -> Body:
    """Parse a body into `shape`, and empty `raw`. The charge then holds the parsed body in place of the bytes."""
    received = len(raw)
    encoding = json.detect_encoding(bytes(raw[:4]))
    if encoding == "utf-8-sig":
        del raw[: len(codecs.BOM_UTF8)]
    elif encoding != "utf-8":
        with charge.borrow(5 * received, _PURPOSE):
            raw[:] = raw.decode(encoding, "replace").encode()
    value = decode_json(raw, charge, _PURPOSE)
    raw.clear()
    charge.subtract(received)
    refuse_misplaced(value, shape)
    with _collector_paused():
        return convert(value, shape)


def decode_json(raw: bytes | bytearray, charge: Charge, purpose: str) -> Any:
    """Decode UTF-8 JSON within the limits on values and nesting, and add the result's memory to `charge`.

    The worst case is charged before decoding. What the strings do not use is returned afterwards.
    """
    marks, longest_string, is_ascii = _scan(raw)
    if marks[b","] + marks[b"["] + marks[b"{"] > MAX_VALUES:
        raise RequestError(f"The request body holds over {MAX_VALUES:,} values.", status=413)
    if is_ascii:
        most_text_bytes = len(raw) + longest_string  # The decoder copies a string to unescape it.
    else:
        # One emoji makes Python store a whole string at 4 bytes a character, after a copy at 2 bytes a character.
        most_text_bytes = 4 * len(raw) + 3 * longest_string
    charge.add(most_text_bytes + sum(size * marks[mark] for mark, size in _BYTES_PER_MARK.items()), purpose)
    try:
        with _collector_paused():
            value = _decode(raw)
    except RecursionError as error:
        raise _too_deep() from error
    except (ValueError, msgspec.DecodeError) as error:
        raise RequestError(f"The request body is not valid JSON: {error}") from error
    text_bytes = sum(map(sys.getsizeof, _strings(value)))
    if text_bytes > most_text_bytes:  # Very many short strings, each with Python's overhead.
        charge.add(text_bytes - most_text_bytes, purpose)
    else:
        charge.subtract(most_text_bytes - text_bytes)
    return value


def _scan(raw: bytes | bytearray) -> tuple[Counter[bytes], int, bool]:
    """Measure JSON without decoding it, in slices so that no call holds the GIL for long.

    Returns the count of each mark outside strings, a bound on any string's length, and whether all text is ASCII.
    """
    marks: Counter[bytes] = Counter()
    quotes = last_quote_at = longest_string = 0
    is_ascii = True
    carried = b""
    for start in range(0, len(raw), _SCAN_BYTES):
        text = carried + raw[start : start + _SCAN_BYTES]
        if b"\\" in text:
            # With these escapes blanked, every quote opens or closes a string.
            text = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
            is_ascii = is_ascii and b"\\u" not in text
        is_ascii = is_ascii and text.isascii()
        carried = b"\\" if text.endswith(b"\\") else b""  # This escape ends in the next slice.
        parts = text.split(b'"')
        outside_strings = b"".join(parts[quotes % 2 :: 2])
        marks.update({mark: outside_strings.count(mark) for mark in _BYTES_PER_MARK})
        longest_string = max(longest_string, start + _SCAN_BYTES - last_quote_at)
        if len(parts) > 1:
            quotes += len(parts) - 1
            last_quote_at = start
    return marks, min(longest_string, len(raw)), is_ascii


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the garbage collector.

    msgspec holds the GIL for a whole call, and collections make the call four times longer.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def convert(value: Any, shape: type[Body], within: str = "") -> Body:
    """Convert decoded JSON to `shape`, or raise a 400 that names the field. `within` is the path to `value`."""
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$")
        param = (within + place.rstrip("`")).lstrip(".")
        raise RequestError(f"{param or 'The request body'}: {problem[:200]}.", param=param or None) from error


def _decode(raw: bytes | bytearray) -> Any:
    """Decode JSON, and replace each lone surrogate with U+FFFD."""
    try:
        return msgspec.json.decode(raw)
    except (UnicodeDecodeError, msgspec.DecodeError):
        pass  # Leaving the handler frees the error, which holds a copy of the text.
    # JavaScript clients that trim a string in the middle of a character send half a surrogate pair.
    if isinstance(raw, bytes):
        raw = bytearray(raw)
    for found in find_all(_SURROGATE, raw, 12):
        if found[1] or found[2]:
            raw[found.start() : found.end()] = rb"\ufffd" if found[1] else "\ufffd".encode()
    return msgspec.json.decode(raw)


def _strings(value: Any, depth: int = 1) -> Iterator[str]:
    """Yield every string in decoded JSON. Raises RequestError if the JSON is nested too deeply."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        if depth > MAX_NESTING:
            raise _too_deep()
        children = [*value, *value.values()] if isinstance(value, dict) else value
        for child in children:
            if type(child) is not int:  # Saves a call for each id in a long list of tokens.
                yield from _strings(child, depth + 1)


def _too_deep() -> RequestError:
    return RequestError(f"The request body is nested more than {MAX_NESTING} levels deep.")


def described(shape: type) -> dict[str, Any]:
    """Return the `openapi_extra` for a route whose body is `shape`. It refers to one of `component_schemas`."""
    schema = {"$ref": f"#/components/schemas/{shape.__name__}"}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def component_schemas(shapes: list[type]) -> dict[str, Any]:
    return msgspec.json.schema_components(shapes, ref_template="#/components/schemas/{name}")[1]
