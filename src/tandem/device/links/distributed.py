"""Exchanges tensors through torch.distributed: NCCL or XCCL between cards, and gloo between host buffers."""

import datetime
import socket
import sys
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tandem.device.accelerator import Accelerator
from tandem.device.graphs import GraphCapturer
from tandem.host.mailbox import Bytes
from tandem.host.rendezvous import Rendezvous

_TIMEOUT = datetime.timedelta(hours=24)
"""In effect no timeout. A rank may wait long while another loads or compiles, and the supervisor detects hangs."""


class DeviceLink:
    """A link over NCCL or XCCL, which becomes the process's default group.

    If the link is not `capturable`, a graph that is being captured is cut at each exchange.
    """

    def __init__(
        self, accelerator: Accelerator, capturer: GraphCapturer, group: Rendezvous, address: str, capturable: bool
    ) -> None:
        store = _open_store(group, address)
        backend = accelerator.collective_backend
        dist.init_process_group(backend, store=store, rank=group.rank, world_size=group.size, timeout=_TIMEOUT)
        self._capturer = capturer
        self._ranks = group.size
        self._capturable = capturable
        self._buffer = torch.empty(0, dtype=torch.uint8, device=accelerator.device)

    def all_reduce(self, x: Tensor) -> Tensor:
        if self._capturable or not self._capturer.capturing:
            self.reduce_in_place(x)
            return x[None]
        buffer = self._shared_buffer(x, 1)
        buffer[0].copy_(x)
        self._capturer.graph_break(partial(self.reduce_in_place, buffer[0]))
        return buffer

    def all_gather(self, x: Tensor) -> Tensor:
        if self._capturable or not self._capturer.capturing:
            out = x.new_empty((self._ranks, *x.shape))
            dist.all_gather_into_tensor(out.view(-1), x.view(-1))
            return out
        buffer = self._shared_buffer(x, self._ranks + 1)
        own, gathered = buffer[0], buffer[1:]
        own.copy_(x)
        self._capturer.graph_break(partial(dist.all_gather_into_tensor, gathered.view(-1), own.view(-1)))
        return gathered

    def check(self) -> None:
        """Do nothing. The library reports no timeouts, so --step-timeout detects a hang instead."""

    def reduce_in_place(self, x: Tensor) -> None:
        dist.all_reduce(x)

    def _shared_buffer(self, x: Tensor, count: int) -> Tensor:
        """Return a [count, *x.shape] view of the buffer that all graph breaks share.

        A graph break keeps its tensors alive, so separate tensors would cost memory for each exchange.
        """
        if len(self._buffer) < count * x.nbytes:
            self._buffer = self._buffer.new_empty(1 << (count * x.nbytes - 1).bit_length())
        return self._buffer[: count * x.nbytes].view(x.dtype).view(count, *x.shape)


class Gloo:
    """Exchanges host buffers over TCP. It is used between machines, and where memory cannot be shared."""

    def __init__(self, group: Rendezvous, address: str) -> None:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=address)]
        options._timeout = _TIMEOUT
        self._store = _open_store(group, address)
        self._group = gloo(self._store, group.rank, group.size, options)
        self.rank = group.rank

    def all_gather(self, parts: Bytes) -> None:
        """Send this rank's row of `parts` to the other ranks, and fill in their rows.

        Direct sends take one network trip, while gloo's collectives take several.
        """
        rows = torch.from_numpy(parts)
        peers = [peer for peer in range(len(parts)) if peer != self.rank]
        pending = [self._group.recv([rows[peer]], peer, 0) for peer in peers]
        pending += [self._group.send([rows[self.rank]], peer, 0) for peer in peers]
        for transfer in pending:
            transfer.wait()

    def send(self, data: Bytes) -> None:
        """Send bytes to the next rank."""
        self._group.send([torch.from_numpy(data)], self.rank + 1, 0).wait()

    def receive(self, out: Bytes) -> None:
        """Fill `out` with bytes from the previous rank."""
        self._group.recv([torch.from_numpy(out)], self.rank - 1, 0).wait()


def _open_store(group: Rendezvous, address: str) -> dist.Store:
    """Open the key-value store that torch.distributed needs. The first rank serves the store.

    We bind its socket ourselves, because torch would listen on every network interface.
    """
    options: dict[str, Any] = {"timeout": _TIMEOUT, "use_libuv": sys.platform != "win32", "wait_for_workers": False}
    if group.rank > 0:
        host, port = group.all_gather(None)[0]
        return dist.TCPStore(host, port, group.size, is_master=False, **options)
    listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    port = listener.getsockname()[1]
    store = dist.TCPStore(address, port, group.size, is_master=True, master_listen_fd=listener.detach(), **options)
    group.all_gather([address, port])
    return store
