"""Searches a long text a window at a time, since a regular expression keeps the interpreter lock while it runs."""

import re
from collections.abc import Iterator
from typing import Any, AnyStr

_WINDOW = 1 << 18


def find_all(pattern: re.Pattern[AnyStr], text: Any, longest: int) -> Iterator[re.Match[AnyStr]]:
    """As `pattern.finditer(text)`, for matches of 1 to `longest` characters."""
    start = 0
    while start < len(text):
        end = start + _WINDOW
        for found in pattern.finditer(text, start, end + longest):
            if found.start() >= end:
                break
            yield found
            start = found.end()
        start = max(start, end)
