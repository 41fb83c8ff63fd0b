"""Defines the interface of a tensor-parallel link."""

from typing import Protocol

from torch import Tensor


class Link(Protocol):
    """Exchanges tensors between the ranks of one pipeline stage.

    All ranks must make the same calls, with the same shapes and types. A call may be made while a graph is being
    captured. The link then cuts the graph wherever it has to.
    """

    def all_gather(self, x: Tensor) -> Tensor:
        """Gather a contiguous `x` from all ranks into a [ranks, *x.shape] tensor."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """Return [n, *x.shape] partial sums that add up to the sum of `x` over all ranks.

        Every rank gets the same bits. `x` may be overwritten, and the result is valid only until the next call.
        """

    def check(self) -> None:
        """Raise if an exchange timed out in work that the device has finished. Any thread may call this."""
