"""Scripts that start a Tandem server with the flags and environment that its /status reports.

Every value is literal, but for what was redacted, which comes from the variables of whoever runs the script.
"""

import re
import shlex
from collections.abc import Callable
from typing import Any

from tandem.qualify.reports.redact import ADDRESS, HOME

_PLACEHOLDER = re.compile(rf"({ADDRESS}|(?:^|(?<=[=:,]))~(?=[/\\]|$))")
_ASK_FOR_ADDRESS = "set it to the address that was removed"


def launcher_scripts(status: dict[str, Any]) -> dict[str, str]:
    """Return scripts that start the same server, by file name. A server on Windows also gets a script for cmd."""
    given, environment, versions = (status.get(key) for key in ("launch_arguments", "environment", "versions"))
    if not isinstance(given, list) or not given:
        return {}
    arguments = [str(argument) for argument in given]
    named = sorted(environment.items()) if isinstance(environment, dict) else []
    variables = {name: str(value) for name, value in named if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)}
    scripts = {"launcher.sh": _sh_script(arguments, variables)}
    if isinstance(versions, dict) and str(versions.get("system")).startswith("Windows"):
        scripts["launcher.cmd"] = _cmd_script(arguments, variables)
    return scripts


def _flag_per_line(arguments: list[str], quote: Callable[[str], str], continuation: str) -> str:
    return "".join((f" {continuation}\n  " if word.startswith("-") else " ") + quote(word) for word in arguments)


def _substitute(value: str, placeholders: dict[str, str], literal: Callable[[str], str]) -> str:
    parts = _PLACEHOLDER.split(value)
    return "".join(placeholders[part] if index % 2 else literal(part) for index, part in enumerate(parts) if part)


def _sh_script(arguments: list[str], variables: dict[str, str]) -> str:
    lines = ["#!/bin/sh", "# Keys were removed: pass your own, as in ./launcher.sh --api-key KEY", "set -eu"]
    lines += [f"export {name}={_sh_word(value)}" for name, value in variables.items()]
    return "\n".join([*lines, "exec tandem" + _flag_per_line(arguments, _sh_word, "\\") + ' \\\n  "$@"', ""])


def _sh_word(value: str) -> str:
    placeholders = {HOME: '"$HOME"', ADDRESS: f'"${{{ADDRESS}:?{_ASK_FOR_ADDRESS}}}"'}
    return _substitute(value, placeholders, _always_quoted) or "''"


def _always_quoted(text: str) -> str:
    quoted = shlex.quote(text)
    return quoted if quoted != text else f"'{text}'"


def _cmd_script(arguments: list[str], variables: dict[str, str]) -> str:
    values = "".join([*arguments, *variables.values()])
    lines = ["@echo off", "rem Keys were removed: pass your own, as in launcher.cmd --api-key KEY"]
    if re.search(r"[\0\n\r\x1a]", values):
        lines += ["echo A value has a line break, which cmd cannot pass. Use launcher.sh. 1>&2", "exit /b 1"]
    else:
        lines.append("setlocal DisableDelayedExpansion")
        if not values.isascii():
            lines.append("chcp 65001 >nul")  # cmd reads a script in the console's code page
        if ADDRESS in values:
            lines.append(f"if not defined {ADDRESS} (echo {ADDRESS}: {_ASK_FOR_ADDRESS} 1>&2 & exit /b 1)")
        lines += [f'set "{name}={_cmd_variable(value)}"' for name, value in variables.items()]
        lines.append("tandem" + _flag_per_line(arguments, _cmd_word, "^") + " %*")
    return "\n".join([*lines, ""]).replace("\n", "\r\n")


def _cmd_text(value: str) -> str:
    return _substitute(value, {HOME: "%USERPROFILE%", ADDRESS: f"%{ADDRESS}%"}, lambda text: text.replace("%", "%%"))


def _cmd_word(value: str) -> str:
    """Quote one argument for cmd.

    Quotes are doubled, and so are the backslashes before them, since cmd has no escape for a quote.
    """
    return '"' + re.sub(r'(\\+)(?="|\Z)', r"\1\1", _cmd_text(value)).replace('"', '""') + '"'


def _cmd_variable(value: str) -> str:
    """Escape a value for cmd's `set`.

    That command keeps inner quotes as they are, so every other piece lies outside the quoting.
    """
    pieces = _cmd_text(value).split('"')
    pieces[1::2] = [re.sub(r"[\^&|<>()]", r"^\g<0>", piece) for piece in pieces[1::2]]
    return '"'.join(pieces)
