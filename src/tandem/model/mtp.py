"""Implements the multi-token prediction (MTP) head, which drafts the tokens that follow the next token.

The head's input at position p is the embedding of token p and the model's hidden state at position p - 1. The pair is
cached under position p, not p - 1. So a cached page depends only on the tokens up to its end, and the prefix cache can
share it like any other page.
"""

import torch
from torch import Tensor

from tandem.kernels.metadata import PagedKV
from tandem.kernels.reference.elementwise import sum_splits
from tandem.model import forward_pass
from tandem.model.context import Batch, LayerContext
from tandem.model.layers import DecoderLayer
from tandem.model.linear import Linear
from tandem.model.weights import MtpWeights


class MtpHead:
    """One extra decoder layer with its own KV cache. It uses the model's embedding and output head."""

    def __init__(self, context: LayerContext, weights: MtpWeights, cache: PagedKV) -> None:
        self._context = context
        self._weights = weights
        self._fc = Linear(context, weights.fc)
        self._layer = DecoderLayer(context, weights.layer, cache)

    def __call__(self, embeddings: Tensor, previous_hidden: Tensor, batch: Batch) -> Tensor:
        """Return hidden states [rows, hidden], from which the model's output head predicts each row's next token."""
        residual = self._combine(embeddings, previous_hidden, batch)
        update = forward_pass.run(self._context, self._layer(residual, None, batch))
        return self._context.norm(residual, update, self._weights.norm)

    def update_cache(self, embeddings: Tensor, previous_hidden: Tensor, batch: Batch) -> None:
        """Write the rows' keys and values to the cache.

        The head has one layer, so attention and the MLP are skipped.
        """
        self._layer.update_cache(self._combine(embeddings, previous_hidden, batch), None, batch)

    def _combine(self, embeddings: Tensor, previous_hidden: Tensor, batch: Batch) -> Tensor:
        """Normalise both inputs, and project them together to one float32 residual stream."""
        token = self._context.norm(embeddings, None, self._weights.embedding_norm)
        state = self._context.norm(previous_hidden, None, self._weights.hidden_norm)
        return sum_splits(self._fc(torch.cat((token, state), dim=1), batch.is_decode))
