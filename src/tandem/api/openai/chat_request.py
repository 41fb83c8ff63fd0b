"""Reads the body of OpenAI's chat completions."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tandem.api.fields import (
    MAX_CHOICES,
    MAX_TOOLS,
    CountOrOff,
    LogprobCount,
    ReasoningOptions,
    ToolName,
    first_given,
    output_format,
)
from tandem.api.openai.common import OpenAIFields, refuse_unsupported
from tandem.api.openai.content import Content, custom_tool, read_content, thinking_in
from tandem.api.request import GenerateRequest
from tandem.chat.conversation import Conversation, LeftOut, Message, Role, Tool, ToolCall, ToolChoice, read_arguments
from tandem.errors import RequestError

ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}


class CalledFunction(Struct):
    """The name and arguments of a call in the history."""

    name: str | None = None
    arguments: Any = None
    input: Any = None
    """Only a custom tool has this field."""


class ChatToolCall(Struct):
    """A tool call in an assistant message of the history."""

    type: str | None = None
    function: CalledFunction | None = None
    custom: CalledFunction | None = None
    id: str | None = None


class ChatMessage(Struct):
    """One entry of `messages`."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ChatToolCall] | None = None
    function_call: CalledFunction | None = None
    tool_call_id: str | None = None


class ChatFunction(Struct):
    """The definition of a function or of a custom tool."""

    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: dict[str, Any] | None = None
    """Only a custom tool has this field."""


class ChatTool(Struct):
    """One entry of `tools`."""

    function: ChatFunction | None = None
    custom: ChatFunction | None = None
    type: str = "function"


class AllowedTools(Struct):
    """A `tool_choice` that limits the model to some of the tools."""

    tools: list[ChatTool]
    mode: Literal["auto", "required"] = "auto"


class ChatToolChoice(ChatTool):
    """A `tool_choice` in object form. It names one tool, or lists the allowed tools."""

    allowed_tools: AllowedTools | None = None


class ChatFields(OpenAIFields, kw_only=True):
    """All fields of a chat request except `messages`, whose type differs between routes."""

    max_tokens: CountOrOff | None = None
    max_completion_tokens: CountOrOff | None = None
    logprobs: bool | None = None
    top_logprobs: LogprobCount | None = None
    tools: Annotated[list[ChatTool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | ChatToolChoice | None = None
    parallel_tool_calls: bool | None = None
    functions: list[Any] | None = None
    audio: Any = None
    web_search_options: Any = None
    documents: list[dict[str, Any]] | None = None
    output_config: ReasoningOptions | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


class ChatRequest(ChatFields, kw_only=True):
    """The body of /chat/completions."""

    messages: Annotated[list[ChatMessage], Meta(min_length=1)]


class ChatBatchRequest(ChatFields, kw_only=True):
    """The body of /chat/completions/batch, which holds several conversations."""

    messages: Annotated[list[list[ChatMessage]], Meta(min_length=1, max_length=MAX_CHOICES)]


def read_chat(body: ChatRequest) -> GenerateRequest:
    return _generate_request(body, [body.messages])


def read_batch(body: ChatBatchRequest) -> GenerateRequest:
    return _generate_request(body, body.messages)


def _generate_request(body: ChatFields, histories: list[list[ChatMessage]]) -> GenerateRequest:
    refuse_unsupported(body)
    if body.functions:
        raise RequestError("`functions` is not supported. Send them as `tools`.", param="functions")
    for name in ("audio", "web_search_options"):
        if getattr(body, name) is not None:
            raise RequestError(f"`{name}` is not supported. Leave it out.", param=name)
    max_tokens = body.token_limit(body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens)
    if max_tokens == 0:
        raise RequestError("`max_tokens` must be at least 1, or -1 for no limit.", param="max_tokens")
    if body.top_logprobs and not body.logprobs:
        raise RequestError("`top_logprobs` needs `logprobs: true`.", param="top_logprobs")
    return GenerateRequest(
        body,
        [read_conversation(body, messages) for messages in histories],
        max_tokens=max_tokens,
        max_tokens_is_ceiling=True,
        n=body.n or 1,
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        prompt_logprobs=body.prompt_logprobs,
        output=output_format(body, body.response_format, "response_format"),
        add_special_tokens=bool(body.add_special_tokens),
        echoed=[messages[-1:] for messages in histories] if body.echo else None,
        returns_prompt_ids=bool(body.return_token_ids),
    )


def read_conversation(body: ChatFields, messages: list[ChatMessage]) -> Conversation:
    return Conversation(
        messages=[_message(message) for message in messages],
        tools=_tools(body.tools or []),
        tool_choice=_tool_choice(body),
        effort=first_given(body.reasoning_effort, body.output_config.effort if body.output_config else None),
        template_kwargs={"documents": body.documents},
        add_generation_prompt=body.add_generation_prompt is not False,
        continue_final_message=bool(body.continue_final_message),
    )


def _tools(given: list[ChatTool]) -> tuple[Tool, ...]:
    tools = []
    for tool in given:
        if function := tool.function:
            tools.append(Tool(function.name, function.description, function.parameters, bool(function.strict)))
        elif custom := tool.custom:
            tools.append(custom_tool(custom.name, custom.description, (custom.format or {}).get("grammar")))
        elif tool.type in ("function", "custom"):
            raise RequestError(f"A tool of type {tool.type} needs a `{tool.type}` with its `name`.", param="tools")
    return tuple(tools)


def _message(given: ChatMessage) -> Message:
    reasoning = given.reasoning_content or given.reasoning or thinking_in(given.content)
    parts = read_content(given.content or given.refusal, may_refuse=True)
    message = Message(ROLES[given.role], parts, reasoning, call_id=given.tool_call_id or "")
    calls = given.tool_calls or []
    if not calls and given.function_call:
        calls = [ChatToolCall(function=given.function_call)]
    for call in calls:
        if called := call.function or call.custom:
            arguments = read_arguments(called.arguments) if call.function else {"input": called.input or ""}
            message.calls.append(ToolCall(call.id or "", called.name or "", arguments))
        else:
            parts.append(LeftOut(call.type or "tool_call"))
    return message


def _tool_choice(body: ChatFields) -> ToolChoice:
    given, parallel = body.tool_choice or "auto", body.parallel_tool_calls is not False
    if isinstance(given, str):
        return ToolChoice(given, (), parallel)
    if named := given.function or given.custom:
        return ToolChoice("required", (named.name,), parallel=False)
    if given.allowed_tools:
        names = tuple(tool.name for tool in _tools(given.allowed_tools.tools))
        return ToolChoice(given.allowed_tools.mode if names else "none", names, parallel)
    raise RequestError("`tool_choice` needs a `function` with its `name`.", param="tool_choice")
