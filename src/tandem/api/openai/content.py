"""Reads message content and custom tools, which have the same form in OpenAI's chat and Responses APIs."""

import json
from typing import Any

from tandem.chat.conversation import FileRef, ImageRef, LeftOut, Part, Tool, read_arguments, text_of

Content = str | list[dict[str, Any] | str] | None

_THINKING = ("thinking", "reasoning")
_CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def read_content(content: Any, may_refuse: bool = False) -> list[Part]:
    """Read a message's content into parts. Content that the model cannot be shown becomes a note.

    With `may_refuse`, audio and video cause a 400 instead, if they are in the user's newest message.
    """
    given = content if isinstance(content, list) else [content or ""]
    return [part for each in given for part in _parts(each, may_refuse)]


def _parts(part: Any, may_refuse: bool) -> list[Part]:
    if not isinstance(part, dict):
        return [part if isinstance(part, str) else json.dumps(part)]
    kind = text_of(part.get("type"))
    match part:
        case _ if kind in _THINKING:
            return []
        case {"image_url": str(url) | {"url": str(url)}}:
            return [ImageRef(url)]
        case {"text": str(text)} | {"refusal": str(text)}:
            return [text]
        case {"file": {"file_data": str(data)} as file} | ({"file_data": str(data)} as file):
            return _file(text_of(file.get("filename")), data)
        case _ if kind in ("text", "input_text", "output_text", "refusal"):
            return [""]
    refusal = None
    if "video" in kind:
        refusal = "Video input is not supported. Send single frames as images."
    elif "audio" in kind:
        refusal = f"Content of type `{kind[:64]}` is not supported. Send text, images and PDFs."
    elif kind in ("image_url", "image"):
        refusal = "An image part needs an `image_url`."
    return [LeftOut(kind, refusal if may_refuse else None)]


def _file(name: str, data: str) -> list[Part]:
    if data.startswith("data:image/"):
        return [ImageRef(data)]
    return [f"{name}\n" if name else "", FileRef(data.partition(",")[2] if data.startswith("data:") else data), "\n"]


def thinking_in(content: Content) -> str:
    """Return the reasoning that is inside a message's content. Some clients send past reasoning there."""
    parts = [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    texts = [part.get("thinking") or part.get("text") for part in parts if part.get("type") in _THINKING]
    return "\n".join(text for text in texts if isinstance(text, str))


def custom_tool(name: str, description: str | None, grammar: Any) -> Tool:
    """Return a custom tool as a function with one string parameter, `input`. Templates know only functions."""
    definition = grammar.get("definition") if isinstance(grammar, dict) else None
    rule = f"\n\nThe input must follow this grammar:\n{definition}" if definition else ""
    return Tool(name, (description or "") + rule, _CUSTOM_PARAMETERS)


def custom_input(arguments: str) -> str:
    """Return the input of a custom tool, from the JSON arguments of the model's call."""
    value = next(iter(read_arguments(arguments).values()), "")
    return value if isinstance(value, str) else json.dumps(value)
