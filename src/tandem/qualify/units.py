"""Lengths of time as people write them."""

import re

_SECONDS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "hr": 3600, "d": 86_400, "w": 604_800}
_PART = r"(\d+(?:\.\d+)?|\.\d+)\s*(sec|min|hr|[smhdw]|$)\s*"


def parse_span(text: str) -> float:
    """Return the seconds in a text such as `168h`, `1h30m` or `25`. Raises ValueError."""
    text = text.strip().lower()
    if not re.fullmatch(f"(?:{_PART})+", text):
        raise ValueError(f"{text!r} is not a length of time; write it like 25s, 90m, 168h or 7d")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_PART, text))


def span_text(seconds: float) -> str:
    """Rounded down, so that a soak never claims time that it has not covered."""
    if seconds < 120:
        return f"{int(seconds * 10) / 10:g} s"
    if seconds < 3600:
        return f"{int(seconds / 6) / 10:g} min"
    return f"{int(seconds / 36) / 100:g} h"
