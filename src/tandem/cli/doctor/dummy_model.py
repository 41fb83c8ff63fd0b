"""Tests a machine when no model is given, by serving a few layers of Qwen3.8-27B's shape on random weights.

The layers are started once in each weight format, so the report covers every GEMM without a download.
"""

import json
import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tandem.checkpoint.quant_format import Quantization
from tandem.cli.doctor.request import Outcome, serve_once
from tandem.contracts.deployment import Deployment, DeviceInfo
from tandem.engine.fault_record import SaveFault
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
    "dtype": "float16",  # The quantised formats run in float16 too, so all formats share kernels and link probes.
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
"""The layer counts to try. More layers predict better, because a step's fixed cost is scaled up with the layers."""
_PREFILL_TOKENS, _CPU_PREFILL_TOKENS = 8192, 128
_CONTEXT = _PREFILL_TOKENS + 256

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FormatRun:
    """The result of starting the shortened model in one weight format."""

    format: str
    whole_model: EngineSettings
    """The user's flags, for all 64 layers in this format."""
    deployment: Deployment | None = None
    """None if the cards are too small for even the fewest layers."""
    outcome: Outcome = field(default_factory=Outcome)
    prefill_tokens: int = 0


def run_formats(
    settings: EngineSettings, cards: list[DeviceInfo], folder: Path, save_fault: SaveFault | None = None
) -> list[FormatRun]:
    """Start the shortened model in each format, or only in the format that --quantization names.

    Raises TandemError if the flags ask for something that the cards cannot do.
    """
    config = {"model_type": "qwen3_5", "text_config": _SHAPE, "vision_config": {"depth": 27}}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    settings = replace(settings, model=str(folder), load_format="dummy")
    names = [settings.quantization] if settings.quantization else list(FORMATS)
    return [_run(name, replace(settings, quantization=FORMATS[name]), cards, save_fault) for name in names]


def _run(name: str, whole_model: EngineSettings, cards: list[DeviceInfo], save_fault: SaveFault | None) -> FormatRun:
    """Serve the test requests with as many layers as fit."""
    on_cpu = cards[0].kind == "cpu"
    layer_counts = _LAYERS[-1:] if on_cpu else _LAYERS
    for layers in layer_counts:
        shape = {"num_hidden_layers": layers} | (_NARROWED_FOR_CPU if on_cpu else {})
        try:
            deployment = prepare(_shortened(whole_model, shape), cards)
        except DoesNotFit:
            continue
        log.info("Starting %d layers on random %s weights", layers, name)
        answer_tokens, prefill_tokens = (8, _CPU_PREFILL_TOKENS) if on_cpu else (64, _PREFILL_TOKENS)
        outcome = serve_once([deployment], answer_tokens, save_fault, prefill_tokens)
        return FormatRun(name, whole_model, deployment, outcome, prefill_tokens)
    return FormatRun(name, whole_model)


def _shortened(settings: EngineSettings, shape: dict[str, Any]) -> EngineSettings:
    """Return settings for one sequence on a model of this shape.

    Drafts are off. Random weights accept no drafts, so drafting would only distort the timing. Screening is
    off too, since the prediction counts the whole output head.
    """
    partition = settings.layer_partition
    return replace(
        settings,
        hf_overrides=settings.hf_overrides | shape,
        pipeline_parallel_size=len(partition) if partition else settings.pipeline_parallel_size,
        layer_partition=None,
        language_model_only=True,
        num_speculative_tokens=0,
        max_copy_tokens=0,
        screen_head=False,
        max_num_seqs=1,
        max_model_len=_CONTEXT,
        kv_cache_tokens=_CONTEXT,
        kv_cache_gb=None,
        prefix_snapshots=None,
        host_cache_gb=0.0,
    )
