"""Makes the copies that the prefix cache orders: between slots, snapshots, pages and host memory."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tandem.contracts.step import CacheCopy, Capacity, CopyKind
from tandem.device.accelerator import Accelerator
from tandem.device.graphs import Graph, GraphCapturer
from tandem.kernels.metadata import Spans
from tandem.kernels.ops import Ops
from tandem.worker.state import State


class CacheTransfer:
    """Copies pages and snapshots on one rank, and owns their pools in host memory.

    A snapshot holds each DeltaNet layer's committed state and convolution history, and the drafter's slot state.
    """

    def __init__(self, capacity: Capacity, state: State, ops: Ops, accelerator: Accelerator) -> None:
        self._state = state
        self._ops = ops
        self._accelerator = accelerator
        self._span = torch.zeros((3, 2), dtype=torch.int64, device=accelerator.device)  # slot | start | 0, aligned
        self.commit_graph: Graph | None = None
        pairs = {name: (state.slots[name], saved) for name, saved in state.snapshots.items()}
        # Of a ring, only the positions just before the snapshot's are saved. Everything else is saved whole.
        self._rings = [pair for name, pair in pairs.items() if name.endswith(".input_ring")]
        self._whole = [pair for name, pair in pairs.items() if not name.endswith(".input_ring")]
        self._saved = list(state.snapshots.values())
        self._pages = [pool.view(torch.uint8).flatten(1) for pool in state.pages.values()]
        self._page_bytes = [pool.shape[1] for pool in self._pages]
        # Pageable, so RAM is taken only as the pools fill. Windows counts all of it against the commit limit at once.
        self.host_snapshots = [_on_host(pool, capacity.host_snapshots) for pool in self._saved]
        self.host_pages = torch.empty((capacity.host_pages, sum(self._page_bytes)), dtype=torch.uint8)
        """A row holds one page of all layers, so that one copy moves the page. The host waits for every such copy."""

    def run(self, copy: CacheCopy) -> None:
        if copy.kind == CopyKind.SAVE:
            self._save(copy.source, copy.target, copy.position)
        elif copy.kind == CopyKind.RESTORE:
            self._restore(copy.source, copy.target, copy.position)
        elif copy.kind == CopyKind.PAGE_TO_HOST:
            self._page_to_host(copy.source, copy.target)
        elif copy.kind == CopyKind.PAGE_FROM_HOST:
            self._page_from_host(copy.source, copy.target)
        else:
            sources, targets = {
                CopyKind.COPY_PAGE: (self._pages, self._pages),
                CopyKind.SNAPSHOT_TO_HOST: (self._saved, self.host_snapshots),
                CopyKind.SNAPSHOT_FROM_HOST: (self.host_snapshots, self._saved),
            }[copy.kind]
            for source, target in zip(sources, targets, strict=True):
                target[copy.target].copy_(source[copy.source])

    def commit_state(self, slot: int, position: int) -> None:
        """Replay the slot's accepted drafts into its state, by running an empty span that starts after them."""
        self._span.copy_(self._accelerator.upload([[slot, 0], [position, 0], [0, 0]]))
        if self.commit_graph:
            self.commit_graph.replay()
        else:
            self._commit()

    def capture(self, capturer: GraphCapturer) -> None:
        """Capture the commit as a graph. Launching its kernels one by one would take as long as a whole step."""
        self.commit_graph = capturer.capture(self._commit)

    def _save(self, slot: int, snapshot: int, position: int) -> None:
        if self._state.gdn_states:
            self.commit_state(slot, position)
        for live, saved in self._views(slot, snapshot, position):
            saved.copy_(live)

    def _restore(self, snapshot: int, slot: int, position: int) -> None:
        for live, saved in self._views(slot, snapshot, position):
            live.copy_(saved)
        self._state.slot_state.state_len[slot].fill_(position)

    def _page_to_host(self, page: int, host_page: int) -> None:
        if self._pages:  # A pipeline stage may have no attention layer.
            self.host_pages[host_page].copy_(torch.cat([pool[page] for pool in self._pages]))

    def _page_from_host(self, host_page: int, page: int) -> None:
        if self._pages:
            # The copy to the card blocks, so that all pages can pass through the same pinned memory.
            layers = self._accelerator.pinned(self.host_pages[host_page]).to(self._accelerator.device)
            torch._foreach_copy_([pool[page] for pool in self._pages], layers.split(self._page_bytes))

    def _commit(self) -> None:
        slots, start, zero = self._span[:, :1]
        spans = Spans.without_drafts(slot=slots, start=start, length=zero, offset=zero, max_query_len=1, is_decode=True)
        first = self._state.gdn_states[0]
        heads, dim = first.state.shape[1:3]
        qkvz = first.conv.new_empty((1, 1, first.conv.shape[1] + heads * dim))
        ba = first.conv.new_empty((1, 1, 2 * heads))
        unused_norm = first.conv.new_empty(dim)
        for gdn in self._state.gdn_states:
            self._ops.recurrent_delta(qkvz, ba, gdn, spans, unused_norm, 1.0)
        self._state.slot_state.state_len.index_copy_(0, slots, start)

    def _views(self, slot: int, snapshot: int, position: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each part of the slot that a snapshot saves, with the snapshot's matching part.

        With a convolution of width 4 and a ring of 19, position 20 keeps the entries 17 and 18, and then 0.
        """
        for live, saved in self._whole:
            yield live[slot], saved[snapshot]
        for ring, saved in self._rings:
            size, kept = ring.shape[1], saved.shape[1]
            first = (position - kept) % size
            yield ring[slot, first : first + kept], saved[snapshot, : size - first]
            if first + kept > size:
                yield ring[slot, : first + kept - size], saved[snapshot, size - first :]


def _on_host(pool: Tensor, count: int) -> Tensor:
    return torch.empty((count, *pool.shape[1:]), dtype=pool.dtype)
