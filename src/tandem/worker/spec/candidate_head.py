"""Finds the likeliest tokens of each row of a DFlash2 block, from which the selector then picks a chain of drafts."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from tandem.kernels.head import LowBitHead
from tandem.kernels.metadata import Candidates
from tandem.kernels.reference.sampling import largest
from tandem.model.transformer import Transformer


class CandidateHead:
    """Scores the whole vocabulary with the low-bit copy of the output head, or else with the head itself."""

    def __init__(
        self, model: Transformer, low_bit: LowBitHead | None, top_k: Callable[[Tensor, int], Candidates], count: int
    ) -> None:
        """Each row gets `count` candidates."""
        self._context = model.context
        self._top_k = top_k
        self._count = count
        self._multiply: Callable[[Tensor], Tensor] = model.own_logits
        self._low_bit = None
        if low_bit and not (gemm := model.context.select_gemm(low_bit.matrix, "decode")).dequantizes:
            self._multiply, self._low_bit = gemm.run, low_bit

    def candidates(self, hidden: Tensor) -> Candidates:
        """Return the best tokens for each row of `hidden`. Every rank gets the same result."""
        context, vocab = self._context, self._context.shard.vocab
        logits = self._multiply(hidden)
        if context.real_tokens < vocab.size:
            logits[..., context.real_tokens :] = -math.inf
        own = self._top_k(logits, min(self._count, vocab.size))
        if context.shard.tp_size == 1:
            return own  # The selector compares only within a row, so the row's mean logit may be left out.
        if self._low_bit:
            own.logits.add_(self._low_bit.mean_logits(hidden))
        # Tokens travel as float32 beside their logits, so that one exchange serves. They are exact up to 2^24.
        gathered = context.groups.all_gather(torch.cat((own.logits, (own.tokens + vocab.start).float()), dim=1))
        all_logits, all_tokens = gathered.unflatten(1, (context.shard.tp_size, 2, -1)).unbind(2)
        best = largest(all_logits.flatten(1), self._count)
        tokens = all_tokens.flatten(1).gather(1, best.tokens).long()
        # Padding and a failed exchange give tokens outside the vocabulary, at which the selector must not read.
        return Candidates(best.logits, tokens.clamp_(0, context.config.vocab_size - 1))
