"""Computes log-probabilities. This runs outside the graphs, and only for requests that ask for them."""

from collections.abc import Callable

import torch
from torch import Tensor

from tandem.contracts.request import MAX_LOGPROBS, Logprobs
from tandem.device.accelerator import Accelerator
from tandem.kernels.reference.elementwise import sum_splits
from tandem.model.transformer import Transformer

_ROWS_AT_ONCE = 32


def score_tokens(
    model: Transformer, accelerator: Accelerator, hidden: Tensor, tokens: Tensor, alternatives: int
) -> Callable[[], list[Logprobs]]:
    """Start scoring `tokens`, one for each row of `hidden`. Call the returned function once the device has finished."""
    vocab_size = model.context.config.vocab_size
    scores, best = [], []
    for rows, chosen in zip(hidden.split(_ROWS_AT_ONCE), tokens.split(_ROWS_AT_ONCE), strict=True):
        logprobs = sum_splits(model.logits(rows))[:, :vocab_size].log_softmax(1)
        # Every request runs the kernel with the count at which it was tested. Another count would be compiled anew.
        top = model.context.ops.top_logprobs(logprobs, min(max(MAX_LOGPROBS, alternatives), vocab_size))
        scores.append(torch.cat((logprobs.gather(1, chosen[:, None]), top.logits[:, :alternatives]), dim=1))
        best.append(top.tokens[:, :alternatives])
    host_scores, host_best = accelerator.download(torch.cat(scores)), accelerator.download(torch.cat(best))
    return lambda: [
        Logprobs(own, tuple(zip(others, values, strict=True)))
        for (own, *values), others in zip(host_scores.tolist(), host_best.tolist(), strict=True)
    ]
