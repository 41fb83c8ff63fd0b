"""Reads one answer a token at a time: detokenizes, parses, and watches for stop strings."""

import codecs
from dataclasses import dataclass

from tandem.chat.conversation import Tool
from tandem.chat.output.events import Piece
from tandem.chat.output.parser import OutputParser
from tandem.chat.output.stop_strings import StopStrings
from tandem.chat.prompt import Thinking
from tandem.chat.template import CallFormat
from tandem.chat.tokenizer import Tokenizer


@dataclass(frozen=True)
class Reading:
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


class AnswerReader:
    def __init__(self, tokenizer: Tokenizer | None, reading: Reading) -> None:
        self._tokenizer = tokenizer
        self._reading = reading
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._parser = OutputParser(reading.tools, reading.call_format, reading.thinking == "open")
        self._stops = StopStrings(reading.stops, reading.include_stop) if reading.stops else None
        controls = tokenizer.control_ids if tokenizer else {}
        self._think_start, self._think_end = controls.get("<think>"), controls.get("</think>")
        self._hidden: frozenset[int] = frozenset()
        if tokenizer and reading.skip_special_tokens:
            call_tags = {controls.get("<tool_call>"), controls.get("</tool_call>")} if reading.tools else set()
            self._hidden = tokenizer.special_ids - call_tags
        self._count = 0
        self.reasoning_tokens = 0
        self.stopped = False
        """A stop string was met, or the one call allowed is complete: later tokens are not part of the answer."""

    @property
    def stop_string(self) -> str | None:
        return self._stops.matched if self._stops else None

    def read(self, token: int) -> list[Piece]:
        if self._tokenizer is None:
            return []
        self._count += 1
        parser = self._parser
        if self._count == 1 and token == self._think_start and self._reading.thinking != "closed":
            parser.open_thinking()
            return []
        if parser.thinking:
            if token == self._think_end:
                return self._screen(parser.feed(self._decoder.decode(b"", final=True)) + parser.close_thinking())
            self.reasoning_tokens += 1
        if token in self._hidden:
            return []
        text = self._decoder.decode(self._tokenizer.token_bytes(token))
        if self._count == 1 and self._reading.starts_text and self._tokenizer.prepends_space:
            text = text.removeprefix(" ")
        pieces = self._screen(parser.feed(text))
        if self._stops and not self.stopped and self._armed and self._stops.would_match(parser.held_content):
            pieces += self._screen([Piece("content", parser.held_content)])
        return pieces

    def finish(self, complete: bool) -> list[Piece]:
        """Whatever was held back. `complete`: the model ended the output itself."""
        if self.stopped:
            return []
        rest = self._parser.feed(self._decoder.decode(b"", final=True)) + self._parser.finish(complete)
        pieces = self._screen(rest)
        if self._stops and (held := self._stops.flush()):
            pieces.append(Piece("content", held))
        return pieces

    @property
    def _armed(self) -> bool:
        return self._count > self._reading.min_tokens

    def _screen(self, pieces: list[Piece]) -> list[Piece]:
        """Stop strings apply to content alone: not to reasoning, nor to a call's arguments."""
        if not self._stops and not self._reading.single_call:
            return pieces
        shown: list[Piece] = []
        for piece in pieces:
            if self._stops and piece.kind == "content":
                if text := self._stops.feed(piece.text, self._armed):
                    shown.append(Piece("content", text))
                self.stopped = self._stops.matched is not None
            else:
                if self._stops and (held := self._stops.flush()):
                    shown.append(Piece("content", held))
                shown.append(piece)
                self.stopped = piece.kind == "call_end" and self._reading.single_call
            if self.stopped:
                break
        return shown
