"""Chooses the kind of source for a local path."""

from pathlib import Path

from tandem.checkpoint import openvino
from tandem.checkpoint.safetensors_index import shard_paths
from tandem.checkpoint.source.base import ModelSource
from tandem.checkpoint.source.folder import OpenVinoSource, SafetensorsSource


def open_source(path: Path) -> ModelSource:
    """Return the source for a model's folder, or for its GGUF file."""
    if path.is_file():
        from tandem.checkpoint.source.gguf import GgufSource  # The gguf package is slow to import.

        return GgufSource(path)
    if (path / openvino.LANGUAGE_MODEL).exists() and not shard_paths(path):
        return OpenVinoSource(path)
    return SafetensorsSource(path)
