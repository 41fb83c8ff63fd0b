"""Reads one answer a token at a time: detokenizes, parses, and watches for stop strings."""

import codecs
from dataclasses import dataclass

from tandem.chat.conversation import Tool
from tandem.chat.output.events import OutputEvent
from tandem.chat.output.parser import OutputParser
from tandem.chat.output.stop_strings import StopStrings
from tandem.chat.prompt import Thinking
from tandem.chat.template import CallFormat
from tandem.chat.tokenizer import Tokenizer


@dataclass(frozen=True)
class OutputOptions:
    thinking: Thinking = "closed"
    tools: tuple[Tool, ...] = ()
    call_format: CallFormat | None = None
    single_call: bool = False
    stops: tuple[str, ...] = ()
    include_stop: bool = False
    min_tokens: int = 0
    skip_special_tokens: bool = True
    starts_text: bool = False
    """The output opens a text, and does not continue the prompt's."""


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer | None, options: OutputOptions) -> None:
        self._tokenizer = tokenizer
        self._options = options
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._parser = OutputParser(options.tools, options.call_format, options.thinking == "open")
        self._stops = StopStrings(options.stops, options.include_stop) if options.stops else None
        controls = tokenizer.control_ids if tokenizer else {}
        self._think_start, self._think_end = controls.get("<think>"), controls.get("</think>")
        self._hidden: frozenset[int] = frozenset()
        if tokenizer and options.skip_special_tokens:
            call_tags = {controls.get("<tool_call>"), controls.get("</tool_call>")} if options.tools else set()
            self._hidden = tokenizer.special_ids - call_tags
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
        parser = self._parser
        if self._count == 1 and token == self._think_start and self._options.thinking != "closed":
            parser.open_thinking()
            return []
        if parser.thinking:
            if token == self._think_end:
                return self._screen(parser.feed(self._decoder.decode(b"", final=True)) + parser.close_thinking())
            self.reasoning_tokens += 1
        if token in self._hidden:
            return []
        text = self._decoder.decode(self._tokenizer.token_bytes(token))
        if self._count == 1 and self._options.starts_text and self._tokenizer.prepends_space:
            text = text.removeprefix(" ")
        events = self._screen(parser.feed(text))
        if self._stops and not self.stopped and self._armed and self._stops.would_match(parser.held_content):
            events += self._screen([OutputEvent("content", parser.held_content)])
        return events

    def finish(self, complete: bool) -> list[OutputEvent]:
        """Whatever was held back. `complete`: the model ended the output itself."""
        if self.stopped:
            return []
        rest = self._parser.feed(self._decoder.decode(b"", final=True)) + self._parser.finish(complete)
        events = self._screen(rest)
        if self._stops and (held := self._stops.flush()):
            events.append(OutputEvent("content", held))
        return events

    @property
    def _armed(self) -> bool:
        return self._count > self._options.min_tokens

    def _screen(self, events: list[OutputEvent]) -> list[OutputEvent]:
        """Stop strings apply to content alone: not to reasoning, nor to a call's arguments."""
        if not self._stops and not self._options.single_call:
            return events
        shown: list[OutputEvent] = []
        for event in events:
            if self._stops and event.kind == "content":
                if text := self._stops.feed(event.text, self._armed):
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
