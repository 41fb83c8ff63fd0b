"""Holds one rank's weights on its device, in one structure for every checkpoint format.

Every norm's weight is a float32 multiplier. If the checkpoint stores a zero-centred norm, the loader has added the 1.
"""

from dataclasses import dataclass

from torch import Tensor

from tandem.kernels.head import LowBitHead
from tandem.kernels.matrix import Matrix, Weight
from tandem.kernels.moe import Experts


@dataclass(frozen=True)
class AttentionWeights:
    """The weights of an attention block, for this rank's heads."""

    qkv: Weight
    """Rows: for each query head its query (then its gate, if the model has one); then keys; then values."""
    out: Weight
    q_norm: Tensor | None
    k_norm: Tensor | None


@dataclass(frozen=True)
class DeltaNetWeights:
    """The weights of a Gated DeltaNet block, for this rank's heads."""

    qkvz: Weight
    """Rows: q | k | v | z."""
    ba: Matrix
    """Rows: b | a, the inputs of the write gate and of the decay. This matrix is always dense."""
    conv: Tensor
    """float32 [conv_width, channels] over q | k | v. The last coefficient multiplies the current token."""
    decay_rate: Tensor
    """float32 [value_heads]: exp(A_log)."""
    dt_bias: Tensor
    norm: Tensor
    out: Weight


@dataclass(frozen=True)
class MlpWeights:
    """The weights of a dense MLP, for this rank's columns."""

    gate_up: Weight
    """Rows: gate | up."""
    down: Weight


@dataclass(frozen=True)
class MoeWeights:
    """The weights of a mixture-of-experts block, for this rank's columns of every expert."""

    router: Matrix
    """Rows: one for each routed expert, then the shared expert's gate. This matrix is always dense and whole."""
    experts: Experts


@dataclass(frozen=True)
class LayerWeights:
    """The weights of one decoder layer: its mixer, its MLP, and the norm before each."""

    mixer_norm: Tensor
    mixer: AttentionWeights | DeltaNetWeights
    mlp_norm: Tensor
    mlp: MlpWeights | MoeWeights


@dataclass(frozen=True)
class MtpWeights:
    """The weights of the MTP head."""

    embedding_norm: Tensor
    hidden_norm: Tensor
    fc: Matrix
    """[hidden, 2 * hidden], not split among ranks. The columns for the embedding come first."""
    layer: LayerWeights
    norm: Tensor


@dataclass(frozen=True)
class DFlashConvWeights:
    """The weights of one `DynamicConv`."""

    base_kernel: Tensor
    """float32 [side, lag, hidden]. Side 0 comes before the sublayer. Lag 0 multiplies the current row."""
    kernel_projection: Matrix
    """Rows: [side, lag, hidden / conv_group_size]."""


@dataclass(frozen=True)
class DFlashLayerWeights:
    """The weights of one layer of the DFlash2 draft model."""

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
    """One rank's weights of the DFlash2 draft model. The layers' projections are cut as its `DraftShard` says.

    Dense matrices have the type that `dflash_dtype` returns.
    """

    fc: Matrix
    """[hidden, taps * hidden]."""
    hidden_norm: Tensor
    layers: tuple[DFlashLayerWeights, ...]
    norm: Tensor
    hidden_projection: Matrix
    """The draft selector's projection, [selector_rank, hidden]. It is always dense, like the two codebooks."""
    predecessor_codebook: Matrix
    """[vocab, selector_rank], as is `successor_codebook`."""
    successor_codebook: Matrix


@dataclass(frozen=True)
class RankWeights:
    """All the weights that one rank holds. A part that the rank does not hold is None."""

    layers: tuple[LayerWeights, ...]
    embedding: Matrix | None
    """Held by the first stage, and by the last stage if that stage drafts."""
    final_norm: Tensor | None
    head: Matrix | None
    """Held by the last stage. If the weights are tied, this is the same object as `embedding`."""
    mtp: MtpWeights | None
    vision: dict[str, Tensor | Matrix] | None
    dflash: DFlashWeights | None = None
    low_bit_head: LowBitHead | None = None
    """A copy of `head`, if the memory plan has one for this rank."""
    sources: tuple[tuple[str, Weight | Tensor], ...] = ()
    """The same weights again, each with the file that it was read from."""
