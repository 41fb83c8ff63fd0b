"""Builds the output items of the Responses API, each with the events that stream it."""

import json
import re
import secrets
from abc import ABC, abstractmethod
from typing import Any

from tandem.api.openai.content import custom_input
from tandem.api.openai.input_items import pack_reasoning
from tandem.api.openai.response_tools import Declared
from tandem.chat.conversation import read_arguments

Event = tuple[str, dict[str, Any]]

_FIRST_VALUE = re.compile(r'\{\s*"[^"]*"\s*:\s*"')
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?:d[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(?!d[89a-f])[0-9a-f]{4}))*', re.I
)


class Item(ABC):
    """One output item while it is generated. `start`, `add` and `end` each return the events to stream."""

    event_kind: str
    """The kind of output event that this item is built from."""

    def __init__(self, prefix: str, **fields: Any) -> None:
        self.fields = {"id": f"{prefix}_{secrets.token_hex(12)}", "status": "in_progress", **fields}
        self._texts: list[str] = []

    def start(self) -> list[Event]:
        return []

    @abstractmethod
    def add(self, text: str) -> list[Event]: ...

    @abstractmethod
    def end(self) -> list[Event]: ...


class ReasoningItem(Item):
    """The model's reasoning.

    With `packed`, the item also holds the text as `encrypted_content`. With `summarized`, the whole text is the item's
    summary too, because many clients show only summaries.
    """

    event_kind = "reasoning"

    def __init__(self, packed: bool, summarized: bool) -> None:
        super().__init__("rs", type="reasoning", summary=[], content=[])
        self._packed = packed
        self._summarized = summarized

    def start(self) -> list[Event]:
        events = [("content_part.added", {"content_index": 0, "part": {"type": "reasoning_text", "text": ""}})]
        if self._summarized:
            summary = {"type": "summary_text", "text": ""}
            events.append(("reasoning_summary_part.added", {"summary_index": 0, "part": summary}))
        return events

    def add(self, text: str) -> list[Event]:
        self._texts.append(text)
        events = [("reasoning_text.delta", {"content_index": 0, "delta": text})]
        if self._summarized:
            events.append(("reasoning_summary_text.delta", {"summary_index": 0, "delta": text}))
        return events

    def end(self) -> list[Event]:
        text = "".join(self._texts)
        part = {"type": "reasoning_text", "text": text}
        self.fields |= {"content": [part], "encrypted_content": pack_reasoning(text) if self._packed else None}
        events: list[Event] = [
            ("reasoning_text.done", {"content_index": 0, "text": text}),
            ("content_part.done", {"content_index": 0, "part": part}),
        ]
        if self._summarized:
            summary = {"type": "summary_text", "text": text}
            self.fields["summary"] = [summary]
            events.append(("reasoning_summary_text.done", {"summary_index": 0, "text": text}))
            events.append(("reasoning_summary_part.done", {"summary_index": 0, "part": summary}))
        return events


class MessageItem(Item):
    """The text of the answer."""

    event_kind = "content"

    def __init__(self) -> None:
        super().__init__("msg", type="message", role="assistant", content=[])
        self._part: dict[str, Any] = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}

    def start(self) -> list[Event]:
        return [("content_part.added", {"content_index": 0, "part": self._part})]

    def add(self, text: str, logprobs: list[Any] | None = None) -> list[Event]:
        self._texts.append(text)
        self._part["logprobs"] += logprobs or []
        return [("output_text.delta", {"content_index": 0, "delta": text, "logprobs": logprobs or []})]

    def end(self) -> list[Event]:
        self._part["text"] = "".join(self._texts)
        self.fields["content"] = [self._part]
        return [
            ("output_text.done", {"content_index": 0, "text": self._part["text"], "logprobs": []}),
            ("content_part.done", {"content_index": 0, "part": self._part}),
        ]


class FunctionCallItem(Item):
    """A call of a function, whose arguments are streamed as JSON text."""

    event_kind = "arguments"

    def __init__(self, **naming: str) -> None:
        super().__init__("fc", type="function_call", arguments="", **naming)

    def add(self, text: str) -> list[Event]:
        self._texts.append(text)
        return [("function_call_arguments.delta", {"delta": text})]

    def end(self) -> list[Event]:
        self.fields["arguments"] = "".join(self._texts)
        return [("function_call_arguments.done", {key: self.fields[key] for key in ("name", "arguments")})]


class CustomCallItem(Item):
    """A call of a custom tool.

    The model writes JSON with one string argument, and this item streams only the string.
    """

    event_kind = "arguments"

    def __init__(self, **naming: str) -> None:
        super().__init__("ctc", type="custom_tool_call", input="", **naming)
        self._unread = ""
        self._in_value = False

    def add(self, text: str) -> list[Event]:
        self._texts.append(text)
        self._unread += text
        if not self._in_value and (opening := _FIRST_VALUE.match(self._unread)):
            self._in_value, self._unread = True, self._unread[opening.end() :]
        # A piece of text can end inside a JSON escape. That escape waits for the next piece.
        whole = _WHOLE_CHARACTERS.match(self._unread) if self._in_value else None
        if not whole or not whole[0]:
            return []
        self._unread = self._unread[whole.end() :]
        return [("custom_tool_call_input.delta", {"delta": json.loads(f'"{whole[0]}"')})]

    def end(self) -> list[Event]:
        self.fields["input"] = custom_input("".join(self._texts))
        return [("custom_tool_call_input.done", {"input": self.fields["input"]})]


class ToolSearchItem(Item):
    """A call of the client's tool search. Its arguments are not streamed, and arrive as an object at the end."""

    event_kind = "arguments"

    def __init__(self, call_id: str) -> None:
        super().__init__("tsc", type="tool_search_call", execution="client", arguments={}, call_id=call_id)

    def add(self, text: str) -> list[Event]:
        self._texts.append(text)
        return []

    def end(self) -> list[Event]:
        self.fields["arguments"] = read_arguments("".join(self._texts))
        return []


def call_item(name: str, declared: Declared | None) -> Item:
    """Create the item for a call, of the type with which the client declared the tool."""
    naming = {"call_id": f"call_{secrets.token_hex(12)}", "name": declared.name if declared else name}
    if declared and declared.namespace:
        naming["namespace"] = declared.namespace
    if declared and declared.type == "tool_search":
        return ToolSearchItem(naming["call_id"])
    if declared and declared.type == "custom":
        return CustomCallItem(**naming)
    return FunctionCallItem(**naming)
