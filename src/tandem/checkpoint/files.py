"""Reads a checkpoint's JSON documents, and describes where each tensor lies in its files."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from tandem.errors import TandemError
from tandem.files import read_text

T = TypeVar("T")

ELEMENT_BYTES = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), 1),
    **dict.fromkeys(("F16", "BF16", "I16", "U16"), 2),
    **dict.fromkeys(("F32", "I32", "U32"), 4),
    **dict.fromkeys(("F64", "I64", "U64"), 8),
}
FLOAT_TYPES = ("BF16", "F16", "F32")
NIBBLE_TYPES = ("U4", "I4")
"""OpenVINO's: two values to a byte, the low nibble first, with no padding between rows."""
_LFS_POINTER = b"version https://git-lfs"


class IncompleteError(TandemError):
    """A file is missing, or has not been downloaded whole."""


@dataclass(frozen=True)
class StoredTensor:
    """A row-major, little-endian array inside a file. `dtype` is spelt as safetensors spells it."""

    name: str
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        count = math.prod(self.shape)
        return -(-count // 2) if self.dtype in NIBBLE_TYPES else count * ELEMENT_BYTES[self.dtype]

    def read_bytes(self, start: int = 0, count: int | None = None) -> bytes:
        checked_size(self.path)
        with self.path.open("rb") as file:
            file.seek(self.offset + start)
            return file.read(self.nbytes - start if count is None else min(count, self.nbytes - start))

    def error(self, problem: str) -> TandemError:
        return TandemError(f"{self.path}: tensor {self.name} {problem}")


def checked_size(path: Path) -> int:
    """Return the size of a file that must be there, with its real content."""
    try:
        if not path.is_file():
            raise IncompleteError(f"{path} is missing. Download the checkpoint again.")
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise IncompleteError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` there.")
        return path.stat().st_size
    except OSError as error:
        raise TandemError(f"{path} cannot be read: {error.strerror}.") from error


def cut_off(path: Path, size: int, needed: int) -> TandemError:
    return IncompleteError(f"{path} is cut off: it has {size:,} bytes and needs {needed:,}. Download it again.")


def read_json(path: Path) -> dict[str, Any]:
    checked_size(path)
    try:
        document = json.loads(path.read_bytes())  # From bytes, json also takes a BOM and UTF-16.
    except (ValueError, RecursionError) as error:
        raise TandemError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(document, dict):
        raise TandemError(f"{path} must hold a JSON object.")
    return document


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def read_template(path: Path) -> str:
    """Return the text of a chat template's file, which must not be empty."""
    source = read_text(path)
    if not source.strip():
        raise TandemError(f"The chat template {path} is empty. Restore it, or name another with --chat-template.")
    return source


def validated(document: Any, shape: type[T], origin: Path | str) -> T:
    """Convert `document` to the type `shape`. A null field counts as absent."""
    if isinstance(document, dict):
        document = {key: value for key, value in document.items() if value is not None}
    try:
        return msgspec.convert(document, shape, strict=False)
    except msgspec.ValidationError as error:
        raise TandemError(f"{origin}: {error}.") from error
