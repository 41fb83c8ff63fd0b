"""Reads the tokenizer, the chat template and the sampling defaults that come with a checkpoint."""

import os
from pathlib import Path
from typing import Any

from tandem.checkpoint.files import read_optional_json
from tandem.checkpoint.hub import fetch_descriptions
from tandem.errors import TandemError
from tandem.files import read_text

_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def tokenizer_folder(model_folder: str, tokenizer: str | None) -> Path:
    if tokenizer is None:
        return Path(model_folder)
    folder = Path(tokenizer)
    if folder.name == "tokenizer.json":
        folder = folder.parent
    if not folder.is_dir():
        folder = fetch_descriptions(tokenizer, None)
    if not (folder / "tokenizer.json").is_file():
        raise TandemError(f"--tokenizer {tokenizer} has no tokenizer.json. Name a folder that has one.")
    return folder


def tokenizer_definition(folder: Path) -> dict[str, Any]:
    """tokenizer.json, with the added tokens that only tokenizer_config.json lists. Empty when there is none."""
    definition = read_optional_json(folder / "tokenizer.json")
    if definition:
        added = {token["id"]: token for token in definition.get("added_tokens") or []}
        for number, token in (
            read_optional_json(folder / "tokenizer_config.json").get("added_tokens_decoder") or {}
        ).items():
            flags = {flag: bool(token.get(flag)) for flag in _ADDED_TOKEN_FLAGS}
            added.setdefault(int(number), {"id": int(number), "content": token["content"], **flags})
        definition["added_tokens"] = [added[number] for number in sorted(added)]
    return definition


def named_tokens(folder: Path) -> dict[str, str]:
    """`bos_token`, `eos_token` and the like, which templates may use."""
    named = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in read_optional_json(folder / "tokenizer_config.json").items()
        if name.endswith("_token")
    }
    return {name: value for name, value in named.items() if isinstance(value, str)}


def tokenizer_info(folder: Path, template: str | None) -> dict[str, Any]:
    """The tokenizer's settings, as vLLM's `/tokenizer_info` gives them."""
    settings = read_optional_json(folder / "tokenizer_config.json")
    shown = {name: value for name, value in settings.items() if not name.endswith(("_file", "_path"))}
    return {"tokenizer_class": "PreTrainedTokenizerFast"} | shown | named_tokens(folder) | {"chat_template": template}


def template_source(folder: Path, chosen: str | None) -> str | None:
    if chosen is not None:
        if os.path.isfile(chosen):
            return _read_template(Path(chosen))
        if "{{" not in chosen and "{%" not in chosen:
            raise TandemError(f"--chat-template {chosen} is not a file, nor the text of a template. Check the path.")
        return chosen
    if (folder / "chat_template.jinja").is_file():
        return _read_template(folder / "chat_template.jinja")
    for name in ("tokenizer_config.json", "chat_template.json"):
        source = read_optional_json(folder / name).get("chat_template")
        if isinstance(source, list):
            by_name = {entry.get("name"): entry.get("template") for entry in source}
            source = by_name.get("default")
        if source:
            return str(source)
    return None


def _read_template(path: Path) -> str:
    source = read_text(path)
    if not source.strip():
        raise TandemError(f"The chat template {path} is empty. Restore it, or name another with --chat-template.")
    return source
