"""Defines which screened logits are made exact. `kernels/head.py` explains screening."""

import torch
from torch import Tensor

from tandem.kernels.head import EXACT_TOP_K, MARGIN
from tandem.kernels.reference.sampling import largest


def rescore(logits: Tensor, hidden: Tensor, head: Tensor, errors: Tensor) -> None:
    """Replace the logit of every token that could be among a row's best with the exact logit.

    A logit's error is a sum of many small rounding errors, so its standard deviation is the length of the hidden state
    times the token's entry in `errors`. The tokens with the highest lower bounds are surely above the lowest of those
    bounds. A token whose upper bound is below that floor cannot displace any of them.
    """
    margins = MARGIN * hidden.float().norm(dim=1, keepdim=True) * errors
    floor = largest(logits - margins, min(EXACT_TOP_K, len(head))).logits.amin(1, keepdim=True)
    logits.copy_(torch.where(logits + margins > floor, hidden.float() @ head.float().T, logits))
