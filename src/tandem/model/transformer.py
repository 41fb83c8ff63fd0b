"""Runs one rank's part of the language model."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tandem.contracts.drafter import taps_before
from tandem.kernels.matrix import Matrix
from tandem.kernels.metadata import GdnState, PagedKV
from tandem.kernels.reference.elementwise import sum_splits
from tandem.model.context import Batch, LayerContext
from tandem.model.forward_pass import ForwardPass
from tandem.model.layers import DecoderLayer
from tandem.model.linear import Linear
from tandem.model.rope import Rope
from tandem.model.weights import RankWeights


class Transformer:
    """The decoder layers of one pipeline stage, with the embedding and the output head if this stage holds them."""

    def __init__(
        self, context: LayerContext, weights: RankWeights, states: Sequence[PagedKV | GdnState], device: torch.device
    ) -> None:
        self.context = context
        self.rope = Rope(context.config.rope, device)
        self.taps = taps_before(context.config, context.shard.layers.stop)
        """The layers that give a tap (see `DFlashConfig.taps`), in this stage and in earlier stages."""
        self.received_taps = len(taps_before(context.config, context.shard.layers.start))
        """How many of those taps come from earlier stages."""
        self._weights = weights
        self._layers = [DecoderLayer(context, *layer) for layer in zip(weights.layers, states, strict=True)]
        self._head = Linear(context, weights.head, decode_only=True) if weights.head else None

    def embed(self, tokens: Tensor) -> Tensor:
        """Return the embeddings [rows, hidden] of `tokens` [rows]."""
        return self._lookup(self._weights.embedding, tokens)

    def head_rows(self, tokens: Tensor) -> Tensor:
        """Return the output head's weight rows [rows, hidden] for these tokens."""
        return self._lookup(self._weights.head, tokens)

    def forward(self, residual: Tensor, batch: Batch) -> ForwardPass:
        """Run this stage's layers, and write the taps to `batch.taps`.

        The last stage returns the final hidden states [rows, hidden]. An earlier stage returns the float32 residual
        stream, which is the next stage's input.
        """
        update = None
        for index, layer in enumerate(self._layers, self.context.shard.layers.start):
            update = yield from layer(residual, update, batch)
            if batch.taps is not None and index in self.taps:
                whole = update[0] if len(update) == 1 else sum_splits(update)
                torch.add(residual, whole, out=batch.taps[self.taps.index(index)])
        if self._weights.final_norm is not None:
            return self.context.norm(residual, update, self._weights.final_norm)
        if update is not None:
            residual.add_(sum_splits(update))
        return residual

    def update_cache(self, residual: Tensor, batch: Batch) -> ForwardPass:
        """Run a prefill only to fill the KV cache and the recurrent state. Skips most of the last layer.

        Returns a [rows, n] tensor that the caller uses only to check for NaN.
        """
        update = None
        for layer in self._layers[:-1]:
            update = yield from layer(residual, update, batch)
        return self._layers[-1].update_cache(residual, update, batch).transpose(0, 1).flatten(1)

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits as partials [splits, rows, columns]. Columns beyond the vocabulary are padding."""
        return self.context.all_gather(self.own_logits(hidden))

    def own_logits(self, hidden: Tensor) -> Tensor:
        """Return the logits of this rank's part of the vocabulary, as partials."""
        assert self._head is not None
        return self._head(hidden, is_decode=True)

    def _lookup(self, table: Matrix | None, tokens: Tensor) -> Tensor:
        """Return the rows of `table` for these tokens, whichever rank holds them.

        Each rank holds a range of the vocabulary, and contributes zeros for other tokens. So the all-reduce is exact.
        """
        assert table is not None
        shard, dtype = self.context.shard, self.context.dtype
        if shard.tp_size == 1:
            return table.dequantize(dtype, tokens)
        local = tokens - shard.vocab.start
        held = local.clamp(0, shard.vocab.size - 1)
        rows = table.dequantize(dtype, held).masked_fill_((held != local)[:, None], 0)
        return self.context.groups.all_reduce(rows).sum(0)
