"""Exchanges tensors through host memory, with the CPU waiting for the other ranks. This needs no peer-to-peer.

Each rank downloads its part from its card, waits for the other ranks' parts, and uploads those parts.

An all-reduce here is an all-gather. The kernel that reads the result adds the parts in rank order, so every rank gets
the same bits, and the order of the sum does not depend on the batch.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from tandem.device.accelerator import Accelerator
from tandem.device.graphs import GraphCapturer
from tandem.host.mailbox import Bytes, Mailbox

_MAX_UNFINISHED = 1
"""How many exchanges may stay unfinished when another starts. Waiting for the newest would leave the card idle."""
DMA_SLOTS = _MAX_UNFINISHED + 3
"""The length of the ring of slots in registered memory.

A rank publishes exchange n only after it has read exchange n - 2. So when this rank has finished n - 2, every rank has
read n - 4, and exchange n can reuse that slot.
"""
_ONE_COPY_BYTES = 256 << 10
"""Up to this size, one upload of all parts is faster than a separate copy of the rank's own part."""
_SLICE_BYTES = 12 << 20
"""A larger exchange is cut into slices, so that one slice is uploaded while the next is downloaded."""
_DMA_BYTES = 1 << 20
"""From this size on, the card copies to shared memory itself. That costs stream events, but saves the CPU's copies."""


class HostTransport(Protocol):
    """Moves bytes between the ranks' host buffers. `Mailbox` and `Gloo` implement this protocol."""

    rank: int

    def all_gather(self, parts: Bytes) -> None:
        """Send this rank's row of `parts` to the other ranks, and fill in their rows."""


class _Slice(NamedTuple):
    """A range of bytes of an exchange, which is downloaded, published and uploaded as one unit."""

    host: Tensor
    out: Tensor
    """The slice on the card. Like `host`, it is uint8 [ranks, bytes]."""
    downloaded: Any
    """The event that marks when this rank's part has reached `host`."""


@dataclass(eq=False)
class _Exchange:
    """An exchange that runs on the copy streams, beside the card's other work."""

    out: Tensor
    direct: Mailbox | None
    """The registered mailbox that the card copies to, or None if the data goes through a pinned buffer."""
    slices: list[_Slice]
    uploaded: Any = None
    """The event that marks when `out` is complete. It is None until the exchange is finished on the host."""


