"""Defines the interface through which Tandem reads a model, whatever kind of files hold the model."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from tandem.checkpoint.catalog import Catalog
from tandem.contracts.model_config import ModelConfig
from tandem.settings import EngineSettings


class ModelSource(ABC):
    """A model's files. Every kind of source answers in the terms of a Hugging Face checkpoint."""

    def __init__(self, path: Path) -> None:
        self.path = path
        """The model's folder, or its GGUF file."""

    @property
    def tokenizer_path(self) -> Path:
        """Return the file that holds the tokenizer, for messages."""
        return self.path

    @abstractmethod
    def read(self, settings: EngineSettings, with_tensors: bool) -> tuple[ModelConfig, Catalog]:
        """Return the model as `settings` would serve it. Without `with_tensors`, the catalog has only formats."""

    @abstractmethod
    def tokenizer(self) -> dict[str, Any]:
        """Return the tokenizer in the form of tokenizer.json, or an empty dict if there is no tokenizer."""

    @abstractmethod
    def tokenizer_settings(self) -> dict[str, Any]:
        """Return the tokenizer's settings in the form of tokenizer_config.json."""

    @abstractmethod
    def end_tokens(self) -> list[int]:
        """Return the tokens that end a turn according to the tokenizer."""

    @abstractmethod
    def template(self) -> str | None:
        """Return the text of the chat template, or None if there is no template."""

    @abstractmethod
    def generation_defaults(self) -> dict[str, Any]:
        """Return the sampling defaults in the form of generation_config.json."""
