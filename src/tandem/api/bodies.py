"""Parses a request's JSON body within limits, and describes it in the OpenAPI spec."""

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

from tandem.api.misplaced_fields import refuse_misplaced
from tandem.chat.memory_budget import Charge
from tandem.chat.scanning import find_all
from tandem.errors import RequestError

MAX_NESTING = 64
MAX_VALUES = 4_000_000

_PURPOSE = "its body"
# Each of these marks, outside a string, stands for a value of about this many bytes, with its copies in our own types.
_BYTES_PER_MARK = {b",": 56, b":": 48, b"[": 200, b"{": 400}
_SCAN_BYTES = 1 << 18
_FOUR_BYTE_LEADS = range(0xF0, 0xF5)
_COPY_BYTES = {1: 1, 2: 2, 4: 3}
"""The decoder's temporary bytes for each character, by a string's width. The decoder copies a string to unescape it,
and again each time that it meets a wider character."""
# Matches an escaped backslash or a whole surrogate pair, to skip them. The groups match half a pair, escaped or raw.
_SURROGATE = re.compile(
    rb"\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(\\u[dD][89a-fA-F]\w\w)|(\xed[\xa0-\xbf][\x80-\xbf])"
)

Body = TypeVar("Body")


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
    marks, most_text_bytes = _scan(raw)
    if marks[b","] + marks[b"["] + marks[b"{"] > MAX_VALUES:
        raise RequestError(f"The request body holds over {MAX_VALUES:,} values.", status=413)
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


def _scan(raw: bytes | bytearray) -> tuple[Counter[bytes], int]:
    """Measure JSON without decoding it, in slices so that no call holds the GIL for long.

    Returns the count of each mark outside strings, and a bound on the memory that decoding the strings takes.
    """
    marks: Counter[bytes] = Counter()
    quotes = 0
    # Each run is (length, bytes for each character), and no string lies in two runs. The last run is still open.
    runs = [(0, 1)]
    carried = b""
    for start in range(0, len(raw), _SCAN_BYTES):
        text = carried + raw[start : start + _SCAN_BYTES]
        if b"\\" in text:
            # With these escapes blanked, every quote opens or closes a string.
            text = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        carried = b"\\" if text.endswith(b"\\") else b""  # This escape ends in the next slice.
        parts = text.split(b'"')
        outside_strings = b"".join(parts[quotes % 2 :: 2])
        marks.update({mark: outside_strings.count(mark) for mark in _BYTES_PER_MARK})
        quotes += len(parts) - 1
        length, width = runs[-1]
        runs[-1] = (length + len(parts[0]), max(width, _character_bytes(parts[0])))
        if len(parts) > 1:
            between = text[len(parts[0]) : len(text) - len(parts[-1])]
            runs += [(len(between), _character_bytes(between)), (len(parts[-1]), _character_bytes(parts[-1]))]
    largest_copy = max(length * _COPY_BYTES[width] for length, width in runs)
    return marks, sum(length * width for length, width in runs) + largest_copy


def _character_bytes(text: bytes) -> int:
    """Return how many bytes Python may need for each character of a string that holds this JSON text.

    One wide character widens its whole string: to 4 bytes for an emoji, and to 2 for most others.
    """
    has_escape = b"\\u" in text
    if text.isascii() and not has_escape:
        return 1
    has_surrogate = has_escape and (b"\\ud" in text or b"\\uD" in text or text.endswith(b"\\u"))
    return 4 if has_surrogate or any(byte in text for byte in _FOUR_BYTE_LEADS) else 2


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
