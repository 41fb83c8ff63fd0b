"""Reads one answer a token at a time: decodes the tokens, parses the text, and watches for stop strings."""

import codecs
import re
from collections.abc import Mapping
from dataclasses import dataclass

from tandem.chat.conversation import Tool
from tandem.chat.grammar.schema import ToolSchema
from tandem.chat.output.events import OutputEvent
from tandem.chat.output.parser import OutputParser
from tandem.chat.output.stop_strings import StopStrings
from tandem.chat.prompt import Thinking
from tandem.chat.template import CallFormat
from tandem.chat.thinking import BEFORE_QUOTED_TAG, ThinkingTokens, ThinkingTracker
from tandem.chat.tokenizer import Tokenizer

_OPENS_CODE = re.compile(r"(?:[^`]*`[^`]*`)*[^`]*(?<![^\s(])`")
"""Matches a line that ends with a backtick that opens inline code."""
_RECENT_CHARACTERS = 256


@dataclass(frozen=True)
class OutputOptions:
    """What a request says about how its output is read."""

    thinking: Thinking = "closed"
    thinking_budget: int | None = None
    is_turn: bool = False
    """The output is a turn of a chat. An end token that comes too early then does not end the output."""
    schemas: Mapping[str, ToolSchema] | None = None
    """The schemas that the output's grammar enforces, by tool name. None if the output has no grammar."""
    tools: tuple[Tool, ...] = ()
    call_format: CallFormat | None = None
    single_call: bool = False
    stops: tuple[str, ...] = ()
    include_stop: bool = False
    min_tokens: int = 0
    hidden: frozenset[int] = frozenset()
    """Tokens whose text is left out, except inside a call."""
    starts_text: bool = False
    """The output starts a new text, so the space that some tokenizers put before a first word is dropped."""


class Detokenizer:
    """Turns the tokens of one output into `OutputEvent`s."""

    def __init__(self, tokenizer: Tokenizer | None, options: OutputOptions) -> None:
        self._tokenizer = tokenizer
        self._options = options
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._parser = OutputParser(options.tools, options.call_format, options.thinking == "open", options.schemas)
        self._stops = StopStrings(options.stops, options.include_stop) if options.stops else None
        self._call_start = tokenizer.control_ids.get("<tool_call>") if tokenizer and options.tools else None
        self._thinking: ThinkingTracker | None = None
        if tokenizer and options.thinking != "closed":
            self._thinking = ThinkingTracker(ThinkingTokens.of(tokenizer), options.thinking, options.thinking_budget)
        self._recent = ""
        self._quoted_end = False
        self._count = 0
        self.reasoning_tokens = 0
        self.stopped = False
        """Later tokens are not part of the answer: a stop string, the one call allowed or a failed call ended it."""
        self.ends_in_incomplete_call = False
        """The answer's last call is cut short or cannot be read for certain, so the client must not run it."""

    @property
    def stop_string(self) -> str | None:
        return self._stops.matched if self._stops else None

    def read(self, token: int) -> list[OutputEvent]:
        """Add one token, and return the events that are now certain."""
        if self._tokenizer is None:
            return []
        self._count += 1
        parser, thinking = self._parser, self._thinking
        held = ""
        if thinking and thinking.phase != "closed":
            was = thinking.phase
            thinking.take(token)
            if was == "possible" and thinking.is_open:
                parser.open_thinking()
                return []
            if parser.thinking and not thinking.is_open:
                self._recent = ""
                return self._apply_stops(parser.feed(self._decoder.decode(b"", final=True)) + parser.close_thinking())
            if was == "unsure":  # no blank line followed the `</think>`, so that token was only quoted
                held = "</think>"
                self.reasoning_tokens += 1
            if thinking.phase == "open":
                self.reasoning_tokens += 1
            if thinking.phase == "unsure":
                return self._apply_stops(parser.feed(held))
        is_quoted, self._quoted_end = self._quoted_end, False
        if token == self._call_start:
            parser.expect_call()
        elif token in self._options.hidden and not is_quoted and not parser.in_call:
            return self._apply_stops(parser.feed(held))
        text = self._decoder.decode(self._tokenizer.token_bytes(token))
        if self._count == 1 and self._options.starts_text and self._tokenizer.prepends_space:
            text = text.removeprefix(" ")
        self._recent = (self._recent + held + text)[-_RECENT_CHARACTERS:]
        events = self._apply_stops(parser.feed(held + text))
        if self._stops and not self.stopped and self._may_stop and self._stops.would_match(parser.held_content):
            events += self._apply_stops([OutputEvent("content", parser.held_content)])
        if parser.has_incomplete_call and not self.stopped:
            self.stopped = self.ends_in_incomplete_call = True
        return events

    def instead_of_end(self, end: int) -> list[int]:
        """Return the tokens to continue with in the place of the end token `end`, or none if the output may end.

        A turn continues if the model only quotes the end token, or if the model has not left its thinking yet.
        """
        tokenizer, parser, thinking = self._tokenizer, self._parser, self._thinking
        if tokenizer is None or not self._options.is_turn or self._options.schemas is not None:
            return []
        if thinking and thinking.phase == "unsure":
            return tokenizer.encode("\n\n") if parser.thinking_lacks_call() else []
        line = self._recent.rpartition("\n")[2]
        if self._quotes_next_token(line):
            self._quoted_end = True
            return [end]
        if not parser.thinking_lacks_call():
            return []
        return tokenizer.encode("\n</think>\n\n" if line else "</think>\n\n")

    def _quotes_next_token(self, line: str) -> bool:
        if not line.strip():
            return False
        if self._parser.in_value:
            return line[-1] in BEFORE_QUOTED_TAG
        return _OPENS_CODE.fullmatch(line) is not None

    def finish(self, complete: bool) -> list[OutputEvent]:
        """Return the events that were held back. `complete`: the model ended the output itself."""
        if self.stopped:
            return []
        rest = self._parser.close_thinking() if self._thinking and self._thinking.phase == "unsure" else []
        rest += self._parser.feed(self._decoder.decode(b"", final=True)) + self._parser.finish(complete)
        events = self._apply_stops(rest)
        self.ends_in_incomplete_call = self._parser.has_incomplete_call and not self.stopped
        if self._stops and (held := self._stops.flush()):
            events.append(OutputEvent("content", held))
        return events

    @property
    def _may_stop(self) -> bool:
        return self._count > self._options.min_tokens

    def _apply_stops(self, events: list[OutputEvent]) -> list[OutputEvent]:
        """Cut the events at a stop string, or after the one call allowed. Stop strings apply only to content."""
        if not self._stops and not self._options.single_call:
            return events
        shown: list[OutputEvent] = []
        for event in events:
            if self._stops and event.kind == "content":
                if text := self._stops.feed(event.text, self._may_stop):
                    shown.append(OutputEvent("content", text))
                self.stopped = self._stops.matched is not None
            else:
                if self._stops and (held := self._stops.flush()):
                    shown.append(OutputEvent("content", held))
                shown.append(event)
                self.stopped = event.kind == "call_end" and self._options.single_call
            if self.stopped:
                break
        return shown
