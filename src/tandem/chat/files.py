"""Reads the tokenizer's files and the chat template that come with a checkpoint."""

import os
from pathlib import Path
from typing import Any

from tandem.checkpoint.files import read_optional_json
from tandem.checkpoint.hub import fetch_descriptions
from tandem.errors import TandemError
from tandem.files import read_text

_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def tokenizer_folder(model_folder: str, tokenizer: str | None) -> Path:
    """Return the folder that holds tokenizer.json. `tokenizer` is the value of --tokenizer: a path or a hub id."""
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
    """Return the content of tokenizer.json, or an empty dict if the folder has no such file.

    Added tokens that only tokenizer_config.json lists are merged in.
    """
    definition = read_optional_json(folder / "tokenizer.json")
    if not definition:
        return {}
    added = {token["id"]: token for token in definition.get("added_tokens") or []}
    settings = read_optional_json(folder / "tokenizer_config.json")
    for number, token in (settings.get("added_tokens_decoder") or {}).items():
        flags = {flag: bool(token.get(flag)) for flag in _ADDED_TOKEN_FLAGS}
        added.setdefault(int(number), {"id": int(number), "content": token["content"], **flags})
    definition["added_tokens"] = [added[number] for number in sorted(added)]
    return definition


def named_tokens(folder: Path) -> dict[str, str]:
    """Return the text of `bos_token`, `eos_token` and the other named tokens, which templates may use."""
    named = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in read_optional_json(folder / "tokenizer_config.json").items()
        if name.endswith("_token")
    }
    return {name: value for name, value in named.items() if isinstance(value, str)}


def tokenizer_info(folder: Path, template: str | None) -> dict[str, Any]:
    """Return the tokenizer's settings, as vLLM's `/tokenizer_info` gives them."""
    settings = read_optional_json(folder / "tokenizer_config.json")
    shown = {name: value for name, value in settings.items() if not name.endswith(("_file", "_path"))}
    return {"tokenizer_class": "PreTrainedTokenizerFast"} | shown | named_tokens(folder) | {"chat_template": template}


def template_source(folder: Path, chosen: str | None) -> str | None:
    """Return the text of the chat template, or None if the checkpoint has no template.

    `chosen` is the value of --chat-template: a path, or the text of a template. White space before the first tag and
    after the last tag is dropped, because Jinja would copy an editor's blank lines into every prompt.
    """
    source = _find_template(folder, chosen)
    if source is None:
        return None
    if source.lstrip().startswith(("{%", "{{", "{#")):
        source = source.lstrip()
    if source.rstrip().endswith(("%}", "}}", "#}")):
        source = source.rstrip()
    return source


def _find_template(folder: Path, chosen: str | None) -> str | None:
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
