"""One rank's part of the language model."""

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
    def __init__(
        self, context: LayerContext, weights: RankWeights, states: Sequence[PagedKV | GdnState], device: torch.device
    ) -> None:
        self.context = context
        self.rope = Rope(context.config.rope, device)
        self.taps = taps_before(context.config, context.shard.layers.stop)
        """The layers whose output the drafter reads, as far as this stage."""
        self.received_taps = len(taps_before(context.config, context.shard.layers.start))
        self._weights = weights
        self._layers = [DecoderLayer(context, *layer) for layer in zip(weights.layers, states, strict=True)]
        self._head = Linear(context, weights.head, decode_only=True) if weights.head else None

    def embed(self, tokens: Tensor) -> Tensor:
        """[rows] to [rows, hidden]."""
        return self._lookup(self._weights.embedding, tokens)

    def head_rows(self, tokens: Tensor) -> Tensor:
        """The output head's rows for these tokens: [rows, hidden]."""
        return self._lookup(self._weights.head, tokens)

    def forward(self, residual: Tensor, batch: Batch) -> ForwardPass:
        """[rows, hidden]: the final hidden states on the last stage; before it, the float32 residual stream."""
        update = None
        for index, layer in enumerate(self._layers, self.context.shard.layers.start):
            update = yield from layer(residual, update, batch)
            if batch.taps is not None and index in self.taps:
                whole = update[0] if len(update) == 1 else sum_splits(update)
                torch.add(residual, whole, out=batch.taps[self.taps.index(index)])
        if self._weights.final_norm is not None:
            return self.context.norm(residual, update, self._weights.final_norm)
        return residual if update is None else residual.add_(sum_splits(update))

    def update_cache(self, residual: Tensor, batch: Batch) -> ForwardPass:
        """For rows whose hidden states nobody reads, which spares most of the last layer. [rows, any], to check."""
        update = None
        for layer in self._layers[:-1]:
            update = yield from layer(residual, update, batch)
        return self._layers[-1].update_cache(residual, update, batch).transpose(0, 1).flatten(1)

    def logits(self, hidden: Tensor) -> Tensor:
        """Partials [splits, rows, at least the vocabulary]."""
        assert self._head is not None
        return self.context.all_gather(self._head(hidden, is_decode=True))

    def _lookup(self, table: Matrix | None, tokens: Tensor) -> Tensor:
        """Each rank holds a range of the vocabulary and contributes zeros for the rest, so the sum is exact."""
        assert table is not None
        shard, dtype = self.context.shard, self.context.dtype
        if shard.tp_size == 1:
            return table.dequantize(dtype, tokens)
        local = tokens - shard.vocab.start
        held = local.clamp(0, shard.vocab.size - 1)
        rows = table.dequantize(dtype, held).masked_fill_((held != local)[:, None], 0)
        return self.context.groups.all_reduce(rows).sum(0)
