"""Reads one answer a token at a time: detokenizes, parses, and watches for stop strings."""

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
_RECENT_CHARACTERS = 256


@dataclass(frozen=True)
class OutputOptions:
    thinking: Thinking = "closed"
    thinking_budget: int | None = None
    is_turn: bool = False
    """Of a chat, and so not free to end anywhere."""
    schemas: Mapping[str, ToolSchema] | None = None
    """None without a grammar."""
    tools: tuple[Tool, ...] = ()
    call_format: CallFormat | None = None
    single_call: bool = False
    stops: tuple[str, ...] = ()
    include_stop: bool = False
    min_tokens: int = 0
    hidden: frozenset[int] = frozenset()
    """Tokens that add no text, outside a call."""
    starts_text: bool = False
    """The output opens a text, and does not continue the prompt's."""


class Detokenizer:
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
        """A stop string was met, or the one call allowed is complete: later tokens are not part of the answer."""

    @property
    def stop_string(self) -> str | None:
        return self._stops.matched if self._stops else None

    def read(self, token: int) -> list[OutputEvent]:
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
                return self._screen(parser.feed(self._decoder.decode(b"", final=True)) + parser.close_thinking())
            held = "</think>" * (was == "unsure")
            self.reasoning_tokens += bool(held) + (thinking.phase == "open")
            if thinking.phase == "unsure":
                return self._screen(parser.feed(held))
        shown, self._quoted_end = self._quoted_end or parser.in_call, False
        if token == self._call_start:
            parser.expect_call()
        elif token in self._options.hidden and not shown:
            return self._screen(parser.feed(held))
        text = self._decoder.decode(self._tokenizer.token_bytes(token))
        if self._count == 1 and self._options.starts_text and self._tokenizer.prepends_space:
            text = text.removeprefix(" ")
        self._recent = (self._recent + held + text)[-_RECENT_CHARACTERS:]
        events = self._screen(parser.feed(held + text))
        if self._stops and not self.stopped and self._may_stop and self._stops.would_match(parser.held_content):
            events += self._screen([OutputEvent("content", parser.held_content)])
        return events

    def instead_of_end(self, end: int) -> list[int]:
        """The tokens to go on with when the model writes the token `end`; none if the output may end here.

        A turn goes on if it quotes that token, or if it is still thinking.
        """
        tokenizer, parser, thinking = self._tokenizer, self._parser, self._thinking
        if tokenizer is None or not self._options.is_turn or self._options.schemas is not None:
            return []
        if thinking and thinking.phase == "unsure":
            return tokenizer.encode("\n\n") if parser.lacks_answer else []
        line = self._recent.rpartition("\n")[2]
        if line.strip() and (line[-1] in BEFORE_QUOTED_TAG if parser.in_value else _OPENS_CODE.fullmatch(line)):
            self._quoted_end = True
            return [end]
        return tokenizer.encode("\n" * bool(line) + "</think>\n\n") if parser.lacks_answer else []

    def finish(self, complete: bool) -> list[OutputEvent]:
        """Whatever was held back. `complete`: the model ended the output itself."""
        if self.stopped:
            return []
        rest = self._parser.close_thinking() if self._thinking and self._thinking.phase == "unsure" else []
        rest += self._parser.feed(self._decoder.decode(b"", final=True)) + self._parser.finish(complete)
        events = self._screen(rest)
        if self._stops and (held := self._stops.flush()):
            events.append(OutputEvent("content", held))
        return events

    @property
    def _may_stop(self) -> bool:
        return self._count > self._options.min_tokens

    def _screen(self, events: list[OutputEvent]) -> list[OutputEvent]:
        """Stop strings apply to content alone: not to reasoning, nor to a call's arguments."""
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
