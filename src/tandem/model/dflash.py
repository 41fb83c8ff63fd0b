"""Implements DFlash2, a small transformer that drafts a whole block of tokens in one pass.

The draft model does not read the earlier tokens. It reads their taps (see `DFlashConfig.taps`), from which each draft
layer makes its keys and values. A block is the last sampled token followed by mask tokens. The rows of a block attend
to each other in both directions, and each mask row predicts the token at its own position.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tandem.contracts.shard import DraftShard
from tandem.kernels.metadata import AttentionHeads, PagedKV
from tandem.model.context import Batch, LayerContext
from tandem.model.linear import Linear
from tandem.model.weights import DFlashConvWeights, DFlashLayerWeights, DFlashWeights


class DynamicConv:
    """Two short convolutions over a block's rows, one before a sublayer and one after it.

    The coefficients are a fixed base plus a part that is computed from the sublayer's input.
    """

    def __init__(self, context: LayerContext, weights: DFlashConvWeights) -> None:
        self._context = context
        self._base = weights.base_kernel
        self._projection = Linear(context, weights.kernel_projection, decode_only=True)

    def before(self, x: Tensor, block: int) -> tuple[Tensor, Tensor]:
        """Convolve the sublayer's input. Returns the result, and the computed coefficients that `after` needs."""
        kernels = self._projection(x, is_decode=True)
        return self._context.ops.dynamic_conv(x[None], kernels, self._base, 0, block, x.dtype), kernels

    def after(self, partials: Tensor, kernels: Tensor, block: int) -> Tensor:
        """Convolve the sublayer's output. Returns the update to the residual stream."""
        return self._context.ops.dynamic_conv(partials, kernels, self._base, 1, block, torch.float32)[None]


class DFlashLayer:
    """One layer of the draft model: sliding-window attention and an MLP, each inside a `DynamicConv`."""

    def __init__(self, context: LayerContext, weights: DFlashLayerWeights, own: DraftShard, cache: PagedKV) -> None:
        self._context = context
        self._weights = weights
        self._cache = cache
        self._is_split = own.is_split
        self._heads = AttentionHeads(own.heads.size, False, weights.q_norm, weights.k_norm, context.config.norm_eps)
        self._attention_conv = DynamicConv(context, weights.attention_conv)
        self._mlp_conv = DynamicConv(context, weights.mlp_conv)
        self._qkv = Linear(context, weights.qkv)
        self._out = Linear(context, weights.out, decode_only=True)
        self._gate_up = Linear(context, weights.gate_up, decode_only=True)
        self._down = Linear(context, weights.down, decode_only=True)

    def __call__(self, residual: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        """Run the layer on the blocks' rows. Takes the previous layer's update, and returns this layer's update."""
        context, block = self._context, batch.spans.max_query_len
        x, kernels = self._attention_conv.before(context.norm(residual, update, self._weights.input_norm), block)
        queries, qkv = self.update_cache(x, batch)
        mixed = context.ops.window_attention(queries, qkv, self._heads, self._cache, batch.spans)
        update = self._attention_conv.after(self._all_reduce(self._out(mixed, is_decode=True)), kernels, block)
        x, kernels = self._mlp_conv.before(context.norm(residual, update, self._weights.post_attention_norm), block)
        down = self._down.after_swiglu(self._gate_up.before_swiglu(x, is_decode=True), is_decode=True)
        return self._mlp_conv.after(self._all_reduce(down), kernels, block)

    def update_cache(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Write the keys and values of `x` to the cache. Returns the queries and the QKV projection's partials.

        A block's own keys and values are temporary. Those of the accepted tokens' taps overwrite them later.
        """
        qkv = self._qkv(x, batch.is_decode)
        queries = self._context.ops.rope_and_cache(qkv, batch.cos_sin, self._heads, self._cache, batch.spans, x.dtype)
        return queries, qkv

    def _all_reduce(self, partials: Tensor) -> Tensor:
        return self._context.all_reduce(partials) if self._is_split else partials


class DFlashModel:
    """The layers of the DFlash2 draft model. The embedding and the output head are the target model's."""

    def __init__(
        self, context: LayerContext, weights: DFlashWeights, own: DraftShard, caches: Sequence[PagedKV]
    ) -> None:
        self._context = context
        self._weights = weights
        self._fc = Linear(context, weights.fc)
        self._layers = [
            DFlashLayer(context, layer, own, cache) for layer, cache in zip(weights.layers, caches, strict=True)
        ]

    def __call__(self, residual: Tensor, batch: Batch) -> Tensor:
        """Turn the blocks' float32 embeddings into hidden states [rows, hidden]. Each row predicts its own token."""
        update = None
        for layer in self._layers:
            update = layer(residual, update, batch)
        return self._context.norm(residual, update, self._weights.norm)

    def update_cache(self, taps: Tensor, batch: Batch) -> None:
        """Add tokens to the draft model's context, given their `taps` [taps, rows, hidden]."""
        context, by_row = self._context, taps.transpose(0, 1)
        joined = by_row.new_empty(by_row.shape, dtype=context.dtype).copy_(by_row).flatten(1)
        features = context.ops.sum_splits(self._fc(joined, batch.is_decode), torch.float32)
        normed = context.norm(features, None, self._weights.hidden_norm)
        for layer in self._layers:
            layer.update_cache(normed, batch)
