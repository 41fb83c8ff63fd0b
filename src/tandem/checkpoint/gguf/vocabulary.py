"""Rebuilds a model's tokenizer from a GGUF header.

The header has the tokens and the merges. For the rule that splits a text into words, it has only a name.
"""

import re
from typing import Any

from gguf import TokenType

from tandem.checkpoint.gguf.header import Header
from tandem.errors import TandemError

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?LETTER+|DIGITS| ?[^\sWORDLIKE]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
_BYTES_AND_WORDS = _BYTES | {"use_regex": True}


def _split(letter: str, digits: str, wordlike: str) -> dict[str, Any]:
    pattern = _WORDS.replace("LETTER", letter).replace("DIGITS", digits).replace("WORDLIKE", wordlike)
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


_PRE_TOKENIZERS: dict[str, list[dict[str, Any]]] = {
    "qwen35": [_split(r"[\p{L}\p{M}]", r"\p{N}", r"\p{L}\p{M}\p{N}"), _BYTES],
    "qwen2": [_split(r"\p{L}", r"\p{N}", r"\p{L}\p{N}"), _BYTES],
    "llama-bpe": [_split(r"\p{L}", r"\p{N}{1,3}", r"\p{L}\p{N}"), _BYTES],
    "smollm": [{"type": "Digits", "individual_digits": True}, _BYTES_AND_WORDS],
    "gpt-2": [_BYTES_AND_WORDS],
}
_NAMED = {"bos_token": "bos", "eos_token": "eos", "pad_token": "padding", "unk_token": "unknown"}
_END_TEXTS = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>")
"""The end tokens of these families' generation configs. A converter keeps the id of only one of them."""


def tokenizer_definition(header: Header) -> dict[str, Any]:
    """Return the tokenizer in the form of tokenizer.json, or an empty dict if the file has no tokenizer."""
    tokens = _tokens(header)
    if not tokens:
        return {}
    model, rule = header.get("tokenizer.ggml.model", str), header.get("tokenizer.ggml.pre", str, "default")
    if model != "gpt2" or rule not in _PRE_TOKENIZERS:
        raise TandemError(
            f"{header.path} has a tokenizer that Tandem cannot rebuild (model {model!r}, pre-tokenizer {rule!r}). "
            "Pass --tokenizer with the original model's folder, or its name on the hub."
        )
    types = _types(header, tokens)
    count = len(tokens)
    while count and _is_padding(tokens[count - 1], types[count - 1]):
        count -= 1
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    added = [
        {"id": number, "content": tokens[number], "special": kind == TokenType.CONTROL, **flags}
        for number, kind in enumerate(types[:count])
        if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
    ]
    is_normalized = header.get("tokenizer.ggml.normalizer.nfc", bool, rule.startswith("qwen"))
    adds_bos = header.get("tokenizer.ggml.add_bos_token", bool, rule == "llama-bpe")
    return {
        "version": "1.0",
        "added_tokens": added,
        "normalizer": {"type": "NFC"} if is_normalized else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": _PRE_TOKENIZERS[rule]},
        "post_processor": _bos_processor(header, tokens) if adds_bos else None,
        "decoder": _BYTES,
        "model": {
            "type": "BPE",
            "ignore_merges": rule == "llama-bpe",
            "vocab": {token: number for number, token in enumerate(tokens[:count])},
            "merges": header.get("tokenizer.ggml.merges", list[str]),
        },
    }


def named_tokens(header: Header) -> dict[str, Any]:
    """Return the text of `bos_token`, `eos_token` and the other named tokens."""
    tokens = _tokens(header)
    numbers = {name: _token_id(header, role) for name, role in _NAMED.items()}
    return {name: tokens[number] for name, number in numbers.items() if 0 <= number < len(tokens)}


def end_tokens(header: Header) -> list[int]:
    """Return the tokens that end a turn."""
    tokens = _tokens(header)
    types = _types(header, tokens)
    named = [_token_id(header, role) for role in ("eos", "eot", "eom")]
    known = [tokens.index(text) for text in _END_TEXTS if text in tokens]
    controls = [number for number in known if types[number] == TokenType.CONTROL]
    return [number for number in dict.fromkeys([*named, *controls]) if number >= 0]


def image_token(header: Header) -> int:
    """Return the token that stands for a piece of an image."""
    tokens = _tokens(header)
    if "<|image_pad|>" not in tokens:
        raise TandemError(
            f"{header.path} has no <|image_pad|> token, so it takes no images. Pass --language-model-only."
        )
    return tokens.index("<|image_pad|>")


def _tokens(header: Header) -> list[str]:
    return header.get("tokenizer.ggml.tokens", list[str], [])


def _types(header: Header, tokens: list[str]) -> list[int]:
    types = header.get("tokenizer.ggml.token_type", list[int], [TokenType.NORMAL.value] * len(tokens))
    if len(types) != len(tokens):
        raise TandemError(f"{header.path} lists {len(tokens)} tokens but {len(types)} token types. Download it again.")
    return types


def _is_padding(token: str, kind: int) -> bool:
    """Return whether a converter added this token to reach the embedding's size. Ollama's calls those user-defined."""
    return kind == TokenType.UNUSED or (kind == TokenType.USER_DEFINED and bool(re.fullmatch(r"\[PAD\d+\]", token)))


def _token_id(header: Header, role: str) -> int:
    """Return the id of the token with this role, or -1 if the header names none."""
    return header.get(f"tokenizer.ggml.{role}_token_id", int, -1)


def _bos_processor(header: Header, tokens: list[str]) -> dict[str, Any]:
    """Return the post-processor that puts the BOS token before a text."""
    number = _token_id(header, "bos")
    if not 0 <= number < len(tokens):
        raise TandemError(f"{header.path} asks for a BOS token, but names none. Pass --tokenizer with the original's.")
    text = tokens[number]
    single = [{"SpecialToken": {"id": text, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {text: {"id": text, "ids": [number], "tokens": [text]}},
    }
