"""Lists the tensors that a rank keeps for each page, slot and snapshot.

The rank allocates from these tables and the memory plan sums them, so the two cannot disagree.
"""

from dataclasses import dataclass

from tandem.contracts.drafter import DrafterSpec, drafter_spec
from tandem.contracts.model_config import LayerKind, ModelConfig
from tandem.contracts.shard import Shard
from tandem.contracts.step import PAGE_TOKENS, pages_for
from tandem.contracts.tensor_spec import TensorSpec
from tandem.settings import EngineSettings, FloatName

SAMPLING_COLUMNS = 8
HOST_SNAPSHOT_SHARE = 0.25
"""The share of the host cache that holds snapshots. The rest holds pages."""
Specs = dict[str, TensorSpec]


def gdn_ring_size(conv_width: int, max_query_len: int) -> int:
    """Return how many positions a DeltaNet layer keeps the raw inputs of.

    They are the convolution's history, the last step's drafts and this step's rows, and one more for padding to write.
    """
    return conv_width - 1 + 2 * max_query_len


@dataclass(frozen=True)
class PoolLayout:
    """The names and shapes of the tensors in one page, one slot and one snapshot of a rank.

    Each tensor of a snapshot has the name of the slot's tensor that it saves.
    """

    config: ModelConfig
    settings: EngineSettings
    shard: Shard
    dtype: FloatName

    @property
    def drafter(self) -> DrafterSpec | None:
        """Return the drafter that this rank runs, or None. Only the last stage drafts."""
        return drafter_spec(self.config, self.dtype, self.shard.draft) if self.shard.is_last else None

    @property
    def kv_dtype(self) -> str:
        return "float8_e4m3fn" if self.settings.kv_cache_dtype == "fp8" else self.dtype

    @property
    def conv_channels(self) -> int:
        """Return how many channels DeltaNet's q | k | v have on this rank."""
        gdn = self.config.deltanet
        return 2 * self.shard.key_heads.size * gdn.key_dim + self.shard.value_heads.size * gdn.value_dim if gdn else 0

    def page(self) -> Specs:
        page = TensorSpec((2, self.shard.kv_heads.size, PAGE_TOKENS, self.config.head_dim), self.kv_dtype)
        layers = self._layers("attention") + list(self.drafter.paged_layers if self.drafter else ())
        return {f"{layer}.kv": page for layer in layers}

    def slot(self, max_query_len: int, max_model_len: int) -> Specs:
        specs = {"page_table": TensorSpec((pages_for(max_model_len),), "int32")}
        if self.shard.is_last:
            specs["sampling.floats"] = TensorSpec((SAMPLING_COLUMNS,), "float32")
            specs["sampling.integers"] = TensorSpec((SAMPLING_COLUMNS,), "int64")
            specs["sampling.token_counts"] = TensorSpec((self.config.vocab_size,), "int32")
            specs["sampling.bias"] = TensorSpec((self.config.vocab_size,), "float32")
        if gdn := self.config.deltanet:
            ring = gdn_ring_size(gdn.conv_width, max_query_len)
            gates = TensorSpec((ring, 2 * self.shard.value_heads.size), "float32")
            specs |= self._gdn_state(ring) | {f"{layer}.gate_ring": gates for layer in self._layers("deltanet")}
        return specs | (self.drafter.slot_state if self.drafter else {})

    def snapshot(self) -> Specs:
        gdn = self.config.deltanet
        return (self._gdn_state(gdn.conv_width - 1) if gdn else {}) | (self.drafter.slot_state if self.drafter else {})

    def _gdn_state(self, ring: int) -> Specs:
        gdn = self.config.deltanet
        assert gdn is not None
        specs = {
            "state": TensorSpec((self.shard.value_heads.size, gdn.value_dim, gdn.key_dim), self.settings.state_dtype),
            "input_ring": TensorSpec((ring, self.conv_channels), self.dtype),
        }
        return {f"{layer}.{name}": spec for layer in self._layers("deltanet") for name, spec in specs.items()}

    def _layers(self, kind: LayerKind) -> list[str]:
        return [f"layers.{index}" for index in range(*self.shard.layers) if self.config.layers[index] == kind]
