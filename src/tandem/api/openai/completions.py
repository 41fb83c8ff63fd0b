"""Serves OpenAI's plain completions: reads the body and writes the reply."""

from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from msgspec import UNSET, UnsetType

from tandem.api.active_request import ActiveRequest
from tandem.api.bodies import described
from tandem.api.choice import Delta
from tandem.api.fields import CountOrOff, LogprobCount, output_format
from tandem.api.openai.common import OpenAIFields, OpenAIWriter, refuse_unsupported
from tandem.api.request import GenerateRequest, PromptSource
from tandem.api.service import Service, ServiceDep
from tandem.chat.fill_in import FillIn
from tandem.contracts.request import Logprobs
from tandem.errors import RequestError

DEFAULT_MAX_TOKENS = 16

router = APIRouter()


class CompletionRequest(OpenAIFields, kw_only=True):
    """The body of /completions."""

    prompt: str | list[int | str | list[int]]
    max_tokens: CountOrOff | UnsetType | None = UNSET
    logprobs: LogprobCount | None = None
    suffix: str | None = None


def _prompts(prompt: Any) -> list[str | list[int]]:
    """Return `prompt` as a list of prompts. A client may send one text, one list of token ids, or a list of either."""
    if isinstance(prompt, str) or (kinds := set(map(type, prompt))) <= {int}:
        return [prompt]
    if int in kinds:
        raise RequestError("`prompt` must be a text, a list of token ids, or a list of either.", param="prompt")
    return prompt


def _sources(body: CompletionRequest) -> list[PromptSource]:
    """Return the prompts. With a `suffix`, each is the text before a gap that the model fills."""
    prompts = _prompts(body.prompt)
    if not body.suffix:
        return [*prompts]
    if body.echo:
        raise RequestError("`echo` cannot be combined with `suffix`. Leave one out.", param="suffix")
    texts = [prompt for prompt in prompts if isinstance(prompt, str)]
    if len(texts) < len(prompts):
        raise RequestError("`suffix` needs a `prompt` that is text, not token ids.", param="suffix")
    return [FillIn(text, body.suffix) for text in texts]


def _read(body: CompletionRequest) -> GenerateRequest:
    refuse_unsupported(body)
    max_tokens = body.token_limit(None if body.max_tokens is UNSET else body.max_tokens)
    if max_tokens == 0 and not body.echo and body.prompt_logprobs is None:
        raise RequestError("`max_tokens` must be at least 1, unless `echo` is set.", param="max_tokens")
    scored = [count for count in (body.prompt_logprobs, body.logprobs if body.echo else None) if count is not None]
    return GenerateRequest(
        body,
        _sources(body),
        max_tokens=max_tokens,
        default_max_tokens=DEFAULT_MAX_TOKENS if body.max_tokens is UNSET else None,
        n=body.n or 1,
        logprobs=body.logprobs,
        prompt_logprobs=max(scored, default=None),
        output=output_format(body, body.response_format, "response_format"),
        add_special_tokens=body.add_special_tokens is not False,
        echoed=body.prompt if body.echo else None,
        returns_prompt_ids=bool(body.return_token_ids),
    )


class CompletionWriter(OpenAIWriter):
    """Writes the replies of /completions, with the prompt in front if `echo` is set."""

    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, service: Service, body: CompletionRequest, active: ActiveRequest) -> None:
        super().__init__(service, body, active)
        self._body = body
        self._tokenizer = service.preprocessor.tokenizer
        self._offsets = [0] * len(active.choices)

    def heartbeat(self) -> bytes:
        return b": waiting\n\n"  # A comment, because benchmarks count any chunk as the first token.

    def _choice(self, delta: Delta, streaming: bool) -> dict[str, Any]:
        choice = delta.choice
        text = "".join(event.text for event in delta.events)
        tokens = delta.tokens
        scores: list[Logprobs | None] = [*delta.logprobs]
        if self._body.echo and delta.first:
            text = self._prompt_text(delta) + text
            tokens = [*choice.choice_request.request.prompt, *tokens]
            scores = [None, *choice.prompt_logprobs, *scores]
        written = {"text": text} | self._prompt_fields(delta)
        if self._body.logprobs is not None:
            written["logprobs"] = self._logprobs.for_completion(tokens, scores, self._offsets[choice.index])
            self._offsets[choice.index] += sum(map(self._logprobs.characters, tokens))
        return written

    def _prompt_text(self, delta: Delta) -> str:
        given = _prompts(self._body.prompt)[delta.choice.index // (self._body.n or 1)]
        if isinstance(given, str) and not self._body.truncate_prompt_tokens:
            return given
        return self._tokenizer.decode(delta.choice.choice_request.request.prompt) if self._tokenizer else ""


@router.post("/completions", openapi_extra=described(CompletionRequest))
async def complete(request: Request, service: ServiceDep) -> Response:
    return await service.answer(
        request, CompletionRequest, lambda body, _: _read(body), partial(CompletionWriter, service)
    )
