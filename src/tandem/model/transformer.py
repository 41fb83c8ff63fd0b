"""One rank's part of the language model."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tandem.kernels.matrix import Matrix
from tandem.kernels.metadata import DeltaRule, PagedKV
from tandem.kernels.reference.elementwise import total
from tandem.model.context import Batch, Parts, Rope
from tandem.model.layers import Layer
from tandem.model.mtp import MtpHead
from tandem.model.weights import RankWeights


class Network:
    def __init__(
        self, parts: Parts, weights: RankWeights, memories: Sequence[PagedKV | DeltaRule], device: torch.device
    ) -> None:
        """`memories` has one entry for each layer, then one for the MTP head if this rank runs it."""
        self.parts = parts
        self.rope = Rope(parts.config.rope, device)
        self._weights = weights
        self._layers = [Layer(parts, layer, memory) for layer, memory in zip(weights.layers, memories, strict=False)]
        self._head = parts.bind(weights.head, decode_only=True) if weights.head else None
        self.mtp = None
        if weights.mtp:
            assert isinstance(memories[-1], PagedKV)
            self.mtp = MtpHead(parts, weights.mtp, memories[-1])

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
            return self.parts.norm(residual, update, self._weights.final_norm)
        return residual if update is None else residual.add_(total(update))

    def remember(self, residual: Tensor, batch: Batch) -> Tensor:
        """For rows whose hidden states nobody reads, which spares most of the last layer. As `Layer.remember`."""
        update = None
        for layer in self._layers[:-1]:
            update = layer(residual, update, batch)
        return self._layers[-1].remember(residual, update, batch)

    def logits(self, hidden: Tensor) -> Tensor:
        """Partial, and perhaps wider than the vocabulary."""
        assert self._head is not None
        return self.parts.mesh.gather(self._head(hidden, decoding=True))

    def _rows(self, matrix: Matrix | None, tokens: Tensor) -> Tensor:
        """Each rank holds a range of the vocabulary and contributes zeros for the rest."""
        assert matrix is not None
        shard = self.parts.shard
        if shard.tp_size == 1:
            return matrix.dequantize(self.parts.dtype, tokens)
        local = tokens - shard.vocab.start
        held = local.clamp(0, shard.vocab.size - 1)
        rows = matrix.dequantize(self.parts.dtype, held).masked_fill_((held != local)[:, None], 0)
        return self.parts.mesh.reduce(rows[None])[0]
