"""A conversation, in the one form that every dialect is read into."""

from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic_core import from_json

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True)
class ImageRef:
    url: str = field(repr=False)


Part = str | ImageRef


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

    @property
    def offered_tools(self) -> tuple[Tool, ...]:
        return () if self.tool_choice.mode == "none" else self.tools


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
