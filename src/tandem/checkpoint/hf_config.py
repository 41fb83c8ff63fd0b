"""Turns config.json and its companions into a ModelConfig, and refuses a model that would be computed wrongly."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tandem.checkpoint.end_tokens import end_tokens
from tandem.checkpoint.files import read_json, read_optional_json, validated
from tandem.checkpoint.quant_config import INSTEAD
from tandem.checkpoint.rope import RopeFields, build_rope, gather_rope_fields
from tandem.contracts.model_config import DeltaNetConfig, LayerKind, ModelConfig, MoeConfig, VisionConfig
from tandem.errors import TandemError

Size = Annotated[int, Meta(gt=0, le=2**30)]
Count = Annotated[int, Meta(gt=0, le=4096)]

_FAMILIES: dict[str, Literal["qwen3_5", "qwen3", "llama"]] = {
    "qwen3_5": "qwen3_5",
    "qwen3_5_text": "qwen3_5",
    "qwen3_5_moe": "qwen3_5",
    "qwen3_5_moe_text": "qwen3_5",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3",
    "llama": "llama",
}
_LAYER_KINDS: dict[str, LayerKind] = {"full_attention": "attention", "linear_attention": "deltanet"}
_OUTER_KEYS = ("text_config", "vision_config", "quantization_config", "architectures", "model_type")


class _Text(Struct):
    """The language model's fields."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Size | None = None
    rms_norm_eps: Annotated[float, Meta(ge=0, le=1)] = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    use_sliding_window: bool | None = None
    sliding_window: int | None = None
    layer_types: list[str] | None = None
    full_attention_interval: Count = 4
    attn_output_gate: bool = True
    output_gate_type: str = "silu"
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_conv_kernel_dim: Count = 4
    mtp_num_hidden_layers: int = 0


class _Experts(Struct):
    """The fields that a mixture-of-experts model adds to the language model's."""

    num_experts: Count
    num_experts_per_tok: Count
    moe_intermediate_size: Size
    shared_expert_intermediate_size: Size | None = None
    norm_topk_prob: bool = False
    decoder_sparse_step: int = 1
    mlp_only_layers: list[int] = []


class _Tower(Struct):
    """The vision tower's fields."""

    depth: Count = 27
    hidden_size: Size = 1152
    intermediate_size: Size = 4304
    num_heads: Count = 16
    patch_size: Count = 16
    temporal_patch_size: Count = 2
    spatial_merge_size: Count = 2
    num_position_embeddings: Size = 2304
    in_channels: int = 3
    hidden_act: str = "gelu_pytorch_tanh"
    deepstack_visual_indexes: list[int] = []


class _Area(Struct):
    """The least and the most pixels of a resized image."""

    shortest_edge: Size = 65536
    longest_edge: Size = 16777216


class _Preprocessor(Struct):
    """The image processor's fields."""

    size: _Area | None = None
    min_pixels: Size | None = None
    max_pixels: Size | None = None
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[float, float, float] = (0.5, 0.5, 0.5)


class _Tokens(Struct):
    """The special tokens that config.json names at its top level."""

    image_token_id: int = 248056


def overridable_keys() -> dict[str, set[str]]:
    """Return the keys of config.json that Tandem reads, by the key of the object that holds them ("" is the top)."""
    rope = {*RopeFields.__struct_fields__, "type"}
    text = {*_Text.__struct_fields__, "rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor"}
    text |= {"eos_token_id", "dtype", "torch_dtype", "quantization_config", "num_local_experts"}
    text |= set(_Experts.__struct_fields__)
    top = {*text, *_OUTER_KEYS, *_Tokens.__struct_fields__, "language_model_only", "compression_config"}
    return {
        "": top,
        "text_config": text,
        "rope_parameters": rope,
        "rope_scaling": rope,
        "vision_config": set(_Tower.__struct_fields__),
    }


def read_config_document(folder: Path, overrides: dict[str, Any]) -> dict[str, Any]:
    """Read config.json, and merge `overrides` into it. The language model's fields are always under `text_config`."""
    return with_overrides(read_json(folder / "config.json"), overrides, folder / "config.json")


