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
    """For clients that only send back `encrypted_content`. It hides nothing: the reply holds the text too."""
    return _PACKED_PREFIX + base64.b64encode(text.encode()).decode()


def _unpack_reasoning(packed: str) -> str:
    if not packed.startswith("tandem"):
        return ""  # another server's
    try:
        if packed.startswith(_PACKED_PREFIX):
            return base64.b64decode(packed.removeprefix(_PACKED_PREFIX)).decode()
    except ValueError:
        pass
    raise RequestError("`encrypted_content` is damaged, or from a newer Tandem. Leave it out.", param="input")


class ItemReader:
    def __init__(self, declared: DeclaredTools, tools: list[Tool]) -> None:
        self.messages: list[Message] = []
        self.tools = tools
        """Those declared before the conversation starts."""
        self.effort: str | None = None
        self.format: ResponseFormat | None = None
        self._declared = declared
        self._started = False

    def add(self, item: dict[str, Any], param: str) -> None:
        kind = text_of(item.get("type")) or "message"
        call_id = text_of(item.get("call_id") or item.get("id"))
        name = flat_name(text_of(item.get("namespace")), text_of(item.get("name")))
        match item | {"type": kind}:
            case {"type": "message", "role": "assistant"}:
                reply = self._reply()
                reply.parts += ["\n"] * bool(reply.parts) + read_content(item.get("content"))
            case {"type": "message", "role": "system" | "developer" | "user" as role}:
                self._append(Message(ROLES[role], read_content(item.get("content"))))
            case {"type": "message"}:
                raise RequestError(f"{param} needs a `type`, or the `role` of a message.", param=param)
            case {"type": "agent_message"}:
                self._append(Message("user", _agent_message(item)))
            case {"type": "reasoning"}:
                self._reply(opens=True).reasoning += _reasoning_text(item)
            case {"type": "function_call" | "mcp_call"}:
                self._reply().calls.append(ToolCall(call_id, name, read_arguments(item.get("arguments"))))
                if kind == "mcp_call":
                    self._result(call_id, read_content(item.get("output") or item.get("error")))
            case {"type": "custom_tool_call"}:
                self._reply().calls.append(ToolCall(call_id, name, {"input": item.get("input") or ""}))
            case {"type": "tool_search_call"}:
                self._reply().calls.append(ToolCall(call_id, TOOL_SEARCH, read_arguments(item.get("arguments"))))
            case {"type": "tool_search_output", "tools": list(tools)}:
                loaded = self._declare(tools, param)
                self._result(call_id, [ToolChange(loaded) if loaded else "No tools were found."])
            case {"type": "additional_tools", "tools": list(tools)} if not self._started:
                self.tools += self._declare(tools, param)
            case {"type": "additional_tools", "tools": list(tools)}:
                self._tell(ToolChange(tuple(tool for tool in self._declare(tools, param) if not tool.deferred)))
            case {"type": "configuration_update"}:
                self._configure(item, param)
            case {"type": "current_time_reminder", "current_time": str(time)}:
                self._tell(f"The time is {time}.")
            case {"type": "shell_call" | "local_shell_call" | "apply_patch_call" | "computer_call" | "clock_call"}:
                arguments = read_arguments(item.get("action") or item.get("actions") or item.get("operation"))
                self._reply().calls.append(ToolCall(call_id, kind.removesuffix("_call"), arguments))
            case _ if kind.endswith("_call_output"):
                self._result(call_id, _output(item.get("output")))
            case _:
                self._tell(LeftOut(kind))

    def _append(self, message: Message) -> None:
        self._started = self._started or message.role != "system"
        self.messages.append(message)

    def _reply(self, opens: bool = False) -> Message:
        """The items of one reply, reasoning first, join into one assistant message."""
        last = self.messages[-1] if self.messages else None
        if last is None or last.role != "assistant" or (opens and (last.parts or last.calls)):
            self._append(Message("assistant"))
        return self.messages[-1]

    def _result(self, call_id: str, parts: list[Part]) -> None:
        self._append(Message("tool", parts, call_id=call_id))

    def _tell(self, part: Part) -> None:
        if part != ToolChange():
            self._append(Message("system", [part]))

    def _declare(self, tools: list[Any], param: str) -> tuple[Tool, ...]:
        return tuple(self._declared.declare([tool for tool in tools if isinstance(tool, dict)], f"{param}.tools"))

    def _configure(self, item: dict[str, Any], param: str) -> None:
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
                self._tell(ToolChange(added, tuple(name for name in before if name not in kept)))
            case {"tools": dict(update)}:
                removed = tuple(
                    name for each in _listed(update.get("remove")) for name in self._declared.names_of(each)
                )
                self._tell(ToolChange(self._entries(_listed(update.get("add")), param), removed))

    def _entries(self, entries: list[Any], param: str) -> tuple[Tool, ...]:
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
    """Codex labels what one agent wrote to another `encrypted_content`, though only OpenAI's servers encrypt it."""
    content = item.get("content")
    if isinstance(content, list):
        content = [(part.get("encrypted_content") or part) if isinstance(part, dict) else part for part in content]
    heading = f"From {text_of(item.get('author'))} to {text_of(item.get('recipient'))}:"
    return on_own_lines([heading, *read_content(content)])


def _output(output: Any) -> list[Part]:
    parts: list[Any] = []
    for part in output if isinstance(output, list) else [output or ""]:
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
