"""Reads the input items of the Responses API into messages. An item that is not understood becomes a note."""

import base64
from typing import Any

from tandem.api.bodies import convert
from tandem.api.fields import ResponseFormat
from tandem.api.openai.chat_request import ROLES
from tandem.api.openai.content import read_content
from tandem.api.openai.response_tools import TOOL_SEARCH, DeclaredTools, flat_name
from tandem.chat.conversation import (
    LeftOut,
    Message,
    Part,
    Tool,
    ToolCall,
    ToolChange,
    on_own_lines,
    read_arguments,
    text_of,
)
from tandem.errors import RequestError

_PACKED_PREFIX = "tandem1:"


def pack_reasoning(text: str) -> str:
    """Encode reasoning as `encrypted_content`, because some clients send back only that field.

    The text is not really encrypted. It needs no protection, since the reply also holds it as plain text.
    """
    return _PACKED_PREFIX + base64.b64encode(text.encode()).decode()


def _unpack_reasoning(packed: str) -> str:
    if not packed.startswith("tandem"):
        return ""  # Another server wrote this content, and we cannot read it.
    try:
        if packed.startswith(_PACKED_PREFIX):
            return base64.b64decode(packed.removeprefix(_PACKED_PREFIX)).decode()
    except ValueError:
        pass
    raise RequestError("`encrypted_content` is damaged, or from a newer Tandem. Leave it out.", param="input")


