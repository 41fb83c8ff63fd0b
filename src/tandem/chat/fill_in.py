"""Builds fill-in-the-middle prompts, with which an editor asks for the text at its cursor.

The layout is the one that Qwen's models are trained on. The part before `<|fim_prefix|>` is there only if the editor
sends other files:

    <|repo_name|>project
    <|file_sep|>NAME
    TEXT<|file_sep|>current
    <|fim_prefix|>PREFIX<|fim_suffix|>SUFFIX<|fim_middle|>MIDDLE
"""

from dataclasses import dataclass

from tandem.chat.memory_budget import Charge
from tandem.chat.prompt import RENDERING_BYTES_PER_CHARACTER, Prompt
from tandem.chat.tokenizer import Tokenizer
from tandem.errors import RequestError

_PREFIX, _SUFFIX, _MIDDLE = "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"
_REPOSITORY, _FILE, _PADDING = "<|repo_name|>", "<|file_sep|>", "<|fim_pad|>"


@dataclass(frozen=True)
class FillIn:
    """A request for the text between `prefix` and `suffix`. All of its strings stay plain text in the prompt."""

    prefix: str
    suffix: str
    middle: str = ""
    """The start of the missing text, which the model continues."""
    files: tuple[tuple[str, str], ...] = ()
    """The names and texts of other files, as context."""


def fill_in_prompt(source: FillIn, tokenizer: Tokenizer, limit: int, charge: Charge) -> Prompt:
    """Tokenize a fill-in request. Raises a 400 if the vocabulary lacks the tokens for one."""
    for token in (_PREFIX, _SUFFIX, _MIDDLE):
        if token not in tokenizer.control_ids:
            message = (
                f"This model cannot fill in text: its vocabulary has no {token} token. "
                "Send the text before the cursor to /v1/completions with no `suffix`, or serve a Qwen model."
            )
            raise RequestError(message, param="suffix")
    texts = [source.prefix, source.suffix, source.middle, *(part for file in source.files for part in file)]
    escape = tokenizer.escaper.escape
    with charge.borrow(RENDERING_BYTES_PER_CHARACTER * sum(map(len, texts)), "its text"):
        context = _other_files(source, tokenizer)
        known = f"{context}{_PREFIX}{escape(source.prefix)}{_SUFFIX}{escape(source.suffix)}"
        # While the user types, only the middle changes. When the cursor moves, only the other files stay the same.
        offsets = (len(context), len(known))
        tokens, boundaries = tokenizer.encode_rendered(known + _MIDDLE + escape(source.middle), offsets, limit, charge)
    return Prompt(tokens, boundaries=tuple(boundary for boundary in boundaries if boundary > 0))


def can_fill_in(tokenizer: Tokenizer | None) -> bool:
    """Return whether the vocabulary has the tokens that a fill-in prompt needs."""
    return tokenizer is not None and all(token in tokenizer.control_ids for token in (_PREFIX, _SUFFIX, _MIDDLE))


def fill_in_end_tokens(tokenizer: Tokenizer) -> list[int]:
    """Return the tokens that end the missing text, besides the model's usual end tokens."""
    names = (_PREFIX, _SUFFIX, _MIDDLE, _REPOSITORY, _FILE, _PADDING)
    return [tokenizer.control_ids[name] for name in names if name in tokenizer.control_ids]


def _other_files(source: FillIn, tokenizer: Tokenizer) -> str:
    if not source.files:
        return ""
    escape = tokenizer.escaper.escape
    if _REPOSITORY not in tokenizer.control_ids or _FILE not in tokenizer.control_ids:
        return "".join(f"{escape(text)}\n\n" for _, text in source.files)
    files = "".join(f"{_FILE}{escape(name)}\n{escape(text)}" for name, text in source.files)
    return f"{_REPOSITORY}project\n{files}{_FILE}current\n"
