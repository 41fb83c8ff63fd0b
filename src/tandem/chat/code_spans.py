"""Tracks whether a model's Markdown is inside code, where a tool call is only shown and must not be made.

The parser and the grammar's matcher feed the same text to the same tracker class, so they agree on what is code.
"""

import re
from dataclasses import dataclass
from typing import Literal

Context = Literal["prose", "example", "unsure"]
"""What a tool call that starts at some point of the text would be.

- "prose": the point is outside code, so the call is real.
- "example": the call is only shown. It is the first thing in its code, or its line is indented or a block quote.
- "unsure": the call follows a quotation mark, or other text in code that is still open. The model may have forgotten
  to close the code, so only the text after the call can tell.
"""

_FENCE = re.compile(r"(?P<prefix>[ \t>]*(?:(?:[-*+]|\d+[.)])[ \t]+)?)(?P<mark>`{3,}(?!.*`)|~{3,})(?P<info>.*)")
_FENCE_AFTER_TEXT = re.compile(r"(?P<mark>`{3,})(?P<info>\w*)\s*\Z")
_BACKTICKS = re.compile("`+")
_KEPT_CHARACTERS = 128
_CODE_INDENT = 4


@dataclass
class CodeTracker:
    """Follows fenced and inline code by CommonMark's rules, and by two habits of models.

    Models open a fence at the end of a line of text. Models also nest fences of one length, so inside a fence a
    fence line that names a language opens an inner fence. All fields are immutable, so `copy.copy` saves the state.
    """

    fence: str = ""
    """The backticks or tildes that opened the current fenced block. Empty outside a block."""
    holds_call: bool = False
    """The current fenced block holds the opening of a call."""
    _fence_prefix: str = ""
    _fence_has_language: bool = False
    _inner_fences: int = 0
    _span: int = 0
    """The number of backticks that opened the current inline code. 0 outside inline code."""
    _code_is_empty: bool = False
    _in_example: bool = False
    """The current code opened with a call, so the calls that follow that call are examples too."""
    _after_blank_line: bool = False
    _line_head: str = ""
    _line_tail: str = ""
    _span_at_line_start: int = 0

    @property
    def at_line_start(self) -> bool:
        return not self._line_head.strip()

    def feed(self, text: str) -> None:
        """Advance over `text`. The text must not end in the middle of a run of backticks."""
        *whole_lines, rest = text.split("\n")
        for line in whole_lines:
            self._extend_line(line)
            self._end_line()
        self._extend_line(rest)

    def meet_call(self) -> Context:
        """Record that a call opens at the end of the text so far, and return the call's context."""
        head = self._line_head.expandtabs(_CODE_INDENT)
        if self.fence:
            self.holds_call = True
        if head.lstrip().startswith(">") or (head.isspace() and len(head) >= _CODE_INDENT):
            return "example"
        if self.fence or self._span:
            self._in_example = self._in_example or self._code_is_empty
            return "example" if self._in_example else "unsure"
        if _FENCE.fullmatch(head):
            return "example"
        return "unsure" if self._line_tail.endswith(('"', "'")) else "prose"

    def _extend_line(self, text: str) -> None:
        if text.strip():
            if self._after_blank_line and not text.lstrip().startswith("<"):
                self._in_example = False  # a new paragraph of prose: the model has probably left the code
            self._after_blank_line = self._code_is_empty = False
        self._line_head = (self._line_head + text)[:_KEPT_CHARACTERS]
        self._line_tail = (self._line_tail + text)[-_KEPT_CHARACTERS:]
        if self.fence:
            return
        for run in _BACKTICKS.finditer(text):
            if not self._span:
                self._span = len(run[0])
                self._code_is_empty = not text[run.end() : run.end() + _KEPT_CHARACTERS].strip()
                self._in_example = False
            elif self._span == len(run[0]):
                self._span = 0

    def _end_line(self) -> None:
        fence_line = _FENCE.fullmatch(self._line_head)
        self._after_blank_line = self.at_line_start
        if self.fence and fence_line:
            self._read_inner_fence(fence_line["prefix"], fence_line["mark"], fence_line["info"].strip())
        elif self.fence:
            if not self._fence_has_language:
                self._code_is_empty = False  # a bare fence before a blank line is probably a stray closing fence
        elif self.at_line_start:
            self._span = 0  # inline code ends with its paragraph
        elif fence_line and fence_line["mark"] != "`" * self._span_at_line_start:
            self._open_fence(fence_line["prefix"], fence_line["mark"], fence_line["info"].strip())
        elif (late := _FENCE_AFTER_TEXT.search(self._line_tail)) and len(late["mark"]) == self._span:
            self._open_fence("", late["mark"], late["info"])
        self._line_head = self._line_tail = ""
        self._span_at_line_start = self._span

    def _open_fence(self, prefix: str, mark: str, language: str) -> None:
        self.fence, self._fence_prefix, self._fence_has_language = mark, prefix, bool(language)
        self._span = 0
        self._code_is_empty = True
        self._in_example = False

    def _read_inner_fence(self, prefix: str, mark: str, language: str) -> None:
        """Handle a fence line inside a fenced block. The line is plain code unless it matches the opening line."""
        width, opening_width = len(prefix.expandtabs(_CODE_INDENT)), len(self._fence_prefix.expandtabs(_CODE_INDENT))
        is_aligned = width < opening_width + _CODE_INDENT and prefix.count(">") <= self._fence_prefix.count(">")
        if not mark.startswith(self.fence) or not is_aligned or prefix.strip(" \t>"):
            return
        if language:
            self._inner_fences += 1
            self._code_is_empty = self._fence_has_language = True
        elif self._inner_fences:
            self._inner_fences -= 1
        else:
            self.fence = ""
            self.holds_call = False
