"""Saves what a bug report needs while a server runs, so that `tandem report` also works after the server has died.

Each run of `serve` or `doctor` has a folder under `runs` in the cache folder. Private data is removed before anything
is written, because only the running server knows its keys. A folder that cannot be written never stops the server.
"""

import contextlib
import itertools
import logging
import os
import platform
import shutil
from collections import Counter
from collections.abc import Sequence
from logging.handlers import RotatingFileHandler
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import psutil

from tandem.cli.launch import Launch
from tandem.cli.report.privacy import PrivateFormatter, Redactor, link_variables_without_addresses, without_prompts
from tandem.errors import TandemError
from tandem.host.probe_cache import CACHE_VARIABLE, cache_folder, software_versions
from tandem.qualify.reports import formats

log = logging.getLogger("tandem")

RUN_FILE, STATUS_FILE, DOCTOR_FILE, FAULT_FILES = "run.json", "status.json", "doctor.json", "fault-*.json"
LOG_FILES = ("log.txt.1", "log.txt")
"""The older and the newer part of the log's end."""
_LOG_BYTES = 256 << 10
_RUNS_KEPT = 5
"""How many ended runs of each kind are kept. `_kind` has the kinds."""
_FIRST_FAULTS_KEPT, _LAST_FAULTS_KEPT = 5, 15
"""A run keeps its first faults too, because later faults are often only their consequences."""


def runs_folder() -> Path:
    return cache_folder() / "runs"


def saved_runs() -> list[Path]:
    """Return the folders of the saved runs, newest first."""
    return sorted((file.parent for file in runs_folder().glob(f"*/{RUN_FILE}")), reverse=True)


def is_running(run: Path) -> bool:
    """Return whether the process that writes to a run's folder is alive. Its start time detects a reused id."""
    try:
        saved = formats.load(run / RUN_FILE, "run", dict)
        return abs(psutil.Process(saved["pid"]).create_time() - saved["process_started"]) < 5
    except (TandemError, KeyError, psutil.Error):
        return False


class RunRecord:
    """The folder of this process's run. While it is entered as a context manager, it also receives the log."""

    def __init__(self, launch: Launch, arguments: Sequence[str] = ()) -> None:
        """`arguments` is the command line to save, if it is not that of `serve`."""
        self.redactor = Redactor(launch)
        self._folder = runs_folder() / f"{formats.timestamp().replace(':', '')}-{os.getpid()}"
        self._fault_numbers = itertools.count(1)
        self._log = _QuietLogFile(
            self._folder / LOG_FILES[-1],
            maxBytes=_LOG_BYTES,
            backupCount=1,
            encoding="utf-8",
            errors="backslashreplace",
            delay=True,
        )
        self._log.setFormatter(PrivateFormatter(self.redactor))
        self._run = {
            "started": formats.timestamp(),
            "launch_arguments": without_prompts(arguments or launch.server.launch_arguments),
            "versions": software_versions() | {"python": platform.python_version()},
            "environment": link_variables_without_addresses(os.environ),
            "pid": os.getpid(),
            "process_started": psutil.Process().create_time(),
        }

    def __enter__(self) -> Self:
        with contextlib.suppress(OSError):
            _delete_old_runs()
        self._save(RUN_FILE, "run", self._run)
        log.addHandler(self._log)
        return self

    def __exit__(self, kind: object, error: BaseException | None, stack: TracebackType | None) -> None:
        """Add the error that ends the run to the saved log. The terminal gets that error from `main`."""
        log.removeHandler(self._log)
        if isinstance(error, TandemError):
            self._log.handle(log.makeRecord(log.name, logging.ERROR, "", 0, "Exiting: %s", (error,), None))
        elif isinstance(error, Exception):
            cause = (type(error), error, stack)
            self._log.handle(log.makeRecord(log.name, logging.ERROR, "", 0, "Exiting because of a bug", (), cause))
        with contextlib.suppress(OSError):
            self._log.close()

    def save_status(self, status: dict[str, Any]) -> None:
        """Save the cards, the layout, the kernels and the self-tests of a server that has started."""
        self._save(STATUS_FILE, "status", status)

    def save_doctor_report(self, report: dict[str, Any]) -> None:
        self._save(DOCTOR_FILE, "doctor", report)

    def save_fault(self, record: dict[str, Any]) -> None:
        """Save a fault's record, and delete the records that are over the limit. Any thread may call this."""
        name = FAULT_FILES.replace("*", f"{next(self._fault_numbers):06}")
        if not self._save(name, "fault", {"time": formats.timestamp()} | record):
            return
        suspects = " or ".join(f"rank {rank}" for rank in record["suspect_ranks"])
        log.warning(
            "Saved a record of the fault%s. `tandem report --out report.zip` bundles it for a bug report",
            f", which points to {suspects}" if suspects else "",
        )
        with contextlib.suppress(OSError):
            for file in sorted(self._folder.glob(FAULT_FILES))[_FIRST_FAULTS_KEPT:-_LAST_FAULTS_KEPT]:
                file.unlink()

    def _save(self, name: str, kind: str, value: dict[str, Any]) -> bool:
        """Write one file of the run. Returns False, after a warning, if it cannot be written."""
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            formats.save(self._folder / name, kind, self.redactor.clean(value))
        except OSError as error:
            log.warning("Cannot save %s for `tandem report` (%s). Set %s to a folder.", name, error, CACHE_VARIABLE)
            return False
        return True


class _QuietLogFile(RotatingFileHandler):
    """A log file that drops the lines that it cannot write. A full disk would otherwise flood the terminal."""

    def handleError(self, record: logging.LogRecord) -> None:
        pass


def _delete_old_runs() -> None:
    """Delete the ended runs beyond the newest few of each kind."""
    counts: Counter[str] = Counter()
    for run in saved_runs():
        if not is_running(run):
            kind = _kind(run)
            counts[kind] += 1
            if counts[kind] > _RUNS_KEPT:
                shutil.rmtree(run, ignore_errors=True)


def _kind(run: Path) -> str:
    """Return the kind of a run. Each kind has its own limit.

    After a server has died, a service manager may try many starts that fail. Those must not displace that server's run.
    """
    if (run / DOCTOR_FILE).exists():
        return "doctor"
    if not (run / STATUS_FILE).exists():
        return "never started"
    return "served with faults" if any(run.glob(FAULT_FILES)) else "served"
