"""Readers for flag values. A ValueError ends a sentence that begins with the flag and its value."""

import json
import math
import os
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_TRUE = ("true", "yes", "on", "1")
_FALSE = ("false", "no", "off", "0")


def integer(low: int, high: int | None = None) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not re.fullmatch(r"[+-]?[0-9]+(_[0-9]+)*", text.strip()):
            raise ValueError("is not a whole number")
        return _within(int(text), low, high)

    return read


def size(text: str) -> int:
    """Read a count with vLLM's suffixes: 32k is 32,000 and 32K is 32,768."""
    match = re.fullmatch(r"([0-9]+(?:_[0-9]+)*)(\.[0-9]+)?([kmgKMG]?)", text.strip())
    if not match or (match[2] and not match[3]):
        raise ValueError("is not a whole number such as 32768, 32K (x1024) or 32k (x1000)")
    return _within(int(Decimal(match[1] + (match[2] or "")) * _UNITS[match[3]]), 1, None)


def number(low: float, high: float | None = None, *, exclusive: bool = False) -> Callable[[str], float]:
    def read(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            raise ValueError("is not a number (write decimals with a point, and no unit)") from None
        if not math.isfinite(value):
            raise ValueError("is not a finite number")
        if exclusive and value <= low:
            raise ValueError(f"must be above {low}")
        return _within(value, low, high)

    return read


def _within(value: Any, low: float, high: float | None) -> Any:
    if value < low or (high is not None and value > high):
        raise ValueError(f"must be at least {low}" if high is None else f"must be between {low} and {high}")
    return value


def boolean(text: str) -> bool:
    word = text.strip().lower()
    if word not in (*_TRUE, *_FALSE):
        raise ValueError("is neither true nor false")
    return word in _TRUE


def word(text: str) -> str:
    if not text.strip():
        raise ValueError("is empty")
    return text


def path(text: str) -> str:
    """Read a path, and expand a leading `~` or environment variable. No shell does that for a config file."""
    if not word(text).startswith(("~", "$", "%")):
        return text
    expanded = os.path.expanduser(os.path.expandvars(text))
    if expanded.startswith(("~", "$", "%")):
        raise ValueError("starts with an unknown user or an unset variable; write the whole path")
    return expanded


def optional_path(text: str) -> str | None:
    """Read the path of something that can be turned off. A folder that is really named `false` is written `./false`."""
    lowered = text.strip().lower()
    if lowered in (*_FALSE, "none", "null"):
        return None
    if lowered in _TRUE:
        raise ValueError(f"is not a path; name the file or folder, or write ./{text.strip()} if that is its name")
    return path(text)


def choice(*names: str, **meanings: Any) -> Callable[[str], Any]:
    """Return a reader that accepts one of `names`, or a key of `meanings`, which stands for its value."""
    options: Mapping[str, Any] = {name: name for name in names} | meanings

    def read(text: str) -> Any:
        if (key := text.strip().lower()) not in options:
            raise ValueError(f"is not supported; use one of {', '.join(options)}")
        return options[key]

    return read


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text, parse_constant=_refuse_constant, object_pairs_hook=_refuse_repeats)
    except (json.JSONDecodeError, RecursionError) as error:
        hint = "; if the shell removed its quotes, write --flag.key=value" if '"' not in text else ""
        raise ValueError(f"is not JSON ({error}){hint}") from None
    if not isinstance(value, dict):
        raise ValueError('is not a JSON object such as {"key": "value"}')
    return value


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"has the key {key!r} twice; keep one of them")
        result[key] = value
    return result


def _refuse_constant(name: str) -> None:
    raise ValueError(f"holds {name}, which is not a finite number")


def items(text: str) -> tuple[str, ...]:
    """Read a list that is written with commas, or as a JSON array."""
    if text.lstrip().startswith("["):
        try:
            parts = [str(part) for part in json.loads(text)]
        except (json.JSONDecodeError, RecursionError):
            raise ValueError('is not a JSON list such as ["a", "b"]') from None
    else:
        parts = text.split(",")
    return tuple(word(part).strip() for part in parts)


def devices(text: str) -> tuple[str, ...]:
    names = tuple(name.lower() for name in items(text))
    if not all(re.fullmatch(r"cpu|(xpu|cuda):[0-9]+", name) for name in names):
        raise ValueError("is not a list such as xpu:0,xpu:1 or cuda:0,cuda:1 or cpu,cpu")
    return names


def hosts(text: str) -> tuple[str, ...]:
    names = items(text)
    if any(name in ("*", "all") or "/" in name for name in names):
        raise ValueError("is not a list of hosts such as example.com or *.example.com; each must be named")
    return names


def layer_counts(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(integer(1), items(text)))
    except ValueError:
        raise ValueError("is not a list of layer counts such as 34,30") from None
