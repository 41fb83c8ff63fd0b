"""Message content as OpenAI's two dialects spell it."""

from typing import Any

from msgspec import Struct

from tandem.chat.conversation import ImageRef, Part
from tandem.errors import RequestError


class ImageUrl(Struct):
    url: str


class ContentPart(Struct):
    type: str = ""
    text: str | None = None
    refusal: str | None = None
    thinking: Any = None
    image_url: ImageUrl | str | None = None


Content = str | list[ContentPart | str] | None


def unsupported_part(kind: str, param: str) -> RequestError:
    if "video" in kind:
        return RequestError("Video input is not supported. Send single frames as images.", param=param)
    return RequestError(f"Content of type `{kind[:64]}` is not supported. Send text and images.", param=param)


def read_content(content: Content, param: str) -> list[Part]:
    if content is None or isinstance(content, str):
        return [content or ""]
    parts: list[Part] = []
    for part in content:
        if isinstance(part, str):
            parts.append(part)
        elif part.type in ("image_url", "input_image", "image", "") and part.image_url is not None:
            parts.append(ImageRef(part.image_url if isinstance(part.image_url, str) else part.image_url.url))
        elif part.type in ("image_url", "input_image", "image"):
            raise RequestError("An image part needs an `image_url`.", param=param)
        elif part.type in ("text", "input_text", "output_text", "refusal") or (not part.type and part.text is not None):
            parts.append(part.text or part.refusal or "")
        elif part.type not in ("thinking", "reasoning"):
            raise unsupported_part(part.type, param)
    return parts


def thinking_in(content: Content) -> str:
    """Some clients send past reasoning as a part of the content."""
    parts = [part for part in content if isinstance(part, ContentPart)] if isinstance(content, list) else []
    texts = [part.thinking or part.text for part in parts if part.type in ("thinking", "reasoning")]
    return "\n".join(text for text in texts if isinstance(text, str))
