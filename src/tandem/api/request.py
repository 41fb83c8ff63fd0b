"""The one request that every dialect is read into, and the orders for the engine that it becomes."""

from collections.abc import Sequence
from dataclasses import dataclass

from tandem.api.fields import GenerationFields
from tandem.chat.conversation import Conversation
from tandem.chat.grammar.compiler import OutputFormat
from tandem.chat.output.detokenizer import OutputOptions
from tandem.contracts.request import Request


@dataclass(frozen=True)
class GenerateRequest:
    fields: GenerationFields
    prompts: Sequence[Conversation | str | list[int]]
    max_tokens: int | None = None
    """None fills the context. 0 only scores the prompt."""
    max_tokens_is_ceiling: bool = False
    """Lower `max_tokens` to what fits, instead of refusing the request."""
    n: int = 1
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    output: OutputFormat | None = None
    add_special_tokens: bool = False


@dataclass(frozen=True)
class ChoiceRequest:
    """One choice of one prompt."""

    request: Request
    options: OutputOptions
    first_of_prompt: bool
    scores_only: bool
    shows_reasoning: bool
