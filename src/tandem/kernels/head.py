"""Defines the low-bit copy of the output head, and the kernel that makes the copy's best logits exact.

The output head is the largest matrix that a decode step reads, but sampling needs only each row's few best logits. So a
step can *screen* the vocabulary with the copy, which is a quarter of the size. It then *rescores* the tokens that could
be among the best, from their rows of the head itself. `reference/head.py` defines which tokens those are.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from tandem.kernels.matrix import Matrix

EXACT_TOP_K = 20
"""How many of each row's best logits are exact after rescoring. This is the top-k that Qwen recommends."""
MARGIN = 4.0
"""How far a screened logit is taken to be from the exact logit at most, in standard deviations of its error.

A token is missed only if its own error and a rival's add up to twice this margin.
"""


@dataclass(frozen=True, eq=False)
class LowBitHead:
    """An INT4 copy of one rank's rows of the output head."""

    matrix: Matrix
    """The rows less `mean`. Rare tokens' rows share a large part, which would otherwise use up most of the 4 bits."""
    mean: Tensor
    """float32 [hidden]: the mean of the rows."""
    errors: Tensor
    """float32 [rows]: the root mean square of each row's rounding errors."""

    def mean_logits(self, hidden: Tensor) -> Tensor:
        """Return float32 [rows, 1], which turns the product of `hidden` and `matrix` into logits when it is added."""
        return (hidden * self.mean).sum(1, keepdim=True)


Rescore = Callable[[Tensor, Tensor, Tensor, Tensor], None]
"""Takes float32 logits [rows, tokens], hidden states [rows, hidden], the head [tokens, hidden] and `LowBitHead.errors`.

It replaces logits in place: those that the reference replaces, and perhaps more. A row that is not finite stays so.
"""
