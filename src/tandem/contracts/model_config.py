"""Describes the architecture of a model, in one form for every supported family."""

from dataclasses import dataclass
from typing import Literal

LayerKind = Literal["attention", "deltanet"]
VISION_SLICE_PATCHES = 4096
"""Outside attention, the vision tower works on this many patches at a time."""


@dataclass(frozen=True)
class RopeConfig:
    """The frequencies of the rotary position embedding."""

    inverse_frequencies: tuple[float, ...]
    """One frequency for each rotating pair, after YaRN, Llama 3 or linear scaling.

    With n frequencies, dimension i of a head is paired with dimension i + n.
    """
    axes: tuple[int, ...]
    """The position axis of each frequency: 0 time, 1 height, 2 width."""
    magnitude: float = 1.0
    """YaRN's factor on every cosine and sine."""


@dataclass(frozen=True)
class DeltaNetConfig:
    """The sizes of a Gated DeltaNet layer, before it is split among ranks."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int


@dataclass(frozen=True)
class MoeConfig:
    """The sizes of a mixture-of-experts (MoE) block, which takes the place of the MLP in every layer.

    A router sends each token to a few of the experts, and every token also passes through one shared expert. Each
    expert is an MLP. The routed experts are `ModelConfig.intermediate_size` wide.
    """

    experts: int
    experts_per_token: int
    shared_intermediate_size: int
    """0 if the model has no shared expert."""

    def touched_share(self, rows: int) -> float:
        """Return the share of a layer's routed experts that a step reads, if its rows choose independently."""
        return 1 - (1 - self.experts_per_token / self.experts) ** rows


@dataclass(frozen=True)
class VisionConfig:
    """The sizes of the vision tower, and how images are resized and normalised for it."""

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
    """The sizes of a DFlash2 draft model. It shares the target model's hidden size, vocabulary, embedding and head."""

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
    """The rows in a block: the last sampled token, and the mask tokens after it."""
    mask_token_id: int
    taps: tuple[int, ...]
    """The target model's layers whose output the draft model reads, in ascending order.

    A *tap* is a copy of the residual stream after one of these layers. vLLM calls it an auxiliary hidden state.
    """
    conv_taps: int
    """The kernel size of the dynamic convolutions."""
    conv_group_size: int
    selector_rank: int
    selector_top_k: int


@dataclass(frozen=True)
class ModelConfig:
    """The sizes and layer kinds of a whole model, before it is split among ranks."""

    family: Literal["qwen3_5", "qwen3", "llama"]
    layers: tuple[LayerKind, ...]
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    attention_gate: bool
    """True if each attention head's output is multiplied by a learned sigmoid gate."""
    norm_eps: float
    rope: RopeConfig
    max_positions: int
    tied_head: bool
    has_mtp: bool
    eos_token_ids: tuple[int, ...]
    """Every end token that config.json, generation_config.json or the tokenizer names."""
    deltanet: DeltaNetConfig | None = None
    vision: VisionConfig | None = None
    dflash: DFlashConfig | None = None
    moe: MoeConfig | None = None
