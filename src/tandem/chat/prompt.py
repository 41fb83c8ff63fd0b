"""Turns a conversation into the tokens, images and cache boundaries that the engine takes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Literal

from tandem.chat import history
from tandem.chat.conversation import Conversation, FileRef, ImageRef
from tandem.chat.effort import template_arguments
from tandem.chat.images.decode import LoadedImage
from tandem.chat.memory_budget import NO_CHARGE, Charge
from tandem.chat.template import ChatTemplate
from tandem.chat.tokenizer import Tokenizer, TooManyTokens
from tandem.contracts.request import Image
from tandem.contracts.step import MAX_TAIL_TOKENS
from tandem.errors import RequestError

Thinking = Literal["open", "possible", "closed"]
"""Where the output starts: inside a think block, at a point where the model may open one, or in the answer."""

ImageLoader = Callable[[list[str]], list[LoadedImage]]

MAX_MESSAGES = 50_000
RENDERING_BYTES_PER_CHARACTER = 16
"""Rendering holds about four copies of the text, and Python may use 4 bytes for each character."""
_COUNT_FIRST_CHARACTERS = 1 << 24
"""A longer conversation has its tokens counted before it is rendered."""


@dataclass(frozen=True)
class Prompt:
    """A tokenized prompt, with its images."""

    tokens: list[int]
    images: tuple[Image, ...] = ()
    boundaries: tuple[int, ...] = ()
    """Token positions where the prefix cache should keep a snapshot, because a later prompt may diverge there."""
    thinking: Thinking = "closed"


@dataclass(frozen=True)
class PromptBuilder:
    """Builds prompts from conversations, with one model's tokenizer and chat template."""

    tokenizer: Tokenizer
    template: ChatTemplate
    default_arguments: dict[str, Any]
    image_token: int | None
    max_images: int

    def build(self, conversation: Conversation, load: ImageLoader, limit: int, charge: Charge = NO_CHARGE) -> Prompt:
        """Render and tokenize a conversation. Raises TooManyTokens as soon as it is far over `limit` tokens."""
        characters = sum(map(len, _texts(conversation)))
        if characters > _COUNT_FIRST_CHARACTERS:
            # An agent compacts its conversation when it is told "too long", but not when it is told "too large".
            self.tokenizer.check_length(_texts(conversation), limit, charge)
        with charge.borrow(RENDERING_BYTES_PER_CHARACTER * characters, "its text"):
            return self._build(conversation, load, limit, charge)

    def _build(self, conversation: Conversation, load: ImageLoader, limit: int, charge: Charge) -> Prompt:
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
        # Later prompts tend to share this prompt up to the first user message, the last one, or the end of the history.
        opening = template.user_opening
        offsets = (text.find(opening), text.rfind(opening, 0, end), end) if opening else (end,)
        tokens, boundaries = self.tokenizer.encode_rendered(text, offsets, limit, charge)
        boundaries[-1] = max(boundaries[-1], len(tokens) - MAX_TAIL_TOKENS)
        images: list[Image] = []
        if urls:
            tokens, images, boundaries = self._expand_images(tokens, boundaries, urls, load, limit)
        return Prompt(
            tokens,
            tuple(images),
            tuple(sorted({boundary for boundary in boundaries if 0 < boundary < len(tokens)})),
            self._thinking(text, suffix if opens_turn else None),
        )

    def arguments(self, conversation: Conversation) -> dict[str, Any]:
        """Return the template's arguments: the server's defaults, overridden by the request's."""
        given = self.tokenizer.escaper.escape(conversation.template_kwargs)
        defaults = conversation.template_defaults or self.default_arguments
        return template_arguments(defaults, conversation.effort, given, self.template.highest_effort)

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
        """Find out whether the output starts in a think block. `suffix` is the generation prompt, if there is one."""
        if "</think>" not in self.tokenizer.control_ids:
            return "closed"
        last_turn = suffix
        if last_turn is None:
            last_turn = text.rpartition(self.template.user_opening or "</think>")[2]
        if last_turn.rfind("<think>") > last_turn.rfind("</think>"):
            return "open"
        if suffix and self.template.thinks and "</think>" not in suffix:
            return "possible"
        return "closed"

    def _expand_images(
        self,
        tokens: list[int],
        boundaries: list[int],
        urls: list[str],
        load: ImageLoader,
        limit: int,
    ) -> tuple[list[int], list[Image], list[int]]:
        """Repeat each image's placeholder once for each token of the image, and move the boundaries to match."""
        positions = [index for index, token in enumerate(tokens) if token == self.image_token]
        if len(positions) != len(urls):
            raise RequestError(
                f"The chat template placed {len(positions)} of the {len(urls)} images. Move them to user messages.",
                param="messages",
            )
        expanded: list[int] = []
        images: list[Image] = []
        shifted = list(boundaries)
        done = 0
        for position, loaded in zip(positions, load(urls), strict=True):
            count = loaded.rows * loaded.columns
            expanded += tokens[done:position]
            images.append(Image(len(expanded), loaded.rows, loaded.columns, loaded.digest, loaded.pixels))
            expanded += [tokens[position]] * count
            done = position + 1
            if len(expanded) > limit:
                raise TooManyTokens(len(expanded) + len(tokens) - done)
            for index, boundary in enumerate(boundaries):
                if boundary > position:
                    shifted[index] += count - 1
        return expanded + tokens[done:], images, shifted


def _texts(conversation: Conversation) -> Iterator[str]:
    """Yield every string that a template may render. The data of images and files is not rendered."""
    values: list[Any] = [conversation]
    while values:
        value = values.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict):
            values += [*value, *value.values()]
        elif isinstance(value, list | tuple):
            values += value
        elif is_dataclass(value) and not isinstance(value, ImageRef | FileRef):
            values += [getattr(value, field.name) for field in fields(value)]
