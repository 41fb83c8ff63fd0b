"""Opens a DFlash2 draft model: checks its config against the target model's, and finds its tensors."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from tandem.checkpoint.catalog import Catalog, expected_formats, parameters, take_all
from tandem.checkpoint.files import read_json, validated
from tandem.checkpoint.hf_config import Count, Size
from tandem.checkpoint.params import FusedParam, FusedParams, ParamSlice, Role, mlp_slices, param_slice, spread
from tandem.checkpoint.quant_config import read_quant_config
from tandem.checkpoint.quant_format import DENSE, quantized_format
from tandem.checkpoint.rope import RopeFields, build_rope, gather_rope_fields
from tandem.checkpoint.safetensors_index import read_safetensors, shard_paths
from tandem.checkpoint.sharding import draft_shard
from tandem.contracts.model_config import DFlashConfig, ModelConfig
from tandem.contracts.shard import DraftShard
from tandem.errors import TandemError
from tandem.settings import MAX_DRAFTS, EngineSettings

_PUBLISHED = {r"qwen3[._-]?8[._-]?27b": "z-lab/Qwen3.8-27B-DFlash2"}
"""By a pattern for the target's name. Qwen3.6-27B has the same shape, so the config cannot tell."""
_NEUTRAL = {
    "input_embedding_scale": 1,
    "output_multiplier": 1,
    "final_logit_softcapping": 0,
    "sample_from_anchor": False,
    "attention_bias": False,
    "mlp_bias": False,
    "hidden_act": "silu",
}
"""Options that change the arithmetic, and the value of each that is implemented."""


