"""Everything that a rank keeps on its device for the sequences it serves, by slot and by page."""

import numpy as np
import torch
from torch import Tensor

from tandem.contracts.deployment import Deployment
from tandem.contracts.shard import Shard
from tandem.contracts.step import PAGE_TOKENS, Admission, PageTableUpdate
from tandem.device.accelerator import Accelerator
from tandem.kernels import metadata as column
from tandem.kernels.metadata import IN_PROMPT, SETTING_COLUMNS, STOPS, GdnState, PagedKV, SamplingTables, SlotState
from tandem.model.weights import DeltaNetWeights, RankWeights
from tandem.worker.mrope import text_shift

_GREEDY_BELOW = 1e-5


class State:
    """Pools are left uninitialised: no kernel reads what its sequence has not written.

    There is one more slot than the scheduler knows of, for padding spans to aim at. Each layer has tensors of its
    own, which keeps every allocation far below the 4 GiB that Intel's drivers have had trouble with.
    """

    def __init__(self, deployment: Deployment, shard: Shard, weights: RankWeights, accelerator: Accelerator) -> None:
        config, capacity, settings = deployment.config, deployment.capacity, deployment.settings
        self._accelerator = accelerator
        self._vocab_size = config.vocab_size
        self.allocated_bytes = 0
        self.scratch_slot = capacity.slots
        slots, dtype = capacity.slots + 1, getattr(torch, deployment.dtype)
        self.owners: dict[int, Admission] = {}

        self.page_table = self._new(torch.int32, slots, -(-capacity.max_model_len // PAGE_TOKENS)).zero_()
        self._counters = self._new(torch.int64, 4, slots + slots % 2).zero_()
        next_tokens = self._new(torch.int64, slots, max(capacity.max_query_len, capacity.depths[-1] + 1)).zero_()
        self.slot_state = SlotState._make((*self._counters, next_tokens))
        self.last_hidden = self._new(dtype, slots, config.hidden_size if shard.mtp else 0).zero_()
        self.sampling = None
        if shard.is_last:
            self.sampling = SamplingTables(
                floats=self._new(torch.float32, slots, SETTING_COLUMNS).zero_(),
                integers=self._new(torch.int64, slots, SETTING_COLUMNS).zero_(),
                token_counts=self._new(torch.int32, slots, config.vocab_size).zero_(),
                bias=self._new(torch.float32, slots, config.vocab_size).zero_(),
            )

        kv_dtype = torch.float8_e4m3fn if settings.kv_cache_dtype == "fp8" else dtype
        pages = (capacity.pages, 2, shard.kv_heads.size, PAGE_TOKENS, config.head_dim)
        self.layer_states: list[PagedKV | GdnState] = []
        for layer in weights.layers:
            if isinstance(mixer := layer.mixer, DeltaNetWeights):
                assert config.deltanet is not None
                heads, (taps, channels) = shard.value_heads.size, mixer.conv.shape
                ring = taps - 1 + 2 * capacity.max_query_len  # history, the last step's drafts, and this step's rows
                shape = (slots, heads, config.deltanet.value_dim, config.deltanet.key_dim)
                state = self._new(getattr(torch, settings.state_dtype), *shape)
                input_ring, gates = (
                    self._new(dtype, slots, ring, channels),
                    self._new(torch.float32, slots, ring, 2 * heads),
                )
                gdn = GdnState(
                    mixer.conv, mixer.decay_rate, mixer.dt_bias, state, input_ring, gates, self.slot_state.state_len
                )
                self.layer_states.append(gdn)
            else:
                self.layer_states.append(PagedKV(self._new(kv_dtype, *pages), self.page_table))
        if shard.mtp:
            self.layer_states.append(PagedKV(self._new(kv_dtype, *pages), self.page_table, first_key=1))
        self.caches = [memory for memory in self.layer_states if isinstance(memory, PagedKV)]
        self.gdn_states = [memory for memory in self.layer_states if isinstance(memory, GdnState)]

    def admit(self, admission: Admission) -> None:
        """Leaves the recurrent state alone, since a snapshot may have been restored into the slot just before."""
        self.owners[admission.slot] = admission
        self._put(self._counters[2:, admission.slot], [admission.max_len, text_shift(admission.images)])
        if self.sampling is not None:
            self._set_sampling(self.sampling, admission)

    def map_pages(self, runs: list[PageTableUpdate]) -> None:
        width = self.page_table.shape[1]
        entries = {run.slot * width + run.first + index: page for run in runs for index, page in enumerate(run.pages)}
        if entries:
            places, pages = self._accelerator.upload([list(entries), list(entries.values())])
            self.page_table.view(-1).index_copy_(0, places, pages.int())

    def _set_sampling(self, tables: SamplingTables, admission: Admission) -> None:
        slot, sampling = admission.slot, admission.sampling
        floats, integers = [0.0] * SETTING_COLUMNS, [0] * SETTING_COLUMNS
        floats[column.TEMPERATURE] = sampling.temperature if sampling.temperature >= _GREEDY_BELOW else 0.0
        floats[column.TOP_P], floats[column.MIN_P] = sampling.top_p, sampling.min_p
        floats[column.PRESENCE], floats[column.FREQUENCY] = sampling.presence_penalty, sampling.frequency_penalty
        floats[column.REPETITION] = min(max(sampling.repetition_penalty, 1e-30), 1e30)
        integers[column.TOP_K] = sampling.top_k if 0 < sampling.top_k < self._vocab_size else 0
        integers[column.SEED_HIGH], integers[column.SEED_LOW] = divmod(sampling.seed % 2**64, 2**32)
        integers[column.FIRST_STOP] = admission.prompt_length + sampling.min_tokens
        integers[column.HAS_PENALTIES] = int(sampling.penalizes or bool(sampling.logit_bias or sampling.min_tokens))
        self._put(tables.floats[slot], floats)
        self._put(tables.integers[slot], integers)

        token_counts, upload = tables.token_counts[slot].zero_(), self._accelerator.upload
        if sampling.penalizes:
            history = upload(np.asarray(admission.history, np.int64))
            output = history[admission.prompt_length :]
            token_counts.index_fill_(0, history[: admission.prompt_length], IN_PROMPT)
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

    def _new(self, dtype: torch.dtype, *shape: int) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self._accelerator.device)
        self.allocated_bytes += tensor.nbytes
        return tensor
