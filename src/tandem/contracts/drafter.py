"""Describes either kind of drafter to the planner, the cache and the pipeline."""

from dataclasses import dataclass

from tandem.contracts.model_config import ModelConfig
from tandem.contracts.shard import DraftShard
from tandem.contracts.step import PAGE_TOKENS, pages_for
from tandem.contracts.tensor_spec import TensorSpec
from tandem.settings import FloatName


@dataclass(frozen=True)
class DrafterSpec:
    """The state that a drafter keeps and the inputs that it reads. The drafter itself is in `worker/spec/`."""

    name: str
    reads_embeddings: bool
    """Whether the drafter takes the prompt's input embeddings. An image's embeddings then travel between stages."""
    paged_layers: tuple[str, ...]
    """The drafter's attention layers that keep KV pages, as the model's layers do."""
    slot_state: dict[str, TensorSpec]
    """The tensors that the drafter keeps for each slot. A snapshot saves all of them."""
    taps: tuple[int, ...] = ()
    """The layers after which the drafter reads the residual stream. vLLM calls these "aux hidden states"."""


def dflash_dtype(dtype: FloatName) -> FloatName:
    """Return the type of DFlash2's activations for a model that computes in `dtype`. They would overflow float16."""
    return "float32" if dtype == "float32" else "bfloat16"


def drafter_spec(config: ModelConfig, dtype: FloatName, own: DraftShard | None = None) -> DrafterSpec | None:
    """Return the spec of the drafter that the config serves, or None if there is no drafter.

    The state is that of the whole drafter, or of the part `own`.
    """
    if dflash := config.dflash:
        kv_heads = own.kv_heads.size if own else dflash.kv_heads
        # A ring of pages, with room for the window and one block.
        shape = (pages_for(dflash.window + dflash.block_size), 2, kv_heads, PAGE_TOKENS, dflash.head_dim)
        rings = {f"dflash.layers.{index}.kv": TensorSpec(shape, dflash_dtype(dtype)) for index in range(dflash.layers)}
        return DrafterSpec("dflash", reads_embeddings=False, paged_layers=(), slot_state=rings, taps=dflash.taps)
    if config.has_mtp:
        state = {"mtp.last_hidden": TensorSpec((config.hidden_size,), dtype)}
        return DrafterSpec("mtp", reads_embeddings=True, paged_layers=("mtp",), slot_state=state)
    return None


def taps_before(config: ModelConfig, layer: int) -> tuple[int, ...]:
    """Return the drafter's taps that lie before this layer."""
    spec = drafter_spec(config, "float32")
    return tuple(tap for tap in spec.taps if tap < layer) if spec else ()
