"""Connects a rank to the other ranks of its stage and of its pipeline. With one rank, nothing is ever exchanged."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tandem.contracts.shard import Shard
from tandem.device.accelerator import Accelerator
from tandem.device.links.host import HostLink
from tandem.device.links.link import Link
from tandem.host.mailbox import Bytes
from tandem.host.rendezvous import Rendezvous


@dataclass(frozen=True)
class Pipeline:
    """To this rank's counterpart in the next stage, and from the one in the previous."""

    send: Callable[[Bytes], None] | None = None
    receive: Callable[[Bytes], None] | None = None


class ParallelGroups:
    """One rank's connections: to the other ranks of its stage, and to the stages before and after it."""

    def __init__(
        self,
        shard: Shard,
        accelerator: Accelerator,
        stage: Rendezvous | None = None,
        link: Link | None = None,
        prefill_link: HostLink | None = None,
        pipeline: Pipeline | None = None,
    ) -> None:
        """`stage` and `link` join the ranks of this stage. `prefill_link` overlaps a prefill's exchanges."""
        self.shard = shard
        self._accelerator = accelerator
        self._stage = stage
        self._link = link
        self._prefill_link = prefill_link
        self._pipeline = pipeline or Pipeline()

    @property
    def overlaps(self) -> bool:
        return self._prefill_link is not None

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum `x` [rows, width] over the stage's ranks. Returns partials [any, rows, width]."""
        return self._link.all_reduce(x) if self._link else x[None]

    def start_all_reduce(self, x: Tensor) -> Callable[[], Tensor]:
        """Start an `all_reduce` that runs beside other work.

        This needs `overlaps`. Call the returned functions in order.
        """
        assert self._prefill_link is not None
        return self._prefill_link.start_all_reduce(x)

    def all_gather(self, x: Tensor) -> Tensor:
        """Join the ranks' `x` [rows, width] side by side. Returns [rows, ranks * width]."""
        return self._link.all_gather(x).transpose(0, 1).flatten(1) if self._link else x

    def check(self) -> None:
        """Call once the device has finished a step, before trusting its results."""
        if self._link:
            self._link.check()

    def all_gather_object(self, value: Any) -> list[Any]:
        """Return every rank's `value`, which JSON must be able to hold.

        The stage's ranks use this to decide together at start-up.
        """
        return self._stage.all_gather(value) if self._stage else [value]

    def all_max(self, figures: list[float]) -> list[float]:
        """Return the largest of each figure among the stage's ranks, so that they all decide alike."""
        return [max(column) for column in zip(*self.all_gather_object(figures), strict=True)]

    def send(self, host: Tensor) -> None:
        assert self._pipeline.send is not None
        self._pipeline.send(_bytes(host))

    def receive(self, out: Tensor) -> None:
        assert self._pipeline.receive is not None
        host = self._accelerator.pinned_empty(out.shape, out.dtype) if self._accelerator.is_card else out
        self._pipeline.receive(_bytes(host))
        out.copy_(host, non_blocking=True)


def _bytes(host: Tensor) -> Bytes:
    return host.view(-1).view(torch.uint8).numpy()
