"""The multi-token prediction head, which drafts the tokens after the next.

Its row at position p pairs token p with the hidden state of position p - 1. Filed under the later position like
this, a cached page depends only on the tokens that it covers.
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
    def __init__(self, context: LayerContext, weights: MtpWeights, cache: PagedKV) -> None:
        self._context = context
        self._weights = weights
        self._fc = Linear(context, weights.fc)
        self._layer = DecoderLayer(context, weights.layer, cache)

    def __call__(self, embeddings: Tensor, previous_hidden: Tensor, batch: Batch) -> Tensor:
        """Hidden states from which the model's own head predicts each row's next token."""
        residual = self._combine(embeddings, previous_hidden, batch)
        update = forward_pass.run(self._context, self._layer(residual, None, batch))
        return self._context.norm(residual, update, self._weights.norm)

    def update_cache(self, embeddings: Tensor, previous_hidden: Tensor, batch: Batch) -> None:
        """Only keep the cache up to date. With a single layer that needs neither attention nor the MLP."""
        self._layer.update_cache(self._combine(embeddings, previous_hidden, batch), None, batch)

    def _combine(self, embeddings: Tensor, previous_hidden: Tensor, batch: Batch) -> Tensor:
        token = self._context.norm(embeddings, None, self._weights.embedding_norm)
        state = self._context.norm(previous_hidden, None, self._weights.hidden_norm)
        return sum_splits(self._fc(torch.cat((token, state), dim=1), batch.is_decode))
