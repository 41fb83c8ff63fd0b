"""The two ways that ranks exchange tensors. Both work in place on device tensors."""

import datetime
import sys
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from tandem.contracts.messages import Rendezvous
from tandem.device.accelerator import Accelerator

_TIMEOUT = datetime.timedelta(hours=24)
"""Deadlines are the supervisor's: one rank may rightly wait long while another loads or compiles."""


def open_store(rendezvous: Rendezvous, rank: int, ranks: int) -> dist.Store:
    if not rendezvous.file:
        return dist.TCPStore(
            rendezvous.host, rendezvous.port, ranks, rank == 0, _TIMEOUT, use_libuv=sys.platform != "win32"
        )
    store = dist.FileStore(rendezvous.file, ranks)
    store.set_timeout(_TIMEOUT)
    return store


class Link(Protocol):
    def all_reduce(self, tensor: Tensor) -> None:
        """Every rank ends with the same sum, bit for bit."""

    def all_gather(self, out: Tensor, part: Tensor) -> None:
        """`out` is [ranks, *part.shape]."""


class DeviceLink:
    """NCCL or XCCL, as the process's default group."""

    def __init__(self, accelerator: Accelerator, store: dist.Store, rank: int, ranks: int) -> None:
        dist.init_process_group(
            accelerator.collective_backend, store=store, rank=rank, world_size=ranks, timeout=_TIMEOUT
        )

    def all_reduce(self, tensor: Tensor) -> None:
        dist.all_reduce(tensor)

    def all_gather(self, out: Tensor, part: Tensor) -> None:
        dist.all_gather_into_tensor(out.view(-1), part.view(-1))


class HostLink:
    """Pinned memory and gloo. It needs no peer-to-peer, and works on Windows and for two ranks on one card."""

    def __init__(self, accelerator: Accelerator, store: dist.Store, rank: int, ranks: int, address: str) -> None:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=address)]
        options._timeout = _TIMEOUT
        self._group = gloo(store, rank, ranks, options)
        self._accelerator = accelerator
        self._rank = rank
        self._ranks = ranks

    def all_reduce(self, tensor: Tensor) -> None:
        # Adding in rank order, on the card, gives each row the same sum whatever the size of the batch.
        parts = self.exchange(self._to_host(tensor)).to(tensor.device, non_blocking=True)
        torch.sum(parts, 0, out=tensor)

    def all_gather(self, out: Tensor, part: Tensor) -> None:
        out.copy_(self.exchange(self._to_host(part)), non_blocking=True)

    def exchange(self, mine: Tensor) -> Tensor:
        """Every rank's host tensor, stacked. Direct sends take one trip, where gloo's collectives take several."""
        parts = self._accelerator.pinned_empty((self._ranks, *mine.shape), mine.dtype)
        peers = [peer for peer in range(self._ranks) if peer != self._rank]
        pending = [self._group.recv([parts[peer]], peer, 0) for peer in peers]
        pending += [self._group.send([mine], peer, 0) for peer in peers]
        parts[self._rank] = mine
        for transfer in pending:
            transfer.wait()
        return parts

    def send(self, host: Tensor, peer: int) -> None:
        self._group.send([host], peer, 0).wait()

    def receive(self, out: Tensor, peer: int) -> None:
        host = self._accelerator.pinned_empty(out.shape, out.dtype) if self._accelerator.is_card else out
        self._group.recv([host], peer, 0).wait()
        out.copy_(host, non_blocking=True)

    def _to_host(self, tensor: Tensor) -> Tensor:
        if not self._accelerator.is_card:
            return tensor
        host = self._accelerator.download(tensor)
        self._accelerator.synchronize()
        return host
