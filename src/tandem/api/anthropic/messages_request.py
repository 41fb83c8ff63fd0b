"""Reads the body of Anthropic's Messages API."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from tandem.api.anthropic.blocks import BlockReader, Blocks, MessagesTool
from tandem.api.fields import (
    MAX_TOOLS,
    GenerationFields,
    Positive,
    ResponseFormat,
    StopList,
    output_format,
)
from tandem.api.request import GenerateRequest
from tandem.chat.conversation import Conversation, Message, ToolChoice
from tandem.errors import RequestError


class OutputConfig(Struct):
    """The `output_config` field: the reasoning effort and the output format."""

    effort: str | None = None
    format: ResponseFormat | None = None


class Turn(Struct):
    """One entry of `messages`."""

    role: Literal["user", "assistant", "system"]
    content: Blocks = None
    output_config: OutputConfig | None = None


class MessagesToolChoice(Struct):
    """The `tool_choice` field."""

    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class MessagesRequest(GenerationFields, kw_only=True):
    """The body of /messages and of /messages/count_tokens."""

    messages: Annotated[list[Turn], Meta(min_length=1)]
    system: Blocks = None
    max_tokens: Positive | None = None
    stop_sequences: StopList | None = None
    tools: Annotated[list[MessagesTool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: MessagesToolChoice | None = None
    output_config: OutputConfig | None = None
    output_format: ResponseFormat | None = None
    compaction: Any = None
    mcp_servers: Any = None
    thread: dict[str, Any] | None = None
    resumption: dict[str, Any] | None = None


def _refuse_unsupported(body: MessagesRequest) -> None:
    for name, given in [
        ("compaction", body.compaction),
        ("mcp_servers", body.mcp_servers),
        ("thread", (body.thread or {}).get("previous_message_id")),
        ("resumption", (body.resumption or {}).get("token")),
    ]:
        if given:
            raise RequestError(f"`{name}` is not supported. Send the whole conversation, and its tools.", param=name)


def read_messages(body: MessagesRequest, served_names: tuple[str, ...]) -> GenerateRequest:
    """Read a body. If its last turn is an assistant's text, the model continues that text."""
    _refuse_unsupported(body)
    config = body.output_config or OutputConfig()
    model = body.model
    if model and model.startswith("claude") and model not in served_names:
        model = None  # Claude Code asks for Claude's small model by name, for titles and summaries.
    fields = replace(body, model=model, stop=body.stop_sequences or body.stop)
    reader = BlockReader(body.tools or [])
    messages = [Message("system", system)] if (system := reader.parts(body.system)) else []
    effort = config.effort
    for turn in body.messages:
        messages += reader.messages(turn.role, turn.content)
        if turn.output_config and turn.output_config.effort:
            effort = turn.output_config.effort
    last = messages[-1] if messages else Message("user")
    if last.role == "assistant" and not (last.parts or last.calls or last.reasoning):
        messages.pop()
    is_text = bool(last.parts) and not last.calls and all(isinstance(part, str) for part in last.parts)
    conversation = Conversation(
        messages,
        reader.declared,
        _tool_choice(body.tool_choice),
        effort,
        {"enable_thinking": False} if effort == "none" else {},
        continue_final_message=last.role == "assistant" and is_text,
    )
    output = output_format(body, config.format or body.output_format, "output_config.format")
    return GenerateRequest(fields, [conversation], body.max_tokens, max_tokens_is_ceiling=True, output=output)


def _tool_choice(given: MessagesToolChoice | None) -> ToolChoice:
    if given is None:
        return ToolChoice()
    if given.type == "tool":
        return ToolChoice("required", (given.name or "",), parallel=False)
    return ToolChoice("required" if given.type == "any" else given.type, (), not given.disable_parallel_tool_use)
