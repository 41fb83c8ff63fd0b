"""Implements one decoder layer: a mixer (attention or Gated DeltaNet), then the MLP or a mixture of experts.

Each block takes the residual stream and the previous block's `update`, and returns its own update. The block's norm
adds `update` to `residual` in place, so the addition needs no kernel of its own. `update` is None for the first block.
"""

from torch import Tensor

from tandem.kernels.gemm import DECODE_ROWS, SKINNY_ROWS
from tandem.kernels.metadata import AttentionHeads, GdnState, PagedKV
from tandem.kernels.ops import SPLIT_PREFILL_ROWS
from tandem.model.context import Batch, LayerContext
from tandem.model.forward_pass import ForwardPass
from tandem.model.linear import Linear
from tandem.model.weights import AttentionWeights, DeltaNetWeights, LayerWeights, MlpWeights, MoeWeights


class Attention:
    """An attention block over the paged KV cache, for this rank's heads."""

    def __init__(self, context: LayerContext, weights: AttentionWeights, norm: Tensor, cache: PagedKV) -> None:
        config = context.config
        self._context = context
        self._norm = norm
        self._cache = cache
        self._qkv = Linear(context, weights.qkv)
        self._out = Linear(context, weights.out)
        self._heads = AttentionHeads(
            context.shard.heads.size, config.attention_gate, weights.q_norm, weights.k_norm, config.norm_eps
        )

    def __call__(self, residual: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        queries, qkv = self.update_cache(residual, update, batch)
        ops = self._context.ops
        if batch.is_decode:
            attend = ops.mtp_attention if self._cache.first_key else ops.decode_attention
        else:
            attend = ops.split_prefill_attention if len(queries) <= SPLIT_PREFILL_ROWS else ops.prefill_attention
        return self._out(attend(queries, qkv, self._heads, self._cache, batch.spans), batch.is_decode)

    def update_cache(self, residual: Tensor, update: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        """Write the rows' keys and values to the cache.

        Returns the queries [rows, heads, dim], and the QKV projection's partials, which hold the output gates.
        """
        ops, dtype = self._context.ops, self._context.dtype
        qkv = self._qkv.after_norm(residual, update, self._norm, batch.is_decode)
        return ops.rope_and_cache(qkv, batch.cos_sin, self._heads, self._cache, batch.spans, dtype), qkv


class GatedDeltaNet:
    """A linear-attention block, for this rank's heads. Each sequence has a recurrent state in place of a KV cache."""

    def __init__(self, context: LayerContext, weights: DeltaNetWeights, norm: Tensor, state: GdnState) -> None:
        self._context = context
        self._state = state
        self._norm = norm
        self._head_norm = weights.norm
        self._qkvz = Linear(context, weights.qkvz)
        self._ba = Linear(context, weights.ba)
        self._out = Linear(context, weights.out)

    def __call__(self, residual: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        ops, eps = self._context.ops, self._context.config.norm_eps
        qkvz, ba = self._qkvz.after_norm_with(self._ba, residual, update, self._norm, batch.is_decode)
        if batch.is_decode:  # The recurrent kernel applies the gated norm itself.
            normed = ops.recurrent_delta(qkvz, ba, self._state, batch.spans, self._head_norm, eps)
            return self._out(normed, is_decode=True)
        mixed = ops.chunked_delta(qkvz, ba, self._state, batch.spans)  # float32 [rows, value heads, dim]
        return self._out.after_gated_norm(mixed, qkvz, self._head_norm)


class Mlp:
    """A SwiGLU feed-forward block, for this rank's columns."""

    def __init__(self, context: LayerContext, weights: MlpWeights, norm: Tensor) -> None:
        self._norm = norm
        self._gate_up = Linear(context, weights.gate_up)
        self._down = Linear(context, weights.down)

    def __call__(self, residual: Tensor, update: Tensor, batch: Batch) -> Tensor:
        gate_up = self._gate_up.into_swiglu(residual, update, self._norm, batch.is_decode)
        return self._down.after_swiglu(gate_up, batch.is_decode)


class Moe:
    """A mixture-of-experts block, for this rank's columns of every expert.

    Every rank of a stage runs the router. The ranks use the same kernels on the same input, so they choose the same
    experts, and the block needs only the one all-reduce that an MLP needs.
    """

    def __init__(self, context: LayerContext, weights: MoeWeights, norm: Tensor) -> None:
        assert context.config.moe is not None
        self._context = context
        self._norm = norm
        self._experts_per_token = context.config.moe.experts_per_token
        self._router = Linear(context, weights.router)
        self._experts = weights.experts
        self._decode = context.select_moe(weights.experts, "decode")
        self._batched = context.select_moe(weights.experts, "batched decode")
        self._prefill = context.select_moe(weights.experts, "prefill")

    def __call__(self, residual: Tensor, update: Tensor, batch: Batch) -> Tensor:
        x = self._context.norm(residual, update, self._norm)
        ids, weights = self._context.ops.route(self._router(x, batch.is_decode), self._experts_per_token, batch.spans)
        if len(x) <= DECODE_ROWS:
            return self._decode(x, ids, weights, self._experts)
        if batch.is_decode or len(x) <= SKINNY_ROWS:
            return self._batched(x, ids, weights, self._experts)
        return self._prefill(x, ids, weights, self._experts)


class DecoderLayer:
    """A mixer block followed by an MLP block."""

    def __init__(self, context: LayerContext, weights: LayerWeights, state: PagedKV | GdnState) -> None:
        self._mlp: Mlp | Moe
        if isinstance(weights.mlp, MoeWeights):
            self._mlp = Moe(context, weights.mlp, weights.mlp_norm)
        else:
            self._mlp = Mlp(context, weights.mlp, weights.mlp_norm)
        self._mixer: Attention | GatedDeltaNet
        if isinstance(weights.mixer, AttentionWeights) and isinstance(state, PagedKV):
            self._mixer = Attention(context, weights.mixer, weights.mixer_norm, state)
        elif isinstance(weights.mixer, DeltaNetWeights) and isinstance(state, GdnState):
            self._mixer = GatedDeltaNet(context, weights.mixer, weights.mixer_norm, state)
        else:
            raise TypeError("a layer's weights and its state are of different kinds")

    def __call__(self, residual: Tensor, update: Tensor | None, batch: Batch) -> ForwardPass:
        """Run both blocks, and return the layer's update. Each `yield` is an all-reduce."""
        update = yield self._mixer(residual, update, batch)
        return (yield self._mlp(residual, update, batch))

    def update_cache(self, residual: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        """Update the layer's KV cache or recurrent state, and skip the MLP.

        Returns partials that the caller uses only to check for NaN: if they are finite, so are the stored values.
        """
        if isinstance(self._mixer, Attention):
            _, qkv = self._mixer.update_cache(residual, update, batch)
            return qkv
        return self._mixer(residual, update, batch)
