"""How many bytes each thing takes on one rank. The runtime allocates exactly these weights and pools."""

from dataclasses import dataclass
from functools import cached_property

from tandem.checkpoint.open import Checkpoint
from tandem.checkpoint.params import FusedParams, rank_params, vision_heads
from tandem.checkpoint.quant_format import FLOAT_BYTES, quantized_format
from tandem.contracts.shard import Shard
from tandem.contracts.step import PAGE_TOKENS, Capacity
from tandem.settings import EngineSettings, FloatName

GIB = 2**30
DRAFT_VOCAB_SIZE = 49152
RUNTIME_RESERVE = int(0.6 * GIB)
"""The driver's context, libraries' workspaces, compiled kernels, graphs and links."""
_DEQUANTISED_PIECE = 256 * 2**20
_VISION_SLICE_PATCHES = 4096


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class Footprint:
    checkpoint: Checkpoint
    settings: EngineSettings
    shard: Shard
    dtype: FloatName
    on_cpu: bool

    @property
    def element(self) -> int:
        return FLOAT_BYTES[self.dtype]

    @cached_property
    def params(self) -> FusedParams:
        return rank_params(self.checkpoint.config, self.shard)

    def param_bytes(self, params: FusedParams) -> int:
        return sum(self.checkpoint.catalog.nbytes(param, self.element) for param in params.values())

    @cached_property
    def weights(self) -> int:
        """What the loader puts on the device."""
        return self.param_bytes(self.params)

    @property
    def draft_head(self) -> int:
        config = self.checkpoint.config
        rows = min(config.vocab_size, DRAFT_VOCAB_SIZE) if self.shard.mtp else 0
        if self.on_cpu:
            return rows * config.hidden_size * self.element
        return quantized_format("int4", rows, config.hidden_size).nbytes(rows, config.hidden_size, self.element)

    @property
    def page(self) -> int:
        layers = self._layer_count("attention") + self.shard.mtp
        element = 1 if self.settings.kv_cache_dtype == "fp8" else self.element
        return layers * 2 * PAGE_TOKENS * self.shard.kv_heads.size * self.checkpoint.config.head_dim * element

    def slot(self, max_query_len: int, max_model_len: int) -> int:
        config = self.checkpoint.config
        size = 4 * pages_for(max_model_len)
        if config.deltanet:
            rows = config.deltanet.conv_width - 1 + 2 * max_query_len
            inputs = rows * (self._conv_channels * self.element + 2 * self.shard.value_heads.size * 4)
            size += self._layer_count("deltanet") * (self._recurrent_state + inputs)
        if self.shard.is_last:
            size += 8 * config.vocab_size + config.hidden_size * self.element
        return size

    @property
    def snapshot(self) -> int:
        config = self.checkpoint.config
        size = config.hidden_size * self.element if self.shard.mtp else 0
        if config.deltanet:
            history = (config.deltanet.conv_width - 1) * self._conv_channels * self.element
            size += self._layer_count("deltanet") * (self._recurrent_state + history)
        return size

    def state(self, capacity: Capacity) -> int:
        """Slots, with the scratch one, and snapshots."""
        slots = (capacity.slots + 1) * self.slot(capacity.max_query_len, capacity.max_model_len)
        return slots + capacity.snapshots * self.snapshot

    def kv(self, capacity: Capacity) -> int:
        return capacity.pages * self.page

    def chunk_activations(self, tokens: int) -> int:
        config = self.checkpoint.config
        channels = self._conv_channels + self.shard.value_heads.size * (
            config.deltanet.value_dim if config.deltanet else 0
        )
        return tokens * (3 * self.shard.mlp.size * 2 + config.hidden_size * 24 + channels * 10) * self.element // 2

    def working(self, capacity: Capacity) -> int:
        """An estimate of the most that a step holds for a moment."""
        config = self.checkpoint.config
        gathered = 2 * capacity.max_model_len * config.head_dim * self.element if self.page else 0
        prefill = self.chunk_activations(capacity.max_chunk_tokens) + gathered
        decode_rows = max(sequences * width for sequences, width in capacity.decode_shapes)
        logits = decode_rows * config.vocab_size * 4 * 3 if self.shard.is_last else 0
        return max(prefill, self._vision_activations(capacity.max_model_len)) + self._dequantised + logits

    def total(self, capacity: Capacity) -> int:
        pools = self.state(capacity) + self.kv(capacity)
        return self.weights + self.draft_head + pools + self.working(capacity) + self.reserve

    @property
    def reserve(self) -> int:
        return RUNTIME_RESERVE // 2 if self.on_cpu else RUNTIME_RESERVE

    @property
    def step_bytes(self) -> int:
        """Weights read by one decode step without drafts."""
        is_head = self.shard.is_last and self.checkpoint.config.tied_head
        idle = ("mtp.", "visual.") if is_head else ("mtp.", "visual.", "embedding")
        return self.param_bytes({key: param for key, param in self.params.items() if not key.startswith(idle)})

    @property
    def draft_bytes(self) -> int:
        """Weights read for each draft."""
        return self.draft_head + self.param_bytes(
            {k: param for k, param in self.params.items() if k.startswith("mtp.")}
        )

    def _layer_count(self, kind: str) -> int:
        return self.checkpoint.config.layers[slice(*self.shard.layers)].count(kind)

    @property
    def _conv_channels(self) -> int:
        net = self.checkpoint.config.deltanet
        return 2 * self.shard.key_heads.size * net.key_dim + self.shard.value_heads.size * net.value_dim if net else 0

    @property
    def _recurrent_state(self) -> int:
        net = self.checkpoint.config.deltanet
        elements = self.shard.value_heads.size * net.value_dim * net.key_dim if net else 0
        return elements * FLOAT_BYTES[self.settings.state_dtype]

    @cached_property
    def _dequantised(self) -> int:
        sizes = [
            sum(part.rows.size * part.columns.size for part in parts) * self.element
            for param in self.params.values()
            for quant, parts in self.checkpoint.catalog.runs(param)
            if quant.quantization
        ]
        return min(max(sizes, default=0), _DEQUANTISED_PIECE)

    def _vision_activations(self, max_model_len: int) -> int:
        """For the largest image: a float32 residual, queries, keys, values and their mix, and one slice's MLP."""
        vision = self.checkpoint.config.vision
        if vision is None or not self.shard.vision:
            return 0
        patches = min(vision.max_pixels // vision.patch_size**2, max_model_len * vision.merge_size**2)
        own_width = vision_heads(vision, self.shard).size * vision.hidden_size // vision.heads
        per_patch = 3 * vision.patch_size**2 + 4 * vision.hidden_size + 4 * own_width * self.element
        per_patch += 4 * vision.hidden_size // vision.heads
        sliced = 2 * vision.intermediate_size * self.element // self.shard.tp_size + 16 * vision.hidden_size
        return patches * per_patch + min(patches, _VISION_SLICE_PATCHES) * sliced
