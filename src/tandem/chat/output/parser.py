"""Splits a model's text into reasoning, content and tool calls. The result does not depend on how the text is cut."""

from collections.abc import Mapping, Sequence

from tandem.chat.conversation import Tool
from tandem.chat.grammar.schema import ToolSchema
from tandem.chat.output import tags
from tandem.chat.output.events import OutputEvent
from tandem.chat.output.guided_calls import GuidedXmlCall
from tandem.chat.output.json_calls import JsonCall
from tandem.chat.output.xml_calls import XmlCall
from tandem.chat.template import CallFormat

_MAX_HELD_SPACE = 64


class OutputParser:
    """The caller reports the think tokens, so that their spelling in plain text stays text.

    A call written while thinking is *tentative*. It is real if the thinking ends with it, and was only a rehearsal
    if more reasoning follows, or if the answer opens with a call of its own.

    Under a grammar, which `schemas` tells of, only what the grammar takes for a call is one.
    """

    def __init__(
        self,
        tools: Sequence[Tool],
        call_format: CallFormat | None,
        thinking: bool,
        schemas: Mapping[str, ToolSchema] | None = None,
    ) -> None:
        self._schemas = schemas
        self._may_call = schemas is None
        self._tools = {tool.name: tool for tool in tools}
        self._form: type[XmlCall] | type[JsonCall] | None = None
        if tools and call_format:
            self._form = XmlCall if call_format == "xml" else JsonCall
        self.thinking = thinking
        self._unread = ""
        self._space = ""
        """White space at the end of the prose, held because it may only frame a tag."""
        self._skip_newlines = thinking
        self._after_call = False
        self._call: XmlCall | GuidedXmlCall | JsonCall | None = None
        self._tentative: list[OutputEvent] = []
        self._tentative_text: list[str] = []
        self._pieces: list[OutputEvent] = []

    @property
    def held_content(self) -> str:
        """Text that will be content unless a call follows."""
        return "" if self.thinking or self._call or self._after_call else self._space + self._unread

    @property
    def in_call(self) -> bool:
        return self._call is not None

    @property
    def in_value(self) -> bool:
        """Inside an argument, with no closing tag in sight."""
        return self._call is not None and self._call.in_value and "<" not in self._unread

    @property
    def lacks_answer(self) -> bool:
        """If the output ended here, it would be nothing but reasoning."""
        return self.thinking and not self._tentative

    def expect_call(self) -> None:
        """The next text is the token `<tool_call>`."""
        self._may_call = True

    def feed(self, text: str) -> list[OutputEvent]:
        self._unread += text
        self._read(final=False)
        return self._take()

    def open_thinking(self) -> None:
        self.thinking = self._skip_newlines = True

    def close_thinking(self) -> list[OutputEvent]:
        self._read(final=True)
        if self._call:
            self._call = None
            self._dismiss_tentative()
        self.thinking = self._after_call = False
        self._skip_newlines = True
        self._space = ""
        return self._take()

    def finish(self, complete: bool) -> list[OutputEvent]:
        """`complete`: the model ended the output itself."""
        self._read(final=complete or self._call is None)
        if self._call:
            self._add_to_call(self._call.end(complete), ends=complete)
        if self.thinking and not complete:
            self._dismiss_tentative()
        self._confirm_tentative()
        if self._space and not self._after_call and not self.thinking:
            self._pieces.append(OutputEvent("content", self._space))
        return self._take()

    def _take(self) -> list[OutputEvent]:
        events, self._pieces = self._pieces, []
        return events

    def _read(self, final: bool) -> None:
        while self._unread:
            if self._call is None:
                if not self._read_prose(final):
                    return
                continue
            used, arguments = self._call.read(self._unread, final)
            if self.thinking:
                self._tentative_text.append(self._unread[:used])
            self._unread = self._unread[used:]
            self._add_to_call(arguments, ends=self._call.done)
            if self._call:
                return

    def _read_prose(self, final: bool) -> bool:
        """True when a call starts."""
        text = self._unread
        tag = text.find("<") if self._form and self._may_call else -1
        end, name = tags.NO, ""
        while tag >= 0 and self._form:
            end, name = self._form.opening(text, tag, self._tools, final)
            if end != tags.NO:
                break
            tag = text.find("<", tag + 1)
        if tag < 0:
            tag = len(text)
        self._add_prose(text[:tag])
        self._unread = text[max(tag, end) :]
        if end < 0 or self._form is None:
            return False
        if self.thinking:
            self._tentative_text += (self._space, text[tag:end])
        else:
            self._dismiss_tentative()
        self._space = ""
        self._may_call = self._schemas is None
        if self._schemas is not None and self._form is XmlCall:
            self._call = GuidedXmlCall(self._tools.get(name), self._schemas.get(name))
        else:
            self._call = self._form(self._tools.get(name))
        (self._tentative if self.thinking else self._pieces).append(OutputEvent("call", name))
        return True

    def _add_prose(self, text: str) -> None:
        if self._skip_newlines:
            text = text.lstrip("\n")
            self._skip_newlines = not text
        if not text:
            return
        if self.thinking or self._form:
            text = self._space + text
            kept = len(text.rstrip())
            if kept or not self._after_call:
                kept = max(kept, len(text) - _MAX_HELD_SPACE)
            text, self._space = text[:kept], text[kept:]
            if not text:
                return
        if self.thinking:
            self._dismiss_tentative()
        else:
            self._confirm_tentative()
        self._after_call = False
        self._pieces.append(OutputEvent("reasoning" if self.thinking else "content", text))

    def _add_to_call(self, arguments: str, ends: bool) -> None:
        events = self._tentative if self.thinking else self._pieces
        if arguments:
            events.append(OutputEvent("arguments", arguments))
        if ends:
            events.append(OutputEvent("call_end"))
            self._call = None
            self._after_call = True
            self._skip_newlines = False

    def _dismiss_tentative(self) -> None:
        if self._tentative:
            self._pieces.append(OutputEvent("reasoning", "".join(self._tentative_text)))
            self._tentative, self._tentative_text = [], []

    def _confirm_tentative(self) -> None:
        if self._tentative:
            self._pieces += self._tentative
            self._tentative, self._tentative_text = [], []
            self._after_call = True
