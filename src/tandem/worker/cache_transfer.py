"""The copies that the prefix cache orders: between slots, snapshots, pages and host memory."""

import torch
from torch import Tensor

from tandem.contracts.step import CacheCopy, Capacity, CopyKind
from tandem.device.accelerator import Accelerator
from tandem.kernels.metadata import Spans
from tandem.kernels.ops import Ops
from tandem.worker.state import State


class CacheTransfer:
    """A snapshot is each DeltaNet layer's committed state and convolution history, and the drafter's slot state."""

    def __init__(self, capacity: Capacity, state: State, ops: Ops, accelerator: Accelerator) -> None:
        self._state = state
        self._ops = ops
        self._accelerator = accelerator
        pairs = {name: (state.slots[name], saved) for name, saved in state.snapshots.items()}
        # Of a ring, only the positions just before the snapshot's are saved. Everything else is saved whole.
        self._rings = [pair for name, pair in pairs.items() if name.endswith(".input_ring")]
        self._whole = [pair for name, pair in pairs.items() if not name.endswith(".input_ring")]
        self._saved = list(state.snapshots.values())
        self._pages = [pool.view(torch.uint8) for pool in state.pages.values()]
        # Pageable, so the bound is on what is in use: the system commits the memory as it is first written.
        self._host_saved = [_on_host(pool, capacity.host_snapshots) for pool in self._saved]
        self._host_pages = [_on_host(pool, capacity.host_pages) for pool in self._pages]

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
            for source, target in zip(sources, targets, strict=True):
                target[copy.target].copy_(source[copy.source])

    def _save(self, slot: int, snapshot: int, position: int) -> None:
        self._commit_state(slot, position)
        for live, saved in self._whole:
            saved[snapshot].copy_(live[slot])
        if self._rings:
            history = self._history_indices(position)
            for ring, saved in self._rings:
                torch.index_select(ring[slot], 0, history, out=saved[snapshot])

    def _restore(self, snapshot: int, slot: int, position: int) -> None:
        for live, saved in self._whole:
            live[slot].copy_(saved[snapshot])
        self._state.slot_state.state_len[slot].fill_(position)
        if self._rings:
            history = self._history_indices(position)
            for ring, saved in self._rings:
                ring[slot].index_copy_(0, history, saved[snapshot])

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

    def _history_indices(self, position: int) -> Tensor:
        """With four taps and a ring of 19, position 20 keeps entries 17, 18 and 0."""
        gdn = self._state.gdn_states[0]
        history = range(position - gdn.conv.shape[0] + 1, position)
        return self._accelerator.upload([earlier % gdn.input_ring.shape[1] for earlier in history])


def _on_host(pool: Tensor, count: int) -> Tensor:
    return torch.empty((count, *pool.shape[1:]), dtype=pool.dtype)
