"""What the planner, the cache and the pipeline need to know of a drafter, whichever it is."""

from dataclasses import dataclass

from tandem.contracts.model_config import ModelConfig
from tandem.contracts.step import PAGE_TOKENS, pages_for
from tandem.contracts.tensor_spec import TensorSpec
from tandem.settings import FloatName


@dataclass(frozen=True)
class DrafterSpec:
    name: str
    reads_embeddings: bool
    """It takes the prompt's input embeddings. Those of an image then travel with the residual between stages."""
    paged_layers: tuple[str, ...]
    """Its attention layers that keep KV pages like the model's own."""
    slot_state: dict[str, TensorSpec]
    """What it keeps for each slot. A snapshot saves all of it."""
    taps: tuple[int, ...] = ()
    """The layers after which it reads the residual stream."""


def dflash_dtype(dtype: FloatName) -> FloatName:
    """DFlash2's activations beside a target's of `dtype`. They overflow float16."""
    return "float32" if dtype == "float32" else "bfloat16"


def drafter_spec(config: ModelConfig, dtype: FloatName) -> DrafterSpec | None:
    if dflash := config.dflash:
        # A ring of pages, with room for the window and one block.
        shape = (pages_for(dflash.window + dflash.block_size), 2, dflash.kv_heads, PAGE_TOKENS, dflash.head_dim)
        rings = {f"dflash.layers.{index}.kv": TensorSpec(shape, dflash_dtype(dtype)) for index in range(dflash.layers)}
        return DrafterSpec("dflash", False, (), rings, dflash.taps)
    if config.has_mtp:
        return DrafterSpec("mtp", True, ("mtp",), {"mtp.last_hidden": TensorSpec((config.hidden_size,), dtype)})
    return None


def taps_before(config: ModelConfig, layer: int) -> tuple[int, ...]:
    """The drafter's taps that the residual stream has passed when it enters this layer."""
    spec = drafter_spec(config, "float32")
    return tuple(tap for tap in spec.taps if tap < layer) if spec else ()
