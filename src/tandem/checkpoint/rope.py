"""Computes the rotary frequencies from a config's rope fields."""

import math
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

from tandem.contracts.model_config import RopeConfig
from tandem.errors import TandemError

Positive = Annotated[float, Meta(gt=0, le=1e15)]


class RopeFields(Struct):
    """The fields of config.json that describe the rotary embedding."""

    rope_type: str = "default"
    rope_theta: Annotated[float, Meta(gt=1, le=1e15)] = 10000.0
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] | None = None
    mrope_section: tuple[int, int, int] = (11, 11, 10)
    mrope_interleaved: bool = True
    factor: Positive | None = None
    original_max_position_embeddings: Annotated[int, Meta(gt=0, le=2**30)] | None = None
    attention_factor: Positive | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0


def gather_rope_fields(config: dict[str, Any]) -> dict[str, Any]:
    """Return `config` with old spellings (`rope_scaling`, its `type`, a loose `rope_theta`) in `rope_parameters`."""
    config = dict(config)
    fields = {key: config.pop(key) for key in ("rope_theta", "partial_rotary_factor") if config.get(key) is not None}
    if "rope_scaling" in config and config["rope_scaling"] is None:
        fields["rope_type"] = "default"
    for key in ("rope_parameters", "rope_scaling"):
        given = config.pop(key, None) or {}
        if not isinstance(given, dict):
            raise TandemError(f"`{key}` must be a JSON object, not {given!r}.")
        fields |= ({"rope_type": given["type"]} if "type" in given else {}) | given
    return config | {"rope_parameters": fields}


def build_rope(fields: RopeFields, head_dim: int, max_positions: int, hybrid: bool) -> tuple[RopeConfig, int]:
    """Return the rotation, and the longest sequence that it is meant for."""
    dims = int(head_dim * (fields.partial_rotary_factor or (0.25 if hybrid else 1.0)))
    if dims < 2 or dims % 2:
        raise TandemError(f"head_dim times partial_rotary_factor is {dims}; it must be even and at least 2.")
    if hybrid and not fields.mrope_interleaved:
        raise TandemError("`mrope_interleaved: false` is not supported: qwen3_5 interleaves its position axes.")
    # float32 throughout, as the models were trained.
    frequencies = 1 / np.float32(fields.rope_theta) ** (np.arange(0, dims, 2, dtype=np.float32) / dims)
    original = fields.original_max_position_embeddings or max_positions
    factor, magnitude = fields.factor, 1.0
    if fields.rope_type == "yarn":
        factor = factor or max_positions / original
        ramp = _yarn_ramp(fields, dims, original)
        frequencies = frequencies / factor * ramp + frequencies * (1 - ramp)
        magnitude = _yarn_magnitude(fields, factor)
        max_positions = max(max_positions, int(original * factor))
    elif fields.rope_type in ("linear", "llama3") and factor is None:
        raise TandemError(f"Rope scaling of type {fields.rope_type} needs a `factor`.")
    elif fields.rope_type == "linear" and factor:
        frequencies = frequencies / factor
        max_positions = max(max_positions, int(original * factor))
    elif fields.rope_type == "llama3" and factor:
        turns = original * frequencies / (2 * math.pi)
        block = max(fields.high_freq_factor - fields.low_freq_factor, 1e-9)
        kept = np.clip((turns - fields.low_freq_factor) / block, 0, 1)
        frequencies = frequencies / factor * (1 - kept) + frequencies * kept
    elif fields.rope_type not in ("default", "mrope"):
        raise TandemError(f"Rope type {fields.rope_type!r} is not supported. Use default, yarn, llama3 or linear.")
    axes = [f % 3 if hybrid and f < 3 * fields.mrope_section[f % 3] else 0 for f in range(dims // 2)]
    return RopeConfig(tuple(frequencies.tolist()), tuple(axes), magnitude), min(max_positions, 2**30)


def _yarn_ramp(fields: RopeFields, dims: int, original: int) -> np.ndarray:
    """Return a weight for each frequency: 0 where the frequency is kept, and 1 where it is divided by the factor."""
    low, high = (
        dims * math.log(original / (turns * 2 * math.pi)) / (2 * math.log(fields.rope_theta))
        for turns in (fields.beta_fast, fields.beta_slow)
    )
    if fields.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, dims - 1)
    return np.clip((np.arange(dims // 2, dtype=np.float32) - low) / ((high - low) or 0.001), 0, 1)


def _yarn_magnitude(fields: RopeFields, factor: float) -> float:
    if fields.attention_factor is not None:
        return fields.attention_factor
    growth = 0.1 * math.log(max(factor, 1.0))
    if fields.mscale and fields.mscale_all_dim:
        return (growth * fields.mscale + 1) / (growth * fields.mscale_all_dim + 1)
    return growth + 1
