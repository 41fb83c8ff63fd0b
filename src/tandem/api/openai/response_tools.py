"""Collects the tools of a Responses request, from `tools` and from its input items.

A chat template knows only a flat list of functions. So a tool in a namespace is renamed to `namespace__name` for the
model, and the reply gives the client's own name back.
"""

from dataclasses import dataclass, replace
from typing import Annotated, Any

from msgspec import Meta, Struct

from tandem.api.bodies import convert
from tandem.api.fields import MAX_TOOLS, ToolName
from tandem.api.openai.content import custom_tool
from tandem.chat.conversation import Tool, text_of
from tandem.errors import RequestError

TOOL_SEARCH = "tool_search"


class ResponsesTool(Struct):
    """One tool definition, or a namespace of tools."""

    type: str
    name: ToolName | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: dict[str, Any] | None = None
    defer_loading: bool | None = None
    tools: Annotated[list[dict[str, Any]], Meta(max_length=MAX_TOOLS)] | None = None
    """The tools in a namespace."""


@dataclass(frozen=True)
class Declared:
    """A tool as the model sees it, and as the client declared it."""

    tool: Tool
    name: str
    namespace: str | None
    type: str


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class DeclaredTools:
    """All tools that one request has declared so far."""

    def __init__(self) -> None:
        self.by_name: dict[str, Declared] = {}
        """Every declared tool, keyed by the name that the model sees."""

    def declare(self, given: list[dict[str, Any]], param: str) -> list[Tool]:
        """Record tool definitions, and return them as the model sees them.

        Tools that only OpenAI's servers can run are left out. If the tool search is among those, nothing could load a
        deferred tool, so no tool is deferred.
        """
        found = {
            declared.tool.name: declared
            for index, tool in enumerate(given)
            for declared in _read(tool, None, f"{param}[{index}]")
        }
        self.by_name |= found
        if len(self.by_name) > MAX_TOOLS:
            raise RequestError(f"The request has more than {MAX_TOOLS} tools.", param="tools")
        hosted_search = any(tool.get("type") == TOOL_SEARCH for tool in given) and TOOL_SEARCH not in found
        return [replace(each.tool, deferred=False) if hosted_search else each.tool for each in found.values()]

    def names_of(self, reference: Any) -> list[str]:
        """Return the model's names for the tool, or the namespace of tools, that `reference` refers to."""
        match reference:
            case {"type": "namespace", "name": str(namespace)}:
                return [name for name, declared in self.by_name.items() if declared.namespace == namespace]
            case {"type": "function" | "custom", "name": str(name)}:
                return [flat_name(text_of(reference.get("namespace")), name)]
            case {"type": "tool_search"} if TOOL_SEARCH in self.by_name:
                return [TOOL_SEARCH]
        return []


def _read(given: dict[str, Any], namespace: str | None, param: str) -> list[Declared]:
    searches = given.get("type") == TOOL_SEARCH and given.get("execution") == "client"
    if not searches and given.get("type") not in ("function", "custom", "namespace", None):
        return []
    tool = convert(given, ResponsesTool, param)
    own_name = TOOL_SEARCH if searches else tool.name
    if own_name is None:
        raise RequestError(f"A tool of type {tool.type} needs a `name` beside its `type`.", param="tools")
    name = flat_name(namespace, own_name)
    if tool.type == "namespace":
        return [declared for inner in tool.tools or [] for declared in _read(inner, name, f"{param}.tools[]")]
    for_model = Tool(name, tool.description, tool.parameters, bool(tool.strict))
    if tool.type == "custom":
        for_model = custom_tool(name, tool.description, tool.format)
    return [Declared(replace(for_model, deferred=bool(tool.defer_loading)), own_name, namespace, tool.type)]
