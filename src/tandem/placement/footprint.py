"""Counts the bytes that each thing takes on one rank. The rank allocates exactly these weights and pools."""

from dataclasses import dataclass
from functools import cached_property

from tandem.checkpoint.dflash import draft_params
from tandem.checkpoint.open import Checkpoint
from tandem.checkpoint.params import EMBEDDING, HEAD, FusedParams, rank_params, shared_expert_columns, vision_heads
from tandem.checkpoint.quant_format import DENSE, DEQUANT_BYTES, QuantFormat, draft_head_format, quantized_format
from tandem.contracts.deployment import Transports
from tandem.contracts.drafter import dflash_dtype, taps_before
from tandem.contracts.model_config import VISION_SLICE_PATCHES, ModelConfig
from tandem.contracts.pools import PoolLayout, Specs
from tandem.contracts.shard import Shard
from tandem.contracts.step import Capacity
from tandem.contracts.tensor_spec import GIB, ITEM_BYTES
from tandem.placement.graph_segments import SEGMENT_BYTES, SEGMENTED_LINK_LIMIT, SegmentCounter
from tandem.settings import EngineSettings, FloatName

DRAFT_VOCAB_SIZE = 49152
RUNTIME_RESERVE = int(0.6 * GIB)
"""The driver's context, libraries' workspaces, compiled kernels and links."""


def draft_vocab_size(config: ModelConfig) -> int:
    """Return how many tokens the drafter scores. DFlash2 loses much of its acceptance to a shortlist."""
    if config.dflash:
        return config.vocab_size
    return min(config.vocab_size, DRAFT_VOCAB_SIZE) if config.has_mtp else 0


