"""One decoder layer: attention or Gated DeltaNet, then the MLP.

Every block begins with its norm, which adds the last block's partial result to the float32 residual stream.
"""

import torch
from torch import Tensor

from tandem.kernels.gemm import FUSED_HEAD
from tandem.kernels.metadata import AttentionHeads, GdnState, PagedKV
from tandem.model.context import Batch, LayerContext
from tandem.model.linear import bind_weight
from tandem.model.weights import AttentionWeights, DeltaNetWeights, LayerWeights


class Attention:
    def __init__(self, context: LayerContext, weights: AttentionWeights, norm: Tensor, cache: PagedKV) -> None:
        config = context.config
        self._context = context
        self._norm = norm
        self._cache = cache
        self._qkv, self._out = bind_weight(weights.qkv, context.bind), bind_weight(weights.out, context.bind)
        self._shape = AttentionHeads(
            context.shard.heads.size, config.attention_gate, weights.q_norm, weights.k_norm, config.norm_eps
        )

    def __call__(self, residual: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        queries, qkv = self.update_cache(residual, update, batch)
        ops = self._context.ops
        attend = ops.decode_attention if batch.spans.is_decode else ops.prefill_attention
        return self._out(attend(queries, qkv, self._shape, self._cache, batch.spans), batch.spans.is_decode)

    def update_cache(self, residual: Tensor, update: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        """Write the rows' keys and values to the cache."""
        context, spans = self._context, batch.spans
        qkv = context.project(self._qkv.gemm(len(residual), spans.is_decode), residual, update, self._norm)
        return context.ops.rope_and_cache(qkv, batch.cos_sin, self._shape, self._cache, spans, context.dtype), qkv


class DeltaNet:
    def __init__(self, context: LayerContext, weights: DeltaNetWeights, norm: Tensor, gdn: GdnState) -> None:
        self._context = context
        self._gdn = gdn
        self._norm, self._head_norm = norm, weights.norm
        self._qkvz, self._ba = bind_weight(weights.qkvz, context.bind), context.bind(weights.ba)
        self._out = bind_weight(weights.out, context.bind)

    def __call__(self, residual: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        context, spans, eps = self._context, batch.spans, self._context.config.norm_eps
        inputs, gates, out = (
            linear.gemm(len(residual), spans.is_decode) for linear in (self._qkvz, self._ba, self._out)
        )
        if inputs.from_norm and update is not None:
            x = torch.empty_like(residual, dtype=context.dtype)
            qkvz = inputs.from_norm(residual, update, self._norm, eps, x)
        else:
            x = context.norm(residual, update, self._norm)
            qkvz = inputs.run(x)
        ba = (gates.alongside or gates.run)(x)
        if spans.is_decode:
            return out.run(context.ops.recurrent_delta(qkvz, ba, self._gdn, spans, self._head_norm, eps))
        mixed = context.ops.chunked_delta(qkvz, ba, self._gdn, spans)
        if out.from_gated_norm and mixed.shape[2] == FUSED_HEAD:
            return out.from_gated_norm(mixed, qkvz, self._head_norm, eps)
        return out.run(context.ops.gated_norm(mixed, qkvz, self._head_norm, eps, context.dtype))


class Mlp:
    def __init__(self, context: LayerContext, weights: LayerWeights) -> None:
        self._context = context
        self._norm = weights.mlp_norm
        self._gate_up, self._down = bind_weight(weights.gate_up, context.bind), bind_weight(weights.down, context.bind)

    def __call__(self, residual: Tensor, update: Tensor, batch: Batch) -> Tensor:
        context, rows, is_decode = self._context, len(residual), batch.spans.is_decode
        gate_up, down = self._gate_up.gemm(rows, is_decode), self._down.gemm(rows, is_decode)
        if gate_up.into_swiglu:
            return down.run(gate_up.into_swiglu(context.norm(residual, update, self._norm)))
        both = context.project(gate_up, residual, update, self._norm)
        return down.from_swiglu(both) if down.from_swiglu else down.run(context.ops.swiglu(both, context.dtype))


class Layer:
    def __init__(self, context: LayerContext, weights: LayerWeights, memory: PagedKV | GdnState) -> None:
        self._all_reduce = context.all_reduce
        self._mlp = Mlp(context, weights)
        self._mixer: Attention | DeltaNet
        if isinstance(weights.mixer, AttentionWeights) and isinstance(memory, PagedKV):
            self._mixer = Attention(context, weights.mixer, weights.mixer_norm, memory)
        elif isinstance(weights.mixer, DeltaNetWeights) and isinstance(memory, GdnState):
            self._mixer = DeltaNet(context, weights.mixer, weights.mixer_norm, memory)
        else:
            raise TypeError("a layer's weights and its memory are of different kinds")

    def __call__(self, residual: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        """Takes the previous layer's update, and returns its own."""
        update = self._all_reduce(self._mixer(residual, update, batch))
        return self._all_reduce(self._mlp(residual, update, batch))

    def update_cache(self, residual: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        """Only bring the layer's memory up to date. Returns a partial result that is finite if what it kept is."""
        if isinstance(self._mixer, Attention):
            return self._mixer.update_cache(residual, update, batch)[1]
        return self._mixer(residual, update, batch)
