"""Reads the header of a GGUF file: its metadata, and where each tensor lies. No weights are read."""

import math
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField

from tandem.checkpoint.files import FLOAT_TYPES, StoredTensor, checked_size, cut_off
from tandem.checkpoint.gguf.block_types import BLOCK_TYPES
from tandem.checkpoint.gguf.locate import has_magic, part_paths
from tandem.errors import TandemError

T = TypeVar("T")

_LENGTH = struct.Struct("<Q")
_SMALLEST_FIELD_BYTES = 13
_SMALLEST_TENSOR_INFO_BYTES = 24
_MOST_ENTRIES = 2**16
"""Of metadata fields, or of tensors. The largest models have a few thousand tensors."""
_MOST_ELEMENTS = 2**22
"""Of one array. The largest vocabularies have under a million merges."""
_MOST_FIELD_BYTES = 2**26


@dataclass(frozen=True)
class GgufTensor:
    """One tensor of a GGUF file."""

    type: str
    """The name of its ggml type, such as `Q4_K`."""
    shape: tuple[int, ...]
    """In values, with the outermost dimension first, as in PyTorch."""
    stored: StoredTensor
    """Its bytes. For a quantised type, the last dimension counts the bytes of a row's blocks."""


@dataclass(frozen=True)
class Header:
    """The metadata and the tensors of one model."""

    path: Path
    fields: dict[str, Any]
    tensors: dict[str, GgufTensor]

    @property
    def architecture(self) -> str:
        return self.get("general.architecture", str)

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Return a field, after checking its type. A field without a default must be present."""
        if key not in self.fields:
            if default is None:
                raise TandemError(f"{self.path} has no `{key}` in its header. Convert or download the model again.")
            return default
        try:
            return msgspec.convert(self.fields[key], kind)
        except msgspec.ValidationError as error:
            raise TandemError(f"{self.path}: `{key}` in its header is invalid: {error}.") from error

    def under(self, prefix: str) -> dict[str, Any]:
        """Return the fields whose keys start with `prefix` and a dot, by the rest of their keys."""
        start = f"{prefix}."
        return {key.removeprefix(start): value for key, value in self.fields.items() if key.startswith(start)}


def read_model(path: Path) -> Header:
    """Read the header of a model's only or first file, and add the tensors of its other parts."""
    header = read_header(path)
    if header.fields.get("general.type") == "imatrix":
        raise TandemError(f"{path} is a quantiser's importance matrix. Serve the model's own file.")
    count = header.get("split.count", int, 1)
    if count <= 1:
        return header
    paths = part_paths(path)
    if len(paths) != count or header.get("split.no", int, 0) != 0:
        raise TandemError(
            f"{path} is one of a model's {count} parts. Name the first part, and keep the parts' own names, "
            f"which end like -00001-of-{count:05}.gguf."
        )
    tensors = dict(header.tensors)
    for other in paths[1:]:
        tensors |= read_header(other).tensors
    return replace(header, tensors=tensors)


def read_header(path: Path) -> Header:
    """Read the header of one file. The file may end after its header."""
    size = checked_size(path)
    if not has_magic(path):
        raise TandemError(f"{path} is not a GGUF file: it does not start with the letters GGUF. Download it again.")
    try:
        reader = _Reader(path, size)
        fields = {key: reader.value(field) for key, field in reader.fields.items()}
    except (ValueError, KeyError, OSError) as error:
        raise TandemError(f"{path} has a GGUF header that cannot be read: {error}. Download it again.") from error
    return Header(path, fields, reader.places)


def check_complete(header: Header) -> None:
    """Raise IncompleteError unless the model's files hold all the tensors that `header` lists."""
    ends: dict[Path, int] = {}
    for stored in (tensor.stored for tensor in header.tensors.values()):
        ends[stored.path] = max(ends.get(stored.path, 0), stored.offset + stored.nbytes)
    for path, end in ends.items():
        if end > (size := checked_size(path)):
            raise cut_off(path, size, end)


