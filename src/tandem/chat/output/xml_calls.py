"""Reads one tool call in the XML form: `<tool_call><function=NAME><parameter=KEY>VALUE</parameter>...`."""

import re

from tandem.chat.conversation import Tool
from tandem.chat.output import tags
from tandem.chat.tool_schema import ValueWriter, allowed_types, properties, quote

# Values are not escaped, so a closing tag only counts when what follows it fits.
_VALUE_ENDS = [("</parameter>", after) for after in ("<parameter=", "</function>", "</tool_call>", tags.END_OF_OUTPUT)]
_UNCLOSED_VALUE_ENDS = [
    ("</function>", "</tool_call>"),
    ("</function>", tags.END_OF_OUTPUT),
    ("</tool_call>", tags.END_OF_OUTPUT),
]
_PLAIN_NAME = re.compile(r"[^\s<>]{1,256}")
_CALL_ENDS = [("</function>", "</tool_call>"), ("</function>",), ("</tool_call>",)]


class XmlCall:
    @staticmethod
    def opening(text: str, start: int, tools: dict[str, Tool], final: bool) -> tuple[int, str]:
        """Where the call's body starts, and its name. Without the outer tag, only a known name makes a call."""
        end, name = tags.match_name(text, start, ("<tool_call>", "<function="), ">", final)
        if end == tags.NO:
            end, name = tags.match_name(text, start, ("<function=",), ">", final)
            if end >= 0 and name not in tools:
                return tags.NO, ""
        return end, name

    def __init__(self, tool: Tool | None) -> None:
        self._schema = tool.parameters if tool else None
        self._properties = properties(self._schema)
        odd = [name for name in self._properties if not _PLAIN_NAME.fullmatch(name)]
        self._odd_names = sorted(odd, key=len, reverse=True)
        self._seen: set[str] = set()
        self._value: ValueWriter | None = None
        self._at_value_start = False
        self.done = False

    @property
    def in_value(self) -> bool:
        return self._value is not None

    def read(self, text: str, final: bool) -> tuple[int, str]:
        """How much of `text` is used up, and the JSON that it adds."""
        at = 0
        written: list[str] = []
        while not self.done:
            before = (at, self._value)
            if self._value is None:
                at = self._read_between(text, at, final, written)
            else:
                at = self._read_value(self._value, text, at, final, written)
            if (at, self._value) == before:
                break
        return at, "".join(written)

    def end(self, complete: bool) -> str:
        """The output stops inside the call. A call that was cut short must not look whole."""
        if not complete:
            return self._value.abandon() if self._value else ""
        return (self._value.close() if self._value else "") + self._closing()

    def _closing(self) -> str:
        return "}" if self._seen else "{}"

    def _parameter(self, text: str, at: int, final: bool) -> tuple[int, str]:
        """Where the opening tag ends, and the name in it. A declared name may hold any character."""
        for name in self._odd_names:
            if (end := tags.match(text, at, (f"<parameter={name}>",), final)) != tags.NO:
                return end, name
        return tags.match_name(text, at, ("<parameter=",), ">", final)

    def _read_between(self, text: str, at: int, final: bool, written: list[str]) -> int:
        at = text.find("<", at)
        if at < 0:
            return len(text)
        end, key = self._parameter(text, at, final)
        if end >= 0:
            written.append(f"{', ' if self._seen else '{'}{quote(key)}: ")
            self._seen.add(key)
            self._value = ValueWriter(allowed_types(self._properties.get(key), self._schema))
            self._at_value_start = True
            return end
        if end == tags.NO:
            end = tags.match_any(text, at, _CALL_ENDS, final)
        if end >= 0:
            written.append(self._closing())
            self.done = True
            return end
        return at + 1 if end == tags.NO else at

    def _read_value(self, value: ValueWriter, text: str, at: int, final: bool, written: list[str]) -> int:
        if self._at_value_start and at < len(text):
            self._at_value_start = False
            at += text[at] == "\n"
        tag = text.find("<", at)
        while tag >= 0:
            closed = tags.match_any(text, tag, _VALUE_ENDS, final)
            end = closed if closed != tags.NO else self._unclosed_end(text, at, tag, final)
            if end == tags.UNDECIDED:
                break
            if end >= 0:
                rest = text[at:tag].removesuffix("\n")
                written += (value.write(rest if closed >= 0 else rest.removesuffix("\n")), value.close())
                self._value = None
                return tag + len("</parameter>") if closed >= 0 else tag
            tag = text.find("<", tag + 1)
        safe = text[at:] if tag < 0 else text[at:tag]
        used = len(safe)
        safe = safe.removesuffix("\n").removesuffix("\n")  # these may frame a tag
        written.append(value.write(safe))
        return at + (used if final else len(safe))

    def _unclosed_end(self, text: str, at: int, tag: int, final: bool) -> int:
        """The model left out `</parameter>` if the call ends here, or a line starts one of its other parameters."""
        end = tags.match_any(text, tag, _UNCLOSED_VALUE_ENDS, final)
        if end != tags.NO or tag == at or text[tag - 1] != "\n":
            return end
        end, key = self._parameter(text, tag, final)
        return end if end < 0 or (key in self._properties and key not in self._seen) else tags.NO