def with_overrides(document: dict[str, Any], overrides: dict[str, Any], origin: Path) -> dict[str, Any]:
    """Merge `overrides` into a config that was read from `origin`."""
    text = document.get("text_config") or {key: value for key, value in document.items() if key not in _OUTER_KEYS}
    inner = overrides.get("text_config") or {}
    if not isinstance(text, dict) or not isinstance(inner, dict):
        raise TandemError(f"`text_config` must be a JSON object, in {origin} and in --hf-overrides.")
    outer = {key: value for key, value in overrides.items() if key not in _OUTER_KEYS}
    if document.get("tie_word_embeddings") is not None:
        text = text | {"tie_word_embeddings": document["tie_word_embeddings"]}
    text = _merged(_merged(gather_rope_fields(text), gather_rope_fields(outer)), gather_rope_fields(inner))
    return _merged(document, overrides) | {"text_config": text}


def parse_config(document: dict[str, Any], folder: Path, with_vision: bool = True) -> ModelConfig:
    origin = _origin(folder)
    model_type, fields = str(document.get("model_type")), document["text_config"]
    moe = None
    if model_type in _FAMILIES and "moe" in model_type:
        moe, expert_width = _moe(fields, model_type, origin)
        fields = fields | {"intermediate_size": expert_width}
    elif "moe" in model_type or fields.get("num_experts") or fields.get("num_local_experts"):
        raise TandemError(
            f"{origin}: of the mixture-of-experts (MoE) models, only 'qwen3_5_moe' and 'qwen3_moe' are supported, "
            f"and this is {model_type!r}. {INSTEAD}"
        )
    if "dflash_config" in document:
        raise TandemError(f"{folder} is a draft model. Serve the model that it was made for, with --draft-model.")
    if model_type not in _FAMILIES:
        raise TandemError(
            f"{origin}: model_type {model_type!r} is not supported. Use one of {', '.join(_FAMILIES)}. {INSTEAD}"
        )
    family = _FAMILIES[model_type]
    hybrid = family == "qwen3_5"
    text = validated(fields, _Text, origin)
    if problem := _unsupported(text, hybrid):
        raise TandemError(f"{origin}: {problem}.")
    layers = _layer_kinds(text, hybrid)
    head_dim = text.head_dim or _default_head_dim(text, model_type)
    trained_positions = text.max_position_embeddings or (2048 if family == "llama" else 32768)
    rope_fields = validated(fields["rope_parameters"], RopeFields, f"{origin}, rope parameters")
    try:
        rope, max_positions = build_rope(rope_fields, head_dim, trained_positions, hybrid)
    except TandemError as error:
        raise TandemError(f"{origin}: {error}") from error
    deltanet = DeltaNetConfig(
        key_heads=text.linear_num_key_heads,
        value_heads=text.linear_num_value_heads,
        key_dim=text.linear_key_head_dim,
        value_dim=text.linear_value_head_dim,
        conv_width=text.linear_conv_kernel_dim,
    )
    has_tower = with_vision and hybrid and document.get("vision_config") and not document.get("language_model_only")
    return ModelConfig(
        family=family,
        layers=layers,
        vocab_size=text.vocab_size,
        hidden_size=text.hidden_size,
        intermediate_size=text.intermediate_size,
        heads=text.num_attention_heads,
        kv_heads=text.num_key_value_heads or text.num_attention_heads,
        head_dim=head_dim,
        attention_gate=hybrid and text.attn_output_gate,
        norm_eps=text.rms_norm_eps,
        rope=rope,
        max_positions=max_positions,
        tied_head=text.tie_word_embeddings,
        has_mtp=hybrid and text.mtp_num_hidden_layers > 0,
        eos_token_ids=end_tokens(document, folder, text.vocab_size),
        deltanet=deltanet if "deltanet" in layers else None,
        vision=_vision(document, folder) if has_tower else None,
        moe=moe,
    )


def _default_head_dim(text: _Text, model_type: str) -> int:
    if _FAMILIES[model_type] == "qwen3_5":
        return 256
    return 128 if model_type == "qwen3" else text.hidden_size // text.num_attention_heads


