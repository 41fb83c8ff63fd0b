"""Reads the body of OpenAI's chat completions."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tandem.api.fields import MAX_CHOICES, MAX_TOOLS, LogprobCount, Positive, ToolName, output_format
from tandem.api.openai.common import OpenAIFields, refuse_unsupported
from tandem.api.openai.content import Content, read_content, thinking_in
from tandem.api.request import GenerateRequest
from tandem.chat.conversation import Conversation, Message, Role, Tool, ToolCall, ToolChoice, read_arguments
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
    name: str | None = None
    arguments: Any = None


class ChatToolCall(Struct):
    function: CalledFunction
    id: str | None = None


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ChatToolCall] | None = None
    tool_call_id: str | None = None


class ChatFunction(Struct):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ChatTool(Struct):
    function: ChatFunction
    type: Literal["function"] = "function"


class AllowedTools(Struct):
    tools: list[ChatTool]
    mode: Literal["auto", "required"] = "auto"


class ChatToolChoice(Struct):
    function: ChatFunction | None = None
    allowed_tools: AllowedTools | None = None


class ReasoningOptions(Struct):
    effort: str | None = None


class ChatFields(OpenAIFields, kw_only=True):
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    logprobs: bool | None = None
    top_logprobs: LogprobCount | None = None
    tools: Annotated[list[ChatTool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | ChatToolChoice | None = None
    parallel_tool_calls: bool | None = None
    functions: list[Any] | None = None
    reasoning_effort: str | None = None
    reasoning: ReasoningOptions | None = None
    output_config: ReasoningOptions | None = None
    enable_thinking: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


class ChatRequest(ChatFields, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]


class ChatBatchRequest(ChatFields, kw_only=True):
    messages: Annotated[list[list[ChatMessage]], Meta(min_length=1, max_length=MAX_CHOICES)]


def read_chat(body: ChatRequest) -> GenerateRequest:
    return _ask(body, [body.messages])


def read_batch(body: ChatBatchRequest) -> GenerateRequest:
    return _ask(body, body.messages)


def _ask(body: ChatFields, histories: list[list[ChatMessage]]) -> GenerateRequest:
    refuse_unsupported(body)
    if body.functions:
        raise RequestError("`functions` is not supported. Send them as `tools`.", param="functions")
    if body.top_logprobs and not body.logprobs:
        raise RequestError("`top_logprobs` needs `logprobs: true`.", param="top_logprobs")
    return GenerateRequest(
        body,
        [read_conversation(body, messages) for messages in histories],
        max_tokens=body.max_completion_tokens or body.max_tokens,
        n=body.n or 1,
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        prompt_logprobs=body.prompt_logprobs,
        output=output_format(body, body.response_format, "response_format"),
    )


def read_conversation(body: ChatFields, messages: list[ChatMessage]) -> Conversation:
    efforts = [body.reasoning_effort, *(options.effort for options in (body.reasoning, body.output_config) if options)]
    functions = [tool.function for tool in body.tools or []]
    return Conversation(
        [_message(message, f"messages[{index}].content") for index, message in enumerate(messages)],
        tuple(Tool(each.name, each.description, each.parameters, bool(each.strict)) for each in functions),
        _tool_choice(body),
        next((effort for effort in efforts if effort is not None), None),
        {"enable_thinking": body.enable_thinking},
        body.add_generation_prompt is not False,
        bool(body.continue_final_message),
    )


def _message(message: ChatMessage, param: str) -> Message:
    return Message(
        ROLES[message.role],
        read_content(message.content, param),
        message.reasoning_content or message.reasoning or thinking_in(message.content),
        [
            ToolCall(call.id or "", call.function.name or "", read_arguments(call.function.arguments))
            for call in message.tool_calls or []
        ],
        message.tool_call_id or "",
    )


def _tool_choice(body: ChatFields) -> ToolChoice:
    given, parallel = body.tool_choice or "auto", body.parallel_tool_calls is not False
    if isinstance(given, str):
        return ToolChoice(given, (), parallel)
    if given.function:
        return ToolChoice("required", (given.function.name,), parallel=False)
    if given.allowed_tools:
        names = tuple(tool.function.name for tool in given.allowed_tools.tools)
        return ToolChoice(given.allowed_tools.mode if names else "none", names, parallel)
    raise RequestError("`tool_choice` needs a `function` with its `name`.", param="tool_choice")
