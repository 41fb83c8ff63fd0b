"""Splits a model's text into reasoning, content and tool calls. The result does not depend on how the text is split.

Not everything that looks like a call is one. A call in Markdown code is an example, and stays text. Some calls are
*tentative*, and the parser holds their events until the text after them decides:

- A call in the thinking is real if the thinking ends with it and the answer does not open with a call of its own.
- A call in code that is still open is real if the output ends with it. The model then forgot to close the code.

A tentative call that other text follows becomes text itself, exactly as it was written. So does a tentative call with
another call in its value, because the first may be an unfinished example and the second the real call.
"""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import msgspec

from tandem.chat.code_spans import CodeTracker, Context
from tandem.chat.conversation import Tool
from tandem.chat.grammar.schema import ToolSchema
from tandem.chat.output import tags
from tandem.chat.output.call_reader import CallReader, Opening, match_opening
from tandem.chat.output.events import OutputEvent
from tandem.chat.template import CallFormat

log = logging.getLogger(__name__)

_INNER_CALL = re.compile(r"<tool_call>\r?\n|\n<function[= ]")
_MAX_HELD_SPACE = 64
_LONG_REREAD, _MAX_LONG_REREADS = 1024, 8
"""The text of a failed call is read again, as it may hold a real call. These limits keep the total time linear."""


@dataclass
class _OpenCall:
    """The call that is being read."""

    reader: CallReader
    opening: str
    is_tentative: bool
    body: list[str] = field(default_factory=list)
    """The text that the reader has used, kept while the call can still become text."""


@dataclass
class _TentativeCalls:
    """Whole calls in a row that are not decided yet, both as events and as text."""

    in_thinking: bool
    events: list[OutputEvent] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)