def _moe(fields: dict[str, Any], model_type: str, origin: Path) -> tuple[MoeConfig, int]:
    """Return the sizes of the MoE blocks, and the width of a routed expert."""
    # transformers 5 saves a qwen3_moe's count of experts under another name.
    sizes = validated({"num_experts": fields.get("num_local_experts")} | fields, _Experts, origin)
    if sizes.num_experts_per_tok > sizes.num_experts:
        raise TandemError(
            f"{origin}: num_experts_per_tok is {sizes.num_experts_per_tok}, "
            f"but there are only {sizes.num_experts} experts (num_experts)."
        )
    if model_type == "qwen3_moe":
        if not sizes.norm_topk_prob:
            raise TandemError(f"{origin}: a router without norm_topk_prob is not supported. {INSTEAD}")
        if sizes.mlp_only_layers or sizes.decoder_sparse_step != 1:
            raise TandemError(
                f"{origin}: layers without experts (mlp_only_layers, decoder_sparse_step) are not supported. {INSTEAD}"
            )
        shared_width = 0
    elif sizes.shared_expert_intermediate_size is None:
        raise TandemError(f"{origin}: shared_expert_intermediate_size is missing. Download the model again.")
    else:
        shared_width = sizes.shared_expert_intermediate_size
    return MoeConfig(sizes.num_experts, sizes.num_experts_per_tok, shared_width), sizes.moe_intermediate_size


def _origin(model: Path) -> Path:
    """Return the file that a model's config came from. A GGUF model is a file, which holds its own config."""
    return model if model.is_file() else model / "config.json"


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = _merged(base[key], value) if nested else value
    return result


def _unsupported(text: _Text, hybrid: bool) -> str | None:
    if text.attention_bias or text.mlp_bias:
        return "projections with a bias (attention_bias, mlp_bias) are not supported"
    if (text.sliding_window and text.use_sliding_window) or "sliding_attention" in (text.layer_types or ()):
        return "sliding-window attention is not supported"
    for name, activation in (("hidden_act", text.hidden_act), ("output_gate_type", text.output_gate_type)):
        if activation not in ("silu", "swish"):
            return f"{name} {activation!r} is not supported, only silu"
    if text.layer_types is not None:
        if unknown := set(text.layer_types) - (set(_LAYER_KINDS) if hybrid else {"full_attention"}):
            return f"layer type {min(unknown)!r} is not supported"
        if len(text.layer_types) != text.num_hidden_layers:
            return f"layer_types has {len(text.layer_types)} entries, but num_hidden_layers is {text.num_hidden_layers}"
    if text.num_attention_heads % (text.num_key_value_heads or 1):
        return f"{text.num_attention_heads} heads cannot share {text.num_key_value_heads} key-value heads evenly"
    if text.linear_num_value_heads % text.linear_num_key_heads:
        return f"{text.linear_num_value_heads} value heads cannot share {text.linear_num_key_heads} key heads evenly"
    return None


def _layer_kinds(text: _Text, hybrid: bool) -> tuple[LayerKind, ...]:
    if text.layer_types is not None:
        return tuple(_LAYER_KINDS[name] for name in text.layer_types)
    interval = text.full_attention_interval if hybrid else 1
    return tuple("deltanet" if (index + 1) % interval else "attention" for index in range(text.num_hidden_layers))


def _vision(document: dict[str, Any], folder: Path) -> VisionConfig:
    origin = f"{_origin(folder)}, vision_config"
    tower = validated(document["vision_config"], _Tower, origin)
    problems = {
        "deepstack layers are not supported": bool(tower.deepstack_visual_indexes),
        f"hidden_act {tower.hidden_act!r} is not supported": tower.hidden_act != "gelu_pytorch_tanh",
        "in_channels must be 3": tower.in_channels != 3,
        "each head's width must be a multiple of 4": tower.hidden_size % (4 * tower.num_heads) != 0,
        "num_position_embeddings must be a square": math.sqrt(tower.num_position_embeddings) % 1 != 0,
    }
    for problem, found in problems.items():
        if found:
            raise TandemError(f"{origin}: {problem}. Pass --language-model-only to serve text alone.")
    path = folder / "preprocessor_config.json"
    fields = read_optional_json(path)
    if not fields:
        path = folder / "processor_config.json"
        fields = read_optional_json(path).get("image_processor") or {}
    preprocessor = validated(fields, _Preprocessor, path)
    area = preprocessor.size or _Area()
    return VisionConfig(
        depth=tower.depth,
        hidden_size=tower.hidden_size,
        intermediate_size=tower.intermediate_size,
        heads=tower.num_heads,
        patch_size=tower.patch_size,
        temporal_patch_size=tower.temporal_patch_size,
        merge_size=tower.spatial_merge_size,
        position_embeddings=tower.num_position_embeddings,
        image_token_id=validated(document, _Tokens, folder / "config.json").image_token_id,
        min_pixels=preprocessor.min_pixels or area.shortest_edge,
        max_pixels=preprocessor.max_pixels or area.longest_edge,
        mean=preprocessor.image_mean,
        std=preprocessor.image_std,
    )
