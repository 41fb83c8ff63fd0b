"""Handles the ways in which the files of Ollama's own library differ from those that llama.cpp's converter writes.

Such a file lists the KV heads of each layer, names one bias differently, and holds the vision tower and the MTP head in
layouts of its own. Tandem serves the file's language model, and takes the other two parts only from separate files.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

from tandem.checkpoint.gguf.header import Header
from tandem.contracts.model_config import ModelConfig
from tandem.settings import EngineSettings

_TOWER, _MTP = "v.", "mtp."


def language_model(header: Header) -> Header:
    """Return the header of the language model alone, as llama.cpp's converter would have written it."""
    if not header.architecture.startswith("qwen35"):
        return header
    tensors = {
        re.sub(r"\.ssm_dt$", ".ssm_dt.bias", name): tensor
        for name, tensor in header.tensors.items()
        if not name.startswith((_TOWER, _MTP))
    }
    fields, key = dict(header.fields), f"{header.architecture}.attention.head_count_kv"
    if isinstance(fields.get(key), list):
        counts = header.get(key, list[int])  # A DeltaNet layer has 0.
        fields[key] = max(counts, default=0)
        fields.setdefault(f"{header.architecture}.attention.recurrent_layers", [count == 0 for count in counts])
    return replace(header, fields=fields, tensors=tensors)


def notes_on_unused_parts(header: Header, config: ModelConfig, settings: EngineSettings) -> Iterator[str]:
    """Tell the user about each part that the file holds and the settings ask for, but that will not be served."""

    def holds(prefix: str) -> bool:
        return any(name.startswith(prefix) for name in header.tensors)

    if holds(_TOWER) and config.vision is None and not settings.language_model_only:
        yield "Images are off: the vision tower in this file has Ollama's layout. Pass the model's mmproj as --mmproj."
    if holds(_MTP) and not config.has_mtp and settings.wants_mtp:
        yield "Drafts are off: the MTP head in this file has Ollama's layout. Pass a separate head as --mtp-file."
