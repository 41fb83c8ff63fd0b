"""Searches a long text one window at a time.

A regular expression holds the interpreter lock while it runs, so one long search would pause every stream.
"""

import re
from collections.abc import Iterator
from typing import Any, AnyStr

_WINDOW = 1 << 18


def find_all(pattern: re.Pattern[AnyStr], text: Any, longest: int) -> Iterator[re.Match[AnyStr]]:
    """Yield the same matches as `pattern.finditer(text)`. Every match must have from 1 to `longest` characters."""
    start = 0
    while start < len(text):
        end = start + _WINDOW
        for found in pattern.finditer(text, start, end + longest):
            if found.start() >= end:
                break
            yield found
            start = found.end()
        start = max(start, end)
