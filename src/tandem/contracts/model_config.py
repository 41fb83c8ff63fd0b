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
class DFlashConfig:
    """A DFlash2 draft model. Its hidden size, vocabulary, embedding and head are the target's."""

    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate_size: int
    norm_eps: float
    rope: RopeConfig
    window: int
    """A query sees the keys that are fewer than this many positions away, on either side."""
    block_size: int
    """The anchor token and the masks after it."""
    mask_token_id: int
    taps: tuple[int, ...]
    """The target's layers whose outputs it reads, ascending."""
    conv_taps: int
    conv_group_size: int
    selector_rank: int
    selector_top_k: int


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
    """From config.json, generation_config.json and the tokenizer together."""
    deltanet: DeltaNetConfig | None = None
    vision: VisionConfig | None = None
    dflash: DFlashConfig | None = None
