"""One rank's weights on its device, the same for every checkpoint format.

Every norm is a float32 multiplier: the 1 of a zero-centred norm is already added.
"""

from dataclasses import dataclass

from torch import Tensor

from tandem.kernels.matrix import Matrix, Weight


@dataclass(frozen=True)
class AttentionWeights:
    qkv: Weight
    """Rows: for each query head its query (then its gate, if the model has one); then keys; then values."""
    out: Weight
    q_norm: Tensor | None
    k_norm: Tensor | None


@dataclass(frozen=True)
class DeltaNetWeights:
    qkvz: Weight
    """Rows: q | k | v | z."""
    ba: Matrix
    """Rows: b | a. Always dense."""
    conv: Tensor
    """float32 [conv_width, channels] over q | k | v; the last tap meets the current token."""
    decay_rate: Tensor
    """float32 [value_heads]: exp(A_log)."""
    dt_bias: Tensor
    norm: Tensor
    out: Weight


@dataclass(frozen=True)
class LayerWeights:
    mixer_norm: Tensor
    mixer: AttentionWeights | DeltaNetWeights
    mlp_norm: Tensor
    gate_up: Weight
    """Rows: gate | up."""
    down: Weight


@dataclass(frozen=True)
class MtpWeights:
    embedding_norm: Tensor
    hidden_norm: Tensor
    fc: Matrix
    """[hidden, 2 * hidden], whole on every rank; the embedding's half comes first."""
    layer: LayerWeights
    norm: Tensor


@dataclass(frozen=True)
class DFlashConvWeights:
    base_kernel: Tensor
    """float32 [side, tap, hidden]. Side 0 comes before the sublayer, and tap 0 meets the current row."""
    kernel_projection: Matrix
    """Rows: [side, tap, hidden / conv_group_size]."""


@dataclass(frozen=True)
class DFlashLayerWeights:
    input_norm: Tensor
    attention_conv: DFlashConvWeights
    qkv: Weight
    q_norm: Tensor
    k_norm: Tensor
    out: Matrix
    post_attention_norm: Tensor
    mlp_conv: DFlashConvWeights
    gate_up: Weight
    down: Matrix


@dataclass(frozen=True)
class DFlashWeights:
    """Whole on every rank of the last stage. Dense matrices have the type that `dflash_dtype` gives."""

    fc: Matrix
    """[hidden, taps * hidden]."""
    hidden_norm: Tensor
    layers: tuple[DFlashLayerWeights, ...]
    norm: Tensor
    hidden_projection: Matrix
    """The selector's, [rank, hidden]. Always dense, as are its codebooks, [vocab, rank]."""
    predecessor_codebook: Matrix
    successor_codebook: Matrix


@dataclass(frozen=True)
class RankWeights:
    layers: tuple[LayerWeights, ...]
    embedding: Matrix | None
    """On the first stage, and on the last when it drafts."""
    final_norm: Tensor | None
    head: Matrix | None
    """On the last stage. The same object as `embedding` when they are tied."""
    mtp: MtpWeights | None
    vision: dict[str, Tensor | Matrix] | None
    dflash: DFlashWeights | None = None
    sources: tuple[tuple[str, Weight | Tensor], ...] = ()
    """The same weights again, each with the file that it was read from."""
