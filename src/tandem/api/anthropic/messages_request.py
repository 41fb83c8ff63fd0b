"""Reads the body of Anthropic's Messages API."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from tandem.api.fields import (
    MAX_TOOLS,
    Count,
    GenerationFields,
    Positive,
    ResponseFormat,
    StopList,
    ToolName,
    output_format,
)
from tandem.api.openai.content import unsupported_part
from tandem.api.request import GenerateRequest
from tandem.chat.conversation import Conversation, ImageRef, Message, Part, Tool, ToolCall, ToolChoice, read_arguments
from tandem.errors import RequestError

# Claude Code opens its system prompt with this line, which changes with every request and would defeat the cache.
_BILLING_HEADER = "x-anthropic-billing-header:"
_UNSHOWN_BLOCKS = ("tool_use", "tool_result", "thinking", "redacted_thinking", "server_tool_use")


class BlockSource(Struct):
    type: str
    media_type: str | None = None
    data: str | None = None
    url: str | None = None


class InnerBlock(Struct):
    type: str
    text: str | None = None
    source: BlockSource | str | None = None
    tool_name: str | None = None


class Block(InnerBlock):
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    content: str | list[InnerBlock] | InnerBlock | None = None


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block] | None = None


class MessagesTool(Struct):
    name: ToolName
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class MessagesToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingOptions(Struct):
    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: Count | None = None


class OutputConfig(Struct):
    effort: str | None = None
    format: ResponseFormat | None = None


class MessagesRequest(GenerationFields, kw_only=True):
    messages: Annotated[list[Turn], Meta(min_length=1)]
    system: str | list[InnerBlock] | None = None
    max_tokens: Positive | None = None
    stop_sequences: StopList | None = None
    tools: Annotated[list[MessagesTool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: MessagesToolChoice | None = None
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig | None = None
    output_format: ResponseFormat | None = None


def read_messages(body: MessagesRequest) -> GenerateRequest:
    config = body.output_config or OutputConfig()
    budget = body.thinking.budget_tokens if body.thinking else None
    fields = replace(
        body,
        # Claude Code asks for Claude's small model by name, for titles and summaries.
        model=None if (body.model or "").startswith("claude") else body.model,
        stop=body.stop_sequences or body.stop,
        thinking_token_budget=body.thinking_token_budget if budget is None else budget,
    )
    messages = [Message("system", system)] if (system := _parts(body.system, "system")) else []
    for index, turn in enumerate(body.messages):
        messages += _messages(turn, f"messages[{index}].content")
    last = messages[-1]
    if last.role == "assistant" and not (last.parts or last.calls or last.reasoning):
        messages.pop()
    # Tools that Anthropic's servers run, such as web search, have a type of their own and cannot be offered here.
    tools = [tool for tool in body.tools or [] if tool.type in (None, "custom") or tool.input_schema]
    conversation = Conversation(
        messages,
        tuple(Tool(tool.name, tool.description, tool.input_schema, bool(tool.strict)) for tool in tools),
        _tool_choice(body.tool_choice),
        config.effort,
        {"enable_thinking": body.thinking and body.thinking.type != "disabled" and config.effort != "none"},
        continue_final_message=last.role == "assistant" and bool(last.parts) and not last.calls,
    )
    output = output_format(body, config.format or body.output_format, "output_config.format")
    return GenerateRequest(fields, [conversation], body.max_tokens, max_tokens_is_ceiling=True, output=output)


def _messages(turn: Turn, param: str) -> list[Message]:
    blocks = turn.content if isinstance(turn.content, list) else []
    results = [
        Message("tool", _parts(block.content, param), call_id=block.tool_use_id or "")
        for block in blocks
        if block.type == "tool_result"
    ]
    message = Message(
        turn.role,
        _parts(turn.content, param),
        "\n".join(block.thinking for block in blocks if block.thinking),
        [ToolCall(use.id or "", use.name or "", read_arguments(use.input)) for use in blocks if use.type == "tool_use"],
    )
    return [*results, message] if message.parts or not results else results


def _parts(content: str | list[Block] | list[InnerBlock] | InnerBlock | None, param: str) -> list[Part]:
    if isinstance(content, str):
        content = InnerBlock("text", content)
    parts: list[Part] = []
    for block in [content] if isinstance(content, InnerBlock) else content or []:
        if part := _part(block, param):
            follows_text = parts and isinstance(parts[-1], str) and isinstance(part, str)
            parts += ["\n", part] if follows_text else [part]
    return parts


def _part(block: InnerBlock, param: str) -> Part | None:
    source = block.source if isinstance(block.source, BlockSource) else BlockSource("")
    if block.type == "text":
        text = block.text or ""
        return text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text
    if block.type == "image":
        if source.type not in ("base64", "url"):
            raise RequestError("An image needs a `source` of type base64 or url.", param=param)
        return ImageRef(source.url or f"data:{source.media_type or 'image/png'};base64,{source.data or ''}")
    if block.type == "document" and source.type == "text":
        return source.data
    if block.type == "tool_reference":
        return block.tool_name
    if block.type in _UNSHOWN_BLOCKS or block.type.endswith("_tool_result"):
        return None
    raise unsupported_part(block.type, param)


def _tool_choice(given: MessagesToolChoice | None) -> ToolChoice:
    if given is None:
        return ToolChoice()
    if given.type == "tool":
        return ToolChoice("required", (given.name or "",), parallel=False)
    return ToolChoice("required" if given.type == "any" else given.type, (), not given.disable_parallel_tool_use)
