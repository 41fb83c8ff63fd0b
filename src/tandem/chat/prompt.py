"""A conversation to the tokens, images and cache boundaries that the engine takes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from tandem.chat import history
from tandem.chat.conversation import Conversation, ImageRef
from tandem.chat.effort import template_arguments
from tandem.chat.images.decode import LoadedImage
from tandem.chat.rendering_memory import rendering_memory
from tandem.chat.template import ChatTemplate
from tandem.chat.tokenizer import Tokenizer, TooManyTokens
from tandem.contracts.request import Image
from tandem.contracts.step import MAX_TAIL_TOKENS
from tandem.errors import RequestError

Thinking = Literal["open", "possible", "closed"]
"""Where the output starts: inside a think block, at a point where the model may open one, or in the answer."""

ImageLoader = Callable[[list[str]], list[LoadedImage]]

MAX_MESSAGES = 50_000


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    images: tuple[Image, ...] = ()
    boundaries: tuple[int, ...] = ()
    thinking: Thinking = "closed"


@dataclass(frozen=True)
class PromptBuilder:
    tokenizer: Tokenizer
    template: ChatTemplate
    default_arguments: dict[str, Any]
    image_token: int | None
    max_images: int

    def build(self, conversation: Conversation, load: ImageLoader, limit: int) -> Prompt:
        """Raises TooManyTokens rather than work on far past `limit`."""
        with rendering_memory(conversation, self.tokenizer, limit):
            return self._build(conversation, load, limit)

    def _build(self, conversation: Conversation, load: ImageLoader, limit: int) -> Prompt:
        if not 0 < len(conversation.messages) <= MAX_MESSAGES:
            raise RequestError(f"A conversation must have from 1 to {MAX_MESSAGES:,} messages.", param="messages")
        template, escaper = self.template, self.tokenizer.escaper
        messages = history.normalize(conversation.messages, template.thinks)
        urls = [part.url for message in messages for part in message.parts if isinstance(part, ImageRef)]
        self._check_images(len(urls))
        arguments = self.arguments(conversation)
        text = history.render(template, escaper, conversation, messages, arguments)

        suffix = template.generation_suffix(arguments)
        opens_turn = bool(suffix) and text.endswith(suffix)
        end = len(text) - len(suffix) if opens_turn else len(text)
        opening = template.user_opening
        offsets = (text.find(opening), text.rfind(opening, 0, end), end) if opening else (end,)
        tokens, boundaries = self.tokenizer.encode_rendered(text, offsets, limit)
        boundaries[-1] = max(boundaries[-1], len(tokens) - MAX_TAIL_TOKENS)
        images: list[Image] = []
        if urls:
            tokens, images, boundaries = self._expand(tokens, boundaries, urls, load, limit)
        return Prompt(
            tokens,
            tuple(images),
            tuple(sorted({boundary for boundary in boundaries if 0 < boundary < len(tokens)})),
            self._thinking(text, suffix if opens_turn else None),
        )

    def arguments(self, conversation: Conversation) -> dict[str, Any]:
        given = self.tokenizer.escaper.escape(conversation.template_kwargs)
        return template_arguments(self.default_arguments, conversation.effort, given, self.template.highest_effort)

    def _check_images(self, count: int) -> None:
        if count and self.image_token is None:
            raise RequestError(
                "This server takes no images: the model has no vision tower, or --language-model-only is set.",
                param="messages",
            )
        if count > self.max_images:
            raise RequestError(
                f"The request holds {count} images; at most {self.max_images} are allowed (--max-images).",
                param="messages",
            )

    def _thinking(self, text: str, suffix: str | None) -> Thinking:
        if "</think>" not in self.tokenizer.control_ids:
            return "closed"
        last_turn = text.rpartition(self.template.user_opening or "</think>")[2] if suffix is None else suffix
        if last_turn.rfind("<think>") > last_turn.rfind("</think>"):
            return "open"
        return "possible" if suffix and self.template.thinks and "</think>" not in suffix else "closed"

    def _expand(
        self,
        tokens: list[int],
        boundaries: list[int],
        urls: list[str],
        load: ImageLoader,
        limit: int,
    ) -> tuple[list[int], list[Image], list[int]]:
        """Repeats each image's one placeholder for every token of the image."""
        places = [index for index, token in enumerate(tokens) if token == self.image_token]
        if len(places) != len(urls):
            raise RequestError(
                f"The chat template placed {len(places)} of the {len(urls)} images. Move them to user messages.",
                param="messages",
            )
        expanded: list[int] = []
        images: list[Image] = []
        shifted = list(boundaries)
        done = 0
        for place, loaded in zip(places, load(urls), strict=True):
            count = loaded.rows * loaded.columns
            expanded += tokens[done:place]
            images.append(Image(len(expanded), loaded.rows, loaded.columns, loaded.digest, loaded.pixels))
            expanded += [tokens[place]] * count
            done = place + 1
            if len(expanded) > limit:
                raise TooManyTokens(len(expanded) + len(tokens) - done)
            shifted = [now + (count - 1) * (was > place) for was, now in zip(boundaries, shifted, strict=True)]
        return expanded + tokens[done:], images, shifted
