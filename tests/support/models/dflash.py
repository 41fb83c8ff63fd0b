"""A small random DFlash2 draft model in the published layout."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

PROJECTIONS = r"(fc|layers\.\d+\.(self_attn|mlp)\.\w+_proj)\.weight"
"""What published quantised copies pack; for `formats.convert_checkpoint`."""
_GAINS = {"fc.weight": 4e3, "o_proj.weight": 3e3, "down_proj.weight": 1e5, "kernel_projection.weight": 0.3}
"""As in the real one, sublayers' outputs reach the ten thousands, and the residual passes float16's range."""


def dflash_document(target, *, layers=2, **fields):
    """The config of a drafter for the config `target`. `fields` replace entries at either level."""
    text = target.get("text_config", target)
    depth = text["num_hidden_layers"]
    own = {
        "block_size": 8,
        "conv_group_size": 16,
        "conv_kernel_size": 2,
        "mask_token_id": text["vocab_size"] - 1,
        "selector_rank": 32,
        "selector_top_k": 16,
        "target_layer_ids": sorted({0, depth // 2, max(depth - 2, 0)}),
    }
    document = {
        "architectures": ["DFlash2DraftModel"],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "is_causal": False,
        "dflash_config": {name: fields.pop(name, value) for name, value in own.items()},
        "hidden_size": text["hidden_size"],
        "vocab_size": text["vocab_size"],
        "num_target_layers": depth,
        "num_hidden_layers": layers,
        "layer_types": ["sliding_attention"] * layers,
        "use_sliding_window": True,
        "sliding_window": 32,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "intermediate_size": 384,
        "hidden_act": "silu",
        "attention_bias": False,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 4096,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
    }
    return document | fields


def write_dflash(folder, target, *, seed=0, **fields):
    """Writes a drafter for the checkpoint in the folder `target`, in bfloat16, and returns its Path."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    document = dflash_document(json.loads((Path(target) / "config.json").read_text(encoding="utf-8")), **fields)
    (folder / "config.json").write_text(json.dumps(document), encoding="utf-8")
    generator = torch.Generator().manual_seed(seed)
    tensors = {name: _random(name, shape, generator).bfloat16() for name, shape in _shapes(document).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _shapes(document):
    own, hidden, width = document["dflash_config"], document["hidden_size"], document["intermediate_size"]
    dim, taps, rank = document["head_dim"], own["conv_kernel_size"], own["selector_rank"]
    queries, keys = document["num_attention_heads"] * dim, document["num_key_value_heads"] * dim
    layer = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        "self_attn.q_proj.weight": (queries, hidden),
        "self_attn.k_proj.weight": (keys, hidden),
        "self_attn.v_proj.weight": (keys, hidden),
        "self_attn.o_proj.weight": (hidden, queries),
        "self_attn.q_norm.weight": (dim,),
        "self_attn.k_norm.weight": (dim,),
        "mlp.gate_proj.weight": (width, hidden),
        "mlp.up_proj.weight": (width, hidden),
        "mlp.down_proj.weight": (hidden, width),
    }
    for conv in ("attention_conv", "mlp_conv"):
        layer[f"{conv}.base_kernel"] = (2, taps, hidden)
        layer[f"{conv}.kernel_projection.weight"] = (2 * taps * hidden // own["conv_group_size"], hidden)
    return {
        "fc.weight": (hidden, len(own["target_layer_ids"]) * hidden),
        "hidden_norm.weight": (hidden,),
        "norm.weight": (hidden,),
        "candidate_selector.hidden_projection.weight": (rank, hidden),
        "candidate_selector.predecessor_codebook": (document["vocab_size"], rank),
        "candidate_selector.successor_codebook": (document["vocab_size"], rank),
    } | {f"layers.{i}.{name}": shape for i in range(document["num_hidden_layers"]) for name, shape in layer.items()}


def _random(name, shape, generator):
    values = torch.randn(shape, generator=generator)
    if len(shape) == 1:
        return values * 0.2 + 1
    if name.endswith("base_kernel"):
        values *= 0.3
        values[:, 0] += 1
        return values
    if name.endswith("codebook"):
        return values / shape[1] ** 0.25  # The selector's term then spreads by about 1, and changes some choices.
    return values / shape[1] ** 0.5 * next((gain for end, gain in _GAINS.items() if name.endswith(end)), 1)
