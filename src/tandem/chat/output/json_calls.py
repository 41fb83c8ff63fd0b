"""Reads one tool call in the form `<tool_call>{"name": NAME, "arguments": {...}}</tool_call>`."""

from tandem.chat.conversation import Tool
from tandem.chat.output import tags

_CALL_END = ("</tool_call>",)


class JsonCall:
    @staticmethod
    def opening(text: str, start: int, tools: dict[str, Tool], final: bool) -> tuple[int, str]:
        """Where the call's body starts, and its name."""
        return tags.match_name(text, start, ("<tool_call>", "{", '"name"', ":", '"'), '"', final)

    def __init__(self, tool: Tool | None) -> None:
        self._started = False
        self._closers: list[str] = []
        self._in_string = False
        self._escaped = False
        self.done = False

    @property
    def in_value(self) -> bool:
        return self._in_string

    def read(self, text: str, final: bool) -> tuple[int, str]:
        """How much of `text` is used up, and the JSON that it adds: the first object after the name."""
        written: list[str] = []
        for at, character in enumerate(text):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = not self._escaped and character == "\\"
                written.append(character if character >= " " else f"\\u{ord(character):04x}")
            elif character == "<":
                end = tags.match(text, at, _CALL_END, final)
                if end == tags.UNDECIDED:
                    return at, "".join(written)
                if end >= 0:
                    self.done = True
                    return end, "".join(written) + self.end(complete=True)
            elif self._closers or (character == "{" and not self._started):
                self._started = True
                self._in_string = character == '"'
                if character in "{[":
                    self._closers.append("}" if character == "{" else "]")
                elif character in "}]":
                    self._closers.pop()
                written.append(character)
        return len(text), "".join(written)

    def end(self, complete: bool) -> str:
        if not complete:
            return ""
        return '"' * self._in_string + "".join(reversed(self._closers)) if self._started else "{}"
