"""Stores the start-up records: what earlier starts learnt about these cards.

The records hold kernel choices, the results of link probes, and the components that crashed or hung a worker. Each
record is a file of its own and is replaced atomically, so processes need no lock. The records are only a cache. If one
cannot be read or written, the start takes longer but does not fail.
"""

import contextlib
import functools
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

import msgspec
import platformdirs

from tandem import __version__
from tandem.contracts.components import Component
from tandem.contracts.deployment import DeviceInfo
from tandem.files import read_bytes, write_atomically

VERSION = 2
CACHE_VARIABLE = "TANDEM_CACHE_DIR"
HOW_TO_FORGET = "add --forget to `tandem doctor` to try again"
_PACKAGES = (
    "torch", "triton", "triton-xpu", "pytorch-triton-xpu", "triton-windows", "vllm-xpu-kernels", "oneccl",
    "intel-sycl-rt",
)  # fmt: skip

log = logging.getLogger(__name__)


def cache_folder() -> Path:
    """Return the folder that holds the start-up records and the compiled kernels."""
    chosen = os.environ.get(CACHE_VARIABLE)
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("tandem", appauthor=False)


def software_versions() -> dict[str, str]:
    """Return the versions of the software, apart from the driver, that decides whether a kernel or a link works."""
    return {"tandem": __version__, "system": f"{platform.system()} {platform.release()}"} | _package_versions()


@functools.cache
def _package_versions() -> dict[str, str]:
    """Return the installed packages' versions. A start asks many times, and each search reads site-packages."""
    versions = {}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def clear_probe_cache() -> None:
    """Delete every record, so that the next start repeats every probe and benchmark."""
    shutil.rmtree(cache_folder() / "records", ignore_errors=True)


class ProbeCache:
    """The start-up records of one set of cards. Each driver, software version and format has its own folder.

    Tandem's version includes a hash of its source. So changed code gets a new try at whatever once crashed.
    """

    def __init__(self, cards: Sequence[DeviceInfo]) -> None:
        # Two ranks on one card count as that card alone.
        identities = sorted({(card.name, card.driver, card.memory_bytes, card.device) for card in cards})
        self.path = cache_folder() / "records" / _digest([VERSION, identities, software_versions()])
        self._unsaved: dict[Path, tuple[Any, Any]] = {}
        """The name and value of each record that could not be written. These records last until the process ends."""

    def get(self, name: str) -> Any:
        """Return the value that `put` stored, or None."""
        entry = self._read(self._file("record", name))
        return entry[1] if entry else None

    def put(self, name: str, value: Any) -> None:
        """Store anything that JSON can hold. The value is on the disk when this method returns."""
        self._write(self._file("record", name), name, value)

    def disabled(self) -> dict[Component, str]:
        """Return the components that crashed or hung these cards, each with the reason."""
        files = {file for file in self._unsaved if file.name.startswith("disabled-")}
        with contextlib.suppress(OSError):
            files.update(self.path.glob("disabled-*.json"))
        found: dict[Component, str] = {}
        for file in sorted(files):
            with contextlib.suppress(msgspec.ValidationError):
                component, reason = msgspec.convert(self._read(file), tuple[Component, str])
                found[component] = reason
        return found

    def disable(self, component: Component, reason: str) -> None:
        """Record that later starts must not use this component."""
        name = msgspec.to_builtins(component)
        self._write(self._file("disabled", name), name, reason)

    def _file(self, kind: str, name: Any) -> Path:
        return self.path / f"{kind}-{_digest(name)}.json"

    def _read(self, file: Path) -> tuple[Any, Any] | None:
        """Return a record's name and value, or None if the file is missing or unreadable."""
        if file in self._unsaved:
            return self._unsaved[file]
        try:
            stored = json.loads(read_bytes(file))
            if stored["version"] != VERSION:
                raise ValueError(f"its format is version {stored['version']}, and this Tandem reads {VERSION}")
            return stored["name"], stored["value"]
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, KeyError, TypeError) as error:
            log.warning("Ignoring the unreadable record %s: %s", file, error)
            return None

    def _write(self, file: Path, name: Any, value: Any) -> None:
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
