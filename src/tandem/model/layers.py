"""One decoder layer: attention or Gated DeltaNet, then the MLP.

Every block begins with its norm, which adds the last block's partial result to the float32 residual stream.
"""

import torch
from torch import Tensor

from tandem.kernels.gemm import FUSED_HEAD
from tandem.kernels.metadata import AttentionHeads, DeltaRule, PagedKV
from tandem.model.context import Batch, Parts
from tandem.model.linear import bind_weight
from tandem.model.weights import AttentionWeights, DeltaNetWeights, LayerWeights


class Attention:
    def __init__(self, parts: Parts, weights: AttentionWeights, norm: Tensor, cache: PagedKV) -> None:
        config = parts.config
        self._parts = parts
        self._norm = norm
        self._cache = cache
        self._qkv, self._out = bind_weight(weights.qkv, parts.bind), bind_weight(weights.out, parts.bind)
        self._shape = AttentionHeads(
            parts.shard.heads.size, config.attention_gate, weights.q_norm, weights.k_norm, config.norm_eps
        )

    def __call__(self, residual: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        queries, qkv = self.remember(residual, update, batch)
        operations = self._parts.operations
        attend = operations.short_attention if batch.spans.short else operations.long_attention
        return self._out(attend(queries, qkv, self._shape, self._cache, batch.spans), batch.spans.short)

    def remember(self, residual: Tensor, update: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        """Write the rows' keys and values to the cache."""
        parts, spans = self._parts, batch.spans
        qkv = parts.project(self._qkv.product(len(residual), spans.short), residual, update, self._norm)
        return parts.operations.rotate_and_store(qkv, batch.turns, self._shape, self._cache, spans, parts.dtype), qkv


class DeltaNet:
    def __init__(self, parts: Parts, weights: DeltaNetWeights, norm: Tensor, rule: DeltaRule) -> None:
        self._parts = parts
        self._rule = rule
        self._norm, self._head_norm = norm, weights.norm
        self._qkvz, self._ba = bind_weight(weights.qkvz, parts.bind), parts.bind(weights.ba)
        self._out = bind_weight(weights.out, parts.bind)

    def __call__(self, residual: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        parts, spans, eps = self._parts, batch.spans, self._parts.config.norm_eps
        inputs, gates, out = (
            linear.product(len(residual), spans.short) for linear in (self._qkvz, self._ba, self._out)
        )
        if inputs.from_norm and update is not None:
            x = torch.empty_like(residual, dtype=parts.dtype)
            qkvz = inputs.from_norm(residual, update, self._norm, eps, x)
        else:
            x = parts.norm(residual, update, self._norm)
            qkvz = inputs.run(x)
        ba = (gates.alongside or gates.run)(x)
        if spans.short:
            return out.run(parts.operations.recurrent_delta(qkvz, ba, self._rule, spans, self._head_norm, eps))
        mixed = parts.operations.chunked_delta(qkvz, ba, self._rule, spans)
        if out.from_gated_norm and mixed.shape[2] == FUSED_HEAD:
            return out.from_gated_norm(mixed, qkvz, self._head_norm, eps)
        return out.run(parts.operations.gated_norm(mixed, qkvz, self._head_norm, eps, parts.dtype))


class Mlp:
    def __init__(self, parts: Parts, weights: LayerWeights) -> None:
        self._parts = parts
        self._norm = weights.mlp_norm
        self._gate_up, self._down = bind_weight(weights.gate_up, parts.bind), bind_weight(weights.down, parts.bind)

    def __call__(self, residual: Tensor, update: Tensor, batch: Batch) -> Tensor:
        parts, rows, short = self._parts, len(residual), batch.spans.short
        gate_up, down = self._gate_up.product(rows, short), self._down.product(rows, short)
        if gate_up.into_swiglu:
            return down.run(gate_up.into_swiglu(parts.norm(residual, update, self._norm)))
        both = parts.project(gate_up, residual, update, self._norm)
        return down.from_swiglu(both) if down.from_swiglu else down.run(parts.operations.swiglu(both, parts.dtype))


class Layer:
    def __init__(self, parts: Parts, weights: LayerWeights, memory: PagedKV | DeltaRule) -> None:
        self._reduce = parts.reduce
        self._mlp = Mlp(parts, weights)
        self._mixer: Attention | DeltaNet
        if isinstance(weights.mixer, AttentionWeights) and isinstance(memory, PagedKV):
            self._mixer = Attention(parts, weights.mixer, weights.mixer_norm, memory)
        elif isinstance(weights.mixer, DeltaNetWeights) and isinstance(memory, DeltaRule):
            self._mixer = DeltaNet(parts, weights.mixer, weights.mixer_norm, memory)
        else:
            raise TypeError("a layer's weights and its memory are of different kinds")

    def __call__(self, residual: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        """Takes the previous layer's update, and returns its own."""
        update = self._reduce(self._mixer(residual, update, batch))
        return self._reduce(self._mlp(residual, update, batch))

    def remember(self, residual: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        """Only bring the layer's memory up to date. Returns a partial result that is finite if what it kept is."""
        if isinstance(self._mixer, Attention):
            return self._mixer.remember(residual, update, batch)[1]
        return self._mixer(residual, update, batch)
