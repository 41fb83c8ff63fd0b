"""Reads a model from a folder with a config.json. The weights are safetensors files, or an OpenVINO export."""

from abc import abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any

from tandem.checkpoint import openvino
from tandem.checkpoint.catalog import (
    Catalog,
    assume_catalog,
    build_catalog,
    has_own_head,
    no_weights,
    unwanted_prefixes,
)
from tandem.checkpoint.end_tokens import tokenizer_end_tokens
from tandem.checkpoint.files import read_optional_json, read_template
from tandem.checkpoint.hf_config import parse_config, read_config_document
from tandem.checkpoint.params import EMBEDDING, HEAD
from tandem.checkpoint.prediction import predict_catalog
from tandem.checkpoint.quant_config import QuantConfig, read_quant_config
from tandem.checkpoint.safetensors_index import read_safetensors, shard_paths
from tandem.checkpoint.source.base import ModelSource
from tandem.contracts.model_config import ModelConfig
from tandem.settings import EngineSettings

_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class FolderSource(ModelSource):
    """A folder in the Hugging Face layout. Subclasses differ only in how they find the tensors."""

    @property
    def tokenizer_path(self) -> Path:
        return self.path / "tokenizer.json"

    def read(self, settings: EngineSettings, with_tensors: bool) -> tuple[ModelConfig, Catalog]:
        document = read_config_document(self.path, settings.hf_overrides)
        config = parse_config(document, self.path, with_vision=not settings.language_model_only)
        quant_config = read_quant_config(document, self.path)
        # Some tools drop the config's mention of the MTP head and keep its tensors.
        may_have_mtp = settings.wants_mtp and config.family == "qwen3_5"
        config = replace(config, has_mtp=may_have_mtp and (config.has_mtp or with_tensors))
        places = (document, document["text_config"])
        is_float16 = any(place.get(key) == "float16" for place in places for key in ("dtype", "torch_dtype"))
        if with_tensors:
            config, catalog = self._read_catalog(config, quant_config, settings)
            is_float16 = catalog.stored[EMBEDDING].data.dtype == "F16"
        elif settings.load_format == "dummy":
            catalog = assume_catalog(config, quant_config, settings.quantization)
        else:
            config, catalog = self._predict_catalog(config, quant_config, settings, may_have_mtp)
        return config, replace(catalog, half_type="float16" if is_float16 else "bfloat16")

    def tokenizer(self) -> dict[str, Any]:
        """Return tokenizer.json, together with the added tokens that only tokenizer_config.json lists."""
        definition = read_optional_json(self.tokenizer_path)
        if not definition:
            return {}
        added = {token["id"]: token for token in definition.get("added_tokens") or []}
        for number, token in (self.tokenizer_settings().get("added_tokens_decoder") or {}).items():
            flags = {flag: bool(token.get(flag)) for flag in _ADDED_TOKEN_FLAGS}
            added.setdefault(int(number), {"id": int(number), "content": token["content"], **flags})
        definition["added_tokens"] = [added[number] for number in sorted(added)]
        return definition

    def tokenizer_settings(self) -> dict[str, Any]:
        return read_optional_json(self.path / "tokenizer_config.json")

    def end_tokens(self) -> list[int]:
        return tokenizer_end_tokens(self.path)

    def template(self) -> str | None:
        if (self.path / "chat_template.jinja").is_file():
            return read_template(self.path / "chat_template.jinja")
        for name in ("tokenizer_config.json", "chat_template.json"):
            source = read_optional_json(self.path / name).get("chat_template")
            if isinstance(source, list):
                by_name = {entry.get("name"): entry.get("template") for entry in source}
                source = by_name.get("default")
            if source:
                return str(source)
        return None

    def generation_defaults(self) -> dict[str, Any]:
        return read_optional_json(self.path / "generation_config.json")

    @abstractmethod
    def _read_catalog(
        self, config: ModelConfig, quant_config: QuantConfig, settings: EngineSettings
    ) -> tuple[ModelConfig, Catalog]:
        """Find and check every tensor. The config comes back without the MTP head or tower if they are absent."""

    def _predict_catalog(
        self, config: ModelConfig, quant_config: QuantConfig, settings: EngineSettings, may_have_mtp: bool
    ) -> tuple[ModelConfig, Catalog]:
        """Predict the result of `_read_catalog` before the weights are downloaded."""
        return predict_catalog(self.path, config, quant_config, settings.quantization, may_have_mtp)


class SafetensorsSource(FolderSource):
    """A folder whose weights are safetensors files, or are not there yet."""

    def _read_catalog(
        self, config: ModelConfig, quant_config: QuantConfig, settings: EngineSettings
    ) -> tuple[ModelConfig, Catalog]:
        if not shard_paths(self.path):
            raise no_weights(self.path)
        tensors = read_safetensors(self.path)
        return build_catalog(self.path, tensors, has_own_head, config, quant_config, settings.quantization)


class OpenVinoSource(FolderSource):
    """A folder with an OpenVINO export. Its graphs describe the tensors, and its .bin files hold them."""

    def _read_catalog(
        self, config: ModelConfig, quant_config: QuantConfig, settings: EngineSettings, graphs_only: bool = False
    ) -> tuple[ModelConfig, Catalog]:
        """Read the export's tensors. With `graphs_only`, the .bin files need not be there."""
        tensors = openvino.read_openvino(self.path, tuple(unwanted_prefixes(config)), graphs_only)
        config, catalog = build_catalog(
            self.path, tensors, lambda found: HEAD in found, config, quant_config, settings.quantization
        )
        return config, replace(catalog, folded=True)

    def _predict_catalog(
        self, config: ModelConfig, quant_config: QuantConfig, settings: EngineSettings, may_have_mtp: bool
    ) -> tuple[ModelConfig, Catalog]:
        if not openvino.has_graphs(self.path):
            return super()._predict_catalog(config, quant_config, settings, may_have_mtp)
        config, catalog = self._read_catalog(replace(config, has_mtp=may_have_mtp), quant_config, settings, True)
        return config, Catalog(catalog.formats)
