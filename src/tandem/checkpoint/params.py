"""Lists the rectangles of parameters that one rank holds. The loader and the memory plan both follow this list.

Parameters are named as in a checkpoint, less the `model.` and `language_model.` prefixes. Each is seen as a matrix:
its first dimension by all the others. The routed experts of a layer have one entry for each of their three projections,
with `*` in place of the expert's number: `layers.0.mlp.experts.*.up_proj.weight`.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

from tandem.contracts.model_config import LayerKind, ModelConfig, VisionConfig
from tandem.contracts.shard import Range, Shard

EMBEDDING = "embed_tokens.weight"
HEAD = "lm_head.weight"

Role = Literal["projection", "table", "dense", "centred_norm", "norm", "log_rate", "float"]
"""projection: stays packed, and `--quantization` applies. table: stays as stored. dense: in the activations' type.
The rest are float32: a centred norm gains 1, and a log rate is exponentiated."""
FLOAT32_ROLES = ("centred_norm", "norm", "log_rate", "float")
_ZERO_EXPERT_WIDTH = 32
"""A model without a shared expert gets one of this width whose weights are zero, so that the same kernels serve it."""


@dataclass(frozen=True)
class ParamSlice:
    """A rectangle of one parameter, or the same rectangle of every routed expert of a layer."""

    name: str
    shape: tuple[int, ...]
    """Of the whole parameter."""
    rows: Range
    """May pass the parameter's last row; the excess is zero."""
    columns: Range
    experts: int = 0
    """How many routed experts this slice stands for. The shape and the ranges are those of one expert."""

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def is_stored(self) -> bool:
        """Return False for a slice that is all zeros, because the checkpoint has no such parameter."""
        return self.shape[0] > 0

    def as_zeros(self) -> "ParamSlice":
        """Return a slice of the same size whose parameter has no rows."""
        return replace(self, shape=(0, *self.shape[1:]))

    @property
    def held_rows(self) -> int:
        """Return the rows on the device, where the experts lie one below another."""
        return self.rows.size * max(self.experts, 1)

    def of_expert(self, expert: int) -> "ParamSlice":
        """Return one expert's slice. A slice that is not the experts' stays the same."""
        return replace(self, name=self.name.replace("*", str(expert)), experts=0)

    def each_expert(self) -> list["ParamSlice"]:
        """Return a slice for each expert, or only this slice if it is not the experts'."""
        return [self.of_expert(expert) for expert in range(self.experts)] or [self]


@dataclass(frozen=True)
class FusedParam:
    """Parts that lie one below another in one tensor on the device."""

    role: Role
    parts: tuple[ParamSlice, ...]

    @property
    def is_expert(self) -> bool:
        """Return whether this is a matrix of the routed experts, or of the shared expert."""
        return self.parts[0].experts > 0 or ".shared_expert." in self.parts[0].name


FusedParams = dict[str, FusedParam]


def even_range(count: int, index: int, pieces: int) -> Range:
    """Piece `index` of `count` things; the first pieces are one longer where it does not divide."""
    size, extra = divmod(count, pieces)
    return Range(index * size + min(index, extra), (index + 1) * size + min(index + 1, extra))


