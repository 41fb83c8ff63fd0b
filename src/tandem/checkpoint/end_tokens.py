"""Finds the tokens that end a turn. Published checkpoints name them in up to four places, and seldom all in one."""

from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from tandem.checkpoint.files import read_optional_json, validated
from tandem.errors import TandemError
from tandem.files import read_text


class _Config(Struct):
    """The end tokens in config.json or generation_config.json."""

    eos_token_id: int | list[int] = []


class _Token(Struct):
    """An added token."""

    content: str
    id: int = -1


class _TokenizerConfig(Struct):
    """The fields of tokenizer_config.json that name the end token."""

    eos_token: str | _Token | None = None
    added_tokens_decoder: dict[int, _Token] = {}


class _Tokenizer(Struct):
    """The added tokens in tokenizer.json."""

    added_tokens: list[_Token] = []


def end_tokens(document: dict[str, Any], folder: Path, vocab_size: int) -> tuple[int, ...]:
    generation = folder / "generation_config.json"
    tokens: list[int] = []
    for fields, origin in (
        (read_optional_json(generation), generation),
        (document["text_config"], folder / "config.json"),
        (document, folder / "config.json"),
    ):
        given = validated(fields, _Config, origin).eos_token_id
        tokens += [given] if isinstance(given, int) else given
    tokens += tokenizer_end_tokens(folder)
    return tuple(token for token in dict.fromkeys(tokens) if 0 <= token < vocab_size)


def tokenizer_end_tokens(folder: Path) -> list[int]:
    try:
        return _read_tokenizer(folder)
    except (TandemError, msgspec.DecodeError):
        return []  # A plan needs no tokenizer, and a server reports a damaged one when it loads it.


def _read_tokenizer(folder: Path) -> list[int]:
    fields = read_optional_json(folder / "special_tokens_map.json") | read_optional_json(
        folder / "tokenizer_config.json"
    )
    config = validated(fields, _TokenizerConfig, folder)
    text = config.eos_token.content if isinstance(config.eos_token, _Token) else config.eos_token
    if listed := [number for number, token in config.added_tokens_decoder.items() if token.content == text]:
        return listed
    # Decoding into a struct skips the vocabulary, which is nearly all of the file.
    added = msgspec.json.decode(read_text(folder / "tokenizer.json"), type=_Tokenizer).added_tokens
    return [token.id for token in added if token.content == text]
