"""Holds everything that a rank keeps on its device for its sequences, by slot and by page."""

from dataclasses import fields
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tandem.contracts.pools import SAMPLING_COLUMNS, PoolLayout, Specs
from tandem.contracts.request import GREEDY_BELOW
from tandem.contracts.step import Admission, Capacity, PageTableUpdate
from tandem.device.accelerator import Accelerator
from tandem.device.tensors import empty
from tandem.kernels import metadata as column
from tandem.kernels.metadata import IN_PROMPT, STOPS, GdnState, PagedKV, SamplingTables, SlotState
from tandem.model.weights import DeltaNetWeights, LayerWeights, RankWeights
from tandem.worker.step.mrope import text_shift


class State:
    """A rank's pools of pages, slots and snapshots, with each slot's page table and sampling settings.

    The pools are left uninitialised, because no kernel reads what its sequence has not written. There is one more slot
    than the scheduler knows of: the *scratch slot*, at which padding spans aim. Each layer has tensors of its own. That
    keeps every allocation far below 4 GiB, above which Intel's drivers have failed.
    """

    def __init__(self, layout: PoolLayout, capacity: Capacity, weights: RankWeights, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._vocab_size = layout.config.vocab_size
        self.scratch_slot, slots = capacity.slots, capacity.slots + 1
        self.owners: dict[int, Admission] = {}
        self.pages = self._allocate(layout.page(), capacity.pages)
        self.slots = self._allocate(layout.slot(capacity.max_query_len, capacity.max_model_len), slots)
        self.snapshots = self._allocate(layout.snapshot(), capacity.snapshots)
        if layout.drafter:
            for name in layout.drafter.slot_state:
                self.slots[name].zero_()

        zeros = partial(torch.zeros, dtype=torch.int64, device=accelerator.device)
        self._counters = zeros((4, slots + slots % 2))  # an even pitch keeps each row aligned to 16 bytes
        next_tokens = zeros((slots, max(capacity.max_query_len, capacity.depths[-1] + 1)))
        self.slot_state = SlotState._make((*self._counters, next_tokens))
        self.page_table = self.slots["page_table"].zero_()
        self.sampling = None
        if layout.shard.is_last:
            self.sampling = SamplingTables(*(self.slots[f"sampling.{f.name}"].zero_() for f in fields(SamplingTables)))
        numbered = enumerate(weights.layers, layout.shard.layers.start)
        self.layer_states = [self._layer_state(f"layers.{index}", layer) for index, layer in numbered]
        self.gdn_states = [state for state in self.layer_states if isinstance(state, GdnState)]

    @property
    def allocated_bytes(self) -> int:
        return sum(pool.nbytes for pools in (self.pages, self.slots, self.snapshots) for pool in pools.values())

    def admit(self, admission: Admission) -> None:
        """Give a slot to a new sequence. The recurrent state stays, since a snapshot may just have been restored."""
        self.owners[admission.slot] = admission
        self._put(self._counters[2:, admission.slot], [admission.max_len, text_shift(admission.images)])
        if self.sampling is not None:
            self._set_sampling(self.sampling, admission)

    def map_pages(self, updates: list[PageTableUpdate]) -> None:
        """Write the updates into the page table, with one upload for all of them."""
        entries: dict[int, int] = {}
        for update in updates:
            first = update.slot * self.page_table.shape[1] + update.first
            entries.update(enumerate(update.pages, first))
        if entries:
            indices, pages = self._accelerator.upload([list(entries), list(entries.values())])
            self.page_table.view(-1).index_copy_(0, indices, pages.int())

    def _set_sampling(self, tables: SamplingTables, admission: Admission) -> None:
        slot, sampling = admission.slot, admission.sampling
        floats, integers = [0.0] * SAMPLING_COLUMNS, [0] * SAMPLING_COLUMNS
        floats[column.TEMPERATURE] = sampling.temperature if sampling.temperature >= GREEDY_BELOW else 0.0
        floats[column.TOP_P], floats[column.MIN_P] = sampling.top_p, sampling.min_p
        floats[column.PRESENCE], floats[column.FREQUENCY] = sampling.presence_penalty, sampling.frequency_penalty
        floats[column.REPETITION] = min(max(sampling.repetition_penalty, 1e-30), 1e30)
        integers[column.TOP_K] = sampling.top_k if 0 < sampling.top_k < self._vocab_size else 0
        integers[column.SEED_HIGH], integers[column.SEED_LOW] = divmod(sampling.seed % 2**64, 2**32)
        integers[column.FIRST_STOP] = admission.prompt_length + sampling.min_tokens
        integers[column.HAS_PENALTIES] = 1 if sampling.penalizes or sampling.logit_bias or sampling.min_tokens else 0
        self._put(tables.floats[slot], floats)
        self._put(tables.integers[slot], integers)

        token_counts, upload = tables.token_counts[slot].zero_(), self._accelerator.upload
        if sampling.penalizes:
            history = upload(np.asarray(admission.history, np.int64))
            output_start = admission.prompt_length - admission.continued_tokens
            output = history[output_start:]
            token_counts.index_fill_(0, history[:output_start], IN_PROMPT)
            token_counts.index_add_(0, output, torch.ones_like(output, dtype=token_counts.dtype))
        if stops := [token for token in set(sampling.stop_token_ids) if 0 <= token < self._vocab_size]:
            token_counts.index_add_(0, upload(stops), upload([STOPS] * len(stops), token_counts.dtype))
        if integers[column.HAS_PENALTIES]:
            bias = np.zeros(self._vocab_size, np.float32)
            for token, amount in sampling.logit_bias:
                bias[token] = amount
            self._put(tables.bias[slot], bias)

    def _put(self, target: Tensor, values: object) -> None:
        target.copy_(self._accelerator.upload(values, target.dtype))

    def _allocate(self, specs: Specs, count: int) -> dict[str, Tensor]:
        return {name: empty(spec, self._accelerator.device, count) for name, spec in specs.items()}

    def _layer_state(self, name: str, layer: LayerWeights) -> PagedKV | GdnState:
        if not isinstance(mixer := layer.mixer, DeltaNetWeights):
            return PagedKV(self.pages[f"{name}.kv"], self.page_table)
        state, inputs, gates = (self.slots[f"{name}.{pool}"] for pool in ("state", "input_ring", "gate_ring"))
        return GdnState(mixer.conv, mixer.decay_rate, mixer.dt_bias, state, inputs, gates, self.slot_state.state_len)
