"""Removes private data from what `tandem report` and `tandem doctor` share.

`redact` removes addresses, home paths and anything shaped like a key. This module adds what only this machine
knows: the server's own keys, and the names of the user and of the machine.
"""

import contextlib
import getpass
import logging
import os
import re
import socket
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tandem.cli.launch import Launch
from tandem.cli.main import LOG_FORMAT
from tandem.host.env import link_variables
from tandem.qualify.reports.redact import ADDRESS, REMOVED, redact

_SECRET_VARIABLES = ("HF_TOKEN", "TANDEM_API_KEY", "VLLM_API_KEY", "API_KEY")
_ADDRESS_VARIABLE = re.compile(r"_(IP|ADDR|HOST|HOSTNAME|HOSTID|COMM_ID)(_|$)")
_PUBLIC_NAMES = {"root", "tandem", "localhost"}
"""These names identify nobody, and removing them would damage stacks and kernel messages."""
_DISTINCTIVE_LENGTH = 8
"""A key of this length is removed even inside a longer word. A shorter key could be a part of ordinary words."""
_PROMPT_FLAGS = ("--chat-template", "--default-chat-template-kwargs", "--model-preset")
"""The values of these flags can hold a system prompt."""
_KEPT_FIELDS = ("format", "kind", "phase", "activity")
"""Fields that hold one of Tandem's own words, which programs read. A user could have the same name."""


class Redactor:
    """Makes JSON data or text safe to publish."""

    def __init__(self, launch: Launch | None = None) -> None:
        given = (*launch.server.api_keys, launch.process.hf_token) if launch else ()
        secrets = {secret for secret in (*given, *map(os.getenv, _SECRET_VARIABLES)) if secret}
        self._secrets = sorted(secrets, key=len, reverse=True)
        self._names = [re.compile(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])") for name in _own_names()]

    def clean(self, value: Any) -> Any:
        """Return a cleaned copy of JSON data or of a string."""
        return self._remove_own_words(redact(value, self._secrets))

    def _remove_own_words(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {
                name: item if name in _KEPT_FIELDS else self._remove_own_words(item) for name, item in value.items()
            }
        if isinstance(value, list):
            return [self._remove_own_words(item) for item in value]
        if isinstance(value, str):
            for secret in self._secrets:
                if len(secret) >= _DISTINCTIVE_LENGTH:
                    value = value.replace(secret, REMOVED)
            for name in self._names:
                value = name.sub(REMOVED, value)
        return value


class PrivateFormatter(logging.Formatter):
    """Formats a log line for the saved log. An exception keeps its type and its stack, and loses its message.

    The message of an unexpected exception can quote a request.
    """

    def __init__(self, redactor: Redactor) -> None:
        super().__init__()
        self._redactor = redactor

    def format(self, record: logging.LogRecord) -> str:
        message = record.getMessage()
        if record.exc_info and record.exc_info[1]:
            # asyncio repeats the exception's message after the first line.
            message = message.partition("\n")[0] + "\n" + _stack_without_message(record.exc_info[1])
        time = LOG_FORMAT.formatTime(record, LOG_FORMAT.datefmt)
        return f"{time} {record.levelname:7} {self._redactor.clean(message)}"


def without_prompts(arguments: Sequence[str]) -> list[str]:
    """Return a command line without the values that can hold a prompt."""
    kept: list[str] = []
    flag = ""
    for argument in arguments:
        if argument.startswith("--"):
            flag = argument.partition("=")[0]
            kept += [flag, REMOVED] if flag in _PROMPT_FLAGS else [argument]
        elif flag not in _PROMPT_FLAGS:
            kept.append(argument)
    return kept


def link_variables_without_addresses(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the environment variables that affect links, with those that hold addresses hidden.

    Libraries write addresses in forms that `redact` does not recognise.
    """
    variables = link_variables(environment)
    return {name: ADDRESS if _ADDRESS_VARIABLE.search(name) else value for name, value in variables.items()}


def _stack_without_message(error: BaseException) -> str:
    """Return the traceback of an exception, and of the exceptions in it if it is a group."""
    text = "".join(traceback.format_tb(error.__traceback__)) + type(error).__name__
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    return "\n".join([text, *map(_stack_without_message, members)])


def _own_names() -> list[str]:
    """Return the names of the user and of the machine, longest first."""
    names = {Path.home().name, os.getenv("SUDO_USER", ""), socket.gethostname().partition(".")[0]}
    with contextlib.suppress(KeyError, OSError, ImportError):  # A container's user may have no name.
        names.add(getpass.getuser())
    names |= {name.lower() for name in names}
    return sorted(
        (name for name in names if len(name) > 1 and name.lower() not in _PUBLIC_NAMES), key=len, reverse=True
    )
