"""Takes from the memory budget what a chat template needs to render a conversation."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import fields, is_dataclass
from typing import Any

from tandem.chat.conversation import Conversation, FileRef, ImageRef
from tandem.chat.memory_budget import scratch
from tandem.chat.tokenizer import Tokenizer

_BYTES_PER_CHARACTER = 16
"""The escaped text, the template's fragments, their sum and a mended copy, each at the widest character's size."""
_HOPELESS_CHARACTERS = 1 << 24


def rendering_memory(conversation: Conversation, tokenizer: Tokenizer, limit: int) -> AbstractContextManager[None]:
    texts = list(_texts(conversation))
    characters = sum(map(len, texts))
    if characters > _HOPELESS_CHARACTERS:  # "too long" tells an agent to compact; "too large" would not
        tokenizer.check_length(texts, limit)
    return scratch(_BYTES_PER_CHARACTER * characters, "its text")


def _texts(conversation: Conversation) -> Iterator[str]:
    values: list[Any] = [conversation]
    while values:
        value = values.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict):
            values += [*value, *value.values()]
        elif isinstance(value, list | tuple):
            values += value
        elif is_dataclass(value) and not isinstance(value, ImageRef | FileRef):
            values += [getattr(value, field.name) for field in fields(value)]
