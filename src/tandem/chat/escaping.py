"""Keeps a client's text from spelling a control token on its way through the chat template.

Every character that can open a control token (`<`, for Qwen) is swapped for a stand-in before rendering, and swapped
back once the rendered text has been cut at the control tokens. Only the template itself can then write one, however
it joins or trims what it is given. The stand-ins are printable, so they survive `tojson` and `string`.
"""

import re
from collections.abc import Iterable
from typing import Any

_ESCAPE = "\u2e00"
MARK = "\u2e01"
"""Never occurs in escaped text, so it can flag a place in a message."""
_RESERVED = re.compile("[\u2e00-\u2e19]")
_ESCAPED = re.compile(_ESCAPE + "([a-z])")


class ControlTokenEscaper:
    def __init__(self, control_tokens: Iterable[str]) -> None:
        openers = sorted({token[0] for token in control_tokens if not (token[0].isalnum() or token[0].isspace())})
        self._stand_ins = [(opener, chr(ord(MARK) + 1 + index)) for index, opener in enumerate(openers)]

    def escape(self, value: Any) -> Any:
        """A string, or any JSON value with its keys."""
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
        for opener, stand_in in self._stand_ins:
            text = str.replace(text, stand_in, opener)  # Jinja's Markup would escape the opener
        return text

    def unescape(self, text: str) -> str:
        return _ESCAPED.sub(lambda found: chr(ord(found[1]) - ord("a") + ord(_ESCAPE)), self.restore_openers(text))
