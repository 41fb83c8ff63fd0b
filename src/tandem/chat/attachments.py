"""Turns a conversation's files, tool changes and unknown blocks into text that a chat template can render.

The same part gives the same text on every turn. Otherwise the prompt would diverge from its cached prefix.
"""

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
from tandem.chat.memory_budget import Charge
from tandem.chat.pdf import MAX_MEMORY_BYTES, pdf_text
from tandem.chat.template import CallFormat
from tandem.errors import RequestError

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 32 << 20
MAX_FILES = 64
_CACHE_BYTES = 32 << 20
_UNREADABLE_IMAGE = "[An image was left out: this server cannot read it.]"
_CALL_EXAMPLES = {
    "xml": "<function=NAME>\n<parameter=KEY>\nVALUE\n</parameter>\n</function>",
    "json": '{"name": NAME, "arguments": ARGUMENTS}',
}


class FileReader:
    """Reads the text of attached files, and caches it. Failures are cached too, so that the text never changes."""

    def __init__(self, max_characters: int) -> None:
        self._max_characters = max_characters
        self._texts: BoundedCache[bytes, str] = BoundedCache(_CACHE_BYTES)

    def text(self, file: FileRef, charge: Charge) -> str:
        """Return the file's text, or a note that tells the model why the file could not be read."""
        if len(file.base64) * 3 // 4 > MAX_FILE_BYTES:
            return f"[This file could not be read: it is over {MAX_FILE_BYTES >> 20} MiB.]"
        try:
            with charge.borrow(3 * len(file.base64), "its files"):
                encoded = file.base64.encode()
                digest = hashlib.sha256(encoded).digest()
                if (text := self._texts.get(digest)) is None:
                    text = self._read(encoded, charge)
                    self._texts.put(digest, text, sys.getsizeof(text))
            charge.add(sys.getsizeof(text), "its files")
        except RequestError as error:
            if error.status != 413:
                raise
            return "[This file could not be read: the server has too little memory for it.]"
        return text

    def _read(self, encoded: bytes, charge: Charge) -> str:
        try:
            content = base64.urlsafe_b64decode(encoded + b"==")
        except ValueError:
            return "[This file could not be read: it is not valid base64.]"
        if b"%PDF-" in content[:1024]:
            with charge.borrow(MAX_MEMORY_BYTES, "its PDFs"):
                return pdf_text(content, self._max_characters)
        try:
            text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        except ValueError:
            return "[This file could not be read: it is neither a PDF nor Unicode text.]"
        if len(text) > self._max_characters:
            return f"{text[: self._max_characters]}\n\n[The rest of this file was left out: it is too long.]"
        return text


def with_text_parts(
    conversation: Conversation, reader: FileReader, call_format: CallFormat | None, charge: Charge
) -> Conversation:
    """Return the conversation with every part turned into a string, except for images."""
    left_out: set[str] = set()
    files = 0
    # A template explains the call format only where it lists tools. If it lists none, we must give an example.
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
            case FileRef():
                files += 1
                if files > MAX_FILES:
                    return f"[This file was left out: only a conversation's first {MAX_FILES} are read.]"
                return reader.text(part, charge)
            case ToolChange():
                return _describe(part, example, charge)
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
    """Replace with a note each image in the history that `load` refuses. `load` is None for a model without vision.

    If there are more than `max_images`, the oldest images are replaced too. They are replaced half of `max_images` at a
    time, because each change to the history loses the cached prefix.
    """
    images = sum(isinstance(part, ImageRef) for message in conversation.messages for part in message.parts)
    batch = max(1, max_images // 2)
    excess = math.ceil((images - max_images) / batch) * batch

    def checked(part: Part) -> Part:
        nonlocal excess
        if not isinstance(part, ImageRef):
            return part
        if load is None:
            return _UNREADABLE_IMAGE
        if excess > 0:
            excess -= 1
            return "[An older image was left out: the conversation has too many.]"
        try:
            load(part.url)
        except RequestError as error:
            if error.status != 400:
                raise
            return _UNREADABLE_IMAGE
        return part

    messages = [
        message if message is conversation.question else replace(message, parts=list(map(checked, message.parts)))
        for message in conversation.messages
    ]
    if messages != conversation.messages:
        log.info("Images in a history that cannot be read, or are past --max-images, are shown to the model as a note.")
    return replace(conversation, messages=messages)


def _listed(tool: Tool) -> Tool:
    return replace(tool, deferred=False)


def _describe(change: ToolChange, example: str | None, charge: Charge) -> str:
    """Return the text that tells the model which tools were added or removed."""
    lines = []
    if change.removed:
        lines.append(f"These functions can no longer be called: {', '.join(change.removed)}.")
    if change.added:
        lines += ["These functions can now be called:", "<tools>"]
        for tool in change.added:
            lines.append(json.dumps(tool.definition(), ensure_ascii=False))
            # A body can repeat a short reference to a long definition, so the body's charge does not cover this text.
            charge.add(2 * sys.getsizeof(lines[-1]), "its tools")
        lines.append("</tools>")
        if example:
            lines.append(f"Call one in this format:\n<tool_call>\n{example}\n</tool_call>")
    return "\n".join(lines)
