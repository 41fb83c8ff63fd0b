"""Configs for tests that need no weights."""

import json

from tandem.checkpoint.open import open_config
from tandem.settings import EngineSettings

LLAMA = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "rope_theta": 100000,
    "rope_scaling": None,
    "tie_word_embeddings": True,
    "eos_token_id": 2,
}
"""The shape of SmolLM2-135M."""

HYBRID_TEXT = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "max_position_embeddings": 262144,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
HYBRID = {"model_type": "qwen3_5", "text_config": HYBRID_TEXT, "vision_config": {"depth": 27}}
"""The shape of Qwen3.8-27B."""
HYBRID_FP8 = HYBRID | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}

MOE_TEXT = {key: value for key, value in HYBRID_TEXT.items() if key != "intermediate_size"} | {
    "model_type": "qwen3_5_moe_text",
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 32,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
MOE_35B = HYBRID | {"model_type": "qwen3_5_moe", "text_config": MOE_TEXT}
"""The shape of Qwen3.5-35B-A3B."""


def describe(folder, document, **flags):
    """The checkpoint that `document` describes, and the settings."""
    (folder / "config.json").write_text(json.dumps(document), encoding="utf-8")
    settings = EngineSettings(str(folder), **flags)
    return open_config(settings), settings
