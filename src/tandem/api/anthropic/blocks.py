"""Reads the content blocks of Anthropic's Messages into messages. A block that is not understood becomes a note."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from msgspec import Struct

from tandem.api.bodies import convert
from tandem.api.fields import ToolName
from tandem.chat.conversation import (
    FileRef,
    ImageRef,
    LeftOut,
    Message,
    Part,
    Role,
    Tool,
    ToolCall,
    ToolChange,
    on_own_lines,
    read_arguments,
    text_of,
)
from tandem.errors import RequestError

Blocks = str | list[dict[str, Any]] | None

# Claude Code starts its system prompt with this line. It changes with every request, so we drop it to keep cache hits.
_BILLING_HEADER = "x-anthropic-billing-header:"


class MessagesTool(Struct):
    """One entry of `tools`."""

    name: ToolName | None = None
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


def _tool(given: MessagesTool, may_defer: bool) -> Tool | None:
    """Convert a tool definition. Returns None for Anthropic's built-in tools, which come without a schema."""
    if given.type not in (None, "custom") and not given.input_schema:
        return None
    if given.name is None:
        raise RequestError("A tool needs a `name`.", param="tools")
    deferred = may_defer and bool(given.defer_loading)
    return Tool(given.name, given.description, given.input_schema, bool(given.strict), deferred)


class BlockReader:
    """Reads the content blocks of one request. It remembers the tools, because blocks can refer to them by name."""

    def __init__(self, tools: list[MessagesTool]) -> None:
        # Without the search that Anthropic's servers would run, nothing could load a deferred tool.
        may_defer = not any((tool.type or "").startswith("tool_search") for tool in tools)
        self.declared = tuple(filter(None, (_tool(tool, may_defer) for tool in tools)))
        self._known = {tool.name: tool for tool in self.declared}

    def messages(self, role: Role, content: Blocks) -> list[Message]:
        """Read one turn into messages. Each tool result becomes a message of its own.

        In a user's turn, the results come before the rest. In an assistant's turn, a result splits the turn in two.
        """
        done: list[Message] = []
        message = Message(role)
        blocks = content if isinstance(content, list) else [{"type": "text", "text": content}]
        for block in blocks:
            kind = text_of(block.get("type"))
            if kind.endswith("tool_result"):
                if role == "assistant" and not _is_empty(message):
                    done.append(message)
                    message = Message(role)
                done.append(
                    Message("tool", self.parts(block.get("content")), call_id=text_of(block.get("tool_use_id")))
                )
            elif kind.endswith("tool_use"):
                arguments = read_arguments(block.get("input"))
                message.calls.append(ToolCall(text_of(block.get("id")), text_of(block.get("name")), arguments))
            elif kind == "thinking":
                message.reasoning = "\n".join(filter(None, [message.reasoning, text_of(block.get("thinking"))]))
            else:
                message.parts += self._parts(block)
        # An empty user or assistant turn is kept, unless the turn already gave other messages.
        if not _is_empty(message) or (not done and role != "system"):
            done.append(message)
        for each in done:
            if each.role != "tool":
                each.parts = _arranged(each.parts)
        return done

    def parts(self, content: Any) -> list[Part]:
        """Read content that holds no tool calls, such as the system prompt or a tool's result."""
        return _arranged(list(self._parts(content)))

    def _parts(self, block: Any) -> Iterator[Part]:
        match block:
            case None | {"type": "redacted_thinking"}:
                pass
            case str(text):
                yield text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text
            case list(blocks) | {"tool_references": list(blocks)}:
                for inner in blocks:
                    yield from self._parts(inner)
            case {"type": "text" | "advisor_result"}:
                yield from self._parts(block.get("text"))
            case {"type": "image", "source": {"url": str(url)}}:
                yield ImageRef(url)
            case {"type": "image", "source": {"data": str(data)} as source}:
                yield ImageRef(f"data:{source.get('media_type') or 'image/png'};base64,{data}")
            case {"type": "document", "source": dict(source)}:
                yield from (text_of(block.get("title")), text_of(block.get("context")))
                yield from self._document(source)
            case {"type": "search_result" | "web_search_result" | "web_fetch_result" | "compaction"}:
                yield from (text_of(block.get(key)) for key in ("title", "source", "url"))
                yield from self._parts([block.get("content"), block.get("tool_changes")])
            case {"stdout": str(out), "stderr": str(errors)}:
                yield from (out, errors)
            case {"error_code": str(code)}:
                yield f"Error: {code}"
            case {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": dict(definition)}}:
                if tool := _tool(convert(definition, MessagesTool, "tool_addition"), may_defer=False):
                    self._known[tool.name] = tool
                yield ToolChange((tool,)) if tool else LeftOut("tool_addition")
            case {"type": "tool_reference", "tool_name": str(name)} | {
                "type": "tool_addition",
                "tool": {"name": str(name)},
            }:
                yield ToolChange((self._known[name],)) if name in self._known else name
            case {"type": "tool_removal", "tool": {"name": str(name)}}:
                yield ToolChange(removed=(name,))
            case _:
                yield LeftOut(text_of(block.get("type")) if isinstance(block, dict) else "")

    def _document(self, source: dict[str, Any]) -> Iterator[Part]:
        match source:
            case {"type": "base64", "data": str(data)}:
                yield FileRef(data)
            case {"type": "text", "data": content} | {"type": "content", "content": content}:
                yield from self._parts(content)
            case _:
                yield LeftOut("document")


def _is_empty(message: Message) -> bool:
    return not (any(message.parts) or message.calls or message.reasoning)


def _arranged(parts: list[Part]) -> list[Part]:
    """Merge consecutive tool additions, so that the model gets one list, and put each text on its own line."""
    merged: list[Part] = []
    for adds_tools, run in groupby(parts, key=lambda part: isinstance(part, ToolChange) and not part.removed):
        if adds_tools:
            merged.append(
                ToolChange(tuple(tool for part in run if isinstance(part, ToolChange) for tool in part.added))
            )
        else:
            merged += run
    return on_own_lines(merged)
