"""Reads a worker's Python stacks from outside the worker, with py-spy.

py-spy only reads the worker's memory. So it works while the worker is frozen, or holds the GIL inside a driver call,
and it needs no signal. The worker runs no code for this, so a step costs nothing more.
"""

import contextlib
import os
import shutil
import subprocess
import sysconfig

import msgspec
import psutil

_TIMEOUT_SECONDS = 10.0
_MAX_THREADS, _MAX_FRAMES = 32, 64


class Frame(msgspec.Struct, frozen=True):
    """One call in a stack. The field names are those of `py-spy dump --json`."""

    name: str
    filename: str
    line: int


class ThreadStack(msgspec.Struct, frozen=True):
    """One thread's calls, innermost first. The field names are those of `py-spy dump --json`."""

    thread_name: str | None
    owns_gil: bool
    frames: list[Frame]


class WorkerStacks(msgspec.Struct, frozen=True):
    """Where one worker process stands."""

    process_state: str = ""
    """psutil's word for the state. `stopped` is a frozen process, and `disk-sleep` one that waits in the kernel."""
    threads: list[ThreadStack] = []
    error: str = ""
    """Why there are no stacks, if there are none."""


def read_stacks(pid: int) -> WorkerStacks:
    """Return the state and the stacks of a process. A failure is returned in `error`, never raised."""
    state = ""
    try:
        state = psutil.Process(pid).status()
        threads = msgspec.json.decode(_run_py_spy(pid), type=list[ThreadStack])
    except (OSError, ValueError, RuntimeError, psutil.Error, subprocess.TimeoutExpired) as error:
        return WorkerStacks(state, error=str(error)[:500])
    shortened = [msgspec.structs.replace(one, frames=one.frames[:_MAX_FRAMES]) for one in threads[:_MAX_THREADS]]
    return WorkerStacks(state, shortened)


def _run_py_spy(pid: int) -> bytes:
    """Return py-spy's JSON. It does not pause the worker, because a thread inside the driver may never pause."""
    program = shutil.which("py-spy", path=os.pathsep.join([sysconfig.get_path("scripts"), os.getenv("PATH", "")]))
    if program is None:
        raise RuntimeError("py-spy is not installed. Run `pip install py-spy`")
    command = [program, "dump", "--nonblocking", "--json", "--pid", str(pid)]
    # Not subprocess.run: after a timeout it waits for py-spy, which cannot exit while the driver locks the memory.
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    try:
        output, error_output = process.communicate(timeout=_TIMEOUT_SECONDS)
    finally:
        with contextlib.suppress(OSError):
            process.kill()
    if process.returncode:
        raise RuntimeError(f"py-spy failed: {error_output.decode('utf-8', 'replace').strip()}")
    return output
