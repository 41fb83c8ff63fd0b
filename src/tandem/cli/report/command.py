"""Runs `tandem report`, which bundles the saved runs and a description of this machine into a zip file.

The command reads only files and the operating system. So it works whether the server runs, hangs or has died.
"""

import argparse
import json
import platform
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tandem.cli.hardware.summary import read_hardware
from tandem.cli.report import run_record
from tandem.cli.report.privacy import Redactor
from tandem.errors import TandemError
from tandem.files import read_bytes
from tandem.host.probe_cache import CACHE_VARIABLE, software_versions
from tandem.qualify.reports import formats

_LEFT_OUT = "It holds no prompt, answer, key, token, user name or home path."


@dataclass(frozen=True)
class _Entry:
    """One file of the bundle."""

    name: str
    description: str
    text: str


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "tandem report", description=f"Bundle faults, logs, flags, versions and hardware for a bug report. {_LEFT_OUT}"
    )
    parser.add_argument("--out", metavar="FILE.zip", default="tandem-report.zip", help="Default: %(default)s")
    out = Path(parser.parse_args(argv).out).expanduser()
    if out.is_file() and not _is_bundle(out):
        raise TandemError(f"{out} exists and is not an earlier report. Choose another --out.")
    redactor, runs = Redactor(), run_record.saved_runs()
    entries = [_machine_entry(redactor), *(entry for run in runs for entry in _run_entries(run, redactor))]
    _write_bundle(out, entries)
    print(f"Wrote {out}. {_LEFT_OUT}\n")
    for entry in entries:
        print(f"{entry.name}: {entry.description}")
    if not runs:
        print(
            f"\nNo server has saved a run in {run_record.runs_folder()}. "
            f"Run this command as the server's user, and with the server's {CACHE_VARIABLE}."
        )
    return 0


def _is_bundle(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as bundle:
            return json.loads(bundle.read("contents.json"))["format"] == formats.header("report")["format"]
    except (OSError, ValueError, LookupError, TypeError, zipfile.BadZipFile):
        return False


def _write_bundle(out: Path, entries: list[_Entry]) -> None:
    contents = {"made": formats.timestamp(), "files": {entry.name: entry.description for entry in entries}}
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as bundle:
            bundle.writestr("contents.json", _as_json(formats.header("report") | contents))
            for entry in entries:
                bundle.writestr(entry.name, entry.text)
    except OSError as error:
        raise TandemError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from None


def _machine_entry(redactor: Redactor) -> _Entry:
    machine = {"versions": software_versions() | {"python": platform.python_version()}, "hardware": read_hardware()}
    text = _as_json(formats.header("machine") | redactor.clean(machine))
    return _Entry("machine.json", "versions, PCIe links, Resizable BAR, IOMMU, ECC and kernel messages", text)


def _run_entries(run: Path, redactor: Redactor) -> Iterator[_Entry]:
    """Yield the files of one run. They were cleaned when saved, and are cleaned again of this user's own names."""
    state = "running" if run_record.is_running(run) else "ended"
    descriptions = {
        run_record.RUN_FILE: f"flags, versions and link variables ({state})",
        run_record.STATUS_FILE: "cards, layout, kernels and self-tests at the start",
        run_record.DOCTOR_FILE: "the report of `tandem doctor`",
    }
    for file in [*(run / name for name in descriptions), *sorted(run.glob(run_record.FAULT_FILES))]:
        if not (text := _read(file)):
            continue
        try:
            saved = redactor.clean(json.loads(text))
            description = descriptions.get(file.name) or _describe_fault(saved)
            text = _as_json(saved)
        except (ValueError, LookupError, TypeError):
            description, text = "damaged, or from a newer Tandem", redactor.clean(text)
        yield _Entry(f"runs/{run.name}/{file.name}", description, text)
    if text := "".join(_read(run / name) for name in run_record.LOG_FILES):
        yield _Entry(f"runs/{run.name}/log.txt", "the end of the log", redactor.clean(text))


def _describe_fault(fault: dict[str, Any]) -> str:
    """Return a fault's time and reason, with the suspect ranks and the step that was running."""
    parts = [fault["time"], fault["reason"].partition("\n")[0][:200]]
    parts += [f"rank {rank}: {fault['workers'][rank]['activity']}" for rank in fault["suspect_ranks"]]
    if fault["steps_in_flight"]:
        parts.append(f"in a {fault['steps_in_flight'][0]['kind']} step")
    return "; ".join(parts)


def _read(file: Path) -> str:
    """Return a file's text. The text is empty if the run has no such file, or if its server has just deleted it."""
    try:
        return read_bytes(file).decode("utf-8", "replace")
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise TandemError(f"Cannot read {file}: {error.strerror}. Run this command as the server's user.") from None


def _as_json(value: Any) -> str:
    return json.dumps(value, indent=1) + "\n"
