"""A conversation, in the one form that every dialect is read into."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from pydantic_core import from_json

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True)
class ImageRef:
    url: str = field(repr=False)


@dataclass(frozen=True)
class FileRef:
    """A PDF or a text file."""

    base64: str = field(repr=False)


@dataclass(frozen=True)
class LeftOut:
    """Something that the model cannot be shown. It becomes a note, since a refusal would recur with every turn."""

    kind: str
    """Its type in the dialect."""
    refusal: str | None = None
    """The 400 for it in the user's newest message, where it can still be taken back."""


@dataclass(frozen=True)
class ToolChange:
    """Tools are described where they are loaded, so that the prompt before that point stays as it was."""

    added: tuple["Tool", ...] = ()
    removed: tuple[str, ...] = ()


Part = str | ImageRef | FileRef | LeftOut | ToolChange


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass
class Message:
    role: Role
    parts: list[Part] = field(default_factory=list)
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str = ""
    """Of the call that a tool message answers."""


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    deferred: bool = False
    """Unknown to the model until a `ToolChange` adds it."""

    def definition(self) -> dict[str, Any]:
        """In OpenAI's form, which templates expect."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["auto", "none", "required"] = "auto"
    names: tuple[str, ...] = ()
    """When not empty, only these tools may be called."""
    parallel: bool = True


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = ToolChoice()
    effort: str | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @cached_property
    def listed_tools(self) -> tuple[Tool, ...]:
        """Those that the template describes at the start. A deferred one is loaded by being chosen, too."""
        chosen = set(self.tool_choice.names) - {tool.name for change in self._changes for tool in change.added}
        return tuple(tool for tool in self.tools if not tool.deferred or tool.name in chosen)

    @cached_property
    def available_tools(self) -> tuple[Tool, ...]:
        """Those that the model knows of at the end."""
        tools = {tool.name: tool for tool in self.listed_tools}
        for change in self._changes:
            for name in change.removed:
                tools.pop(name, None)
            tools |= {tool.name: tool for tool in change.added}
        return tuple(tools.values())

    @property
    def question(self) -> Message | None:
        """What the user has just sent. All else is history, which a client cannot mend."""
        return self.messages[-1] if self.messages and self.messages[-1].role == "user" else None

    @property
    def _changes(self) -> list[ToolChange]:
        return [part for message in self.messages for part in message.parts if isinstance(part, ToolChange)]


def text_of(value: Any) -> str:
    """A field that should be a string, in a history that must not be refused."""
    return value if isinstance(value, str) else ""


def on_own_lines(parts: Iterable[Part]) -> list[Part]:
    lines: list[Part] = []
    for part in filter(None, parts):
        if lines and not isinstance(lines[-1], ImageRef) and not isinstance(part, ImageRef):
            lines.append("\n")
        lines.append(part)
    return lines


def read_arguments(arguments: Any) -> dict[str, Any]:
    """A call's arguments as an object, whether they came as one, as JSON text, cut short or not at all."""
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
