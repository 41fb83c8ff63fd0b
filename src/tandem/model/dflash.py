"""DFlash2: a small transformer that drafts a whole block of tokens in one pass.

Its context is not tokens but the model's residual stream after a few layers (the taps), which every draft layer turns
into keys and values. A block is the last sampled token followed by masks, and attends to itself in both directions.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tandem.kernels.metadata import AttentionHeads, PagedKV
from tandem.model.context import Batch, LayerContext
from tandem.model.linear import Linear
from tandem.model.weights import DFlashConvWeights, DFlashLayerWeights, DFlashWeights


class DynamicConv:
    """A short convolution on each side of a sublayer, whose weights depend on the sublayer's input."""

    def __init__(self, context: LayerContext, weights: DFlashConvWeights) -> None:
        self._context = context
        self._base = weights.base_kernel
        self._projection = Linear(context, weights.kernel_projection, decode_only=True)

    def before(self, x: Tensor, block: int) -> tuple[Tensor, Tensor]:
        """The sublayer's input, and the kernels for `after`."""
        kernels = self._projection(x, is_decode=True)
        return self._context.ops.dynamic_conv(x[None], kernels, self._base, 0, block, x.dtype), kernels

    def after(self, partials: Tensor, kernels: Tensor, block: int) -> Tensor:
        """The update to the residual stream."""
        return self._context.ops.dynamic_conv(partials, kernels, self._base, 1, block, torch.float32)[None]


class DFlashLayer:
    def __init__(self, context: LayerContext, weights: DFlashLayerWeights, heads: int, cache: PagedKV) -> None:
        self._context = context
        self._weights = weights
        self._cache = cache
        self._heads = AttentionHeads(heads, False, weights.q_norm, weights.k_norm, context.config.norm_eps)
        self._attention_conv = DynamicConv(context, weights.attention_conv)
        self._mlp_conv = DynamicConv(context, weights.mlp_conv)
        self._qkv = Linear(context, weights.qkv)
        self._out, self._gate_up, self._down = (
            Linear(context, weight, decode_only=True) for weight in (weights.out, weights.gate_up, weights.down)
        )

    def __call__(self, residual: Tensor, update: Tensor | None, batch: Batch) -> Tensor:
        context, block = self._context, batch.spans.width
        x, kernels = self._attention_conv.before(context.norm(residual, update, self._weights.input_norm), block)
        mixed = context.ops.window_attention(*self.update_cache(x, batch), self._heads, self._cache, batch.spans)
        update = self._attention_conv.after(self._out(mixed, is_decode=True), kernels, block)
        x, kernels = self._mlp_conv.before(context.norm(residual, update, self._weights.post_attention_norm), block)
        down = self._down.after_swiglu(self._gate_up.before_swiglu(x, is_decode=True), is_decode=True)
        return self._mlp_conv.after(down, kernels, block)

    def update_cache(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """A block's entries stay in the cache only until the context overwrites them."""
        qkv = self._qkv(x, batch.is_decode)
        return self._context.ops.rope_and_cache(qkv, batch.cos_sin, self._heads, self._cache, batch.spans, x.dtype), qkv


class DFlashModel:
    def __init__(self, context: LayerContext, weights: DFlashWeights, heads: int, caches: Sequence[PagedKV]) -> None:
        self._context = context
        self._weights = weights
        self._fc = Linear(context, weights.fc)
        self._layers = [
            DFlashLayer(context, layer, heads, cache) for layer, cache in zip(weights.layers, caches, strict=True)
        ]

    def __call__(self, residual: Tensor, batch: Batch) -> Tensor:
        """From the blocks' float32 embeddings to hidden states [rows, hidden]; each predicts its own row's token."""
        update = None
        for layer in self._layers:
            update = layer(residual, update, batch)
        return self._context.norm(residual, update, self._weights.norm)

    def update_cache(self, taps: Tensor, batch: Batch) -> None:
        """Add rows to the context. `taps`: [taps, rows, hidden]."""
        context, by_row = self._context, taps.transpose(0, 1)
        joined = by_row.new_empty(by_row.shape, dtype=context.dtype).copy_(by_row).flatten(1)
        features = context.ops.sum_splits(self._fc(joined, batch.is_decode), torch.float32)
        normed = context.norm(features, None, self._weights.hidden_norm)
        for layer in self._layers:
            layer.update_cache(normed, batch)
