"""Reads the body of OpenAI's Responses API."""

import base64
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tandem.api.bodies import convert
from tandem.api.fields import (
    MAX_TOOLS,
    GenerationFields,
    LogprobCount,
    Positive,
    ResponseFormat,
    ToolName,
    output_format,
)
from tandem.api.openai.chat_request import ROLES, ReasoningOptions
from tandem.api.openai.content import Content, ContentPart, read_content
from tandem.api.openai.response_store import ResponseStore
from tandem.api.request import GenerateRequest
from tandem.chat.conversation import Conversation, Message, Tool, ToolCall, ToolChoice, read_arguments
from tandem.errors import RequestError

_PACKED_PREFIX = "tandem1:"
_CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class InputItem(Struct, omit_defaults=True):
    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: str | None = None
    output: Content = None
    summary: list[ContentPart] | None = None
    encrypted_content: str | None = None


class PlainTool(Struct, omit_defaults=True):
    type: str
    name: ToolName | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: dict[str, Any] | None = None


class ResponsesTool(PlainTool):
    tools: Annotated[list[PlainTool], Meta(max_length=MAX_TOOLS)] | None = None
    """Of a namespace."""


class ResponsesToolChoice(Struct, omit_defaults=True):
    type: str
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list[PlainTool] | None = None


class TextOptions(Struct):
    format: ResponseFormat | None = None


class ResponsesRequest(GenerationFields, kw_only=True):
    input: str | list[InputItem] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: Positive | None = None
    tools: Annotated[list[ResponsesTool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | ResponsesToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning: ReasoningOptions | None = None
    text: TextOptions | None = None
    include: list[str] | None = None
    top_logprobs: LogprobCount | None = None
    store: bool | None = None
    background: bool | None = None
    conversation: Any = None
    metadata: dict[str, Any] | None = None


@dataclass(frozen=True)
class Declared:
    """A tool as the model sees it, and as the client declared it."""

    tool: Tool
    name: str
    namespace: str | None
    custom: bool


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


def declared_tools(body: ResponsesRequest) -> dict[str, Declared]:
    """By the name that the model sees. Tools that OpenAI's servers run, such as web search, are left out."""
    declared = {}
    for outer in body.tools or []:
        namespace = outer.name if outer.type == "namespace" else None
        for tool in (outer.tools or []) if namespace else [outer]:
            if tool.type not in ("function", "custom"):
                continue
            if tool.name is None:
                raise RequestError(f"A tool of type {tool.type} needs a `name` beside its `type`.", param="tools")
            name = _flat_name(namespace, tool.name)
            seen = Tool(name, tool.description, tool.parameters, bool(tool.strict))
            if tool.type == "custom":
                grammar = (tool.format or {}).get("definition")
                rule = f"\n\nThe input must follow this grammar:\n{grammar}" if grammar else ""
                seen = Tool(name, (tool.description or "") + rule, _CUSTOM_PARAMETERS)
            declared[name] = Declared(seen, tool.name, namespace, tool.type == "custom")
    if len(declared) > MAX_TOOLS:
        raise RequestError(f"The request has more than {MAX_TOOLS} tools.", param="tools")
    return declared


def _flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def read_responses(store: ResponseStore, body: ResponsesRequest) -> GenerateRequest:
    """Leaves the whole conversation in `body.input`, for the store."""
    if body.background or body.conversation:
        param = "background" if body.background else "conversation"
        raise RequestError(f"`{param}` is not supported. Use `stream` and `previous_response_id`.", param=param)
    earlier = store.history(body.previous_response_id) if body.previous_response_id else []
    given = [InputItem(role="user", content=body.input)] if isinstance(body.input, str) else body.input or []
    body.input = convert(earlier, list[InputItem]) + [
        convert(store.item(item.id), InputItem)
        if item.id and item.type in ("item_reference", None) and not item.role
        else item
        for item in given
    ]
    messages = [Message("system", [body.instructions])] if body.instructions else []
    for index, item in enumerate(body.input):
        _add_item(messages, item, f"input[{index}]")
    conversation = Conversation(
        messages,
        tuple(declared.tool for declared in declared_tools(body).values()),
        _tool_choice(body),
        body.reasoning.effort if body.reasoning else None,
    )
    scored = body.top_logprobs or "message.output_text.logprobs" in (body.include or [])
    return GenerateRequest(
        body,
        [conversation],
        body.max_output_tokens,
        max_tokens_is_ceiling=True,
        logprobs=(body.top_logprobs or 0) if scored else None,
        output=output_format(body, body.text.format if body.text else None, "text.format"),
    )


def _add_item(messages: list[Message], item: InputItem, param: str) -> None:
    """The items of one reply, reasoning first, join into one assistant message."""
    kind = item.type or "message"
    if kind in ("function_call_output", "custom_tool_call_output"):
        messages.append(Message("tool", read_content(item.output, param), call_id=item.call_id or ""))
    elif kind == "message" and item.role is None:
        raise RequestError(f"{param} needs a `role` or a `type`.", param=param)
    elif kind == "message" and item.role and item.role != "assistant":
        messages.append(Message(ROLES[item.role], read_content(item.content, param)))
    elif kind in ("message", "reasoning", "function_call", "custom_tool_call"):
        last = messages[-1] if messages else None
        if last is None or last.role != "assistant" or (kind == "reasoning" and (last.parts or last.calls)):
            messages.append(last := Message("assistant"))
        if kind == "message":
            last.parts += ["\n"] * bool(last.parts) + read_content(item.content, param)
        elif kind == "reasoning":
            last.reasoning += _reasoning_text(item)
        else:
            arguments = read_arguments(item.arguments) if kind == "function_call" else {"input": item.input or ""}
            last.calls.append(ToolCall(item.call_id or "", _flat_name(item.namespace, item.name or ""), arguments))
    elif not kind.endswith(("_call", "_output")):  # those are the traces of another server's own tools
        raise RequestError(f"Input items of type `{kind[:64]}` are not supported.", param=param)


def _reasoning_text(item: InputItem) -> str:
    def joined(parts: Any) -> str:
        return "".join(part if isinstance(part, str) else part.text or "" for part in parts or [])

    return joined(item.content) or _unpack_reasoning(item.encrypted_content or "") or joined(item.summary)


def _tool_choice(body: ResponsesRequest) -> ToolChoice:
    given, parallel = body.tool_choice or "auto", body.parallel_tool_calls is not False
    if isinstance(given, str):
        return ToolChoice(given, (), parallel)
    if given.type == "allowed_tools":
        names = tuple(tool.name for tool in given.tools or [] if tool.name)
        return ToolChoice((given.mode or "auto") if names else "none", names, parallel)
    return ToolChoice("required", (_flat_name(given.namespace, given.name or given.type),), parallel=False)
