"""One decoder layer: attention or Gated DeltaNet, then the MLP.

Every block returns a partial result, which the next norm adds to the float32 residual stream.
"""

from torch import Tensor

from tandem.checkpoint.weights import AttentionWeights, DeltaNetWeights, LayerWeights
from tandem.kernels.arguments import AttentionHeads, DeltaRule, PagedKV
from tandem.kernels.products import FUSED_HEAD
from tandem.model.batch import Batch, Parts
from tandem.model.linear import bind_weight


class Attention:
    def __init__(self, parts: Parts, weights: AttentionWeights, cache: PagedKV) -> None:
        config = parts.config
        self._operations = parts.operations
        self._cache = cache
        self._qkv, self._out = bind_weight(weights.qkv, parts.bind), bind_weight(weights.out, parts.bind)
        self._shape = AttentionHeads(
            parts.shard.heads.size, config.attention_gate, weights.q_norm, weights.k_norm, config.norm_eps
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        queries, qkv = self.remember(x, batch)
        attend = self._operations.short_attention if batch.spans.short else self._operations.long_attention
        return self._out(attend(queries, qkv, self._shape, self._cache, batch.spans), batch.spans.short)

    def remember(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Write the rows' keys and values to the cache."""
        qkv = self._qkv(x, batch.spans.short)
        return self._operations.rotate_and_store(qkv, batch.turns, self._shape, self._cache, batch.spans, x.dtype), qkv


class DeltaNet:
    def __init__(self, parts: Parts, weights: DeltaNetWeights, rule: DeltaRule) -> None:
        self._operations = parts.operations
        self._eps = parts.config.norm_eps
        self._rule = rule
        self._norm = weights.norm
        self._qkvz, self._ba = bind_weight(weights.qkvz, parts.bind), parts.bind(weights.ba)
        self._out = bind_weight(weights.out, parts.bind)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        operations, spans = self._operations, batch.spans
        gates, out = self._ba.product(x.shape[0], spans.short), self._out.product(x.shape[0], spans.short)
        qkvz = self._qkvz(x, spans.short)
        ba = (gates.alongside or gates.run)(x)
        if spans.short:
            return out.run(operations.recurrent_delta(qkvz, ba, self._rule, spans, self._norm, self._eps))
        mixed = operations.chunked_delta(qkvz, ba, self._rule, spans)
        if out.from_gated_norm and mixed.shape[2] == FUSED_HEAD:
            return out.from_gated_norm(mixed, qkvz, self._norm, self._eps)
        return out.run(operations.gated_norm(mixed, qkvz, self._norm, self._eps, x.dtype))


class Mlp:
    def __init__(self, parts: Parts, weights: LayerWeights) -> None:
        self._parts = parts
        self._norm = weights.mlp_norm
        self._gate_up, self._down = bind_weight(weights.gate_up, parts.bind), bind_weight(weights.down, parts.bind)

    def __call__(self, residual: Tensor, update: Tensor, batch: Batch) -> Tensor:
        """With the norm before it."""
        parts, rows, short = self._parts, residual.shape[0], batch.spans.short
        gate_up, down = self._gate_up.product(rows, short), self._down.product(rows, short)
        if gate_up.into_swiglu:
            return down.run(gate_up.into_swiglu(parts.norm(residual, update, self._norm)))
        if gate_up.from_norm:
            both = gate_up.from_norm(residual, update, self._norm, parts.config.norm_eps)
        else:
            both = gate_up.run(parts.norm(residual, update, self._norm))
        return down.from_swiglu(both) if down.from_swiglu else down.run(parts.operations.swiglu(both, parts.dtype))


class Layer:
    def __init__(self, parts: Parts, weights: LayerWeights, memory: PagedKV | DeltaRule) -> None:
        self._parts = parts
        self._weights = weights
        self._mlp = Mlp(parts, weights)
        self._mixer: Attention | DeltaNet
        if isinstance(weights.mixer, AttentionWeights) and isinstance(memory, PagedKV):
            self._mixer = Attention(parts, weights.mixer, memory)
        elif isinstance(weights.mixer, DeltaNetWeights) and isinstance(memory, DeltaRule):
            self._mixer = DeltaNet(parts, weights.mixer, memory)
        else:
            raise TypeError("a layer's weights and its memory are of different kinds")

    def __call__(self, residual: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        """Takes the previous layer's update, and returns its own."""
        reduce = self._parts.reduce
        update = reduce(self._mixer(self._parts.norm(residual, update, self._weights.mixer_norm), batch))
        return reduce(self._mlp(residual, update, batch))

    def remember(self, residual: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        """Only bring the layer's memory up to date. Returns a partial result that is finite if what it kept is."""
        x = self._parts.norm(residual, update, self._weights.mixer_norm)
        return self._mixer.remember(x, batch)[1] if isinstance(self._mixer, Attention) else self._mixer(x, batch)
