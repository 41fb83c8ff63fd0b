"""A rank's place among the others. On one card every exchange does nothing."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tandem.contracts.shard import Shard
from tandem.device.accelerator import Accelerator
from tandem.device.communicators import DeviceLink, HostLink, Link
from tandem.device.graphs import GraphCapturer


class ParallelGroups:
    def __init__(
        self,
        shard: Shard,
        capturer: GraphCapturer,
        link: Link | None = None,
        link_in_graphs: bool = False,
        peers: HostLink | None = None,
        pipeline: HostLink | None = None,
    ) -> None:
        """`link` and `peers` join the ranks of this stage; `pipeline` joins this rank's counterpart in each stage."""
        self.shard = shard
        self._capturer = capturer
        self._link = link
        self._link_in_graphs = link_in_graphs
        self._peers = peers
        self._pipeline = pipeline

    def all_reduce(self, x: Tensor) -> Tensor:
        """[rows, width] to partials [any, rows, width] that add up to the sum over the stage's ranks."""
        if self._link:
            self._exchange(partial(self._link.all_reduce, x))
        return x[None]

    def all_gather(self, x: Tensor) -> Tensor:
        """[rows, width] to [rows, ranks * width]."""
        if self._link is None:
            return x
        parts = x.new_empty((self.shard.tp_size, *x.shape))
        self._exchange(partial(self._link.all_gather, parts, x))
        return parts.transpose(0, 1).flatten(1)

    def all_gather_object(self, value: Any) -> list[Any]:
        """Anything that JSON can hold, from each of the stage's ranks. For decisions at start-up."""
        if self._peers is None:
            return [value]
        text = json.dumps(value).encode()
        padded = bytearray(text.ljust(int(self.all_max([len(text)])[0])))
        return [
            json.loads(part.numpy().tobytes())
            for part in self._peers.exchange(torch.frombuffer(padded, dtype=torch.uint8))
        ]

    def all_max(self, figures: list[float]) -> list[float]:
        """The largest of each figure among the stage's ranks, so that they all decide alike."""
        if self._peers is None:
            return figures
        return self._peers.exchange(torch.tensor(figures, dtype=torch.float64)).amax(0).tolist()

    def send(self, host: Tensor) -> None:
        assert self._pipeline is not None
        self._pipeline.send(host, self.shard.stage + 1)

    def receive(self, out: Tensor) -> None:
        assert self._pipeline is not None
        self._pipeline.receive(out, self.shard.stage - 1)

    def _exchange(self, exchange: Callable[[], None]) -> None:
        if self._link_in_graphs:
            exchange()
        else:
            self._capturer.graph_break(exchange)


def init_parallel_groups(
    shard: Shard,
    accelerator: Accelerator,
    capturer: GraphCapturer,
    store: dist.Store,
    address: str,
    link: str,
    graphed: bool,
) -> ParallelGroups:
    """`address` is this machine's, as the other ranks reach it."""
    peers = pipeline = None
    if shard.tp_size > 1:
        stage_store = dist.PrefixStore(f"stage {shard.stage}", store)
        peers = HostLink(accelerator, stage_store, shard.tp_rank, shard.tp_size, address)
    if shard.stages > 1:
        lane_store = dist.PrefixStore(f"lane {shard.tp_rank}", store)
        pipeline = HostLink(accelerator, lane_store, shard.stage, shard.stages, address)
    if peers is None or link != "device":
        return ParallelGroups(shard, capturer, peers, False, peers, pipeline)
    cards = DeviceLink(accelerator, dist.PrefixStore(f"cards {shard.stage}", store), shard.tp_rank, shard.tp_size)
    return ParallelGroups(shard, capturer, cards, graphed, peers, pipeline)
