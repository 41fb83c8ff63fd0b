"""Reads an XML call that was made under a grammar. Nothing is forgiven, so it returns what the grammar admitted."""

import itertools
from typing import Any

import msgspec

from tandem.chat.conversation import Tool
from tandem.chat.grammar.schema import ToolSchema
from tandem.chat.grammar.vocabulary import VALUE_END
from tandem.chat.tool_schema import ValueWriter, allowed_types, properties, quote, type_of

_CALL_END = "</function>\n</tool_call>"
_MAX_READINGS = 256


class GuidedXmlCall:
    def __init__(self, tool: Tool | None, schema: ToolSchema | None) -> None:
        """`schema` is None when the grammar holds the call's form but not its values."""
        self._parameters = tool.parameters if tool else None
        self._schema = schema
        self._key = ""
        self._value: ValueWriter | None = None
        self._texts: list[str] = []
        self._encoded: dict[str, str] = {}
        self._unsure: dict[str, str] = {}
        """Values such as `12`, where a string and another type are both possible. The other arguments may decide."""
        self._announced = self._at_value_start = self._any_written = self.done = False

    @property
    def in_value(self) -> bool:
        return self._value is not None

    def read(self, text: str, final: bool) -> tuple[int, str]:
        """How much of `text` is used up, and the JSON that it adds."""
        at = 0
        written: list[str] = []
        while True:
            if self._value is None:
                at += text.startswith("\n", at)
                if text.startswith(_CALL_END, at):
                    self.done = True
                    return at + len(_CALL_END), "".join(written) + self.end(complete=True)
                if not text.startswith("<parameter=", at) or (close := text.find(">\n", at)) < 0:
                    return at, "".join(written)
                self._open(text[at + len("<parameter=") : close])
                at = close + 1  # the newline may be the first byte of VALUE_END too
            elif (end := text.find(VALUE_END, at)) >= 0:
                written += (self._write(self._value, text[at:end]), self._close(self._value))
                at = end + len(VALUE_END)
            else:
                line = text.rfind("\n", at)
                end = line if line >= 0 and not final and VALUE_END.startswith(text[line:]) else len(text)
                return end, "".join(written) + self._write(self._value, text[at:end])

    def end(self, complete: bool) -> str:
        if not complete:
            return self._announce() + self._value.abandon() if self._value else ""
        written = [self._close(self._value)] if self._value else []
        for key, encoded in self._decide().items():
            self._key, self._announced = key, False
            written.append(self._announce() + encoded)
        return "".join(written) + ("}" if self._any_written else "{}")

    def _open(self, key: str) -> None:
        parameters = self._parameters
        if self._schema:
            self._value = ValueWriter(self._schema.parameter_types(key))
        else:
            self._value = ValueWriter(allowed_types(properties(parameters).get(key), parameters))
        self._key, self._texts, self._announced, self._at_value_start = key, [], False, True

    def _announce(self) -> str:
        if self._announced:
            return ""
        opening = ", " if self._any_written else "{"
        self._announced = self._any_written = True
        return f"{opening}{quote(self._key)}: "

    def _write(self, value: ValueWriter, text: str) -> str:
        if self._at_value_start and text:
            self._at_value_start, text = False, text[1:]
        self._texts.append(text)
        encoded = value.write(text)
        return encoded and self._announce() + encoded

    def _close(self, value: ValueWriter) -> str:
        self._value, text = None, "".join(self._texts)
        if self._schema is None:
            return self._announce() + value.close()
        types = self._schema.parameter_types(self._key)
        if "string" in types and not self._announced and _json_type(text) in types - {"string"}:
            self._unsure[self._key] = text
            return ""
        encoded = self._encoded[self._key] = quote(text) if "string" in types else text
        return '"' if self._announced else self._announce() + encoded

    def _decide(self) -> dict[str, str]:
        """The first reading of the unsure values that makes the call valid, with as few strings as can be."""
        if not self._unsure or self._schema is None:
            return {}
        options = itertools.product(*((text, quote(text)) for text in self._unsure.values()))
        try:
            validator = self._schema.validator(self._schema.schema)
            sure: dict[str, Any] = {key: msgspec.json.decode(text) for key, text in self._encoded.items()}
            for reading in itertools.islice(options, _MAX_READINGS):
                chosen = dict(zip(self._unsure, reading, strict=True))
                if validator.is_valid(sure | {key: msgspec.json.decode(text) for key, text in chosen.items()}):
                    return chosen
        except (ValueError, msgspec.DecodeError, RecursionError):
            pass
        return self._unsure


def _json_type(text: str) -> str | None:
    try:
        return type_of(msgspec.json.decode(text)) if text == text.strip() else None
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None
