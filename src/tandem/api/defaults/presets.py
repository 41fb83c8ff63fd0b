"""Gives the model further names, each with its own defaults for requests (`--model-preset`)."""

import copy
from dataclasses import replace
from typing import Annotated, Any

from msgspec import Meta

from tandem.api.bodies import convert
from tandem.api.fields import MAX_BIASES, CountOrOff, Positive, SamplingDefaults, StopList, StopString
from tandem.api.request import GenerateRequest
from tandem.chat.effort import template_arguments
from tandem.errors import RequestError, nearest


class Preset(SamplingDefaults, kw_only=True):
    """The defaults of one model name. They override the server's defaults, and a request overrides them."""

    max_tokens: Positive | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    thinking_token_budget: CountOrOff | None = None
    include_reasoning: bool | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stop: StopString | StopList | None = None
    logit_bias: Annotated[dict[str, float], Meta(max_length=MAX_BIASES)] | None = None
    priority: Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)] | None = None

    def template_defaults(self, server_defaults: dict[str, Any]) -> dict[str, Any]:
        """Return the template's arguments for a request to this name that sets none itself."""
        return template_arguments(server_defaults, self.reasoning_effort, self.chat_template_kwargs or {})

    def apply(self, generate: GenerateRequest) -> GenerateRequest:
        """Return the request with the preset's values in the fields that it left out, except the template's."""
        fields = copy.copy(generate.fields)
        for name in _PLAIN_FIELDS:
            if getattr(fields, name) is None:
                setattr(fields, name, getattr(self, name))
        return replace(generate, fields=fields, default_max_tokens=self.max_tokens or generate.default_max_tokens)


_PLAIN_FIELDS = frozenset(Preset.__struct_fields__) - {"max_tokens", "reasoning_effort", "chat_template_kwargs"}
_TEMPLATE_ARGUMENTS = ("enable_thinking", "preserve_thinking")


def read_preset(given: dict[str, Any]) -> Preset:
    """Convert a preset's JSON object. Raises ValueError, whose text continues a sentence about the flag."""
    known = Preset.__struct_fields__
    for key in given:
        if key in _TEMPLATE_ARGUMENTS:
            raise ValueError(f"has the key {key!r}, which belongs inside chat_template_kwargs")
        if key not in known:
            raise ValueError(f"has the unknown key {key!r}.{nearest(key, known)} A preset can set {', '.join(known)}")
    try:
        preset = convert(given, Preset)
        preset.template_defaults({})
    except RequestError as error:
        raise ValueError(f"has a wrong value. {str(error).rstrip('.')}") from error
    return preset
