"""Starts a trial's server in a process of its own, and ends it whatever state it is in."""

import asyncio
import contextlib
import os
import re
import secrets
import subprocess
import sys
import time
from collections.abc import AsyncIterator
from pathlib import Path

import psutil

from tandem.cli.flags.parser import Given
from tandem.cli.tune.config import write_config
from tandem.errors import TandemError
from tandem.qualify.client import Endpoint

_LEFT_OUT = ("--disk-cache", "--log-file", "--ssl-certfile", "--ssl-keyfile", "--idle-timeout")
"""A trial must not write to the user's cache or log, and needs neither HTTPS nor sleep."""
_TRIAL_FLAGS = ("--host", "127.0.0.1", "--port", "0", "--shutdown-timeout", "0", "--log-level", "info")
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 3.0
_KILL_SECONDS = 30.0


@contextlib.asynccontextmanager
async def running_server(flags: Given, log: Path) -> AsyncIterator[Endpoint]:
    """Serve with these flags on a free loopback port. Raises TandemError if the server exits before it is ready."""
    config, key = log.with_suffix(".yaml"), secrets.token_hex(16)
    write_config(config, {name: value for name, value in flags.items() if name not in _LEFT_OUT})
    command = [sys.executable, "-P", "-m", "tandem.cli.tune.server_main", str(os.getpid()), "serve"]
    with log.open("wb") as output:
        process = subprocess.Popen(
            [*command, f"--config={config}", *_TRIAL_FLAGS],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=os.environ | {"TANDEM_API_KEY": key, "PYTHONIOENCODING": "utf-8"},
        )
    try:
        async with Endpoint(await _wait_for_url(process, log), api_key=key).connected() as endpoint:
            yield endpoint
    finally:
        _stop(process)


async def _wait_for_url(process: "subprocess.Popen[bytes]", log: Path) -> str:
    while True:
        status = process.poll()
        text = log.read_text(encoding="utf-8", errors="replace")
        if status is not None:
            reason = re.search("^tandem: error: (.*)", text, re.MULTILINE)
            raise TandemError(reason[1] if reason else f"The server exited with status {status}.")
        if ready := re.search(r"Ready at (http://127\.0\.0\.1:\d+) ", text):
            return ready[1]
        await asyncio.sleep(_POLL_SECONDS)


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """End the server and its workers, and wait until they are gone, because the next trial needs the cards' memory."""
    if process.poll() is not None:
        return
    descendants = []
    with contextlib.suppress(psutil.NoSuchProcess):
        descendants = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE_SECONDS)
    process.kill()
    for descendant in descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            descendant.kill()
    deadline = time.perf_counter() + _KILL_SECONDS
    while (process.poll() is None or any(map(_is_alive, descendants))) and time.perf_counter() < deadline:
        time.sleep(_POLL_SECONDS)


def _is_alive(process: psutil.Process) -> bool:
    """Return whether a process still holds its memory.

    A zombie does not, and in a container nothing may ever collect the zombie.
    """
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
