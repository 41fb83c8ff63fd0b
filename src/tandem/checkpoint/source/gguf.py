"""Reads a model from a GGUF file, and from the files that hold its vision tower and its MTP head."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tandem.checkpoint.catalog import Catalog, model_params, requantized
from tandem.checkpoint.gguf import companions, ollama, tensors, vocabulary
from tandem.checkpoint.gguf.config import divided_rope, model_config
from tandem.checkpoint.gguf.header import check_complete, read_model
from tandem.checkpoint.source.base import ModelSource
from tandem.contracts.model_config import ModelConfig
from tandem.settings import EngineSettings

_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


class GgufSource(ModelSource):
    """A GGUF file, or the first of its parts. The header has the config, the tokenizer and the chat template."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._whole_file = read_model(path)
        self._header = ollama.language_model(self._whole_file)

    def read(self, settings: EngineSettings, with_tensors: bool) -> tuple[ModelConfig, Catalog]:
        """Read the model's config and tensors. Without `with_tensors`, the files need to hold only their headers."""
        header = self._header
        config = model_config(header, None, settings.hf_overrides)
        tower, notes = companions.find_tower(header, config, settings)
        if tower:
            config = model_config(header, tower, settings.hf_overrides)
        mtp = companions.find_mtp(header, config, settings)
        config = replace(config, has_mtp=mtp is not None)
        notes += ollama.notes_on_unused_parts(self._whole_file, config, settings)
        if with_tensors:
            for file in filter(None, (self._whole_file, tower, mtp)):
                check_complete(file)
            config = replace(config, rope=divided_rope(header, config.rope))
        catalog = tensors.read_catalog(config, header, mtp, tower)
        formats = requantized(catalog.formats, model_params(config), settings.quantization, self.path)
        catalog = replace(catalog, formats=formats, notes=(*catalog.notes, *notes))
        return config, catalog if with_tensors else replace(catalog, stored={}, folded=False)

    def tokenizer(self) -> dict[str, Any]:
        return vocabulary.tokenizer_definition(self._header)

    def tokenizer_settings(self) -> dict[str, Any]:
        return vocabulary.named_tokens(self._header)

    def end_tokens(self) -> list[int]:
        return vocabulary.end_tokens(self._header)

    def template(self) -> str | None:
        return self._header.get("tokenizer.chat_template", str, "") or None

    def generation_defaults(self) -> dict[str, Any]:
        fields = self._header.under("general.sampling")
        return {name: fields[key] for key, name in _SAMPLING_KEYS.items() if key in fields}
