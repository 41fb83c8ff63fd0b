"""What every tensor-parallel link does. All ranks make the same calls, with the same shapes and types."""

from typing import Protocol

from torch import Tensor


class Link(Protocol):
    """Calls may be made while a graph is being captured: a link breaks the graph wherever it has to."""

    def all_gather(self, x: Tensor) -> Tensor:
        """Contiguous `x` to [ranks, *x.shape]."""

    def all_reduce(self, x: Tensor) -> Tensor:
        """Partials [any, *x.shape], the same bits on every rank, that add up to the sum. `x` may be overwritten.

        Use the result before the next call.
        """

    def check(self) -> None:
        """Raises if work that the device has finished met a timeout. Any thread may call this."""
