"""With no model given: a few layers of Qwen3.8-27B's shape on random weights, started once in each weight format."""

import json
import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tandem.checkpoint.quant_format import Quantization
from tandem.cli.doctor.request import Outcome, serve_once
from tandem.contracts.deployment import Deployment, DeviceInfo
from tandem.placement.memory_plan import DoesNotFit
from tandem.placement.prepare import prepare
from tandem.settings import EngineSettings

MODEL_NAME = "Qwen3.8-27B"
FORMATS: dict[str, Quantization | None] = {"fp8": "fp8", "int8": "int8", "int4": "int4", "16-bit": None}

_SHAPE = {
    "num_hidden_layers": 64,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "vocab_size": 248320,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "mtp_num_hidden_layers": 1,
    "max_position_embeddings": 262144,
    "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "dtype": "float16",  # as the quantised formats run, so that kernels compile and links are probed once
}
_NARROWED_FOR_CPU = {
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "vocab_size": 4096,
    "num_attention_heads": 4,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
}
_LAYERS = (16, 8, 4)
"""The most that fit are run, since what a step costs beside its layers is scaled up with them."""
_CONTEXT = 2048

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FormatRun:
    format: str
    whole_model: EngineSettings
    """The user's flags, for all 64 layers in this format."""
    deployment: Deployment | None = None
    """None if the cards are too small for even the fewest layers."""
    outcome: Outcome = field(default_factory=Outcome)


def run_formats(settings: EngineSettings, cards: list[DeviceInfo], folder: Path) -> list[FormatRun]:
    """Only the format of --quantization, if that was given. Raises TandemError for flags that the cards cannot meet."""
    config = {"model_type": "qwen3_5", "text_config": _SHAPE, "vision_config": {"depth": 27}}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    settings = replace(settings, model=str(folder), load_format="dummy")
    names = [settings.quantization] if settings.quantization else list(FORMATS)
    return [_run(name, replace(settings, quantization=FORMATS[name]), cards) for name in names]


def _run(name: str, whole_model: EngineSettings, cards: list[DeviceInfo]) -> FormatRun:
    on_cpu = cards[0].kind == "cpu"
    for layers in _LAYERS[-1:] if on_cpu else _LAYERS:
        shape = {"num_hidden_layers": layers} | (_NARROWED_FOR_CPU if on_cpu else {})
        try:
            deployment = prepare(_shortened(whole_model, shape), cards)
        except DoesNotFit:
            continue
        log.info("Starting %d layers on random %s weights", layers, name)
        return FormatRun(name, whole_model, deployment, serve_once([deployment], 8 if on_cpu else 64))
    return FormatRun(name, whole_model)


def _shortened(settings: EngineSettings, shape: dict[str, Any]) -> EngineSettings:
    """One short sequence. Random weights accept no drafts, so those would only blur the timing."""
    partition = settings.layer_partition
    return replace(
        settings,
        hf_overrides=settings.hf_overrides | shape,
        pipeline_parallel_size=len(partition) if partition else settings.pipeline_parallel_size,
        layer_partition=None,
        language_model_only=True,
        num_speculative_tokens=0,
        max_copy_tokens=0,
        max_num_seqs=1,
        max_model_len=_CONTEXT,
        kv_cache_tokens=_CONTEXT,
        kv_cache_gb=None,
        prefix_snapshots=None,
        host_cache_gb=0.0,
    )
