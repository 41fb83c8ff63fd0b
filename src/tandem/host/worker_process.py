"""Starts one worker process on this machine and watches its error output. The worker cannot outlive its parent."""

import contextlib
import ctypes
import logging
import os
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any

from tandem.contracts.deployment import Deployment
from tandem.contracts.messages import SECRET_VARIABLE
from tandem.host.env import worker_environment
from tandem.host.stacks import WorkerStacks, read_stacks

log = logging.getLogger("tandem")

_TAIL_LINES = 100
"""Enough for the stacks of all threads, which a worker prints when it crashes."""
_PR_SET_PDEATHSIG, _PR_SET_PTRACER = 1, 0x59616D61


class WorkerProcess:
    """The process of one rank, with the last lines that it has printed."""

    def __init__(
        self, host: str, port: int, rank: int, environment: dict[str, str], on_exit: Callable[[int, str], None]
    ) -> None:
        """Start the worker. `on_exit` gets the exit code and the end of the output, on another thread."""
        self.rank = rank
        self._tail: deque[str] = deque(maxlen=_TAIL_LINES)
        self._exited = threading.Event()
        started: Future[subprocess.Popen[bytes]] = Future()
        # -P: a folder named like one of our modules must not be imported from wherever the user stands.
        python, variables = _interpreter()
        command = [python, "-P", "-m", "tandem.worker", host, str(port), str(rank)]
        arguments = (command, environment | variables, started, on_exit)
        threading.Thread(target=self._live, args=arguments, name=f"rank-{rank}", daemon=True).start()
        self._process = started.result()

    @property
    def output(self) -> str:
        """Return the last lines that the worker has printed."""
        return "\n".join(self._tail.copy())

    def read_stacks(self) -> WorkerStacks | None:
        """Return the worker's stacks, or None if the worker has exited."""
        return read_stacks(self._process.pid) if self._process.poll() is None else None

    def kill(self) -> None:
        if self._process.poll() is not None:
            return
        with contextlib.suppress(OSError):
            if sys.platform == "win32":
                self._process.kill()
            else:
                os.killpg(self._process.pid, signal.SIGKILL)

    def wait(self, timeout: float) -> bool:
        return self._exited.wait(timeout)

    def _live(
        self,
        command: list[str],
        environment: dict[str, str],
        started: "Future[subprocess.Popen[bytes]]",
        on_exit: Callable[[int, str], None],
    ) -> None:
        # Linux kills the child when the *thread* that started it ends, so that thread is the one that waits for it.
        try:
            process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                **_isolation_options(),
            )
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(process)
        with contextlib.ExitStack() as job:
            if sys.platform == "win32":
                job.callback(_join_job(process.pid))
            reader = threading.Thread(target=self._read, args=(process,), daemon=True)
            try:
                reader.start()
            except RuntimeError as error:
                self._tail.append(str(error))
                process.kill()
            code = process.wait()
        if reader.is_alive():
            reader.join(0.5)  # A compiler that the worker started may still hold the pipe.
        self._exited.set()
        on_exit(code, self.output)

    def _read(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdout is not None
        with process.stdout as output:
            while line := output.readline(2000):
                self._tail.append(line.decode("utf-8", "replace").rstrip())
                log.debug("rank %d: %s", self.rank, self._tail[-1])


def spawn_local_workers(
    deployment: Deployment,
    node: int,
    master: tuple[str, int],
    variables: dict[str, str],
    on_exit: Callable[[int, int, str], None],
) -> Iterator[WorkerProcess]:
    """Start this machine's ranks, one by one. `on_exit` gets the rank, the exit code and the end of the output."""
    for placement in deployment.placements:
        if placement.node == node:
            rank, environment = placement.shard.rank, variables | worker_environment(deployment, placement)
            environment[SECRET_VARIABLE] = variables[SECRET_VARIABLE]
            yield WorkerProcess(*master, rank, environment, partial(on_exit, rank))


def stacks_by_rank(workers: list[WorkerProcess]) -> dict[int, WorkerStacks]:
    """Return the stacks of the workers that are still running."""
    return {worker.rank: stacks for worker in workers if (stacks := worker.read_stacks())}


def _interpreter() -> tuple[str, dict[str, str]]:
    """Return the Python program to start, and its variables.

    A venv's python.exe only launches the real program, and ends before that program has freed its card.

    So start the real one and tell it of the venv, as multiprocessing does.
    """
    real = getattr(sys, "_base_executable", sys.executable)
    if sys.platform == "win32" and real != sys.executable:
        return real, {"__PYVENV_LAUNCHER__": sys.executable}
    return sys.executable, {}


def _isolation_options() -> dict[str, Any]:
    """Popen's arguments for a process that Ctrl-C does not reach, and that dies with us even when it is frozen."""
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    if sys.platform != "linux":
        return {"process_group": 0}
    prctl, front_end = ctypes.CDLL(None).prctl, ctypes.c_ulong(os.getpid())

    def in_child() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        # Ubuntu lets only a process's ancestors read its memory. This also allows the py-spy that the front end starts.
        prctl(_PR_SET_PTRACER, front_end)

    return {"process_group": 0, "preexec_fn": in_child}


if sys.platform == "win32":

    def _join_job(pid: int) -> Callable[[], None]:
        """Put a process in a job that Windows ends when our handle to it closes. Returns what closes the handle."""
        kernel = ctypes.WinDLL("kernel32")
        kernel.CreateJobObjectW.restype = kernel.OpenProcess.restype = ctypes.c_void_p
        job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))
        limits = (ctypes.c_uint32 * 36)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION
        limits[4] = 0x2000  # LimitFlags = JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
        kernel.SetInformationJobObject(job, 9, limits, ctypes.sizeof(limits))
        process = ctypes.c_void_p(kernel.OpenProcess(0x0101, False, pid))  # PROCESS_SET_QUOTA | PROCESS_TERMINATE
        kernel.AssignProcessToJobObject(job, process)
        kernel.CloseHandle(process)
        return lambda: kernel.CloseHandle(job)
