"""Chooses the tokenizer and the chat template: the model's own, or those that flags name."""

import os
from pathlib import Path
from typing import Any

from tandem.checkpoint.files import read_template
from tandem.checkpoint.hub import fetch_descriptions
from tandem.checkpoint.source.base import ModelSource
from tandem.checkpoint.source.choose import open_source
from tandem.errors import TandemError


def tokenizer_source(model: ModelSource, tokenizer: str | None) -> ModelSource:
    """Return the source of the tokenizer. `tokenizer` is the value of --tokenizer: a path or a hub id."""
    if tokenizer is None:
        return model
    folder = Path(tokenizer)
    if folder.name == "tokenizer.json":
        folder = folder.parent
    if not folder.is_dir():
        folder = fetch_descriptions(tokenizer, None)
    if not (folder / "tokenizer.json").is_file():
        raise TandemError(f"--tokenizer {tokenizer} has no tokenizer.json. Name a folder that has one.")
    return open_source(folder)


def named_tokens(model: ModelSource) -> dict[str, str]:
    """Return the text of `bos_token`, `eos_token` and the other named tokens, which templates may use."""
    named = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in model.tokenizer_settings().items()
        if name.endswith("_token")
    }
    return {name: value for name, value in named.items() if isinstance(value, str)}


def tokenizer_info(model: ModelSource, template: str | None) -> dict[str, Any]:
    """Return the tokenizer's settings, as vLLM's `/tokenizer_info` gives them."""
    settings = model.tokenizer_settings()
    shown = {name: value for name, value in settings.items() if not name.endswith(("_file", "_path"))}
    return {"tokenizer_class": "PreTrainedTokenizerFast"} | shown | named_tokens(model) | {"chat_template": template}


def template_source(model: ModelSource, chosen: str | None) -> str | None:
    """Return the text of the chat template, or None if the checkpoint has no template.

    `chosen` is the value of --chat-template: a path, or the text of a template. White space before the first tag and
    after the last tag is dropped, because Jinja would copy an editor's blank lines into every prompt.
    """
    source = model.template() if chosen is None else _chosen_template(chosen)
    if source is None:
        return None
    if source.lstrip().startswith(("{%", "{{", "{#")):
        source = source.lstrip()
    if source.rstrip().endswith(("%}", "}}", "#}")):
        source = source.rstrip()
    return source


def _chosen_template(chosen: str) -> str:
    if os.path.isfile(chosen):
        return read_template(Path(chosen))
    if "{{" not in chosen and "{%" not in chosen:
        raise TandemError(f"--chat-template {chosen} is not a file, nor the text of a template. Check the path.")
    return chosen