class _Reader(GGUFReader):
    """The gguf package's reader, with bounds checks and with arrays read in one step.

    The package trusts every count in a header. It also makes several NumPy arrays for each element of an array, which
    takes tens of seconds for a large vocabulary.
    """

    def __init__(self, path: Path, size: int) -> None:
        self._path = path
        self._size = size
        self.places: dict[str, GgufTensor] = {}
        super().__init__(path)

    @staticmethod
    def value(field: ReaderField) -> Any:
        """Return a field as plain Python values. A float32 becomes the shortest decimal that gives it, such as 0.95."""
        last = field.parts[-1]
        if field.types == [GGUFValueType.STRING]:
            return last.tobytes().decode(errors="replace")
        values = [float(str(number)) for number in last] if last.dtype == np.float32 else last.tolist()
        return values if field.types[0] == GGUFValueType.ARRAY else values[0]

    def _check_count(self, what: str, offset: int, count: int, least_bytes: int, most: int) -> None:
        if offset + count * least_bytes > self._size:
            raise TandemError(
                f"{self._path} is cut off or damaged: its header lists {count:,} {what} at byte {offset:,}, "
                f"but the file has only {self._size:,} bytes. Download it again."
            )
        if count > most:
            raise ValueError(f"it lists {count:,} {what} at byte {offset:,}, which no model has")

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self._check_count("bytes", offset, int(count) * np.dtype(dtype).itemsize, 1, _MOST_FIELD_BYTES)
        return super()._get(offset, dtype, count, override_order)

    def _build_fields(self, offs: int, count: int) -> int:
        if self.byte_order != "I":
            raise TandemError(f"{self._path} is a big-endian GGUF file. Download the usual, little-endian file.")
        self._check_count("metadata fields", offs, int(count), _SMALLEST_FIELD_BYTES, _MOST_ENTRIES)
        return super()._build_fields(offs, count)

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[ReaderField]]:
        self._check_count("tensors", offs, int(count), _SMALLEST_TENSOR_INFO_BYTES, _MOST_ENTRIES)
        return super()._build_tensor_info(offs, count)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = GGUFValueType(self._get(orig_offs, np.uint32)[0])
        count, start = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        self._check_count("array elements", start, count, 1, _MOST_ELEMENTS)
        if kind == GGUFValueType.ARRAY:
            raise ValueError("it has an array of arrays")
        if kind == GGUFValueType.STRING:
            values, end = self._strings(start, count)
        else:
            values = np.asarray(self._get(start, self.gguf_scalar_to_np[kind], count))
            end = start + values.nbytes
        return end - orig_offs, [values], [0], [GGUFValueType.ARRAY, kind]

    def _strings(self, offset: int, count: int) -> tuple[np.ndarray, int]:
        """Return `count` strings, and the offset after the last string."""
        data, strings = self.data.data, []
        limit = min(self._size, offset + _MOST_FIELD_BYTES)
        for _ in range(count):
            start = end = offset + _LENGTH.size
            if start <= limit:
                end += _LENGTH.unpack_from(data, offset)[0]
            if end > limit:
                self._check_count("bytes of text", offset, end - offset, 1, 0)
            strings.append(str(data[start:end], "utf-8", "replace"))
            offset = end
        return np.array(strings, dtype=object), offset

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        for field in fields:
            *_, dimensions, type_number, offset = field.parts
            if field.name in self.places or not 1 <= len(dimensions) <= 4 or not dimensions.all():
                raise ValueError(f"tensor {field.name!r} is listed twice, or has an impossible shape")
            shape = tuple(reversed(dimensions.tolist()))
            kind = self._tensor_type(field.name, int(type_number[0]))
            stored = StoredTensor(field.name, self._path, int(start_offs) + int(offset[0]), kind.name, shape)
            if kind.name not in FLOAT_TYPES:
                block_values, block_bytes = GGML_QUANT_SIZES[kind]
                if shape[-1] % block_values:
                    raise stored.error(f"has rows of {shape[-1]} values, which is not whole {kind.name} blocks.")
                row_bytes = shape[-1] // block_values * block_bytes
                stored = replace(stored, dtype="U8", shape=(math.prod(shape[:-1]), row_bytes))
            self.places[field.name] = GgufTensor(kind.name, shape, stored)

    def _tensor_type(self, tensor: str, number: int) -> GGMLQuantizationType:
        name = next((kind.name for kind in GGMLQuantizationType if kind == number), f"number {number}")
        if name not in (*FLOAT_TYPES, *BLOCK_TYPES):
            raise TandemError(
                f"{self._path}: tensor {tensor} has the type {name}, which Tandem does not read. "
                "Download another quantisation of the model, such as Q4_K_M."
            )
        return GGMLQuantizationType(number)