class HostLink:
    """The link behind the `shm`, `shm-staged` and `gloo` transports.

    `dma` is a mailbox in registered memory, which the card can copy to and from directly. Without `dma`, all data goes
    through pinned buffers and `transport`.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        capturer: GraphCapturer,
        transport: HostTransport,
        ranks: int,
        dma: Mailbox | None,
    ) -> None:
        self._accelerator = accelerator
        self._capturer = capturer
        self._transport = transport
        self._rank, self._ranks = transport.rank, ranks
        self._pinned = accelerator.pinned_empty((0,), torch.uint8)
        self._views: dict[tuple[torch.Size, torch.dtype], tuple[Tensor, Tensor, Callable[[], None]]] = {}
        self._dma = dma
        self._dma_started = 0
        self._download_stream, self._upload_stream = accelerator.module.Stream(), accelerator.module.Stream()
        self._unfinished: deque[_Exchange] = deque()
        self._uploads: deque[Any] = deque()

    def all_gather(self, x: Tensor) -> Tensor:
        """Gather `x` from all ranks. In a graph, both copies are captured, and the graph is cut between them."""
        if x.nbytes >= _DMA_BYTES and self._dma and x.nbytes <= self._dma.part_bytes and not self._capturer.capturing:
            self._staging(x)  # Allocate now: a capture may follow, and memory cannot be pinned during a capture.
            wait_for_result = self.start_all_reduce(x)
            return wait_for_result()
        host, own, exchange = self._staging(x)
        own.copy_(x, non_blocking=True)
        self._capturer.graph_break(exchange)
        if x.nbytes <= _ONE_COPY_BYTES:
            return host.to(x.device, non_blocking=True, copy=True)
        out = self._with_own_part(x)
        self._upload(host, out)
        return out

    all_reduce = all_gather

    def check(self) -> None:
        """Do nothing. On this link, the exchange itself raises when it times out."""

    def start_all_reduce(self, x: Tensor) -> Callable[[], Tensor]:
        """Start an exchange on the copy streams, and return a function that returns its result.

        The card goes on with other work meanwhile. Call the returned functions in the order of their starts. All work
        is submitted from the calling thread, because Intel's Windows driver can deadlock when several threads submit.
        """
        module = self._accelerator.module
        direct = self._dma if self._dma and x.nbytes <= self._dma.part_bytes else None
        if direct:
            self._dma_started += 1
            host = torch.from_numpy(direct.parts[self._dma_started % DMA_SLOTS, :, : x.nbytes])
        else:
            host = self._accelerator.pinned_empty((self._ranks, x.nbytes), torch.uint8)
        exchange = _Exchange(self._with_own_part(x), direct, [])
        size = _SLICE_BYTES if direct else x.nbytes
        out = exchange.out.view(self._ranks, -1).view(torch.uint8)
        self._download_stream.wait_stream(module.current_stream())
        with module.stream(self._download_stream):
            for on_host, on_card in zip(host.split(size, dim=1), out.split(size, dim=1), strict=True):
                on_host[self._rank].copy_(on_card[self._rank], non_blocking=True)
                downloaded = module.Event()
                downloaded.record()
                exchange.slices.append(_Slice(on_host, on_card, downloaded))
        self._unfinished.append(exchange)
        if len(self._unfinished) > _MAX_UNFINISHED:
            self._finish_oldest()
        return partial(self._result, exchange)

    def _result(self, exchange: _Exchange) -> Tensor:
        while exchange.uploaded is None:
            self._finish_oldest()
        exchange.uploaded.wait()  # This makes the card's stream wait. The host does not block.
        return exchange.out

    def _finish_oldest(self) -> None:
        """Wait for the oldest exchange's download and for the other ranks, and queue the upload of their parts."""
        module = self._accelerator.module
        exchange = self._unfinished.popleft()
        if len(self._uploads) > 1:
            self._uploads.popleft().synchronize()
        with module.stream(self._upload_stream):
            for host, out, downloaded in exchange.slices:
                downloaded.synchronize()
                if exchange.direct:
                    exchange.direct.publish_and_wait(host.shape[1])
                else:
                    self._transport.all_gather(host.numpy())
                self._upload(host, out)
            exchange.uploaded = module.Event()
            exchange.uploaded.record()
        self._uploads.append(exchange.uploaded)

    def _with_own_part(self, x: Tensor) -> Tensor:
        """Return a [ranks, *x.shape] tensor on the card, in which only this rank's part is filled in."""
        out = x.new_empty((self._ranks, *x.shape))
        out[self._rank].copy_(x)
        return out

    def _upload(self, host: Tensor, out: Tensor) -> None:
        for peer in range(self._ranks):
            if peer != self._rank:
                out[peer].copy_(host[peer], non_blocking=True)

    def _staging(self, x: Tensor) -> tuple[Tensor, Tensor, Callable[[], None]]:
        """Return a pinned [ranks, *x.shape] buffer, this rank's part of it, and a function that fills in the rest.

        All shapes share one buffer. That is safe because each exchange first waits for the card, which has by then read
        the previous exchange's result.
        """
        if (key := (x.shape, x.dtype)) not in self._views:
            size = self._ranks * x.nbytes
            if len(self._pinned) < size:
                self._pinned = self._accelerator.pinned_empty((1 << (size - 1).bit_length(),), torch.uint8)
            if len(self._views) >= 256:  # Prefills have any length, so the number of shapes must be bounded.
                self._views.clear()
            parts = self._pinned[:size].view(self._ranks, -1).numpy()

            def exchange() -> None:
                self._accelerator.synchronize_stream()
                self._transport.all_gather(parts)

            host = self._pinned[:size].view(x.dtype).view(self._ranks, *x.shape)
            self._views[key] = host, host[self._rank], exchange
        return self._views[key]
