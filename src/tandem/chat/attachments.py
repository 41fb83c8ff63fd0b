"""Turns a conversation's files, tool changes and unknown blocks into text, which is the same on every turn."""

import base64
import hashlib
import json
import logging
import math
import re
import sys
from collections.abc import Callable
from dataclasses import replace

from tandem.chat.conversation import Conversation, FileRef, ImageRef, LeftOut, Part, Tool, ToolChange
from tandem.chat.lru import BoundedCache
from tandem.chat.memory_budget import reserve, scratch
from tandem.chat.pdf import pdf_text
from tandem.chat.template import CallFormat
from tandem.errors import RequestError

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 32 << 20
MAX_FILES = 64
_CACHE_BYTES = 32 << 20
_CALL_EXAMPLES = {
    "xml": "<function=NAME>\n<parameter=KEY>\nVALUE\n</parameter>\n</function>",
    "json": '{"name": NAME, "arguments": ARGUMENTS}',
}


class FileReader:
    """Remembers failures too: a text that changed between turns would lose the cached prefix."""

    def __init__(self, max_characters: int) -> None:
        self._max_characters = max_characters
        self._texts: BoundedCache[bytes, str] = BoundedCache(_CACHE_BYTES)

    def text(self, file: FileRef) -> str:
        if len(file.base64) * 3 // 4 > MAX_FILE_BYTES:
            return f"[This file could not be read: it is over {MAX_FILE_BYTES >> 20} MiB.]"
        with scratch(3 * len(file.base64), "its files"):
            encoded = file.base64.encode()
            digest = hashlib.sha256(encoded).digest()
            if (text := self._texts.get(digest)) is None:
                text = self._read(encoded)
                self._texts.put(digest, text, sys.getsizeof(text))
        reserve(sys.getsizeof(text), "its files")
        return text

    def _read(self, encoded: bytes) -> str:
        try:
            content = base64.urlsafe_b64decode(encoded + b"==")
        except ValueError:
            return "[This file could not be read: it is not valid base64.]"
        if b"%PDF-" in content[:1024]:
            return pdf_text(content, self._max_characters)
        try:
            text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        except ValueError:
            return "[This file could not be read: it is neither a PDF nor Unicode text.]"
        if len(text) > self._max_characters:
            return f"{text[: self._max_characters]}\n\n[The rest of this file was left out: it is too long.]"
        return text


def with_text_parts(conversation: Conversation, reader: FileReader, call_format: CallFormat | None) -> Conversation:
    """Only strings and images remain."""
    left_out: set[str] = set()
    files = 0
    # A template explains the call format along with the tools, so not at all when every tool is loaded later.
    example = _CALL_EXAMPLES[call_format] if call_format and not conversation.listed_tools else None

    def as_text(part: Part, newest: bool) -> Part:
        nonlocal files
        match part:
            case LeftOut(refusal=str(refusal)) if newest:
                raise RequestError(refusal, param="messages")
            case LeftOut():
                kind = re.sub(r"[^\w.-]", "_", part.kind[:64]) or "unknown"
                left_out.add(kind)
                return f"[Content of type {kind} was left out: this server cannot show it.]"
            case FileRef() if (files := files + 1) > MAX_FILES:
                return f"[This file was left out: only a conversation's first {MAX_FILES} are read.]"
            case FileRef():
                try:
                    return reader.text(part)
                except RequestError as error:
                    if error.status != 413:
                        raise
                    return "[This file could not be read: the server has too little memory for it.]"
            case ToolChange():
                return _describe(part, example)
        return part

    messages = [
        replace(message, parts=[as_text(part, message is conversation.question) for part in message.parts])
        for message in conversation.messages
    ]
    if left_out:
        log.info("Content of these types is shown to the model as a note: %s.", ", ".join(sorted(left_out)[:16]))
    return replace(conversation, messages=messages, tools=tuple(map(_listed, conversation.listed_tools)))


def without_unreadable_images(
    conversation: Conversation, load: Callable[[str], object] | None, max_images: int
) -> Conversation:
    """Makes a note of each image in the history that `load` refuses, or of all for a model that cannot see.

    Past `max_images` the oldest go too, half that many at a time, since each time loses the cached prefix.
    """
    images = sum(isinstance(part, ImageRef) for message in conversation.messages for part in message.parts)
    batch = max(1, max_images // 2)
    excess = math.ceil((images - max_images) / batch) * batch

    def checked(part: Part) -> Part:
        nonlocal excess
        if not isinstance(part, ImageRef):
            return part
        if load and (excess := excess - 1) >= 0:
            return "[An older image was left out: the conversation has too many.]"
        try:
            if load:
                load(part.url)
                return part
        except RequestError as error:
            if error.status != 400:
                raise
        return "[An image was left out: this server cannot read it.]"

    messages = [
        message if message is conversation.question else replace(message, parts=list(map(checked, message.parts)))
        for message in conversation.messages
    ]
    if messages != conversation.messages:
        log.info("Images in a history that cannot be read, or are past --max-images, are shown to the model as a note.")
    return replace(conversation, messages=messages)


def _listed(tool: Tool) -> Tool:
    return replace(tool, deferred=False)


def _describe(change: ToolChange, example: str | None) -> str:
    lines = []
    if change.removed:
        lines.append(f"These functions can no longer be called: {', '.join(change.removed)}.")
    if change.added:
        lines += ["These functions can now be called:", "<tools>"]
        for tool in change.added:  # a short reference stands for a whole definition, any number of times
            lines.append(json.dumps(tool.definition(), ensure_ascii=False))
            reserve(2 * sys.getsizeof(lines[-1]), "its tools")
        lines.append("</tools>")
        if example:
            lines.append(f"Call one in this format:\n<tool_call>\n{example}\n</tool_call>")
    return "\n".join(lines)
