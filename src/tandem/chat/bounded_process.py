"""Runs a module in a subprocess with limits on its time and memory, on Linux and on Windows.

A small input can keep a parser or a compiler busy for hours, or fill the memory. A process can be killed, and a thread
cannot.
"""

import contextlib
import math
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Literal, NamedTuple

import psutil

_POLL_SECONDS = 0.05
_STARTED = b"."


class Outcome(NamedTuple):
    """What a subprocess wrote before it ended, and the limit for which it was killed, if any."""

    output: bytes
    exceeded: Literal["time", "memory"] | None


def run_bounded(
    module_and_arguments: list[str], stdin: bytes, *, seconds: float, memory_bytes: int, cpu_seconds: float = math.inf
) -> Outcome:
    """Run `python -m` with these arguments, and kill the process when it passes a limit.

    The module must take its input with `read_input`, and is not killed before that call. On Windows, a launcher starts
    the interpreter, and killing the launcher too early leaves an interpreter that holds the pipes open. Only the CPU
    time after the call counts toward `cpu_seconds`, because starting Python can take seconds on a slow machine.
    """
    command = [sys.executable, "-P", "-m", *module_and_arguments]
    deadline = time.perf_counter() + seconds
    exceeded: Literal["time", "memory"] | None = None
    with (
        psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process,
        ThreadPoolExecutor(1) as thread,
    ):
        process.stdout.read(len(_STARTED))
        exchange = thread.submit(process.communicate, stdin)
        cpu_limit = math.inf
        while not wait([exchange], _POLL_SECONDS).done:
            with contextlib.suppress(psutil.Error):
                family = [*process.children(), process]
                cpu_used = sum(sum(member.cpu_times()[:2]) for member in family)
                cpu_limit = min(cpu_limit, cpu_used + cpu_seconds)
                if time.perf_counter() > deadline or cpu_used > cpu_limit:
                    exceeded = "time"
                elif sum(member.memory_info().rss for member in family) > memory_bytes:
                    exceeded = "memory"
                if exceeded:
                    for member in family:
                        member.kill()
        return Outcome(exchange.result()[0], exceeded)


def read_input() -> bytes:
    """In the subprocess, tell `run_bounded` that the start is over, and return the input."""
    sys.stdout.buffer.write(_STARTED)
    sys.stdout.buffer.flush()
    return sys.stdin.buffer.read()