@dataclass(frozen=True)
class Footprint:
    """The sizes in bytes of what one rank holds, for any capacity."""

    checkpoint: Checkpoint
    settings: EngineSettings
    shard: Shard
    dtype: FloatName
    on_cpu: bool
    link: Transports | None
    """The link for tensor-parallel exchanges, or None if the rank makes none."""
    room_for_screening: bool = False
    """Whether to leave room for screening the vocabulary, if this rank has an output head that can be screened."""

    @property
    def element(self) -> int:
        return ITEM_BYTES[self.dtype]

    @cached_property
    def params(self) -> FusedParams:
        return rank_params(self.checkpoint.config, self.shard)

    def param_bytes(self, params: FusedParams) -> int:
        return sum(self.checkpoint.catalog.nbytes(param, self.dtype) for param in params.values())

    @cached_property
    def weights(self) -> int:
        """Return the bytes that the loader puts on the device."""
        return self.param_bytes(self.params) + sum(self.draft_model.values())

    @cached_property
    def draft_model(self) -> dict[str, int]:
        """Return the bytes of each of a draft model's parameters."""
        draft = self.checkpoint.draft
        if draft is None or self.shard.draft is None:
            return {}
        catalog = draft.catalog(self.settings, self.on_cpu)
        params = draft_params(draft.config, self.checkpoint.config, self.shard.draft)
        return {key: catalog.nbytes(param, dflash_dtype(self.dtype)) for key, param in params.items()}

    @cached_property
    def low_bit_head(self) -> int:
        """Return the bytes of the INT4 copy of the rank's output head, or 0. Screening and DFlash2 share that copy."""
        config, rows = self.checkpoint.config, self.shard.vocab.size
        quant = quantized_format("int4", rows, config.hidden_size)
        for_screening = self.room_for_screening and self._head_format == DENSE
        for_drafts = config.dflash is not None and not self.on_cpu and self._head_format.format != "int4"
        if not self.shard.is_last or quant == DENSE or not (for_screening or for_drafts):
            return 0
        mean_and_errors = (config.hidden_size + rows) * ITEM_BYTES["float32"]
        return quant.nbytes(rows, config.hidden_size, self.dtype) + mean_and_errors

    @property
    def may_screen_head(self) -> bool:
        """Return whether start-up is to try screening. A head that is quantised already would gain too little."""
        return self.low_bit_head > 0 and self._head_format == DENSE and self.settings.screen_head is not False

    @property
    def _head_format(self) -> QuantFormat:
        return self.checkpoint.catalog.formats[EMBEDDING if self.checkpoint.config.tied_head else HEAD]

    @property
    def head_copies(self) -> int:
        """Return the bytes of the copies of the output head that the rank makes after loading."""
        return self.draft_head + self.low_bit_head

    @property
    def draft_head(self) -> int:
        """Return the bytes of MTP's draft head."""
        config = self.checkpoint.config
        rows = draft_vocab_size(config) if self.shard.mtp else 0
        return draft_head_format(rows, config.hidden_size, self.on_cpu).nbytes(rows, config.hidden_size, self.dtype)

    @cached_property
    def pools(self) -> PoolLayout:
        return PoolLayout(self.checkpoint.config, self.settings, self.shard, self.dtype)

    @cached_property
    def page(self) -> int:
        return _nbytes(self.pools.page())

    def slot(self, max_query_len: int, max_model_len: int) -> int:
        return _nbytes(self.pools.slot(max_query_len, max_model_len))

    @cached_property
    def snapshot(self) -> int:
        return _nbytes(self.pools.snapshot())

    def state(self, capacity: Capacity) -> int:
        """Slots, with the scratch one, and snapshots."""
        slots = (capacity.slots + 1) * self.slot(capacity.max_query_len, capacity.max_model_len)
        return slots + capacity.snapshots * self.snapshot

    def kv(self, capacity: Capacity) -> int:
        return capacity.pages * self.page

    def chunk_activations(self, tokens: int) -> int:
        config = self.checkpoint.config
        channels = self.pools.conv_channels + self.shard.value_heads.size * (
            config.deltanet.value_dim if config.deltanet else 0
        )
        own = tokens * (3 * self.shard.mlp.size * 2 + config.hidden_size * 24 + channels * 10) * self.element // 2
        own += tokens * self._moe_row_bytes
        taps = len(taps_before(config, self.shard.layers.stop))
        return own + tokens * taps * config.hidden_size * 4

    def working(self, capacity: Capacity) -> int:
        """Return an estimate of the most that a step holds for a moment."""
        config = self.checkpoint.config
        gathered = 2 * capacity.max_model_len * config.head_dim * self.element if self.page else 0
        prefill = self.chunk_activations(capacity.max_chunk_tokens) + gathered
        decode_rows = max(shape.rows for shape in capacity.decode_shapes)
        logits = decode_rows * config.vocab_size * 4 * 3 if self.shard.is_last else 0
        graphs = logits + self.chunk_activations(max(capacity.prefill_graph_rows, default=0))
        return max(prefill, self._vision_activations(capacity.max_model_len)) + self._dequantised + graphs

    def total(self, capacity: Capacity) -> int:
        pools = self.state(capacity) + self.kv(capacity)
        return self.weights + self.head_copies + pools + self.working(capacity) + self.graphs(capacity) + self.reserve

    @property
    def has_graphs(self) -> bool:
        return not (self.on_cpu or self.settings.enforce_eager)

    @property
    def segmented_link(self) -> bool:
        """Return whether the rank has graphs that are cut at each exchange."""
        return self.has_graphs and self.link is not None and self.link.segmented

    def segment_counter(self, attention_breaks: bool) -> SegmentCounter:
        return SegmentCounter(self.checkpoint.config, self.shard, self.segmented_link, attention_breaks)

    def graph_segments(self, capacity: Capacity) -> int:
        """Return the most graph segments that the rank may hold.

        The plan cannot know which kernels will work, so it leaves room for a graph break at every attention call.
        `shm-polling` is an exception. That link shows that Triton works, so only a prefill may use PyTorch's attention.
        """
        if not self.has_graphs:
            return 0
        broken = self.segment_counter(attention_breaks=True)
        if self.segmented_link:
            return min(broken.total(capacity), SEGMENTED_LINK_LIMIT)
        if self.link is not None and self.link.decode == "shm-polling":
            return self.segment_counter(attention_breaks=False).decodes(capacity) + broken.prefills(capacity)
        return broken.total(capacity)

    def graphs(self, capacity: Capacity) -> int:
        """Return the driver's memory for the rank's graphs. PyTorch does not report this memory."""
        return self.graph_segments(capacity) * SEGMENT_BYTES

    @property
    def reserve(self) -> int:
        return RUNTIME_RESERVE // 2 if self.on_cpu else RUNTIME_RESERVE

    @property
    def step_bytes(self) -> int:
        """Return the bytes of the weights that one stream's decode step reads, without drafts."""
        return self._read_bytes(self._step_params)

    @property
    def expert_bytes(self) -> int:
        """Return the bytes of the routed experts that the rank holds for its layers. A step reads only some of them."""
        return self._routed_bytes(self._step_params)

    @property
    def _step_params(self) -> FusedParams:
        is_head = self.shard.is_last and self.checkpoint.config.tied_head
        idle = ("mtp.", "visual.") if is_head else ("mtp.", "visual.", "embedding")
        return {key: param for key, param in self.params.items() if not key.startswith(idle)}

    def _routed_bytes(self, params: FusedParams) -> int:
        return self.param_bytes({key: param for key, param in params.items() if param.parts[0].experts})

    def _read_bytes(self, params: FusedParams) -> int:
        """Return the bytes of `params` that one row reads: all of them, except for the experts that it skips."""
        moe = self.checkpoint.config.moe
        skipped = round(self._routed_bytes(params) * (1 - moe.touched_share(rows=1))) if moe else 0
        return self.param_bytes(params) - skipped

    @property
    def _moe_row_bytes(self) -> int:
        """Return the working memory of an MoE block for one row: its experts' activations and results, and routing."""
        config = self.checkpoint.config
        if config.moe is None:
            return 0
        width = max(self.shard.mlp.size, shared_expert_columns(config, self.shard).size)
        # The previous block's results are still held while this block computes its own.
        each_expert = (width + 2 * config.hidden_size) * self.element
        return (config.moe.experts_per_token + 1) * each_expert + 8 * config.moe.experts

    @property
    def draft_bytes(self) -> int:
        """Weights read by one pass of the drafter: a draft of MTP's, or a block of DFlash2's."""
        if not self.draft_model:
            mtp = {key: param for key, param in self.params.items() if key.startswith("mtp.")}
            return self._read_bytes(mtp) + self.draft_head
        head = self.params["embedding" if self.checkpoint.config.tied_head else "head"]
        layers = sum(size for key, size in self.draft_model.items() if not key.endswith("codebook"))
        return layers + (self.low_bit_head or self.param_bytes({"head": head}))

    @cached_property
    def _dequantised(self) -> int:
        sizes = [
            sum(part.held_rows * part.columns.size for part in parts) * self.element
            for param in self.params.values()
            for quant, parts in self.checkpoint.catalog.runs(param)
            if quant.quantization or parts[0].experts  # Without Triton, even dense experts are gathered into a copy.
        ]
        return min(max(sizes, default=0), DEQUANT_BYTES)

    def _vision_activations(self, max_model_len: int) -> int:
        """Return the working memory of the largest image: a float32 residual, queries, keys, values and their mix, and
        one slice's MLP.
        """
        vision = self.checkpoint.config.vision
        if vision is None or not self.shard.vision:
            return 0
        patches = min(vision.max_pixels // vision.patch_size**2, max_model_len * vision.merge_size**2)
        own_width = vision_heads(vision, self.shard).size * vision.hidden_size // vision.heads
        per_patch = 3 * vision.patch_size**2 + 4 * vision.hidden_size + 4 * own_width * self.element
        per_patch += 4 * vision.hidden_size // vision.heads
        sliced = 2 * vision.intermediate_size * self.element // self.shard.tp_size + 16 * vision.hidden_size
        return patches * per_patch + min(patches, VISION_SLICE_PATCHES) * sliced


def _nbytes(specs: Specs) -> int:
    return sum(spec.nbytes for spec in specs.values())
