"""Serves `/infill`, from which llama.vscode and llama.vim get the text at the cursor."""

from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from msgspec import Meta, Struct
from msgspec.structs import replace

from tandem.api import usage
from tandem.api.active_request import ActiveRequest
from tandem.api.bodies import described
from tandem.api.choice import Choice, Delta
from tandem.api.errors import openai_error
from tandem.api.fields import Count, CountOrOff, output_format
from tandem.api.openai.common import OpenAIFields
from tandem.api.request import GenerateRequest
from tandem.api.service import Service, ServiceDep
from tandem.api.streaming import event
from tandem.chat.fill_in import FillIn
from tandem.chat.output.line_limits import LineLimits
from tandem.errors import RequestError

_MAX_FILES = 4096
_KNOWN_SAMPLERS = frozenset({"penalties", "top_k", "top_p", "min_p", "temperature", "infill"})
_INFILL_MIN_P = 0.2
"""llama.cpp's `infill` sampler drops unlikely tokens. This `min_p` takes its place."""

router = APIRouter()


class ExtraFile(Struct):
    """One entry of `input_extra`: a part of another file."""

    text: str
    filename: str | None = None


class InfillRequest(OpenAIFields, kw_only=True):
    """The body of /infill. `prompt` is the start of the missing text."""

    input_prefix: str
    input_suffix: str
    input_extra: Annotated[list[ExtraFile], Meta(max_length=_MAX_FILES)] | None = None
    prompt: str | None = None
    max_tokens: CountOrOff | None = None
    n_indent: Count | None = None
    t_max_predict_ms: CountOrOff | None = None
    samplers: list[str] | None = None


def _read(body: InfillRequest) -> GenerateRequest:
    samplers = set(body.samplers or [])
    if unknown := samplers - _KNOWN_SAMPLERS:
        raise RequestError(f"The sampler `{min(unknown)[:64]}` is not supported. Leave it out.", param="samplers")
    # The other routes refuse these three fields, so they are cleared once they are read.
    fields = replace(body, samplers=None, n_indent=None, t_max_predict_ms=None)
    if "infill" in samplers and body.min_p is None:
        fields.min_p = _INFILL_MIN_P
    milliseconds = body.t_max_predict_ms or 0
    files = tuple((file.filename or "file", file.text) for file in body.input_extra or [])
    return GenerateRequest(
        fields,
        [FillIn(body.input_prefix, body.input_suffix, body.prompt or "", files)],
        max_tokens=body.token_limit(body.max_tokens),
        max_tokens_is_ceiling=True,
        n=body.n or 1,
        output=output_format(body, body.response_format, "response_format"),
        line_limits=LineLimits(body.n_indent or 0, milliseconds / 1000 if milliseconds > 0 else None),
    )


class InfillWriter:
    """Writes the replies of /infill. A whole reply is one object, or a list of objects for several choices."""

    def __init__(self, service: Service, body: InfillRequest, active: ActiveRequest) -> None:
        self._active = active
        self._context = service.engine.max_model_len

    def write(self, delta: Delta) -> bytes:
        if not delta.events and not delta.last:
            return b""
        return event(self._part(delta))

    def heartbeat(self) -> bytes:
        return b": waiting\n\n"

    def close(self) -> bytes:
        return b""

    def fail(self, error: RequestError) -> bytes:
        return event(openai_error(error))

    def whole(self, answers: list[Delta]) -> dict[str, Any] | list[dict[str, Any]]:
        parts = [self._part(answer) for answer in answers]
        return parts[0] if len(parts) == 1 else parts

    def _part(self, delta: Delta) -> dict[str, Any]:
        choice = delta.choice
        part = {"index": choice.index, "content": "".join(event.text for event in delta.events), "stop": delta.last}
        if not delta.last:
            return part
        return part | {
            "model": self._active.model,
            "stop_type": _stop_type(choice),
            "stopping_word": choice.stop_reason if isinstance(choice.stop_reason, str) else "",
            "tokens_predicted": choice.generated,
            "tokens_evaluated": choice.prompt_tokens,
            "tokens_cached": choice.cached_tokens,
            "truncated": False,
            "generation_settings": {"n_ctx": self._context},
            "timings": usage.timings(self._active)["timings"],
        }


def _stop_type(choice: Choice) -> str:
    if choice.finish_reason == "length":
        return "limit"
    return "word" if isinstance(choice.stop_reason, str) else "eos"


@router.post("/infill", openapi_extra=described(InfillRequest))
async def infill(request: Request, service: ServiceDep) -> Response:
    return await service.answer(request, InfillRequest, lambda body, _: _read(body), partial(InfillWriter, service))
