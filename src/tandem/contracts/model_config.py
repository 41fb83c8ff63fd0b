"""The shape of a model, in one form for every supported family."""

from dataclasses import dataclass
from typing import Literal

LayerKind = Literal["attention", "deltanet"]
VISION_SLICE_PATCHES = 4096
"""Outside attention, the vision tower works on this many patches at a time."""


@dataclass(frozen=True)
class RopeConfig:
    inverse_frequencies: tuple[float, ...]
    """One for each rotating pair, with YaRN, Llama 3 or linear scaling applied. Dim i pairs with i + len(this)."""
    axes: tuple[int, ...]
    """The position axis of each frequency: 0 time, 1 height, 2 width."""
    magnitude: float = 1.0
    """Multiplies cos and sin (YaRN)."""


@dataclass(frozen=True)
class DeltaNetConfig:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int


@dataclass(frozen=True)
class VisionConfig:
    depth: int
    hidden_size: int
    intermediate_size: int
    heads: int
    patch_size: int
    temporal_patch_size: int
    merge_size: int
    position_embeddings: int
    image_token_id: int
    min_pixels: int
    max_pixels: int
    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True)
class ModelConfig:
    family: Literal["qwen3_5", "qwen3", "llama"]
    layers: tuple[LayerKind, ...]
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    attention_gate: bool
    norm_eps: float
    rope: RopeConfig
    max_positions: int
    tied_head: bool
    has_mtp: bool
    eos_token_ids: tuple[int, ...]
    """From config.json and generation_config.json together."""
    deltanet: DeltaNetConfig | None = None
    vision: VisionConfig | None = None
