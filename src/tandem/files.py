"""Reads a text file that a user saved, and replaces a file atomically."""

import json
import os
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from tandem.errors import TandemError

T = TypeVar("T")


def read_text(path: Path) -> str:
    """UTF-8 with or without a BOM, or the UTF-16 that Windows PowerShell writes."""
    try:
        data = read_bytes(path)
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except OSError as error:
        raise TandemError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise TandemError(f"{path} is not UTF-8 text; save it as UTF-8.") from None


def read_bytes(path: Path) -> bytes:
    """Read a file that another process may be replacing. Raises OSError."""
    return _when_free(path.read_bytes)


def write_atomically(path: Path, text: str) -> None:
    """Replace a file, so that a kill or a frozen machine leaves either the old file or the new one. Raises OSError."""
    draft = path.with_name(f"{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as stream:
            stream.write(text)
            stream.flush()
            os.fsync(stream.fileno())
        _when_free(lambda: os.replace(draft, path))
    finally:
        draft.unlink(missing_ok=True)


def _when_free(access: Callable[[], T]) -> T:
    """Windows refuses to replace a file while it is read, and to open one while it is replaced."""
    for _ in range(50):
        try:
            return access()
        except PermissionError:
            time.sleep(0.01)
    return access()
