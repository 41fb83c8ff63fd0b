"""What the planner, the cache and the pipeline need to know of a drafter, whichever it is."""

from dataclasses import dataclass

from tandem.contracts.model_config import ModelConfig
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
        kv = TensorSpec((dflash.layers, 2, dflash.kv_heads, dflash.window, dflash.head_dim), dflash_dtype(dtype))
        return DrafterSpec("dflash", False, (), {"dflash.kv": kv}, dflash.taps)
    if config.has_mtp:
        return DrafterSpec("mtp", True, ("mtp",), {"mtp.last_hidden": TensorSpec((config.hidden_size,), dtype)})
    return None
