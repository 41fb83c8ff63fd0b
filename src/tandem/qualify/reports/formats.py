"""Reads and writes stored files. Each file names its format and version, and a file from a newer Tandem is refused."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from tandem.errors import TandemError
from tandem.files import write_atomically

VERSION = 1
T = TypeVar("T")


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def header(kind: str) -> dict[str, Any]:
    return {"format": f"tandem-{kind}", "version": VERSION}


def check_header(data: Any, kind: str, path: Path) -> None:
    if not isinstance(data, dict) or data.get("format") != f"tandem-{kind}" or not isinstance(data.get("version"), int):
        raise TandemError(f"{path} is not a tandem-{kind} file.")
    if data["version"] > VERSION:
        raise TandemError(f"{path} has format version {data['version']}; this Tandem reads {VERSION}. Upgrade Tandem.")


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise TandemError(f"Cannot make the folder {folder}: {error.strerror}. Choose another --out.") from error


def save(path: Path, kind: str, value: Any) -> None:
    write_atomically(path, json.dumps(header(kind) | msgspec.to_builtins(value), indent=1, ensure_ascii=False) + "\n")


def holds(path: Path, kind: str) -> bool:
    try:
        return json.loads(path.read_bytes())["format"] == header(kind)["format"]
    except (OSError, ValueError, LookupError, TypeError):
        return False


def load(path: Path, kind: str, shape: type[T]) -> T:
    try:
        data = json.loads(path.read_bytes())
        check_header(data, kind, path)
        return msgspec.convert(data, shape, str_keys=True)
    except OSError as error:
        raise TandemError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, msgspec.ValidationError) as error:
        raise TandemError(f"{path} is damaged or is not a tandem-{kind} file: {error}") from error