class _Fields(Struct):
    """The fields of a draft model's config.json that Tandem reads."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Count
    num_attention_heads: Count
    num_target_layers: Count
    target_layer_ids: Annotated[tuple[int, ...], Meta(min_length=1)]
    mask_token_id: int
    conv_kernel_size: Count
    conv_group_size: Count
    selector_rank: Count
    selector_top_k: Count
    block_size: Annotated[int, Meta(ge=2, le=MAX_DRAFTS + 1)] = 16
    num_key_value_heads: Count | None = None
    head_dim: Count = 128
    rms_norm_eps: Annotated[float, Meta(ge=0, le=1)] = 1e-6
    max_position_embeddings: Size = 32768
    sliding_window: Size | None = None
    use_sliding_window: bool = False
    layer_types: tuple[str, ...] = ()
    is_causal: bool = True


@dataclass(frozen=True)
class DraftCheckpoint:
    """A DFlash2 draft model that has been opened: its config, and where its tensors are."""

    folder: str
    config: DFlashConfig
    params: FusedParams
    """The whole model's parameters. `draft_params` gives one rank's parts of them."""
    stored_catalog: Catalog

    def catalog(self, settings: EngineSettings, on_cpu: bool) -> Catalog:
        """Return the catalog, with the 16-bit projections in the format that `--draft-quantization` names."""
        quantization = settings.draft_quantization or ("none" if on_cpu else "int8")
        formats = dict(self.stored_catalog.formats)
        for role, part in parameters(self.params):
            if quantization != "none" and role == "projection" and formats[part.name] == DENSE:
                formats[part.name] = quantized_format(quantization, part.shape[0], part.width)
        return replace(self.stored_catalog, formats=formats)


def published_drafter(model: str) -> str | None:
    return next((name for pattern, name in _PUBLISHED.items() if re.search(pattern, model.lower())), None)


def read_draft(folder: Path, target: ModelConfig, with_tensors: bool) -> DraftCheckpoint:
    origin = folder / "config.json"
    document = read_json(origin)
    config = _parse_config(document, target, origin)
    quant_config = read_quant_config(document | {"text_config": {}}, folder)
    params = draft_params(config, target, draft_shard(config, tp_rank=0, tp=1))
    if not with_tensors:
        return DraftCheckpoint(str(folder), config, params, Catalog(expected_formats(params, quant_config)))
    if not shard_paths(folder):
        raise TandemError(f"The draft model {folder} has no .safetensors files. Download them.")
    # The published codebooks lack the `.weight` that transformers gives them when it saves.
    tensors = {re.sub(r"(?<=_codebook)\.weight$", "", name): t for name, t in read_safetensors(folder).items()}
    unwanted = dict.fromkeys(("embed_tokens.", "lm_head."), "drafts use the model's own embedding and head")
    return DraftCheckpoint(str(folder), config, params, take_all(folder, tensors, params, quant_config, unwanted))


def _parse_config(document: dict[str, Any], target: ModelConfig, origin: Path) -> DFlashConfig:
    own = document.get("dflash_config")
    if not isinstance(own, dict):
        raise TandemError(
            f"{origin} has no dflash_config, and only DFlash2 draft models are supported. "
            "Drop --draft-model to draft with the model's own MTP head."
        )
    given = gather_rope_fields(document | own)
    if not {"selector_rank", "conv_kernel_size"} & given.keys():
        raise TandemError(f"{origin} describes DFlash 1, which is not supported. Use a DFlash2 draft model.")
    for name, neutral in _NEUTRAL.items():
        if given.get(name) not in (None, neutral):
            raise TandemError(f"{origin}: {name} {given[name]!r} is not supported. Use another draft model.")
    fields = validated(given, _Fields, origin)
    for what, expected, found in (
        ("hidden size", fields.hidden_size, target.hidden_size),
        ("vocabulary", fields.vocab_size, target.vocab_size),
        ("layer count", fields.num_target_layers, len(target.layers)),
    ):
        if expected != found:
            raise TandemError(
                f"The draft model {origin.parent} was made for another model: one with a {what} of {expected:,}, "
                f"and this one's is {found:,}. Use the draft model made for this one, or drop --draft-model."
            )
    if problem := _unsupported(fields):
        raise TandemError(f"{origin}: {problem}. Use another draft model.")
    rope_fields = validated(given["rope_parameters"], RopeFields, f"{origin}, rope parameters")
    try:
        rope, _ = build_rope(rope_fields, fields.head_dim, fields.max_position_embeddings, hybrid=False)
    except TandemError as error:
        raise TandemError(f"{origin}: {error}") from error
    assert fields.sliding_window is not None
    return DFlashConfig(
        layers=fields.num_hidden_layers,
        heads=fields.num_attention_heads,
        kv_heads=fields.num_key_value_heads or fields.num_attention_heads,
        head_dim=fields.head_dim,
        intermediate_size=fields.intermediate_size,
        norm_eps=fields.rms_norm_eps,
        rope=rope,
        window=fields.sliding_window,
        block_size=fields.block_size,
        mask_token_id=fields.mask_token_id,
        taps=fields.target_layer_ids,
        conv_taps=fields.conv_kernel_size,
        conv_group_size=fields.conv_group_size,
        selector_rank=fields.selector_rank,
        selector_top_k=fields.selector_top_k,
    )


def _unsupported(fields: _Fields) -> str | None:
    taps = list(fields.target_layer_ids)
    all_slide = fields.layer_types == ("sliding_attention",) * fields.num_hidden_layers
    problems = {
        "every layer must have a sliding window": not (
            all_slide and fields.use_sliding_window and fields.sliding_window
        ),
        "attention must not be causal (is_causal: false)": fields.is_causal,
        "the window must hold a block": (fields.sliding_window or 0) < fields.block_size,
        f"target_layer_ids {taps} must be ascending layers of the model": (
            taps != sorted(set(taps)) or taps[0] < 0 or taps[-1] >= fields.num_target_layers
        ),
        "mask_token_id must be in the vocabulary": not 0 <= fields.mask_token_id < fields.vocab_size,
        "selector_top_k must not pass the vocabulary": fields.selector_top_k > fields.vocab_size,
        "conv_group_size must divide hidden_size": fields.hidden_size % fields.conv_group_size,
        "the heads must share the key-value heads evenly": fields.num_attention_heads
        % (fields.num_key_value_heads or 1),
    }
    return next((problem for problem, found in problems.items() if found), None)


def draft_params(config: DFlashConfig, target: ModelConfig, own: DraftShard) -> FusedParams:
    """Return one rank's parts of the draft model's parameters, keyed by the fields of `DFlashWeights`."""
    hidden, dim = target.hidden_size, config.head_dim
    queries, keys = config.heads * dim, config.kv_heads * dim
    own_queries, own_keys = spread(own.heads, dim), spread(own.kv_heads, dim)
    params: FusedParams = {}

    def add(key: str, role: Role, shape: tuple[int, ...], name: str | None = None) -> None:
        params[key] = FusedParam(role, (param_slice(name or f"{key}.weight", shape),))

    def add_projection(key: str, *parts: ParamSlice) -> None:
        params[key] = FusedParam("projection", parts)

    add("fc", "projection", (hidden, len(config.taps) * hidden))
    add("hidden_norm", "norm", (hidden,))
    add("norm", "norm", (hidden,))
    add("hidden_projection", "dense", (config.selector_rank, hidden), "candidate_selector.hidden_projection.weight")
    for key in ("predecessor_codebook", "successor_codebook"):
        add(key, "dense", (target.vocab_size, config.selector_rank), f"candidate_selector.{key}")
    for layer in (f"layers.{index}" for index in range(config.layers)):
        attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"
        add(f"{layer}.input_norm", "norm", (hidden,), f"{layer}.input_layernorm.weight")
        add(f"{layer}.post_attention_norm", "norm", (hidden,), f"{layer}.post_attention_layernorm.weight")
        add_projection(
            f"{layer}.qkv",
            param_slice(f"{attention}.q_proj.weight", (queries, hidden), own_queries),
            param_slice(f"{attention}.k_proj.weight", (keys, hidden), own_keys),
            param_slice(f"{attention}.v_proj.weight", (keys, hidden), own_keys),
        )
        add_projection(f"{layer}.out", param_slice(f"{attention}.o_proj.weight", (hidden, queries), None, own_queries))
        for key in ("q_norm", "k_norm"):
            add(f"{layer}.{key}", "norm", (dim,), f"{attention}.{key}.weight")
        gate, up, down = mlp_slices(mlp, hidden, config.intermediate_size, own.mlp).values()
        add_projection(f"{layer}.gate_up", gate, up)
        add_projection(f"{layer}.down", down)
        for conv in (f"{layer}.attention_conv", f"{layer}.mlp_conv"):
            add(f"{conv}.base_kernel", "float", (2, config.conv_taps, hidden), f"{conv}.base_kernel")
            add(f"{conv}.kernel_projection", "table", (2 * config.conv_taps * hidden // config.conv_group_size, hidden))
    return params
