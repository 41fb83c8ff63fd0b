"""Writes a call's arguments as one JSON object while the call is still arriving.

The object's closing brace is written last, and only for a call that was read for certain. So the arguments of any other
call are not valid JSON, and a client cannot take that call for a whole one.
"""

import itertools
import json
from typing import Any

import msgspec

from tandem.chat.grammar.schema import ToolSchema
from tandem.chat.tool_schema import ValueWriter, allowed_types, properties, quote, type_of

_MAX_READINGS = 256


class UnreadableCall(Exception):
    """The call is cut short, or has more than one meaning."""


class XmlArguments:
    """Converts the keys and raw values of an XML call. Each method returns the JSON text that it adds after `{`.

    `schema` is given when a grammar has constrained the values. The values are then valid, and none is repaired.
    """

    def __init__(self, parameters: dict[str, Any] | None, schema: ToolSchema | None) -> None:
        self.properties = properties(parameters)
        self.raw_values: dict[str, str] = {}
        self._parameters = parameters
        self._schema = schema
        self._key = ""
        self._texts: list[str] = []
        self._writer: ValueWriter | None = None
        """None between values, and for a key that the call has given before."""
        self._key_is_written = False
        self._separator = ""
        self._encoded: dict[str, str] = {}
        self._ambiguous: dict[str, str] = {}
        """Values such as `12`, which may be a string or another type. The other arguments may decide which."""

    def open(self, key: str) -> None:
        self._key, self._texts, self._key_is_written = key, [], False
        if key in self.raw_values:
            self._writer = None
        elif self._schema:
            self._writer = ValueWriter(self._schema.parameter_types(key))
        else:
            self._writer = ValueWriter(allowed_types(self.properties.get(key), self._parameters))

    def write(self, text: str) -> str:
        self._texts.append(text)
        encoded = self._writer.write(text) if self._writer else ""
        if encoded and not self._key_is_written:
            return self._write_key(self._key) + encoded
        return encoded

    def close(self) -> str:
        """End the value. A key that comes again is dropped if its value is empty or the same as before."""
        key, text, writer = self._key, "".join(self._texts), self._writer
        self._writer = None
        if writer is None:
            if text.strip() and text != self.raw_values[key]:
                raise UnreadableCall
            return ""
        self.raw_values[key] = text
        if self._key_is_written:  # only a string is written before its end
            self._encoded[key] = quote(text)
            return '"'
        if self._schema is None:
            return self._write_key(key) + writer.close()
        types = self._schema.parameter_types(key)
        if "string" in types and _json_type(text) in types - {"string"}:
            self._ambiguous[key] = text
            return ""
        self._encoded[key] = quote(text) if "string" in types else text
        return self._write_key(key) + self._encoded[key]

    def abandon(self) -> str:
        """Return what has been held back of a value that is cut short, as a string that is left open."""
        if self._writer is None or self._key_is_written:
            return ""
        return self._write_key(self._key) + quote("".join(self._texts))[:-1]

    def finish(self) -> str:
        """Write the ambiguous values, which were held back until all the other values were known."""
        return "".join(self._write_key(key) + encoded for key, encoded in self._resolve_ambiguous().items())

    def _write_key(self, key: str) -> str:
        written = f"{self._separator}{quote(key)}: "
        self._separator, self._key_is_written = ", ", True
        return written

    def _resolve_ambiguous(self) -> dict[str, str]:
        """Return the first reading of the ambiguous values that makes the call valid. Strings are tried last."""
        if not self._ambiguous or self._schema is None:
            return {}
        readings = itertools.product(*((text, quote(text)) for text in self._ambiguous.values()))
        try:
            validator = self._schema.validator(self._schema.schema)
            known: dict[str, Any] = {key: msgspec.json.decode(text) for key, text in self._encoded.items()}
            for reading in itertools.islice(readings, _MAX_READINGS):
                chosen = dict(zip(self._ambiguous, reading, strict=True))
                if validator.is_valid(known | {key: msgspec.json.decode(text) for key, text in chosen.items()}):
                    return chosen
        except (ValueError, msgspec.DecodeError, RecursionError):
            pass
        return self._ambiguous


class JsonArguments:
    """Passes on the text of a JSON object, from after its `{`. Raw control characters in strings are escaped."""

    def __init__(self) -> None:
        self.in_string = False
        self.is_closed = False
        self._after_backslash = False
        self._depth = 1
        self._texts: list[str] = []

    def read(self, text: str, at: int) -> tuple[int, str]:
        """Read up to the object's closing brace or a tag. Returns the index reached, and the JSON without the brace."""
        written: list[str] = []
        for character in text[at:]:
            if self.in_string:
                self.in_string = self._after_backslash or character != '"'
                self._after_backslash = character == "\\" and not self._after_backslash
                if character < " ":
                    written.append(f"\\u{ord(character):04x}")
                    continue
            elif character == "<":
                break
            elif character == '"':
                self.in_string = True
            elif character in "{[":
                self._depth += 1
            elif character in "}]":
                self._depth -= 1
                if self._depth == 0:
                    self.is_closed = True
                    break
            written.append(character)
        self._texts.append("".join(written))
        end = at + len(written)
        return end + 1 if self.is_closed else end, self._texts[-1]

    def read_plain(self, text: str) -> str | None:
        """Return `text` if it lies inside a string and needs no escaping. Else read nothing, and return None."""
        if not self.in_string or self._after_backslash or '"' in text or "\\" in text or not text.isprintable():
            return None
        self._texts.append(text)
        return text

    def check(self) -> None:
        """Raise UnreadableCall unless the object is valid JSON."""
        decode_object("{" + "".join(self._texts) + "}", 0)


def decode_object(text: str, start: int) -> tuple[dict[str, Any], int]:
    """Decode the JSON object at `start`, and return the index after it. Strings may hold raw line breaks."""
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=_without_conflicts, parse_constant=_refuse_constant)
    try:
        value, end = decoder.raw_decode(text, start)
    except (ValueError, RecursionError) as error:
        raise UnreadableCall from error
    if not isinstance(value, dict):
        raise UnreadableCall
    return value, end


def encode_members(arguments: dict[str, Any]) -> str:
    """Return the object's JSON without its braces."""
    try:
        return json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode().decode()[1:-1]
    except (ValueError, RecursionError) as error:  # a number too large for a float, or half of a surrogate pair
        raise UnreadableCall from error


def _without_conflicts(members: list[tuple[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for key, value in members:
        if merged.setdefault(key, value) != value:
            raise ValueError("a key has two values")
    return merged


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _json_type(text: str) -> str | None:
    try:
        return type_of(msgspec.json.decode(text)) if text == text.strip() else None
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None
