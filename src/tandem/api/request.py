"""Defines the internal form of a request, which is the same for every API format."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tandem.api.fields import GenerationFields
from tandem.chat.conversation import Conversation
from tandem.chat.fill_in import FillIn
from tandem.chat.grammar.compiler import OutputFormat
from tandem.chat.output.detokenizer import OutputOptions
from tandem.chat.output.line_limits import LineLimits
from tandem.contracts.request import Request

PromptSource = Conversation | FillIn | str | list[int]
NO_LIMIT = -1


@dataclass(frozen=True)
class GenerateRequest:
    """What a client asked for, read from its body. The prompts are not tokenized yet."""

    fields: GenerationFields
    prompts: Sequence[PromptSource]
    max_tokens: int | None = None
    """None takes the default, and NO_LIMIT lets the answer fill the context. 0 only computes the prompt."""
    max_tokens_is_ceiling: bool = False
    """Lower `max_tokens` to what fits, instead of refusing the request."""
    n: int = 1
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    output: OutputFormat | None = None
    add_special_tokens: bool = False
    default_max_tokens: int | None = None
    """The default of the route or of the model preset. It comes before the generation config's."""
    line_limits: LineLimits | None = None
    echoed: Any = None
    """The values from the body that the reply sends back. The memory budget counts them for each of the `n` answers."""
    returns_prompt_ids: bool = False
    repeats_output: bool = False
    """Whether a stream repeats its echoed fields and its whole output in later events, as the Responses API does."""


@dataclass(frozen=True)
class ChoiceRequest:
    """One choice of one prompt: the request for the engine, and the options for parsing its output."""

    request: Request
    options: OutputOptions
    first_of_prompt: bool
    """Whether this is its prompt's first choice. Usage counts each prompt once."""
    scores_only: bool
    """Whether the client wants only the prompt's log probabilities. The generated token is then discarded."""
    shows_reasoning: bool
    limited_by_context: bool
    """Whether the request's token limit is the end of the context, and not a limit that somebody asked for."""
    line_limits: LineLimits | None = None