def aligned_range(width: int, index: int, pieces: int) -> Range:
    """Cut as `even_range` does, but at the coarsest boundary that leaves every piece something.

    Quantisation groups then stay whole.
    """
    unit = next(unit for unit in (128, 32, 8, 1) if width // unit >= pieces or unit == 1)
    start, stop = even_range(width // unit, index, pieces)
    return Range(start * unit, width if index == pieces - 1 else stop * unit)


def rank_params(config: ModelConfig, shard: Shard) -> FusedParams:
    params: FusedParams = {}
    for index in range(*shard.layers):
        params |= layer_params(config, shard, f"layers.{index}", config.layers[index])
    return params | outer_params(config, shard)


def outer_params(config: ModelConfig, shard: Shard) -> FusedParams:
    """Return all of a rank's parameters except those of the model's own layers."""
    hidden, table = config.hidden_size, (config.vocab_size, config.hidden_size)
    params: FusedParams = {}
    if shard.is_first or shard.mtp or (shard.is_last and (config.tied_head or config.dflash)):
        params["embedding"] = _fused("table", param_slice(EMBEDDING, table, shard.vocab))
    if shard.is_last:
        params["final_norm"] = _norm(config, "norm", hidden)
        if not config.tied_head:
            params["head"] = _fused("table", param_slice(HEAD, table, shard.vocab))
    if shard.mtp:
        params["mtp.embedding_norm"] = _norm(config, "mtp.pre_fc_norm_embedding", hidden)
        params["mtp.hidden_norm"] = _norm(config, "mtp.pre_fc_norm_hidden", hidden)
        params["mtp.norm"] = _norm(config, "mtp.norm", hidden)
        params["mtp.fc"] = _fused("table", param_slice("mtp.fc.weight", (hidden, 2 * hidden)))
        params |= layer_params(config, shard, "mtp.layers.0", "attention")
    if shard.vision and config.vision:
        params |= _vision_params(config.vision, hidden, shard)
    return params


def layer_params(config: ModelConfig, shard: Shard, layer: str, kind: LayerKind) -> FusedParams:
    hidden = config.hidden_size
    mixer = _attention_params if kind == "attention" else _deltanet_params
    mlp = _moe_params if config.moe else _mlp_params
    params = {
        "mixer_norm": _norm(config, f"{layer}.input_layernorm", hidden),
        **mixer(config, shard, layer),
        "mlp_norm": _norm(config, f"{layer}.post_attention_layernorm", hidden),
        **mlp(config, shard, layer),
    }
    return {f"{layer}.{key}": param for key, param in params.items()}


def shared_expert_columns(config: ModelConfig, shard: Shard) -> Range:
    """Return a rank's part of the shared expert's width, as `Shard.mlp` is its part of each routed expert's."""
    assert config.moe is not None
    if not config.moe.shared_intermediate_size:
        return Range(0, _ZERO_EXPERT_WIDTH)
    return aligned_range(config.moe.shared_intermediate_size, shard.tp_rank, shard.tp_size)


def mlp_slices(module: str, hidden: int, width: int, own: Range) -> dict[str, ParamSlice]:
    return {
        "gate": param_slice(f"{module}.gate_proj.weight", (width, hidden), own),
        "up": param_slice(f"{module}.up_proj.weight", (width, hidden), own),
        "down": param_slice(f"{module}.down_proj.weight", (hidden, width), columns=own),
    }


def _mlp_params(config: ModelConfig, shard: Shard, layer: str) -> FusedParams:
    gate, up, down = mlp_slices(f"{layer}.mlp", config.hidden_size, config.intermediate_size, shard.mlp).values()
    return {"gate_up": _fused("projection", gate, up), "down": _fused("projection", down)}


def _moe_params(config: ModelConfig, shard: Shard, layer: str) -> FusedParams:
    """Return a rank's part of an MoE block: the whole router, and a part of the width of every expert."""
    assert config.moe is not None
    module, hidden, moe = f"{layer}.mlp", config.hidden_size, config.moe
    router = param_slice(f"{module}.gate.weight", (moe.experts, hidden))
    shared_gate = param_slice(f"{module}.shared_expert_gate.weight", (1, hidden))
    shared_width = moe.shared_intermediate_size
    params = {"router": _fused("dense", router, shared_gate if shared_width else shared_gate.as_zeros())}
    for name, part in mlp_slices(f"{module}.experts.*", hidden, config.intermediate_size, shard.mlp).items():
        params[f"routed.{name}"] = _fused("projection", replace(part, experts=moe.experts))
    own = shared_expert_columns(config, shard)
    for name, part in mlp_slices(f"{module}.shared_expert", hidden, shared_width or own.size, own).items():
        params[f"shared.{name}"] = _fused("projection", part) if shared_width else _fused("dense", part.as_zeros())
    return params


def _attention_params(config: ModelConfig, shard: Shard, layer: str) -> FusedParams:
    module, hidden, dim = f"{layer}.self_attn", config.hidden_size, config.head_dim
    query_rows = dim * (2 if config.attention_gate else 1)
    query = param_slice(f"{module}.q_proj.weight", (config.heads * query_rows, hidden), spread(shard.heads, query_rows))
    key, value = (
        param_slice(f"{module}.{name}_proj.weight", (config.kv_heads * dim, hidden), spread(shard.kv_heads, dim))
        for name in "kv"
    )
    out = param_slice(f"{module}.o_proj.weight", (hidden, config.heads * dim), columns=spread(shard.heads, dim))
    params = {"qkv": _fused("projection", query, key, value), "out": _fused("projection", out)}
    if config.family != "llama":
        params |= {name: _norm(config, f"{module}.{name}", dim) for name in ("q_norm", "k_norm")}
    return params


def _deltanet_params(config: ModelConfig, shard: Shard, layer: str) -> FusedParams:
    assert config.deltanet is not None
    module, hidden, net = f"{layer}.linear_attn", config.hidden_size, config.deltanet
    keys, values = net.key_heads * net.key_dim, net.value_heads * net.value_dim
    channels, heads = 2 * keys + values, shard.value_heads
    own_values = spread(heads, net.value_dim)
    qkv_rows = (
        spread(shard.key_heads, net.key_dim),
        spread(shard.key_heads, net.key_dim, keys),
        spread(heads, net.value_dim, 2 * keys),
    )
    qkv = [param_slice(f"{module}.in_proj_qkv.weight", (channels, hidden), rows) for rows in qkv_rows]
    conv = [param_slice(f"{module}.conv1d.weight", (channels, 1, net.conv_width), rows) for rows in qkv_rows]
    ba = [param_slice(f"{module}.in_proj_{name}.weight", (net.value_heads, hidden), heads) for name in "ba"]
    return {
        "qkvz": _fused("projection", *qkv, param_slice(f"{module}.in_proj_z.weight", (values, hidden), own_values)),
        "ba": _fused("dense", *ba),
        "conv": _fused("float", *conv),
        "decay_rate": _fused("log_rate", param_slice(f"{module}.A_log", (net.value_heads,), heads)),
        "dt_bias": _fused("float", param_slice(f"{module}.dt_bias", (net.value_heads,), heads)),
        "norm": _fused("norm", param_slice(f"{module}.norm.weight", (net.value_dim,))),
        "out": _fused("projection", param_slice(f"{module}.out_proj.weight", (hidden, values), columns=own_values)),
    }


def vision_heads(vision: VisionConfig, shard: Shard) -> Range:
    """Return a rank's heads of the vision tower. With fewer heads than ranks, every rank computes all heads."""
    if vision.heads < shard.tp_size:
        return Range(0, vision.heads)
    return even_range(vision.heads, shard.tp_rank, shard.tp_size)


def _vision_params(vision: VisionConfig, model_width: int, shard: Shard) -> FusedParams:
    """Keyed by the parameters' own names."""
    hidden, joined = vision.hidden_size, vision.hidden_size * vision.merge_size**2
    params: FusedParams = {}

    def add(role: Role, name: str, shape: tuple[int, ...], *rows: Range, columns: Range | None = None) -> None:
        parts = [param_slice(f"visual.{name}", shape, cut, columns) for cut in rows or (None,)]
        params[f"visual.{name}"] = _fused(role, *parts)

    def linear(name: str, shape: tuple[int, ...], *rows: Range, columns: Range | None = None) -> None:
        add("table", f"{name}.weight", shape, *rows, columns=columns)
        add("dense", f"{name}.bias", shape[:1], *rows)

    def layer_norm(name: str) -> None:
        add("norm", f"{name}.weight", (hidden,))
        add("float", f"{name}.bias", (hidden,))

    def mlp(name: str, inputs: int, width: int, outputs: int) -> None:
        own = aligned_range(width, shard.tp_rank, shard.tp_size)
        linear(f"{name}.linear_fc1", (width, inputs), own)
        linear(f"{name}.linear_fc2", (outputs, width), columns=own)

    linear("patch_embed.proj", (hidden, 3, vision.temporal_patch_size, vision.patch_size, vision.patch_size))
    add("table", "pos_embed.weight", (vision.position_embeddings, hidden))
    qkv_rows = [spread(vision_heads(vision, shard), hidden // vision.heads, third * hidden) for third in range(3)]
    for index in range(vision.depth):
        layer_norm(f"blocks.{index}.norm1")
        linear(f"blocks.{index}.attn.qkv", (3 * hidden, hidden), *qkv_rows)
        linear(f"blocks.{index}.attn.proj", (hidden, hidden), columns=qkv_rows[0])
        layer_norm(f"blocks.{index}.norm2")
        mlp(f"blocks.{index}.mlp", hidden, vision.intermediate_size, hidden)
    layer_norm("merger.norm")
    mlp("merger", joined, joined, model_width)
    return params


def param_slice(
    name: str, shape: tuple[int, ...], rows: Range | None = None, columns: Range | None = None
) -> ParamSlice:
    return ParamSlice(name, shape, rows or Range(0, shape[0]), columns or Range(0, math.prod(shape[1:])))


def _fused(role: Role, *parts: ParamSlice) -> FusedParam:
    return FusedParam(role, parts)


def _norm(config: ModelConfig, module: str, width: int) -> FusedParam:
    return _fused("centred_norm" if config.family == "qwen3_5" else "norm", param_slice(f"{module}.weight", (width,)))


def spread(heads: Range, size: int, offset: int = 0) -> Range:
    """Return the rows of `heads`, which have `size` each and start at `offset`."""
    return Range(offset + heads.start * size, offset + heads.stop * size)
