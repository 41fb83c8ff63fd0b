"""Reads the body of OpenAI's Responses API."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from tandem.api.fields import MAX_TOOLS, GenerationFields, LogprobCount, Positive, ResponseFormat, output_format
from tandem.api.openai.input_items import ItemReader
from tandem.api.openai.response_store import ResponseStore
from tandem.api.openai.response_tools import DeclaredTools, flat_name
from tandem.api.request import GenerateRequest
from tandem.chat.conversation import Conversation, Message, ToolChoice, text_of
from tandem.chat.memory_budget import Charge
from tandem.errors import RequestError


class ResponsesToolChoice(Struct, omit_defaults=True):
    """A `tool_choice` in object form. It names one tool, or lists the allowed tools."""

    type: str
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list[dict[str, Any]] | None = None


class TextOptions(Struct):
    """The `text` field, which holds the output format."""

    format: ResponseFormat | None = None


class ResponsesRequest(GenerationFields, kw_only=True):
    """The body of /responses."""

    input: str | list[dict[str, Any]] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: Positive | None = None
    tools: Annotated[list[dict[str, Any]], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["auto", "none", "required"] | ResponsesToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    include: list[str] | None = None
    top_logprobs: LogprobCount | None = None
    store: bool | None = None
    background: bool | None = None
    conversation: Any = None
    prompt: Any = None
    # A reply repeats these fields. They have no other effect.
    metadata: dict[str, Any] | None = None
    max_tool_calls: int | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    user: str | None = None


def read_responses(
    store: ResponseStore, tools: DeclaredTools, body: ResponsesRequest, charge: Charge
) -> GenerateRequest:
    """Read a body, with the stored history that it refers to.

    This also replaces `body.input` with the whole conversation, which will be stored. And it records every tool in
    `tools`, which the writer needs.
    """
    for name in ("background", "conversation", "prompt"):
        if getattr(body, name):
            message = f"`{name}` is not supported. Use `stream`, `instructions` and `previous_response_id`."
            raise RequestError(message, param=name)
    earlier = store.history(body.previous_response_id, charge) if body.previous_response_id else []
    given = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input or []
    body.input = earlier + [store.item(item["id"], charge) if _is_reference(item) else item for item in given]
    reader = ItemReader(tools, tools.declare(body.tools or [], "tools"))
    if body.instructions:
        reader.messages.append(Message("system", [body.instructions]))
    for index, item in enumerate(body.input):
        reader.add(item, f"input[{index}]")
    conversation = Conversation(reader.messages, tuple(reader.tools), _tool_choice(body, tools), reader.effort)
    scored = body.top_logprobs or "message.output_text.logprobs" in (body.include or [])
    return GenerateRequest(
        body,
        [conversation],
        body.max_output_tokens,
        max_tokens_is_ceiling=True,
        logprobs=(body.top_logprobs or 0) if scored else None,
        output=output_format(body, reader.format or (body.text.format if body.text else None), "text.format"),
        echoed=replace(body, input=None),
        repeats_output=True,
    )


def _is_reference(item: dict[str, Any]) -> bool:
    return bool(text_of(item.get("id"))) and item.get("type") in ("item_reference", None) and not item.get("role")


def _tool_choice(body: ResponsesRequest, tools: DeclaredTools) -> ToolChoice:
    given, parallel = body.tool_choice or "auto", body.parallel_tool_calls is not False
    if isinstance(given, str):
        return ToolChoice(given, (), parallel)
    if given.type == "allowed_tools":
        names = tuple(name for reference in given.tools or [] for name in tools.names_of(reference))
        return ToolChoice((given.mode or "auto") if names else "none", names, parallel)
    return ToolChoice("required", (flat_name(given.namespace, given.name or given.type),), parallel=False)
