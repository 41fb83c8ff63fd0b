"""One decoder layer: attention or Gated DeltaNet, then the MLP.

`residual` is the float32 residual stream [rows, hidden]. `update` is the previous block's output as partials
[splits, rows, hidden]: each block's norm first adds it to `residual`, in place.
"""

from torch import Tensor

from tandem.kernels.metadata import AttentionHeads, GdnState, PagedKV
from tandem.kernels.ops import SPLIT_PREFILL_ROWS
from tandem.model.context import Batch, LayerContext
from tandem.model.forward_pass import ForwardPass
from tandem.model.linear import Linear
from tandem.model.weights import AttentionWeights, DeltaNetWeights, LayerWeights


class Attention:
    def __init__(self, context: LayerContext, weights: AttentionWeights, norm: Tensor, cache: PagedKV) -> None:
        config = context.config
        self._context = context
        self._norm = norm
        self._cache = cache
        self._qkv, self._out = Linear(context, weights.qkv), Linear(context, weights.out)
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
        """Write the rows' keys and values. Returns the queries [rows, heads, dim] and the projection's partials."""
        ops, dtype = self._context.ops, self._context.dtype
        qkv = self._qkv.after_norm(residual, update, self._norm, batch.is_decode)
        return ops.rope_and_cache(qkv, batch.cos_sin, self._heads, self._cache, batch.spans, dtype), qkv


class GatedDeltaNet:
    def __init__(self, context: LayerContext, weights: DeltaNetWeights, norm: Tensor, state: GdnState) -> None:
        self._context = context
        self._state = state
        self._norm, self._head_norm = norm, weights.norm
        self._qkvz, self._ba, self._out = (Linear(context, w) for w in (weights.qkvz, weights.ba, weights.out))

    def __call__(self, residual: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        ops, eps = self._context.ops, self._context.config.norm_eps
        qkvz, ba = self._qkvz.after_norm_with(self._ba, residual, update, self._norm, batch.is_decode)
        if batch.is_decode:  # the recurrent kernel applies the gated norm itself
            return self._out(ops.recurrent_delta(qkvz, ba, self._state, batch.spans, self._head_norm, eps), True)
        mixed = ops.chunked_delta(qkvz, ba, self._state, batch.spans)  # float32 [rows, value heads, dim]
        return self._out.after_gated_norm(mixed, qkvz, self._head_norm)


class Mlp:
    def __init__(self, context: LayerContext, weights: LayerWeights) -> None:
        self._norm = weights.mlp_norm
        self._gate_up, self._down = Linear(context, weights.gate_up), Linear(context, weights.down)

    def __call__(self, residual: Tensor, update: Tensor, batch: Batch) -> Tensor:
        gate_up = self._gate_up.into_swiglu(residual, update, self._norm, batch.is_decode)
        return self._down.after_swiglu(gate_up, batch.is_decode)


class DecoderLayer:
    def __init__(self, context: LayerContext, weights: LayerWeights, state: PagedKV | GdnState) -> None:
        self._mlp = Mlp(context, weights)
        self._mixer: Attention | GatedDeltaNet
        if isinstance(weights.mixer, AttentionWeights) and isinstance(state, PagedKV):
            self._mixer = Attention(context, weights.mixer, weights.mixer_norm, state)
        elif isinstance(weights.mixer, DeltaNetWeights) and isinstance(state, GdnState):
            self._mixer = GatedDeltaNet(context, weights.mixer, weights.mixer_norm, state)
        else:
            raise TypeError("a layer's weights and its state are of different kinds")

    def __call__(self, residual: Tensor, update: Tensor | None, batch: Batch) -> ForwardPass:
        """Takes the previous layer's update, and returns its own. Each `yield` is an all-reduce."""
        update = yield self._mixer(residual, update, batch)
        return (yield self._mlp(residual, update, batch))

    def update_cache(self, residual: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        """Only bring the layer's state up to date. Returns partials that are finite if what it stored is."""
        if isinstance(self._mixer, Attention):
            return self._mixer.update_cache(residual, update, batch)[1]
        return self._mixer(residual, update, batch)
