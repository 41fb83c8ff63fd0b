"""Writes the command with which llama-swap starts a server like the running one."""

import os
import shlex
import subprocess
import sys

from tandem.cli.launch import launch_parser, spell

_LISTENING_FLAGS = ("--host", "--port", "--ssl-certfile", "--ssl-keyfile")
"""llama-swap faces the clients, and reaches its servers over plain HTTP on loopback."""
_PATH_PLACEHOLDERS = ("MODEL", "DIR", "FILE", "TEMPLATE")


def swap_command(launch_arguments: list[str]) -> str:
    """Return the launch line with llama-swap's `${PORT}`. It works from any folder, and needs no `tandem` on PATH."""
    parser = launch_parser("tandem serve", "")
    given, options = parser.parse(launch_arguments[1:])
    given.setdefault("--model", options.model)
    model_as_typed = given["--model"]
    for name in _LISTENING_FLAGS:
        given.pop(name, None)
    for name, value in given.items():
        if parser.flags[name].placeholder in _PATH_PLACEHOLDERS and os.path.exists(value):
            given[name] = os.path.abspath(value)
    if given["--model"] != model_as_typed:
        given.setdefault("--served-model-name", [model_as_typed])
    words = [sys.executable, "-P", "-m", "tandem", "serve", *spell(parser, given)]
    # llama-swap uses no shell. It splits the command by the system's rules for a program's arguments.
    command = subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)
    return command + " --port ${PORT}"
