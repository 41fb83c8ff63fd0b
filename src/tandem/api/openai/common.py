"""Reads the fields that chat and plain completions share, and writes the envelope around their choices."""

from abc import ABC, abstractmethod
from typing import Annotated, Any

from msgspec import Meta, Struct

from tandem.api import usage
from tandem.api.active_request import ActiveRequest
from tandem.api.choice import Delta
from tandem.api.errors import openai_error
from tandem.api.fields import MAX_CHOICES, CountOrOff, GenerationFields, LogprobCount, ResponseFormat
from tandem.api.logprobs import LogprobWriter
from tandem.api.service import Service
from tandem.api.streaming import event
from tandem.errors import RequestError

_DONE = b"data: [DONE]\n\n"


class StreamOptions(Struct):
    """The `stream_options` of a request, which choose when a stream reports its usage."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class OpenAIFields(GenerationFields, kw_only=True):
    """The fields that chat and plain completions have in common, including those of vLLM and llama.cpp."""

    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None = None
    best_of: int | None = None
    n_cmpl: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] | None = None
    n_predict: CountOrOff | None = None
    add_special_tokens: bool | None = None
    echo: bool | None = None
    prompt_logprobs: LogprobCount | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.n = self.n or self.n_cmpl

    def token_limit(self, given: int | None) -> int | None:
        """Return the limit on generated tokens. llama.cpp's `n_predict` overrides `given`."""
        return given if self.n_predict is None else self.n_predict


def refuse_unsupported(body: OpenAIFields) -> None:
    if (body.best_of or 1) > (body.n or 1):
        raise RequestError("`best_of` is not supported. Use `n` and choose.", param="best_of")


class OpenAIWriter(ABC):
    """The base of the chat and completion writers. It writes the envelope, and a subclass writes each choice."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, service: Service, body: OpenAIFields, active: ActiveRequest) -> None:
        self._active = active
        self._fields = body
        self._logprobs = LogprobWriter(service.preprocessor.tokenizer, bool(body.return_tokens_as_token_ids))
        options = body.stream_options or StreamOptions()
        self._final_usage = bool(options.include_usage or service.settings.force_include_usage)
        self._running_usage = self._final_usage and bool(options.continuous_usage_stats)
        self._head = {"id": f"{self.id_prefix}-{active.id}", "created": active.created, "model": active.model}
        self._sent_tokens = 0
        self._unfinished = len(active.choices)

    @abstractmethod
    def _choice(self, delta: Delta, streaming: bool) -> dict[str, Any] | None:
        """Return the fields of a choice that belong to this route, or None if there is nothing to send."""

    @abstractmethod
    def heartbeat(self) -> bytes: ...

    def write(self, delta: Delta) -> bytes:
        self._sent_tokens += len(delta.tokens)
        if delta.last:
            self._unfinished -= 1
        choice = self._choice(delta, streaming=True)
        if choice is None:
            return b""
        chunk = self._chunk([self._with_common(choice, delta)]) | self._top_level_fields(delta)
        if self._running_usage:
            chunk["usage"] = usage.usage(self._active, self._sent_tokens)
        if not self._unfinished and not self._final_usage:
            chunk |= usage.timings(self._active)
        return event(chunk)

    def close(self) -> bytes:
        if self._final_usage:
            return event(self._chunk([]) | self._totals()) + _DONE
        return _DONE

    def fail(self, error: RequestError) -> bytes:
        return event(openai_error(error)) + _DONE

    def whole(self, answers: list[Delta]) -> dict[str, Any]:
        choices = [self._with_common(self._choice(answer, streaming=False) or {}, answer) for answer in answers]
        reply = self._head | {"object": self.whole_object, "choices": choices}
        return reply | self._top_level_fields(answers[0]) | self._totals()

    def _top_level_fields(self, delta: Delta) -> dict[str, Any]:
        """Return the fields that this route puts next to `choices`."""
        return {}

    def _prompt_fields(self, delta: Delta) -> dict[str, Any]:
        """Return the prompt's token ids and log probabilities, if requested. Only a choice's first delta has them."""
        fields: dict[str, Any] = {}
        prompt = delta.choice.choice_request.request.prompt
        if delta.first and self._fields.return_token_ids:
            fields["prompt_token_ids"] = prompt
        if delta.first and self._fields.prompt_logprobs is not None:
            fields["prompt_logprobs"] = self._logprobs.for_prompt(prompt, delta.choice.prompt_logprobs)
        return fields

    def _chunk(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return self._head | {"object": self.chunk_object, "choices": choices}

    def _totals(self) -> dict[str, Any]:
        return {"usage": usage.usage(self._active, self._active.generated)} | usage.timings(self._active)

    def _with_common(self, written: dict[str, Any], delta: Delta) -> dict[str, Any]:
        """Add the fields that every choice has, such as its index and its finish reason."""
        choice = delta.choice
        written = {"index": choice.index, "logprobs": None, **written, "finish_reason": None}
        if delta.last:
            written["finish_reason"] = "tool_calls" if choice.ends_in_calls else choice.finish_reason
            written["stop_reason"] = choice.stop_reason
        if self._fields.return_token_ids:
            written["token_ids"] = delta.tokens
        return written
