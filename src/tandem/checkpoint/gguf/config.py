"""Builds a ModelConfig from a GGUF header.

The header is first rewritten as a config.json. So the same checks, and `--hf-overrides`, apply to every source.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from tandem.checkpoint.gguf import vocabulary
from tandem.checkpoint.gguf.header import Header
from tandem.checkpoint.hf_config import Count, Size, parse_config, with_overrides
from tandem.contracts.model_config import ModelConfig, RopeConfig
from tandem.errors import TandemError

_MODEL_TYPES = {
    "qwen35": "qwen3_5",
    "qwen35moe": "qwen3_5_moe",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "llama": "llama",
}
_TEXT_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "full_attention_interval": "full_attention_interval",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
_ROPE_KEYS = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
_TOWER_KEYS = {
    "block_count": "depth",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_heads",
    "patch_size": "patch_size",
    "spatial_merge_size": "spatial_merge_size",
}
ROPE_DIVISORS = "rope_freqs.weight"
"""The tensor in which Llama 3's rope scaling is stored: a divisor for each frequency."""


def model_config(header: Header, tower: Header | None, overrides: dict[str, Any]) -> ModelConfig:
    """Return the config of the model in `header`, with the vision tower in `tower`, and without an MTP head."""
    _check_kind(header)
    document: dict[str, Any] = {"model_type": _MODEL_TYPES[header.architecture], "text_config": _text_config(header)}
    if tower:
        document |= {"vision_config": _vision_config(tower), "image_token_id": vocabulary.image_token(header)}
    config = parse_config(with_overrides(document, overrides, header.path), header.path)
    if tower and config.vision:
        colours: Any = tuple[float, float, float]
        mean = tower.get("clip.vision.image_mean", colours, (0.5, 0.5, 0.5))
        std = tower.get("clip.vision.image_std", colours, (0.5, 0.5, 0.5))
        config = replace(config, vision=replace(config.vision, mean=mean, std=std))
    return config


def _check_kind(header: Header) -> None:
    architecture = header.architecture
    if architecture == "clip":
        raise TandemError(f"{header.path} is a vision tower. Serve the model's own file, and pass this as --mmproj.")
    if header.fields.get("general.type") == "adapter":
        raise TandemError(f"{header.path} is a LoRA adapter. Merge it into its model with llama-export-lora.")
    if architecture not in _MODEL_TYPES:
        raise TandemError(
            f"{header.path}: the architecture {architecture!r} is not supported. Use one of {', '.join(_MODEL_TYPES)}."
        )
    if header.fields.get(f"{architecture}.pooling_type"):
        raise TandemError(f"{header.path} is an embedding or reranking model, and Tandem only generates text.")


def _text_config(header: Header) -> dict[str, Any]:
    def number(key: str, kind: Any = Size, default: int | None = None) -> int:
        return header.get(f"{header.architecture}.{key}", kind, default)

    fields = header.under(header.architecture)
    layers = number("block_count", Count) - number("nextn_predict_layers", int, default=0)
    head_dim = number("attention.key_length", default=number("embedding_length") // number("attention.head_count"))
    embedding = header.tensors.get("token_embd.weight")
    if embedding is None or not any(name.startswith("blk.0.") for name in header.tensors):
        raise TandemError(f"{header.path} holds no whole model. If it is an MTP head, pass it as --mtp-file.")
    rope = _renamed(fields, _ROPE_KEYS)
    rope["partial_rotary_factor"] = number("rope.dimension_count", default=head_dim) / max(head_dim, 1)
    if rope.get("rope_type") == "none":
        rope["rope_type"] = "default"
    if "rope.dimension_sections" in fields:
        rope["mrope_section"] = header.get(f"{header.architecture}.rope.dimension_sections", list[int])[:3]
    text = _renamed(fields, _TEXT_KEYS) | {
        "vocab_size": embedding.shape[0],
        "num_hidden_layers": layers,
        "head_dim": head_dim,
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "attention_bias": "blk.0.attn_q.bias" in header.tensors,
        "eos_token_id": vocabulary.end_tokens(header),
        "rope_parameters": rope,
        "norm_topk_prob": True,  # The header has no such field, and llama.cpp always normalises.
    }
    if header.architecture.startswith("qwen35"):
        text["linear_value_head_dim"] = number("ssm.inner_size") // number("ssm.time_step_rank")
    if "attention.recurrent_layers" in fields:
        recurrent = header.get(f"{header.architecture}.attention.recurrent_layers", list[bool])[:layers]
        text["layer_types"] = ["linear_attention" if is_recurrent else "full_attention" for is_recurrent in recurrent]
    return text


def _vision_config(tower: Header) -> dict[str, Any]:
    positions = tower.tensors.get("v.position_embd.weight")
    deepstack = tower.get("clip.vision.is_deepstack_layers", list[bool], [])
    return _renamed(tower.under("clip.vision"), _TOWER_KEYS) | {
        "num_position_embeddings": positions.shape[0] if positions else None,
        "deepstack_visual_indexes": [index for index, is_deepstack in enumerate(deepstack) if is_deepstack],
    }


def _renamed(fields: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    return {name: fields[key] for key, name in names.items() if key in fields}


def divided_rope(header: Header, rope: RopeConfig) -> RopeConfig:
    """Apply the file's divisors of the rotary frequencies, if the file has any."""
    tensor = header.tensors.get(ROPE_DIVISORS)
    if tensor is None:
        return rope
    if (tensor.type, tensor.shape) != ("F32", (len(rope.inverse_frequencies),)):
        raise tensor.stored.error(f"must hold {len(rope.inverse_frequencies)} float32 values.")
    frequencies = np.array(rope.inverse_frequencies, np.float32) / np.frombuffer(tensor.stored.read_bytes(), "<f4")
    return replace(rope, inverse_frequencies=tuple(frequencies.tolist()))
