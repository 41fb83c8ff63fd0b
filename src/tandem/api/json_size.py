"""How many values a JSON text holds and how much memory they will take, found without decoding it."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

_CHUNK = 1 << 18
# Bytes for each such character outside strings: the decoded value, and its copies in the request's own types.
_COSTS = {b",": 56, b":": 48, b"[": 200, b"{": 400}
_STRING_COST = 64
_ASTRAL_ESCAPE = re.compile(rb"\\u[dD][89abAB]")
_NOT_ASTRAL = bytes(range(0xF0))


@dataclass(frozen=True)
class JsonSize:
    values: int
    containers: int
    decoded_bytes: int
    scratch_bytes: int
    """Needed on top while the longest string is unescaped and widened."""


def measure_json(raw: bytes | bytearray) -> JsonSize:
    """Of UTF-8. Python stores a string at the width of its widest character: one emoji makes it four times larger."""
    counts: Counter[bytes] = Counter()
    quotes = text_bytes = scratch_bytes = 0
    length, width = 0, 1  # of the text since the last quote
    for chunk in _chunks(raw):
        parts = chunk.split(b'"')
        outside = b"".join(parts[quotes % 2 :: 2])
        counts.update({mark: outside.count(mark) for mark in _COSTS})
        quotes += len(parts) - 1
        length, width = length + len(parts[0]), max(width, _width(parts[0]))
        scratch_bytes = max(scratch_bytes, length * (1 + width // 2))
        if len(parts) > 1:
            between = chunk[len(parts[0]) : len(chunk) - len(parts[-1])]
            text_bytes += length * width + len(between) * _width(between)
            length, width = len(parts[-1]), _width(parts[-1])
    containers = counts[b"["] + counts[b"{"]
    value_bytes = sum(cost * counts[mark] for mark, cost in _COSTS.items()) + quotes // 2 * _STRING_COST
    return JsonSize(counts[b","] + containers, containers, text_bytes + length * width + value_bytes, scratch_bytes)


def _chunks(raw: bytes | bytearray) -> Iterator[bytes]:
    """With escaped backslashes and quotes blanked, so that every quote left opens or closes a string."""
    carried = b""
    for start in range(0, len(raw), _CHUNK):
        chunk = carried + raw[start : start + _CHUNK]
        carried = b""
        if b"\\" in chunk:
            chunk = chunk.replace(b"\\\\", b"__").replace(b'\\"', b"__")
            if (cut := chunk.rfind(b"\\", -3)) >= 0:  # an escape that the next chunk completes
                chunk, carried = chunk[:cut], chunk[cut:]
        yield chunk


def _width(text: bytes) -> int:
    escapes = b"\\" in text and b"\\u" in text
    if text.isascii() and not escapes:
        return 1
    return 4 if text.translate(None, _NOT_ASTRAL) or _ASTRAL_ESCAPE.search(text) else 2
