"""Prevents a client's text from becoming a control token on its way through the chat template.

Every character that can open a control token (`<`, for Qwen) is replaced by a stand-in before rendering. The character
is restored after the rendered text has been split at the control tokens. So only the template can write a control
token, however it joins or trims the client's text. The stand-ins are printable, so Jinja's `tojson` and `string`
filters keep them.
"""

import re
from collections.abc import Iterable
from typing import Any

_ESCAPE = "\u2e00"
MARK = "\u2e01"
"""A character that never occurs in escaped text, so it can mark a position in a message."""
_RESERVED = re.compile("[\u2e00-\u2e19]")
_ESCAPED = re.compile(_ESCAPE + "([a-z])")


class ControlTokenEscaper:
    """Replaces the first characters of one tokenizer's control tokens by stand-ins, and restores them."""

    def __init__(self, control_tokens: Iterable[str]) -> None:
        openers = sorted({token[0] for token in control_tokens if not (token[0].isalnum() or token[0].isspace())})
        self._stand_ins = [(opener, chr(ord(MARK) + 1 + index)) for index, opener in enumerate(openers)]

    def escape(self, value: Any) -> Any:
        """Escape a string, or every string and key in a JSON value."""
        if isinstance(value, str):
            if not value.isascii():
                value = _RESERVED.sub(lambda found: _ESCAPE + chr(ord(found[0]) - ord(_ESCAPE) + ord("a")), value)
            for opener, stand_in in self._stand_ins:
                value = value.replace(opener, stand_in)
            return value
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        return value

    def restore_openers(self, text: str) -> str:
        """Restore the characters that open control tokens. The reserved characters, such as `MARK`, stay escaped."""
        for opener, stand_in in self._stand_ins:
            text = str.replace(text, stand_in, opener)  # Jinja's Markup would escape the opener
        return text

    def unescape(self, text: str) -> str:
        """Return the text as the client wrote it."""
        return _ESCAPED.sub(lambda found: chr(ord(found[1]) - ord("a") + ord(_ESCAPE)), self.restore_openers(text))
