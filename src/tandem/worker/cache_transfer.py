"""The copies that the prefix cache orders: between slots, snapshots, pages and host memory."""

import torch
from torch import Tensor

from tandem.contracts.step import CacheCopy, Capacity, CopyKind
from tandem.device.accelerator import Accelerator
from tandem.kernels.metadata import Spans
from tandem.kernels.ops import Ops
from tandem.worker.state import State


class CacheTransfer:
    """A snapshot is each DeltaNet layer's settled state and convolution history, and the last hidden state."""

    def __init__(self, capacity: Capacity, state: State, ops: Ops, accelerator: Accelerator) -> None:
        self._state = state
        self._ops = ops
        self._accelerator = accelerator
        self._live = [state.last_hidden, *(gdn.state for gdn in state.gdn_states)]
        histories = [gdn.input_ring[:, : gdn.conv.shape[0] - 1] for gdn in state.gdn_states]
        self._saved = [pool.new_empty((capacity.snapshots, *pool.shape[1:])) for pool in self._live + histories]
        self._pages = [cache.pages.view(torch.uint8) for cache in state.caches]
        # Pageable, so the bound is on what is in use: the system commits the memory as it is first written.
        self._host_saved = [_on_host(pool, capacity.host_snapshots) for pool in self._saved]
        self._host_pages = [_on_host(pool, capacity.host_pages) for pool in self._pages]
        self.allocated_bytes = sum(pool.nbytes for pool in self._saved)

    def run(self, copy: CacheCopy) -> None:
        if copy.kind == CopyKind.SAVE:
            self._save(copy.source, copy.target, copy.position)
        elif copy.kind == CopyKind.RESTORE:
            self._restore(copy.source, copy.target, copy.position)
        else:
            sources, targets = {
                CopyKind.COPY_PAGE: (self._pages, self._pages),
                CopyKind.PAGE_TO_HOST: (self._pages, self._host_pages),
                CopyKind.PAGE_FROM_HOST: (self._host_pages, self._pages),
                CopyKind.SNAPSHOT_TO_HOST: (self._saved, self._host_saved),
                CopyKind.SNAPSHOT_FROM_HOST: (self._host_saved, self._saved),
            }[copy.kind]
            _copy(sources, copy.source, targets, copy.target)

    def _save(self, slot: int, snapshot: int, position: int) -> None:
        self._commit_state(slot, position)
        _copy(self._live, slot, self._saved, snapshot)
        if self._state.gdn_states:
            places = self._history_places(position)
            for gdn, history in zip(self._state.gdn_states, self._saved[len(self._live) :], strict=True):
                torch.index_select(gdn.input_ring[slot], 0, places, out=history[snapshot])

    def _restore(self, snapshot: int, slot: int, position: int) -> None:
        _copy(self._saved, snapshot, self._live, slot)
        self._state.slot_state.state_len[slot].fill_(position)
        if self._state.gdn_states:
            places = self._history_places(position)
            for gdn, history in zip(self._state.gdn_states, self._saved[len(self._live) :], strict=True):
                gdn.input_ring[slot].index_copy_(0, places, history[snapshot])

    def _commit_state(self, slot: int, position: int) -> None:
        """Replay the slot's accepted drafts into its state, by running an empty span that starts after them."""
        if not self._state.gdn_states:
            return
        slots, start, nothing = self._accelerator.upload([[slot, 0], [position, 0], [0, 0]])[:, :1]
        spans = Spans(slots, start, nothing, nothing, nothing, width=1, is_decode=True)
        first = self._state.gdn_states[0]
        heads, dim = first.state.shape[1:3]
        qkvz = first.conv.new_empty((1, 1, first.conv.shape[1] + heads * dim))
        ba = first.conv.new_empty((1, 1, 2 * heads))
        unused_norm = first.conv.new_empty(dim)
        for gdn in self._state.gdn_states:
            self._ops.recurrent_delta(qkvz, ba, gdn, spans, unused_norm, 1.0)
        self._state.slot_state.state_len[slot].fill_(position)

    def _history_places(self, position: int) -> Tensor:
        gdn = self._state.gdn_states[0]
        history = range(position - gdn.conv.shape[0] + 1, position)
        return self._accelerator.upload([earlier % gdn.input_ring.shape[1] for earlier in history])


def _on_host(pool: Tensor, count: int) -> Tensor:
    return torch.empty((count, *pool.shape[1:]), dtype=pool.dtype)


def _copy(sources: list[Tensor], source: int, targets: list[Tensor], target: int) -> None:
    for source_pool, target_pool in zip(sources, targets, strict=False):
        target_pool[target].copy_(source_pool[source])
