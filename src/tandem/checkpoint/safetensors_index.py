"""Finds every tensor in a folder of safetensors files, from the headers alone."""

import re
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from tandem.checkpoint.files import ELEMENT_BYTES, StoredTensor, checked_size, cut_off, read_json, validated
from tandem.errors import TandemError

INDEX_FILE = "model.safetensors.index.json"
UNLISTED_SHARDS = ("*mtp*.safetensors", "*extra*.safetensors")
"""Quantisers put the MTP head in a file of its own, and do not always add it to the index."""
_MAX_HEADER_BYTES = 100_000_000

_Natural = Annotated[int, Meta(ge=0)]


class _Entry(Struct):
    """One tensor in a safetensors header."""

    dtype: str
    shape: tuple[_Natural, ...]
    data_offsets: tuple[_Natural, _Natural]


class _Index(Struct):
    """The index file of a checkpoint in several parts, which gives each tensor's file."""

    weight_map: dict[str, str]


def short_name(name: str) -> str:
    return re.sub(r"^(model\.|language_model\.)+", "", name)


def read_index(folder: Path) -> dict[str, str]:
    """File names by tensor name; empty without an index."""
    path = folder / INDEX_FILE
    if not path.exists():
        return {}
    files = validated(read_json(path), _Index, path).weight_map
    for name in set(files.values()):
        if re.search(r"[/\\:\x00]", name) or not name.endswith(".safetensors"):
            raise TandemError(f"{path} names the shard {name!r}. Shards must be .safetensors files in that folder.")
    return files


def shard_paths(folder: Path) -> list[Path]:
    if listed := set(read_index(folder).values()):
        paths = {folder / name for name in listed}
    elif (folder / "model.safetensors").exists():
        paths = {folder / "model.safetensors"}
    else:
        paths = set(folder.glob("*.safetensors"))
    paths |= {path for pattern in UNLISTED_SHARDS for path in folder.glob(pattern)}
    return sorted(path for path in paths if not path.name.startswith("._"))  # macOS leaves those beside each file.


def read_safetensors(folder: Path) -> dict[str, StoredTensor]:
    """Return the folder's tensors by short name."""
    index = read_index(folder)
    tensors: dict[str, StoredTensor] = {}
    for path in shard_paths(folder):
        for tensor in read_header(path):
            earlier = tensors.get(short_name(tensor.name))
            if earlier is None or index.get(tensor.name) == path.name:
                tensors[short_name(tensor.name)] = tensor
            elif earlier.name != tensor.name or tensor.name not in index:
                raise tensor.error(f"is also in {earlier.path.name}. Remove the file that does not belong.")
    return tensors


def read_header(path: Path) -> list[StoredTensor]:
    size = checked_size(path)
    with path.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        if start > _MAX_HEADER_BYTES:
            raise TandemError(f"{path} is not a safetensors file. Download it again.")
        if start > size:
            raise cut_off(path, size, start)
        header = file.read(start - 8)
    try:
        raw_entries = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        raw_entries.pop("__metadata__", None)
        entries = {name: msgspec.json.decode(raw, type=_Entry) for name, raw in raw_entries.items()}
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise TandemError(f"{path} has a damaged header ({error}). Download it again.") from error
    tensors, end = [], 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        first, last = entry.data_offsets
        tensor = StoredTensor(name, path, start + first, entry.dtype, entry.shape)
        if entry.dtype not in ELEMENT_BYTES:
            raise tensor.error(f"has the type {entry.dtype}, which is not supported.")
        if last - first != tensor.nbytes or first < end:
            raise tensor.error(f"has offsets that do not fit its shape {list(entry.shape)}. Download the file again.")
        tensors.append(tensor)
        end = last
    if start + end > size:
        raise cut_off(path, size, start + end)
    return tensors
