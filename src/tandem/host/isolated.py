"""Runs work in a short-lived process, because a crash or a hang in a driver raises no exception."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

Report = Callable[[Any], None]
START_SECONDS = 120.0
"""Importing PyTorch from a cold disk, and opening the driver."""
_GRACE_SECONDS = 5.0


@dataclass(frozen=True)
class IsolatedJob:
    """Work that runs in a process of its own, because it may crash a driver or hang."""

    module: str
    """Run as `python -m`; it must call `job_main`."""
    arguments: Any
    environment: Mapping[str, str]


@dataclass(frozen=True)
class JobResult:
    """What came of an `IsolatedJob`."""

    reports: list[Any]
    """Whatever the job had reported by the time it ended."""
    error: str | None
    """Why it did not finish. None also for a job that was stopped because another one failed."""


def run_jobs(jobs: Sequence[IsolatedJob], timeout: float, *, together: bool = False) -> list[JobResult]:
    """Run the jobs side by side, and kill them once none has reported anything for `timeout` seconds.

    Until every job has made its first report, the wait is START_SECONDS instead.

    Jobs that work `together` cannot finish without each other, so the first failure ends them all.
    """
    with tempfile.TemporaryDirectory(prefix="tandem-", ignore_cleanup_errors=True) as scratch:
        folders = [Path(scratch, str(index)) for index in range(len(jobs))]
        processes: list[subprocess.Popen[bytes]] = []
        try:
            for job, folder in zip(jobs, folders, strict=True):
                processes.append(_start(job, folder))
            hung = _wait(processes, folders, timeout, together)
            codes = [process.poll() for process in processes]
        finally:
            for process in processes:
                _stop(process)
        results = []
        for code, folder in zip(codes, folders, strict=True):
            if code is None:
                error = f"hung for {hung:g} s" if hung else None
            else:
                error = f"crashed with exit code {code}{_error_output(folder)}" if code else None
            results.append(JobResult(_reports(folder), error))
        return results


def job_main(work: Callable[[Any, Report], None]) -> None:
    """Call `work(arguments, report)` inside the job's process, and then exit."""
    folder = Path(sys.argv[1])
    threading.Thread(target=_exit_with_parent, args=(int(sys.argv[2]),), daemon=True).start()
    with (folder / "reports").open("a", encoding="utf-8") as reports:
        arguments = json.loads((folder / "order").read_text(encoding="utf-8"))
        try:
            work(arguments, lambda value: print(json.dumps(value), file=reports, flush=True))
        except Exception as error:
            print(f"{type(error).__name__}: {' '.join(str(error).split())}", file=sys.stderr, flush=True)
            os._exit(1)
    os._exit(0)  # Drivers and links can hang while they are torn down.


def _exit_with_parent(parent: int) -> None:
    with contextlib.suppress(psutil.Error):
        psutil.Process(parent).wait()
    os._exit(1)


def _start(job: IsolatedJob, folder: Path) -> subprocess.Popen[bytes]:
    folder.mkdir()
    (folder / "order").write_text(json.dumps(job.arguments), encoding="utf-8")
    (folder / "reports").touch()
    with (folder / "output").open("wb") as output:
        # The job is told our id, since its own parent on Windows is the virtual environment's launcher.
        command = [sys.executable, "-P", "-m", job.module, str(folder), str(os.getpid())]
        return subprocess.Popen(command, env=job.environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output)


def _wait(processes: list[subprocess.Popen[bytes]], folders: list[Path], timeout: float, together: bool) -> float:
    """Returns the seconds of silence after which it gave up, or 0."""
    written, heard_at = [0] * len(folders), time.perf_counter()
    while True:
        codes = [process.poll() for process in processes]
        if None not in codes or (together and any(codes)):
            return 0
        if (sizes := [(folder / "reports").stat().st_size for folder in folders]) != written:
            written, heard_at = sizes, time.perf_counter()
        if time.perf_counter() - heard_at > (allowed := timeout if all(written) else START_SECONDS):
            return allowed
        time.sleep(0.05)


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):  # A process stuck inside a driver cannot be killed.
        process.wait(_GRACE_SECONDS)


def _reports(folder: Path) -> list[Any]:
    whole_lines = (folder / "reports").read_text(encoding="utf-8").split("\n")[:-1]
    return [json.loads(line) for line in whole_lines]


def _error_output(folder: Path) -> str:
    lines = (folder / "output").read_text(encoding="utf-8", errors="replace").strip().splitlines()
    fatal = [line for line in lines if line.startswith("Fatal Python error")]
    return f" ({(fatal or lines)[-1].strip()[:300]})" if lines else ""