class ItemReader:
    """Builds a conversation from input items, one item at a time."""

    def __init__(self, declared: DeclaredTools, tools: list[Tool]) -> None:
        self.messages: list[Message] = []
        self.tools = tools
        """The tools that were declared before the first message. Later tools become a `ToolChange`."""
        self.effort: str | None = None
        self.format: ResponseFormat | None = None
        self._declared = declared
        self._started = False

    def add(self, item: dict[str, Any], param: str) -> None:
        """Add one item to the conversation. `param` is the item's path in the body, for error messages."""
        kind = text_of(item.get("type")) or "message"
        call_id = text_of(item.get("call_id") or item.get("id"))
        name = flat_name(text_of(item.get("namespace")), text_of(item.get("name")))
        match item | {"type": kind}:
            case {"type": "message", "role": "assistant"}:
                reply = self._reply()
                if reply.parts:
                    reply.parts.append("\n")
                reply.parts += read_content(item.get("content"))
            case {"type": "message", "role": "system" | "developer" | "user" as role}:
                self._append(Message(ROLES[role], read_content(item.get("content"))))
            case {"type": "message"}:
                raise RequestError(f"{param} needs a `type`, or the `role` of a message.", param=param)
            case {"type": "agent_message"}:
                self._append(Message("user", _agent_message(item)))
            case {"type": "reasoning"}:
                self._reply(is_reasoning=True).reasoning += _reasoning_text(item)
            case {"type": "function_call" | "mcp_call"}:
                self._reply().calls.append(ToolCall(call_id, name, read_arguments(item.get("arguments"))))
                if kind == "mcp_call":
                    self._add_result(call_id, read_content(item.get("output") or item.get("error")))
            case {"type": "custom_tool_call"}:
                self._reply().calls.append(ToolCall(call_id, name, {"input": item.get("input") or ""}))
            case {"type": "tool_search_call"}:
                self._reply().calls.append(ToolCall(call_id, TOOL_SEARCH, read_arguments(item.get("arguments"))))
            case {"type": "tool_search_output", "tools": list(tools)}:
                loaded = self._declare(tools, param)
                self._add_result(call_id, [ToolChange(loaded) if loaded else "No tools were found."])
            case {"type": "additional_tools", "tools": list(tools)} if not self._started:
                self.tools += self._declare(tools, param)
            case {"type": "additional_tools", "tools": list(tools)}:
                self._add_system_note(
                    ToolChange(tuple(tool for tool in self._declare(tools, param) if not tool.deferred))
                )
            case {"type": "configuration_update"}:
                self._configure(item, param)
            case {"type": "current_time_reminder", "current_time": str(time)}:
                self._add_system_note(f"The time is {time}.")
            case {"type": "shell_call" | "local_shell_call" | "apply_patch_call" | "computer_call" | "clock_call"}:
                arguments = read_arguments(item.get("action") or item.get("actions") or item.get("operation"))
                self._reply().calls.append(ToolCall(call_id, kind.removesuffix("_call"), arguments))
            case _ if kind.endswith("_call_output"):
                self._add_result(call_id, _output(item.get("output")))
            case _:
                self._add_system_note(LeftOut(kind))

    def _append(self, message: Message) -> None:
        self._started = self._started or message.role != "system"
        self.messages.append(message)

    def _reply(self, is_reasoning: bool = False) -> Message:
        """Return the assistant message that an item belongs to. Consecutive items of one reply share a message.

        Reasoning comes first in a reply. So with `is_reasoning`, a message that already has text or calls is not
        reused.
        """
        last = self.messages[-1] if self.messages else None
        if last is None or last.role != "assistant" or (is_reasoning and (last.parts or last.calls)):
            self._append(Message("assistant"))
        return self.messages[-1]

    def _add_result(self, call_id: str, parts: list[Part]) -> None:
        self._append(Message("tool", parts, call_id=call_id))

    def _add_system_note(self, part: Part) -> None:
        if part != ToolChange():
            self._append(Message("system", [part]))

    def _declare(self, tools: list[Any], param: str) -> tuple[Tool, ...]:
        return tuple(self._declared.declare([tool for tool in tools if isinstance(tool, dict)], f"{param}.tools"))

    def _configure(self, item: dict[str, Any], param: str) -> None:
        """Apply a `configuration_update`, which can change the effort, the output format and the tools."""
        match item:
            case {"reasoning": {"effort": str(effort)}}:
                self.effort = effort
        match item:
            case {"text": {"format": dict(given)}}:
                self.format = convert(given, ResponseFormat, f"{param}.text.format")
        match item:
            case {"tools": {"replace": list(entries)}}:
                before, added = list(self._declared.by_name), self._entries(entries, param)
                kept = {tool.name for tool in added}
                self._add_system_note(ToolChange(added, tuple(name for name in before if name not in kept)))
            case {"tools": dict(update)}:
                removed = tuple(
                    name for each in _listed(update.get("remove")) for name in self._declared.names_of(each)
                )
                self._add_system_note(ToolChange(self._entries(_listed(update.get("add")), param), removed))

    def _entries(self, entries: list[Any], param: str) -> tuple[Tool, ...]:
        """Return the tools that an update adds. Each entry is a definition, or a reference to a known tool."""
        tools: list[Tool] = []
        known = self._declared.by_name
        for entry in entries:
            match entry:
                case {"definition": definition}:
                    tools += (tool for tool in self._declare([definition], param) if not tool.deferred)
                case {"reference": reference}:
                    tools += (known[name].tool for name in self._declared.names_of(reference) if name in known)
        return tuple(tools)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _agent_message(item: dict[str, Any]) -> list[Part]:
    """Read a message from one Codex agent to another. Its `encrypted_content` is plain text, unless OpenAI wrote it."""
    content = item.get("content")
    if isinstance(content, list):
        content = [(part.get("encrypted_content") or part) if isinstance(part, dict) else part for part in content]
    heading = f"From {text_of(item.get('author'))} to {text_of(item.get('recipient'))}:"
    return on_own_lines([heading, *read_content(content)])


def _output(output: Any) -> list[Part]:
    parts: list[Any] = []
    given = output if isinstance(output, list) else [output or ""]
    for part in given:
        match part:
            case {"stdout": str(out), "stderr": str(errors)}:
                parts.append(out + errors)
            case _:
                parts.append(part)
    return on_own_lines(read_content(parts))


def _reasoning_text(item: dict[str, Any]) -> str:
    def joined(parts: Any) -> str:
        texts = [part.get("text") if isinstance(part, dict) else part for part in _listed(parts) or [parts]]
        return "".join(map(text_of, texts))

    return (
        joined(item.get("content"))
        or _unpack_reasoning(text_of(item.get("encrypted_content")))
        or joined(item.get("summary"))
    )