class OutputParser:
    """Parses the text of one output into events.

    The caller reports the think tokens by `open_thinking` and `close_thinking`, so the same tags in plain text stay
    text. `schemas` is given when a grammar constrains the output. A call must then open with the `<tool_call>` token.
    """

    def __init__(
        self,
        tools: Sequence[Tool],
        call_format: CallFormat | None,
        thinking: bool,
        schemas: Mapping[str, ToolSchema] | None = None,
    ) -> None:
        self.thinking = thinking
        self.has_incomplete_call = False
        """A call has started and cannot be finished. The parser gives no more events."""
        self._tools = {tool.name: tool for tool in tools} if call_format else {}
        self._schemas = schemas
        self._may_call = bool(self._tools) and schemas is None
        self._events: list[OutputEvent] = []
        self._unread = ""
        self._waiting: list[str] | None = None
        """The text that has come since the call's reader started to wait for the end of the output."""
        self._space = ""
        """White space at the end of the prose. It is held back, and dropped if a call or `</think>` follows."""
        self._gap: list[str] | None = None
        """White space since the last call. None unless a call is the last thing in the output."""
        self._skip_newlines = thinking
        self._code = CodeTracker()
        self._untracked: list[str] = []
        """Text that `_code` has not seen yet. Most prose has no call after it, and never needs to be tracked."""
        self._call: _OpenCall | None = None
        self._tentative: _TentativeCalls | None = None
        self._long_rereads = 0

    @property
    def held_content(self) -> str:
        """Return the text that is held back, and that will be content unless a call follows."""
        return "" if self.thinking or self._call or self._gap is not None else self._space + self._unread

    @property
    def in_call(self) -> bool:
        return self._call is not None

    @property
    def in_value(self) -> bool:
        """Tell whether the text so far ends inside an argument of a call that is not a possible example in code."""
        if self._call is None or (self._call.is_tentative and not self.thinking):
            return False
        return self._call.reader.is_in_value("".join([self._unread, *(self._waiting or [])]))

    def thinking_lacks_call(self) -> bool:
        """Tell whether the output is only reasoning. Call this only when the thinking is about to end."""
        if not self.thinking:
            return False
        self._read(final=True, complete=True)
        return self._tentative is None

    def expect_call(self) -> None:
        """Report that the next text is the `<tool_call>` token."""
        self._may_call = bool(self._tools)

    def feed(self, text: str) -> list[OutputEvent]:
        """Add text, and return the events that are now certain."""
        call = self._call
        if call and not call.is_tentative and not self._unread and self._waiting is None:
            arguments = call.reader.read_plain(text)
            if arguments is not None:
                return [OutputEvent("arguments", arguments)] if arguments else []
        if self._waiting is not None:
            self._waiting.append(text)
        elif self._call or self._unread or (self._may_call and "<" in text):
            self._unread += text
            self._read()
        else:
            self._add_prose(text)
        events, self._events = self._events, []
        return events

    def open_thinking(self) -> None:
        self.thinking = self._skip_newlines = True

    def close_thinking(self) -> list[OutputEvent]:
        self._read(final=True, complete=True)
        self.thinking, self._skip_newlines = False, True
        self._space, self._gap = "", None
        self._code, self._untracked = CodeTracker(), []
        events, self._events = self._events, []
        return events

    def finish(self, complete: bool) -> list[OutputEvent]:
        """Return all that is held back. `complete`: the model ended the output itself."""
        self._read(final=True, complete=complete)
        if self._tentative and not complete:
            self._add_gap_as_text()
        if self._tentative:
            self._confirm_tentative()
        elif not self.thinking and not self.has_incomplete_call:
            if self._space:
                self._events.append(OutputEvent("content", self._space))
            if complete:
                self._warn_of_call_in_open_fence()
        events, self._events = self._events, []
        return events

    def _read(self, final: bool = False, complete: bool = False) -> None:
        if self._waiting is not None:
            self._unread, self._waiting = "".join([self._unread, *self._waiting]), None
        while not self.has_incomplete_call:
            if self._call is None and not self._read_prose(final):
                return
            if self._call and not self._read_call(self._call, final, complete):
                return

    # Prose

    def _read_prose(self, final: bool) -> bool:
        """Read up to the next call. Returns True if a call has opened."""
        text, start = self._unread, 0
        tag = text.find("<") if self._may_call else -1
        while tag >= 0:
            opening = match_opening(text, tag, self._tools, final)
            if opening.end == tags.UNDECIDED:
                break
            if opening.end == tags.NO or (opening.is_bare and self._schemas is not None):
                tag = text.find("<", tag + 1)
                continue
            self._add_prose(text[start:tag])
            start = tag
            context = self._context_of(opening)
            if context != "example":
                self._open_call(text[tag : opening.end], opening.name, self.thinking or context == "unsure")
                self._unread = text[opening.end :]
                return True
            tag = text.find("<", opening.end)
        end = tag if tag >= 0 else len(text)
        self._add_prose(text[start:end])
        self._unread = text[end:]
        return False

    def _context_of(self, opening: Opening) -> Context:
        if self._tentative and self._tentative.in_thinking == self.thinking:
            return "unsure"  # calls in a row are decided together
        self._track_code()
        context = self._code.meet_call()
        if context == "prose" and opening.is_bare and not self._code.at_line_start and self._gap is None:
            return "unsure"
        return context

    def _track_code(self) -> None:
        self._code.feed("".join(self._untracked))
        self._untracked = []

    def _add_prose(self, text: str) -> None:
        if self._skip_newlines:
            text = text.lstrip("\n")
            self._skip_newlines = not text
        if not text:
            return
        if self._tools:
            self._untracked.append(text)
        elif not self.thinking:
            self._events.append(OutputEvent("content", text))
            return
        if self._gap is not None or self._tentative:
            text = self._settle_calls_before(text)
        text = self._space + text
        shown = max(len(text.rstrip()), len(text) - _MAX_HELD_SPACE)
        self._space = text[shown:]
        if shown:
            self._events.append(OutputEvent("reasoning" if self.thinking else "content", text[:shown]))

    def _settle_calls_before(self, text: str) -> str:
        """Decide the calls that `text` follows, unless it is only white space. Returns the text to add as prose."""
        if text.isspace():
            self._gap = self._gap or []
            self._gap.append(text)
            return ""
        text = "".join([*(self._gap or []), text])
        self._gap = None
        if self._tentative and self._tentative.in_thinking != self.thinking:
            self._confirm_tentative()
        else:
            self._dismiss_tentative()
        return text

    def _add_gap_as_text(self) -> None:
        """Turn the tentative calls at the end of the output into text, with the white space after them."""
        self._dismiss_tentative()
        self._space, self._gap = "".join(self._gap or []), None

    def _warn_of_call_in_open_fence(self) -> None:
        if not self._code.holds_call:
            return
        self._untracked.append("\n")
        self._track_code()
        if self._code.holds_call:
            log.warning("A tool call was returned as text, because it is in a code fence that the model never closed.")

    # Calls

    def _open_call(self, opening: str, name: str, is_tentative: bool) -> None:
        if self._tentative and self._tentative.in_thinking != self.thinking:
            self._dismiss_tentative()  # The answer opens with its own call, so the call in the thinking was a draft.
        self._call = _OpenCall(CallReader(name, self._tools, self._schemas, is_tentative), opening, is_tentative)
        self._skip_newlines = False

    def _read_call(self, call: _OpenCall, final: bool, complete: bool) -> bool:
        """Give the unread text to the call's reader. Returns True if the call has ended."""
        reader = call.reader
        used = reader.read(self._unread, final, complete)
        if call.is_tentative or not reader.has_started:
            call.body.append(self._unread[:used])
        elif reader.events:
            self._events += reader.events
            reader.events.clear()
        self._unread = self._unread[used:]
        if reader.status == "reading":
            return False
        if reader.status == "waiting":
            self._waiting = []
            return False

        self._call = None
        if reader.status == "whole" and not call.is_tentative:
            self._space, self._gap = "", []
        elif reader.status == "whole" and _INNER_CALL.search("".join(call.body)):
            log.warning("A tool call was returned as text, because it may be an unfinished example around a real call.")
            self._add_prose("".join([call.opening, *call.body]))
        elif reader.status == "whole" and self._meets_schema(reader.events):
            self._hold_tentative(call)
        elif call.is_tentative or not reader.has_started:
            self._reread_as_prose(call)
        else:
            self.has_incomplete_call = True
            self._unread, self._waiting = "", []
        return True

    def _meets_schema(self, events: list[OutputEvent]) -> bool:
        """Check a tentative call in an output with a grammar. The grammar took the call for text, and did not check."""
        if self._schemas is None:
            return True
        schema = self._schemas.get(events[0].text)
        if schema is None:
            return False
        try:
            arguments = msgspec.json.decode("".join(event.text for event in events if event.kind == "arguments"))
            return bool(schema.validator(schema.schema).is_valid(arguments))
        except (ValueError, msgspec.DecodeError, RecursionError):
            return False

    def _reread_as_prose(self, call: _OpenCall) -> None:
        body = "".join(call.body)
        self._add_prose(call.opening)
        if len(body) > _LONG_REREAD:
            self._long_rereads += 1
            if self._long_rereads > _MAX_LONG_REREADS:
                self._add_prose(body)
                return
        self._unread = body + self._unread

    def _hold_tentative(self, call: _OpenCall) -> None:
        self._tentative = self._tentative or _TentativeCalls(self.thinking)
        text = "".join([call.opening, *call.body])
        self._tentative.events += call.reader.events
        self._tentative.texts += (self._space, *(self._gap or []), text)
        self._untracked.append(text)
        self._space, self._gap = "", []

    def _dismiss_tentative(self) -> None:
        if self._tentative:
            text = "".join(self._tentative.texts)
            self._events.append(OutputEvent("reasoning" if self._tentative.in_thinking else "content", text))
            self._tentative = None

    def _confirm_tentative(self) -> None:
        if self._tentative:
            self._events += self._tentative.events
            self._tentative = None
