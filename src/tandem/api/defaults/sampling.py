"""Combines a request's sampling fields with the checkpoint's defaults."""

import random
from typing import Any

from tandem.api.bodies import convert
from tandem.api.fields import GenerationFields, Positive, SamplingDefaults
from tandem.contracts.model_config import ModelConfig
from tandem.contracts.request import GREEDY_BELOW, Sampling
from tandem.errors import RequestError, TandemError
from tandem.settings import ServerSettings

_SEED_STRIDE = 0x9E3779B97F4A7C15
_WITHOUT_THINKING: dict[str, dict[str, float]] = {
    "qwen3_5": {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "presence_penalty": 1.5},
    "qwen3": {"temperature": 0.7, "top_p": 0.8, "top_k": 20},
}
"""By model family, what Qwen's model cards advise with thinking off. generation_config.json is for thinking."""


class GenerationConfig(SamplingDefaults, kw_only=True):
    """The fields of generation_config.json that Tandem uses."""

    do_sample: bool | None = None
    max_new_tokens: Positive | None = None


def choice_seed(seed: int, choice: int) -> int:
    """Return the seed of a choice, as a signed 64-bit integer. Choice 0 gets the same answer as with `n: 1`."""
    return (seed + choice * _SEED_STRIDE + 2**63) % 2**64 - 2**63


def check_token_ids(tokens: list[int], vocab_size: int, param: str) -> None:
    if tokens and not 0 <= min(tokens) <= max(tokens) < vocab_size:
        raise RequestError(f"Token ids in `{param}` must be from 0 to {vocab_size - 1}.", param=param)


def _with_overrides(values: dict[str, Any], overrides: dict[str, Any]) -> GenerationConfig:
    try:
        defaults = convert(values | overrides, GenerationConfig)
    except RequestError as error:
        raise TandemError(f"In the generation config, {error} Set it with --override-generation-config.") from error
    if defaults.do_sample is False and "temperature" not in overrides:
        defaults.temperature = 0.0
    return defaults


class SamplingPolicy:
    """Holds the server's sampling defaults, and resolves each request's fields into the engine's `Sampling`."""

    def __init__(self, stored: dict[str, Any], config: ModelConfig, settings: ServerSettings) -> None:
        """Combine the model's defaults with the owner's.

        `stored` holds the model's own defaults, in the form of generation_config.json.
        """
        overrides = settings.override_generation_config
        self.defaults = _with_overrides(stored, overrides)
        self._without_thinking = _with_overrides(stored | _WITHOUT_THINKING.get(config.family, {}), overrides)
        self._config = config
        self._seeds = random.Random(settings.seed)

    def resolve(self, fields: GenerationFields, logprobs: int | None, thinking_is_off: bool) -> Sampling:
        """Take each value from the request, or else from the defaults, or else use the value that has no effect."""
        defaults = self._without_thinking if thinking_is_off else self.defaults

        def value(name: str, neutral: float) -> float:
            choices = (getattr(fields, name), getattr(defaults, name), neutral)
            return next(choice for choice in choices if choice is not None)

        vocab_size = self._config.vocab_size
        if fields.seed is not None and not -(2**63) <= fields.seed < 2**64:
            raise RequestError("`seed` must fit in 64 bits.", param="seed")
        stops = fields.stop_token_ids or []
        check_token_ids(stops, vocab_size, "stop_token_ids")
        if not fields.ignore_eos:
            stops = [*self._config.eos_token_ids, *stops]
        temperature, top_p, top_k = value("temperature", 1.0), value("top_p", 1.0), int(value("top_k", 0))
        is_greedy = temperature < GREEDY_BELOW or top_p < GREEDY_BELOW
        if is_greedy:
            defaults = self.defaults  # A greedy request wants the likeliest token, which the advised penalty changes.
        return Sampling(
            seed=self._seeds.getrandbits(63) if fields.seed is None or fields.seed == -1 else fields.seed,
            temperature=0.0 if is_greedy else temperature,
            top_k=top_k if 0 < top_k < vocab_size else 0,
            top_p=top_p or 1.0,
            min_p=value("min_p", 0.0),
            presence_penalty=value("presence_penalty", 0.0),
            frequency_penalty=value("frequency_penalty", 0.0),
            repetition_penalty=value("repetition_penalty", 1.0),
            logit_bias=self.biases(fields.logit_bias or {}),
            stop_token_ids=tuple(dict.fromkeys(stops)),
            min_tokens=fields.min_tokens or 0,
            logprobs=logprobs,
        )

    def biases(self, given: dict[str, float]) -> tuple[tuple[int, float], ...]:
        """Convert a `logit_bias` for the engine. Raises a 400 for a key that is not a token id."""
        try:
            biases = {int(token): max(-100.0, min(100.0, bias)) for token, bias in given.items()}
        except ValueError as error:
            raise RequestError("The keys of `logit_bias` must be token ids.", param="logit_bias") from error
        check_token_ids(list(biases), self._config.vocab_size, "logit_bias")
        return tuple(biases.items())
