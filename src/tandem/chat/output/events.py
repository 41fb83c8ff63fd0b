"""Defines the events that a model's output is parsed into."""

from typing import Literal, NamedTuple


class OutputEvent(NamedTuple):
    """One piece of a parsed output. Every API format is written from these events.

    A tool call is a `call` event with the tool's name, then `arguments` events that join into one JSON object, then
    `call_end`. A call without `call_end` is incomplete: its JSON is left open, and no event follows it.
    """

    kind: Literal["reasoning", "content", "call", "arguments", "call_end"]
    text: str = ""
