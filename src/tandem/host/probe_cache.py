"""What earlier starts learnt about these cards: kernel choices, link probes, and trials that must not be repeated.

Each record is a file of its own, replaced atomically, so processes need no lock. Records are only a cache: one that
cannot be read or written costs time, never a start.
"""

import contextlib
import hashlib
import json
import logging
import os
import platform
import shutil
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import platformdirs

from tandem import __version__
from tandem.contracts.deployment import DeviceInfo
from tandem.files import read_bytes, write_atomically

VERSION = 1
CACHE_VARIABLE = "TANDEM_CACHE_DIR"
HOW_TO_FORGET = "add --forget to `tandem doctor` to try again"
_PACKAGES = ("torch", "triton", "triton-xpu", "pytorch-triton-xpu", "triton-windows", "vllm-xpu-kernels", "oneccl")

log = logging.getLogger(__name__)


def cache_folder() -> Path:
    chosen = os.environ.get(CACHE_VARIABLE)
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("tandem", appauthor=False)


def software_versions() -> dict[str, str]:
    """Everything but the card and its driver that decides whether a kernel or a link works."""
    versions = {"tandem": __version__, "system": f"{platform.system()} {platform.release()}"}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def clear_probe_cache() -> None:
    """Delete every record, so that the next start proves everything again."""
    shutil.rmtree(cache_folder() / "records", ignore_errors=True)


class ProbeCache:
    def __init__(self, cards: Sequence[DeviceInfo]) -> None:
        # Two ranks on one card count as that card alone.
        identities = sorted({(card.name, card.driver, card.memory_bytes, card.device) for card in cards})
        self.path = cache_folder() / "records" / _digest([identities, software_versions()])
        self._unsaved: dict[Path, tuple[str, Any]] = {}

    def get(self, name: str) -> Any:
        """The value that `put` stored, or None."""
        entry = self._read(self._file("record", name))
        return entry[1] if entry else None

    def put(self, name: str, value: Any) -> None:
        """Store anything that JSON can hold. It has reached the disk when this returns."""
        self._write(self._file("record", name), name, value)

    def disabled(self) -> dict[str, str]:
        """Trials that crashed or hung these cards, each with the reason."""
        files = {file for file in self._unsaved if file.name.startswith("ban-")}
        with contextlib.suppress(OSError):
            files.update(self.path.glob("ban-*.json"))
        entries = filter(None, map(self._read, sorted(files)))
        return {trial: reason for trial, reason in entries if isinstance(reason, str)}

    def ban(self, trial: str, reason: str) -> None:
        self._write(self._file("ban", trial), trial, reason)

    def _file(self, kind: str, name: str) -> Path:
        return self.path / f"{kind}-{_digest(name)}.json"

    def _read(self, file: Path) -> tuple[str, Any] | None:
        if file in self._unsaved:
            return self._unsaved[file]
        try:
            stored = json.loads(read_bytes(file))
            if stored["version"] != VERSION:
                raise ValueError(f"its format is version {stored['version']}, and this Tandem reads {VERSION}")
            return str(stored["name"]), stored["value"]
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, KeyError, TypeError) as error:
            log.warning("Ignoring the unreadable record %s: %s", file, error)
            return None

    def _write(self, file: Path, name: str, value: Any) -> None:
        text = json.dumps({"version": VERSION, "name": name, "value": value}, indent=1)
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(file, text)
            self._unsaved.pop(file, None)
        except OSError as error:
            if not self._unsaved:
                log.warning("Start-up results will not be remembered (%s). Set %s to a folder.", error, CACHE_VARIABLE)
            self._unsaved[file] = (name, json.loads(text)["value"])


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
