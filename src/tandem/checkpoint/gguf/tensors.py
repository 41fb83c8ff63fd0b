"""Finds each parameter among a GGUF model's tensors, and records how to undo what llama.cpp's converter did to it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tandem.checkpoint.catalog import Catalog, model_params, parameters
from tandem.checkpoint.gguf.block_types import BLOCK_TYPES
from tandem.checkpoint.gguf.config import ROPE_DIVISORS
from tandem.checkpoint.gguf.header import GgufTensor, Header
from tandem.checkpoint.gguf.names import MERGED, gguf_name
from tandem.checkpoint.packing import GgufWeight, StoredWeight
from tandem.checkpoint.params import EMBEDDING, ParamSlice
from tandem.checkpoint.quant_format import DENSE
from tandem.contracts.model_config import DeltaNetConfig, ModelConfig
from tandem.errors import TandemError
from tandem.settings import FloatName

_PATCH_EMBEDDING = "visual.patch_embed.proj.weight"


def read_catalog(config: ModelConfig, model: Header, mtp: Header | None, tower: Header | None) -> Catalog:
    """Check every tensor against `config`. `mtp` and `tower` are the files that hold those parts."""
    files = {"mtp": mtp, "visual": tower}
    stored: dict[str, StoredWeight] = {}
    formats, used, widened = {}, set(), Counter[str]()
    for _, part in parameters(model_params(config)):
        header = files.get(part.name.partition(".")[0]) or model
        name = gguf_name(part.name, len(config.layers), config.family == "qwen3_5")
        if part.name == _PATCH_EMBEDDING:
            weights = [_patch_embedding(header, name, part)]
        else:
            weights = [_restored(weight, part, config, header) for weight in _matrices(header, name, part, config)]
        stored |= {one.name: weight for one, weight in zip(part.each_expert(), weights, strict=True)}
        first = weights[0]
        formats[part.name] = first.quant
        used |= {tensor.name for tensor in (first.data, first.more_columns) if tensor}
        if first.type in BLOCK_TYPES and BLOCK_TYPES[first.type].widened:
            widened[first.type] += 1
    skipped = _skipped(model, used, config)
    if tower and config.vision:
        skipped |= _skipped(tower, used, config)
    half_type: FloatName = "float16" if stored[EMBEDDING].data.dtype == "F16" else "bfloat16"
    return Catalog(formats, stored, skipped, folded=True, half_type=half_type, notes=tuple(_notes(widened)))


def _notes(widened: Counter[str]) -> Iterator[str]:
    if widened:
        counts = ", ".join(f"{count} in {name}" for name, count in sorted(widened.items()))
        yield f"Some matrices ({counts}) are widened to 4 bits. Their values are the same, but they take more memory."


def _matrices(header: Header, name: str, part: ParamSlice, config: ModelConfig) -> list[GgufWeight]:
    """Return the matrix that holds `part`, or one matrix for each expert. A matrix may be part of a merged tensor."""
    rows = part.shape[0]
    first_row, all_rows = 0, rows
    for merged, modules in MERGED.items():
        module = name.split(".")[-2]
        if name not in header.tensors and module in modules and name.replace(module, merged) in header.tensors:
            sizes = _merged_rows(merged, rows, config)
            first_row, all_rows = sum(sizes[: modules.index(module)]), sum(sizes)
            name = name.replace(module, merged)
    count = max(part.experts, 1)
    tensor = _tensor(header, name, (count, all_rows, *part.shape[1:]))
    row_length = part.width
    quant = DENSE
    if tensor.type in BLOCK_TYPES:
        if tensor.shape[-1] != part.width:
            raise tensor.stored.error(f"is a vector of the type {tensor.type}. A vector must be F32, F16 or BF16.")
        row_length, quant = tensor.stored.shape[-1], BLOCK_TYPES[tensor.type].quant
    view = replace(tensor.stored, shape=(rows, row_length))
    row_bytes = view.nbytes // rows
    offsets = (view.offset + (expert * all_rows + first_row) * row_bytes for expert in range(count))
    return [GgufWeight("gguf", quant, replace(view, offset=offset), type=tensor.type) for offset in offsets]


def _merged_rows(merged: str, rows: int, config: ModelConfig) -> tuple[int, ...]:
    """Return the rows of each matrix in a merged tensor. One of the matrices has `rows` rows."""
    if merged == "attn_qkv":
        queries = config.heads * config.head_dim * (2 if config.attention_gate else 1)
        return queries, config.kv_heads * config.head_dim, config.kv_heads * config.head_dim
    if merged == "attn_qkv_gate" and (net := config.deltanet):
        values = net.value_heads * net.value_dim
        return 2 * net.key_heads * net.key_dim + values, values
    return rows, rows


def _tensor(header: Header, name: str, shape: tuple[int, ...]) -> GgufTensor:
    """Return a tensor that must have this shape. A converter drops dimensions of size 1, so those do not count."""
    tensor = header.tensors.get(name)
    if tensor is None:
        raise TandemError(f"{header.path}: tensor {name} is missing. Convert or download the model again.")
    found, expected = ([size for size in sizes if size != 1] for sizes in (tensor.shape, shape))
    if found != expected:
        raise tensor.stored.error(f"has the shape {found}, but the header implies {expected}. Download it again.")
    return tensor


def _patch_embedding(header: Header, name: str, part: ParamSlice) -> GgufWeight:
    """Join the patch embedding, which is stored as one tensor for each of its two frames."""
    rows, colours, frames, height, width = part.shape
    first, second = (_tensor(header, each, (rows, colours, height, width)) for each in (name, f"{name}.1"))
    if first.type in BLOCK_TYPES or second.type != first.type or frames != 2:
        raise first.stored.error("must have two frames of the same type, which is F32, F16 or BF16.")
    columns = np.arange(part.width).reshape(frames, colours, -1).swapaxes(0, 1).flatten()
    return GgufWeight("gguf", DENSE, first.stored, type=first.type, more_columns=second.stored, column_order=columns)


def _restored(weight: GgufWeight, part: ParamSlice, config: ModelConfig, header: Header) -> GgufWeight:
    """Record the converter's changes to a parameter: the order of its rows or columns, and its sign."""
    module = part.name.removesuffix(".weight").rpartition(".")[2]
    if config.family == "llama" and module in ("q_proj", "k_proj"):
        # llama.cpp rotates neighbouring dimensions of a Llama head, so the converter interleaves the head's halves.
        order = np.arange(part.shape[0]).reshape(-1, config.head_dim // 2, 2).swapaxes(1, 2).flatten()
        return replace(weight, row_order=order)
    net = config.deltanet
    if net is None or ".linear_attn." not in part.name or module == "norm":
        return weight
    if module == "A_log":
        weight = replace(weight, negated=True)
    if not header.get(f"{header.architecture}.ssm.v_head_reordered", bool, True):
        return weight
    if module in ("in_proj_qkv", "conv1d"):
        start = 2 * net.key_heads * net.key_dim
        return replace(weight, row_order=np.concatenate([np.arange(start), start + _value_order(net, net.value_dim)]))
    if module == "out_proj":
        if weight.quant.group and net.value_dim % weight.quant.group:
            raise weight.data.error(f"has heads of {net.value_dim} values, which cut its groups. Use a 16-bit file.")
        return replace(weight, column_order=_value_order(net, net.value_dim))
    return replace(weight, row_order=_value_order(net, part.shape[0] // net.value_heads))


def _value_order(net: DeltaNetConfig, size: int) -> np.ndarray:
    """Return where the file has each entry of the value heads, which have `size` entries each.

    A checkpoint keeps the value heads of one key head together. The file lists every key head's first value head, then
    every key head's second, and so on.
    """
    return np.arange(net.value_heads * size).reshape(-1, net.key_heads, size).swapaxes(0, 1).flatten()


def _skipped(header: Header, used: set[str], config: ModelConfig) -> dict[str, str]:
    """Return why each unused tensor is harmless. Raises for a tensor that could change the answers."""
    skipped = {}
    for name, tensor in header.tensors.items():
        if tensor.stored.name in used or name == ROPE_DIVISORS:
            continue
        kind, _, rest = name.partition(".")
        layer = rest.partition(".")[0]
        if kind == "blk" and layer.isdecimal() and int(layer) >= len(config.layers):
            skipped[name] = "drafts do not use it, and cannot change an answer"
        else:
            raise tensor.stored.error(
                "has no place in the model that the header describes, and ignoring it could change the answers. "
                "Use a file that llama.cpp's converter wrote."
            )
    return skipped
