"""Makes a report safe to publish: no secrets, no addresses on the owner's network, no home paths."""

import ipaddress
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

ADDRESS = "LAN_ADDRESS"
HOME = "~"
REMOVED = "REMOVED"

_SECRET_NAME = re.compile(
    r"(?:^|[-_])(?:api[-_]?keys?|key|token|secrets?|password|passwd|credentials?|auth|authorization)(?:[-_]file)?$"
    r"|secret|password",
    re.IGNORECASE,
)
_ADDRESS_NAME = re.compile(r"(?:^|[-_])(?:host|hostname|addr|address|ip)$", re.IGNORECASE)
_SECRET = re.compile(r"\b(?:hf_[A-Za-z0-9]{16,}|sk-[\w-]{16,}|gh[pousr]_\w{16,})|(?<=Bearer )[\w.~+/=-]+")
_URL = re.compile(r"(?<=://)(?:[^/\s]*@)?(\[[^\]\s]*\]|[\w.-]+)")
_IP = re.compile(r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?!\w|\.\d)|(?<![\w:])[0-9a-f]{4}(?::[0-9a-f]{0,4}){2,7}", re.I)
_LOCAL_NAME = re.compile(r"(?<![\w./-])(?:[\w-]+\.)+(?:local|lan|internal|home\.arpa|ts\.net)\b(?!\.\w)")
_HOME = re.compile(
    r"(?:(?<![\w.~])(?:/var|/mnt/[a-z])?/(?:home|Users)/[^/\s'\":,]+|(?<![\w.~])/root\b(?![.-])"
    r"|\b[A-Za-z]:[\\/]+Users[\\/]+(?:[^\\/'\":;]+(?=[\\/])|[^\\/\s'\":;]+))"
)
_HARMLESS_HOSTS = ("localhost", "127.0.0.1", "0.0.0.0", "::", "::1", "[::1]", "[::]", "huggingface.co", ADDRESS)


def redact(value: Any, secrets: Sequence[str] = ()) -> Any:
    """Return a copy of JSON data without its secrets and private details."""
    if isinstance(value, str):
        return _redact_text(value, secrets)
    if isinstance(value, list | tuple):
        return [redact(item, secrets) for item in value]
    if isinstance(value, dict):
        return {
            _redact_text(name, secrets): (
                redact(_redact_arguments(item), secrets)
                if name == "launch_arguments" and isinstance(item, list)
                else redact(_hide_address(name, item), secrets)
            )
            for name, item in value.items()
            if not _SECRET_NAME.search(name)
        }
    return value


def _redact_arguments(arguments: Iterable[Any]) -> list[str]:
    kept: list[str] = []
    flag = ""
    for argument in map(str, arguments):
        if argument.startswith("-"):
            flag, equals, value = argument.partition("=")
            argument = flag + equals + (_hide_address(flag, value) if equals else "")
        else:
            argument = _hide_address(flag, argument)
        if not _SECRET_NAME.search(flag):
            kept.append(argument)
    return kept


def _hide_address(name: str, value: Any) -> Any:
    return ADDRESS if isinstance(value, str) and _ADDRESS_NAME.search(name) and value not in _HARMLESS_HOSTS else value


def _redact_text(text: str, secrets: Sequence[str]) -> str:
    for secret in secrets:
        text = re.sub(rf"(?<![\w-]){re.escape(secret)}(?![\w-])", REMOVED, text)
    text = _SECRET.sub(REMOVED, text)
    text = _URL.sub(lambda match: match[1] if match[1] in _HARMLESS_HOSTS else ADDRESS, text)
    text = _IP.sub(lambda match: ADDRESS if _is_private(match[0]) else match[0], text)
    text = _HOME.sub(HOME, _LOCAL_NAME.sub(ADDRESS, text))
    home = Path.home()
    return re.sub(rf"(?<![\w.~]){re.escape(str(home))}(?![\w.-])", HOME, text) if home.name else text


def _is_private(text: str) -> bool:
    """Return whether the text is an address to remove.

    A public IPv4 address cannot be told from a driver's version, so it is removed only from a URL or a flag.
    """
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return False
    return text not in _HARMLESS_HOSTS and (address.version == 6 or not address.is_global)
