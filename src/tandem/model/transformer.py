"""One rank's part of the language model."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tandem.kernels.matrix import Matrix
from tandem.kernels.metadata import GdnState, PagedKV
from tandem.kernels.reference.elementwise import sum_splits
from tandem.model.context import Batch, LayerContext, Rope
from tandem.model.layers import Layer
from tandem.model.mtp import MtpHead
from tandem.model.weights import RankWeights


class Transformer:
    def __init__(
        self,
        context: LayerContext,
        weights: RankWeights,
        layer_states: Sequence[PagedKV | GdnState],
        device: torch.device,
    ) -> None:
        """`layer_states` has one entry for each layer, then one for the MTP head if this rank runs it."""
        self.context = context
        self.rope = Rope(context.config.rope, device)
        self._weights = weights
        self._layers = [
            Layer(context, layer, memory) for layer, memory in zip(weights.layers, layer_states, strict=False)
        ]
        self._head = context.bind(weights.head, decode_only=True) if weights.head else None
        self.mtp = None
        if weights.mtp:
            assert isinstance(layer_states[-1], PagedKV)
            self.mtp = MtpHead(context, weights.mtp, layer_states[-1])

    def embed(self, tokens: Tensor) -> Tensor:
        return self._rows(self._weights.embedding, tokens)

    def head_rows(self, tokens: Tensor) -> Tensor:
        return self._rows(self._weights.head, tokens)

    def __call__(self, residual: Tensor, batch: Batch) -> Tensor:
        """The final hidden states on the last stage; before it, the float32 residual stream to pass on."""
        update = None
        for layer in self._layers:
            update = layer(residual, update, batch)
        if self._weights.final_norm is not None:
            return self.context.norm(residual, update, self._weights.final_norm)
        return residual if update is None else residual.add_(sum_splits(update))

    def update_cache(self, residual: Tensor, batch: Batch) -> Tensor:
        """For rows whose hidden states nobody reads, which spares most of the last layer. As `Layer.update_cache`."""
        update = None
        for layer in self._layers[:-1]:
            update = layer(residual, update, batch)
        return self._layers[-1].update_cache(residual, update, batch)

    def logits(self, hidden: Tensor) -> Tensor:
        """Partial, and perhaps wider than the vocabulary."""
        assert self._head is not None
        return self.context.groups.all_gather(self._head(hidden, decoding=True))

    def _rows(self, matrix: Matrix | None, tokens: Tensor) -> Tensor:
        """Each rank holds a range of the vocabulary and contributes zeros for the rest."""
        assert matrix is not None
        shard = self.context.shard
        if shard.tp_size == 1:
            return matrix.dequantize(self.context.dtype, tokens)
        local = tokens - shard.vocab.start
        held = local.clamp(0, shard.vocab.size - 1)
        rows = matrix.dequantize(self.context.dtype, held).masked_fill_((held != local)[:, None], 0)
        return self.context.groups.all_reduce(rows[None])[0]
