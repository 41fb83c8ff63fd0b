"""A shell script that starts a Tandem server with the flags and environment that its /status reports."""

import re
import shlex
from typing import Any

from tandem.qualify.redact import ADDRESS

_PLACEHOLDER = re.compile(rf"({ADDRESS}|(?:^|(?<=[=:,]))~(?=[/\\]|$))")


def launcher_script(status: dict[str, Any]) -> str | None:
    arguments, environment = status.get("launch_arguments"), status.get("environment")
    if not isinstance(arguments, list) or not arguments:
        return None
    lines = ["#!/bin/sh", "# Keys were removed: pass your own, as in ./launcher.sh --api-key KEY", "set -eu"]
    for name, value in sorted(environment.items()) if isinstance(environment, dict) else []:
        if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            lines.append(f"export {name}={_quote(str(value))}")
    command = "exec tandem"
    for argument in map(str, arguments):
        command += (" \\\n  " if argument.startswith("-") else " ") + _quote(argument)
    return "\n".join([*lines, command + ' \\\n  "$@"', ""])


def _quote(value: str) -> str:
    """Literal, but for what was redacted, which comes from the variables of whoever runs the script."""
    parts = _PLACEHOLDER.split(value)
    variables = {"~": '"$HOME"', ADDRESS: f'"${{{ADDRESS}:?set it to the address that was removed}}"'}
    quoted = (variables[part] if index % 2 else _always_quoted(part) for index, part in enumerate(parts) if part)
    return "".join(quoted) or "''"


def _always_quoted(text: str) -> str:
    quoted = shlex.quote(text)
    return quoted if quoted != text else f"'{text}'"
