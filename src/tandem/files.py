"""Reading a text file that a user saved, and replacing a file atomically."""

import json
import os
import time
import uuid
from pathlib import Path

from tandem.errors import TandemError


def read_text(path: Path) -> str:
    """UTF-8 with or without a BOM, or the UTF-16 that Windows PowerShell writes."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except OSError as error:
        raise TandemError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise TandemError(f"{path} is not UTF-8 text; save it as UTF-8.") from None


def write_atomically(path: Path, text: str) -> None:
    """A kill or a frozen machine leaves the old file or the new one. Raises OSError."""
    draft = path.with_name(f"{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as stream:
            stream.write(text)
            stream.flush()
            os.fsync(stream.fileno())
        for _ in range(10):
            try:
                return os.replace(draft, path)
            except PermissionError:  # Windows, while another process reads the file.
                time.sleep(0.02)
        return os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
