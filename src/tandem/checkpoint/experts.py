"""Finds the routed experts of a mixture-of-experts layer, in either of the two ways that checkpoints store them.

Quantised checkpoints have tensors for each expert, such as `experts.7.up_proj.weight`. 16-bit checkpoints usually have
two *fused* tensors for all experts: `experts.gate_up_proj` [experts, gate | up rows, hidden] and `experts.down_proj`
[experts, hidden, width]. One checkpoint may use both ways, as Qwen3.5 does for its MTP head. An OpenVINO export has
three fused tensors, because it keeps gate and up apart.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import replace

from tandem.checkpoint.files import NIBBLE_TYPES
from tandem.checkpoint.packing import Tensors
from tandem.checkpoint.params import ParamSlice
from tandem.checkpoint.quant_format import DENSE, QuantFormat

_SUFFIXES = ("", "_scale_inv", "_scale", "_zero_point")
"""The ends of the names of a fused tensor, and of its scales and zeros if the tensor is quantised."""


def is_fused(part: ParamSlice, names: Collection[str]) -> bool:
    """Return whether `part` is a projection of the experts, and `names` has it as a fused tensor without scales."""
    if not part.experts:
        return False
    module, fused, _ = _fused_layout(part, names)
    return [suffix for suffix in _SUFFIXES if f"{module}.{fused}{suffix}" in names] == [""]


def split_fused(tensors: Tensors, part: ParamSlice) -> None:
    """Replace the fused tensor that holds `part`, if there is one, with a view of the file for each expert."""
    if not part.experts:
        return
    module, fused, projections = _fused_layout(part, tensors)
    for suffix in _SUFFIXES:
        tensor = tensors.pop(f"{module}.{fused}{suffix}", None)
        if tensor is None:
            continue
        if len(tensor.shape) != 3 or tensor.shape[0] != part.experts or tensor.shape[1] % len(projections):
            raise tensor.error(
                f"has the shape {list(tensor.shape)}, but config.json implies {part.experts} experts of "
                f"{[len(projections) * part.shape[0], part.shape[1]]}. "
                "The config and the weights must come from the same checkpoint."
            )
        view = replace(tensor, shape=(tensor.shape[1] // len(projections), tensor.shape[2]))
        if view.dtype in NIBBLE_TYPES and math.prod(view.shape) % 2:
            raise tensor.error("has an odd number of 4-bit values for each expert. Use an 8-bit export.")
        names = [f"{module}.{expert}.{name}.weight{suffix}" for expert in range(part.experts) for name in projections]
        for index, name in enumerate(names):
            if name in tensors:
                raise tensors[name].error(f"is also part of {tensor.name}. Remove the file that does not belong.")
            tensors[name] = replace(view, offset=tensor.offset + index * view.nbytes)


def missing_name(part: ParamSlice, name: str, tensors: Tensors) -> str:
    """Return what to call the missing parameter `name`. If no expert has a tensor, the fused one may be missing."""
    modules = tuple(one.name.removesuffix("weight") for one in part.each_expert())
    if not part.experts or name != part.of_expert(0).name or any(other.startswith(modules) for other in tensors):
        return name
    module, fused, _ = _fused_layout(part, tensors)
    return f"{module}.{fused} (or, for separate experts, {name})"


def common_format(formats: Iterable[QuantFormat]) -> QuantFormat:
    """Return the format in which matrices are stacked. Matrices that differ are unpacked, which keeps their values."""
    distinct = set(formats)
    return distinct.pop() if len(distinct) == 1 else DENSE


def _fused_layout(part: ParamSlice, names: Collection[str]) -> tuple[str, str, tuple[str, ...]]:
    """Return the experts' module, the last part of the fused tensor's name, and the projections in that tensor."""
    module, _, projection = part.name.removesuffix(".weight").partition(".*.")
    if projection == "down_proj" or f"{module}.{projection}" in names:
        return module, projection, (projection,)
    return module, "gate_up_proj", ("gate_proj", "up_proj")
