"""Exchanging through host memory, with the CPU doing the waiting. It needs no peer-to-peer.

An all-reduce here is an all-gather: the kernel that reads the result adds the ranks' parts in rank order, so every rank
gets the same bits for a row, whatever the batch.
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
"""Exchanges whose data is still on its way to the host. Waiting for a newer one would leave the card without work."""
DMA_SLOTS = _MAX_UNFINISHED + 3
"""A rank publishes exchange n only once it has read n - 2. So once n - 2 is finished here, n - 4's slot is free."""
_ONE_COPY_BYTES = 256 << 10
"""Up to here, bringing a rank's own part back with the others' costs less than another copy."""
_PIECE_BYTES = 12 << 20
"""A larger exchange goes in pieces, so that one comes up while the next goes down."""
_DMA_BYTES = 1 << 20
"""From here on, the CPU's copies in and out of shared memory cost more than the copy streams' events."""


class Transport(Protocol):
    rank: int

    def all_gather(self, parts: Bytes) -> None: ...


class _Piece(NamedTuple):
    host: Tensor
    out: Tensor
    """Both uint8 [ranks, bytes]."""
    downloaded: Any


@dataclass(eq=False)
class _Exchange:
    out: Tensor
    direct: Mailbox | None
    pieces: list[_Piece]
    uploaded: Any = None


class HostLink:
    def __init__(
        self, accelerator: Accelerator, capturer: GraphCapturer, transport: Transport, ranks: int, dma: Mailbox | None
    ) -> None:
        """The card can copy to and from `dma` itself. Without it, everything goes through pinned buffers."""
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
        """In a graph, the two copies are captured and only the wait between them is a break."""
        if x.nbytes >= _DMA_BYTES and self._dma and x.nbytes <= self._dma.part_bytes and not self._capturer.capturing:
            self._staging(x)  # a capture may follow, during which nothing can be pinned
            return self.start_all_reduce(x)()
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
        """A timeout here raises at once."""

    def start_all_reduce(self, x: Tensor) -> Callable[[], Tensor]:
        """Exchange on the copy engines, while the card goes on with other work. Call the results in order.

        One thread does it all: Intel's Windows driver can deadlock when several submit.
        """
        module = self._accelerator.module
        direct = self._dma if self._dma and x.nbytes <= self._dma.part_bytes else None
        if direct:
            self._dma_started += 1
            host = torch.from_numpy(direct.parts[self._dma_started % DMA_SLOTS, :, : x.nbytes])
        else:
            host = self._accelerator.pinned_empty((self._ranks, x.nbytes), torch.uint8)
        exchange = _Exchange(self._with_own_part(x), direct, [])
        size, out = _PIECE_BYTES if direct else x.nbytes, exchange.out.view(self._ranks, -1).view(torch.uint8)
        self._download_stream.wait_stream(module.current_stream())
        with module.stream(self._download_stream):
            for on_host, on_card in zip(host.split(size, dim=1), out.split(size, dim=1), strict=True):
                on_host[self._rank].copy_(on_card[self._rank], non_blocking=True)
                exchange.pieces.append(_Piece(on_host, on_card, module.Event()))
                exchange.pieces[-1].downloaded.record()
        self._unfinished.append(exchange)
        if len(self._unfinished) > _MAX_UNFINISHED:
            self._finish_oldest()
        return partial(self._result, exchange)

    def _result(self, exchange: _Exchange) -> Tensor:
        while exchange.uploaded is None:
            self._finish_oldest()
        exchange.uploaded.wait()  # the card waits, not the host
        return exchange.out

    def _finish_oldest(self) -> None:
        module, exchange = self._accelerator.module, self._unfinished.popleft()
        if len(self._uploads) > 1:
            self._uploads.popleft().synchronize()
        with module.stream(self._upload_stream):
            for host, out, downloaded in exchange.pieces:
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
        out = x.new_empty((self._ranks, *x.shape))
        out[self._rank].copy_(x)
        return out

    def _upload(self, host: Tensor, out: Tensor) -> None:
        for peer in range(self._ranks):
            if peer != self._rank:
                out[peer].copy_(host[peer], non_blocking=True)

    def _staging(self, x: Tensor) -> tuple[Tensor, Tensor, Callable[[], None]]:
        """Pinned [ranks, *x.shape], this rank's part of it, and what fills in the rest.

        All shapes share one buffer. That is safe because each exchange first waits for the card, which has by then
        read the last one's result.
        """
        if (key := (x.shape, x.dtype)) not in self._views:
            size = self._ranks * x.nbytes
            if len(self._pinned) < size:
                self._pinned = self._accelerator.pinned_empty((1 << (size - 1).bit_length(),), torch.uint8)
            if len(self._views) >= 256:  # prefills come in any length
                self._views.clear()
            parts, host = self._pinned[:size].view(self._ranks, -1).numpy(), self._pinned[:size].view(x.dtype)

            def exchange() -> None:
                self._accelerator.synchronize_stream()
                self._transport.all_gather(parts)

            host = host.view(self._ranks, *x.shape)
            self._views[key] = host, host[self._rank], exchange
        return self._views[key]
