"""Defines a conversation in one form for all API formats.

Chat Completions, Responses and Messages requests are each read into these types, so the rest of the front end does not
need to know which API a request came through.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from pydantic_core import from_json

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True)
class ImageRef:
    """An image in a message, as a link or a `data:` URL. The image is not loaded yet."""

    url: str = field(repr=False)


@dataclass(frozen=True)
class FileRef:
    """A PDF or a text file that is attached to a message. The file is not decoded yet."""

    base64: str = field(repr=False)


@dataclass(frozen=True)
class LeftOut:
    """A part of a message that the model cannot be shown, such as audio.

    The prompt gets a note in its place. Clients send their history with every turn, so refusing the part would make
    every later turn fail too.
    """

    kind: str
    """The part's type, as the API format names it."""
    refusal: str | None = None
    """The message of the 400 to give if the part is in the user's newest message, which the user can still change."""


@dataclass(frozen=True)
class ToolChange:
    """A point in a conversation where tools are added or removed.

    The prompt describes the change at that point, so the prompt before the change stays cached.
    """

    added: tuple["Tool", ...] = ()
    removed: tuple[str, ...] = ()


Part = str | ImageRef | FileRef | LeftOut | ToolChange


@dataclass(frozen=True)
class ToolCall:
    """A call that the model made in an earlier turn."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass
class Message:
    """One message of a conversation. Only an assistant's message has reasoning and calls."""

    role: Role
    parts: list[Part] = field(default_factory=list)
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str = ""
    """The id of the call that a tool message answers."""


@dataclass(frozen=True)
class Tool:
    """A function that the model may call. `parameters` is the JSON Schema of its arguments."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    deferred: bool = False
    """If true, the model is not told of the tool until a `ToolChange` adds the tool."""

    def definition(self) -> dict[str, Any]:
        """Return the tool in OpenAI's form, which chat templates expect."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


@dataclass(frozen=True)
class ToolChoice:
    """Says whether the model may or must call tools, which tools, and whether more than one."""

    mode: Literal["auto", "none", "required"] = "auto"
    names: tuple[str, ...] = ()
    """When not empty, only these tools may be called."""
    parallel: bool = True


@dataclass(frozen=True)
class Conversation:
    """Everything in a request that the chat template turns into a prompt."""

    messages: list[Message]
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = ToolChoice()
    effort: str | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_defaults: dict[str, Any] | None = None
    """The template's default arguments under the request's model preset. None stands for the server's defaults."""

    @cached_property
    def listed_tools(self) -> tuple[Tool, ...]:
        """Return the tools that the template describes at the start of the prompt.

        A deferred tool is among them if `tool_choice` names the tool and no message adds it.
        """
        chosen = set(self.tool_choice.names) - {tool.name for change in self._changes for tool in change.added}
        return tuple(tool for tool in self.tools if not tool.deferred or tool.name in chosen)

    @cached_property
    def available_tools(self) -> tuple[Tool, ...]:
        """Return the tools that the model knows of at the end of the conversation."""
        tools = {tool.name: tool for tool in self.listed_tools}
        for change in self._changes:
            for name in change.removed:
                tools.pop(name, None)
            tools |= {tool.name: tool for tool in change.added}
        return tuple(tools.values())

    @property
    def question(self) -> Message | None:
        """Return the message that the user has just sent, if the conversation ends with one.

        Only this message may be refused. The other messages are history, which a client cannot correct.
        """
        return self.messages[-1] if self.messages and self.messages[-1].role == "user" else None

    @property
    def _changes(self) -> list[ToolChange]:
        return [part for message in self.messages for part in message.parts if isinstance(part, ToolChange)]


def text_of(value: Any) -> str:
    """Return `value` if it is a string, and otherwise an empty string. A malformed history is not refused."""
    return value if isinstance(value, str) else ""


def on_own_lines(parts: Iterable[Part]) -> list[Part]:
    """Put a line break between neighbouring parts, except beside an image. Empty parts are dropped."""
    lines: list[Part] = []
    for part in filter(None, parts):
        if lines and not isinstance(lines[-1], ImageRef) and not isinstance(part, ImageRef):
            lines.append("\n")
        lines.append(part)
    return lines


def read_arguments(arguments: Any) -> dict[str, Any]:
    """Return a call's arguments as an object. Clients send an object, JSON text, JSON that is cut short, or nothing."""
    if isinstance(arguments, str):
        if not arguments.strip():
            return {}
        try:
            arguments = from_json(arguments, allow_inf_nan=False, allow_partial="trailing-strings")
        except ValueError:
            return {"arguments": arguments}
    if arguments is None:
        return {}
    return arguments if isinstance(arguments, dict) else {"arguments": arguments}
