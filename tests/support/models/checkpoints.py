"""Small random-weight checkpoints, built from transformers' own modules, and transformers as their oracle.

Weights are saved in bfloat16, so a float32 run of either side starts from the same numbers. `formats.py` converts a
checkpoint to the quantised formats.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.models.tokenizer import write_tokenizer

PATCH_SIZE = 16
MERGE_SIZE = 2
TOKEN_SIDE = PATCH_SIZE * MERGE_SIZE
"""Pixels along one side of an image token."""

_COMMON = {
    "vocab_size": 384,
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
}
_DELTANET = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
}
MOE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48, "shared_expert_intermediate_size": 80}
"""As `fields` of `write_checkpoint`, these make a mixture of experts."""
QWEN3_MOE = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 64, "norm_topk_prob": True}
"""The `fields` for the family qwen3_moe, which has no shared expert."""
_TOWER = {
    "depth": 2,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_heads": 2,
    "num_position_embeddings": 36,
    "patch_size": PATCH_SIZE,
    "spatial_merge_size": MERGE_SIZE,
    "temporal_patch_size": 2,
}


def write_checkpoint(
    folder, family="qwen3_5", *, layers=4, kv_heads=2, tied=False, mtp=True, vision=False, seed=0, **fields
):
    """Writes a checkpoint to `folder` and returns its Path. `fields` replace those of the text config.

    A qwen3_5 model alternates DeltaNet and attention layers unless `layer_types` is given, and without `vision` it is
    a text-only `qwen3_5_text` checkpoint. `mtp` and `vision` apply to that family alone.
    """
    import transformers

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    token = write_tokenizer(folder).token_to_id
    text = _COMMON | {"num_hidden_layers": layers, "num_key_value_heads": kv_heads, "tie_word_embeddings": tied}
    text |= {"eos_token_id": token("<|endoftext|>"), "bos_token_id": None}
    if family != "qwen3_5":
        text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0}}
        config = transformers.AutoConfig.for_model(family, **text | fields)
    else:
        pairs = fields.get("head_dim", _COMMON["head_dim"]) // 4
        sections = [len(range(axis, pairs, 3)) for axis in range(3)]
        rope = {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.5}
        text |= _DELTANET | {
            "layer_types": [("linear_attention", "full_attention")[index % 2] for index in range(layers)],
            "rope_parameters": rope | {"mrope_interleaved": True, "mrope_section": sections},
            "partial_rotary_factor": 0.5,
            "mtp_num_hidden_layers": int(mtp),
        }
        text |= fields
        kind = "qwen3_5"
        if "num_experts" in fields:
            kind = "qwen3_5_moe"
            del text["intermediate_size"]
        if vision:
            config = _with_tower(folder, kind, text, token)
        else:
            config = transformers.AutoConfig.for_model(f"{kind}_text", **text)

    with torch.device("meta"):
        shapes = {name: value.shape for name, value in _model_class(config)(config).state_dict().items()}
        if family == "qwen3_5" and mtp:
            shapes |= {f"mtp.{name}": value.shape for name, value in _mtp_modules(config).state_dict().items()}
    if tied:
        del shapes["lm_head.weight"]
    generator = torch.Generator().manual_seed(seed)
    tensors = {name: _random(name, shape, family, generator).bfloat16() for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config.architectures = [_model_class(config).__name__]
    config.dtype = torch.bfloat16
    config.save_pretrained(folder)
    _write_json(folder / "generation_config.json", {"eos_token_id": [token("<|im_end|>"), token("<|endoftext|>")]})
    return folder


def oracle(folder):
    """transformers' model of a 16-bit checkpoint, in float32. It has no MTP head: see `mtp_oracle`."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    return _model_class(config).from_pretrained(folder, dtype=torch.float32).eval().requires_grad_(False)


def oracle_logits(model, tokens, images=()):
    """[len(tokens), vocab]. `images` are uint8 [height, width, 3], one for each run of placeholder tokens."""
    ids = torch.tensor([list(tokens)])
    extras = {}
    if images:
        patches, grids = zip(*map(image_patches, images), strict=True)
        extras = {
            "pixel_values": torch.cat(patches),
            "image_grid_thw": torch.cat(grids),
            "mm_token_type_ids": (ids == model.config.image_token_id).int(),
        }
    return model(input_ids=ids, use_cache=False, **extras).logits[0]


def mtp_oracle(folder):
    """A function from next tokens' embeddings and hidden states, both [n, hidden], to the MTP head's output."""
    import transformers
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5TextRotaryEmbedding

    config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    head = _mtp_modules(config).eval().requires_grad_(False)
    tensors = load_file(Path(folder) / "model.safetensors")
    head.load_state_dict({name[4:]: value for name, value in tensors.items() if name.startswith("mtp.")})
    rotary = Qwen3_5TextRotaryEmbedding(config)

    def run(embeddings, hidden):
        x = head.fc(torch.cat((head.pre_fc_norm_embedding(embeddings), head.pre_fc_norm_hidden(hidden)), -1))[None]
        mask = torch.full((len(hidden), len(hidden)), -torch.inf).triu(1)[None, None]
        angles = rotary(x, torch.arange(len(hidden)).expand(3, 1, -1))
        return head.norm(head.layers[0](x, position_embeddings=angles, attention_mask=mask))[0]

    return run


def image_patches(pixels):
    """transformers' `pixel_values` and `image_grid_thw` for uint8 [height, width, 3] that needs no resizing."""
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    processor = Qwen2VLImageProcessorPil(patch_size=PATCH_SIZE, image_mean=[0.5] * 3, image_std=[0.5] * 3)
    result = processor([pixels.numpy()], do_resize=False, input_data_format="channels_last", return_tensors="pt")
    return result["pixel_values"], result["image_grid_thw"]


def _with_tower(folder, kind, text, token):
    import transformers

    area = {"shortest_edge": 4 * TOKEN_SIDE**2, "longest_edge": 256 * TOKEN_SIDE**2}
    _write_json(folder / "preprocessor_config.json", {"size": area, "image_mean": [0.5] * 3, "image_std": [0.5] * 3})
    return transformers.AutoConfig.for_model(
        kind,
        text_config=text,
        vision_config=_TOWER | {"out_hidden_size": text["hidden_size"]},
        tie_word_embeddings=text["tie_word_embeddings"],
        image_token_id=token("<|image_pad|>"),
        video_token_id=token("<|video_pad|>"),
        vision_start_token_id=token("<|vision_start|>"),
        vision_end_token_id=token("<|vision_end|>"),
    )


def _model_class(config):
    import transformers

    names = {
        "qwen3_5": "Qwen3_5ForConditionalGeneration",
        "qwen3_5_text": "Qwen3_5ForCausalLM",
        "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
        "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
        "qwen3": "Qwen3ForCausalLM",
        "qwen3_moe": "Qwen3MoeForCausalLM",
        "llama": "LlamaForCausalLM",
    }
    return getattr(transformers, names[config.model_type])


def _mtp_modules(config):
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5DecoderLayer, Qwen3_5RMSNorm
    from transformers.models.qwen3_5_moe.modeling_qwen3_5_moe import Qwen3_5MoeDecoderLayer

    text = config.get_text_config()
    text = type(text)(**text.to_dict() | {"num_hidden_layers": 1, "layer_types": ["full_attention"]})
    text._attn_implementation = "eager"
    norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    modules = {name: Qwen3_5RMSNorm(text.hidden_size, text.rms_norm_eps) for name in norms}
    modules["fc"] = torch.nn.Linear(2 * text.hidden_size, text.hidden_size, bias=False)
    layer = Qwen3_5MoeDecoderLayer if "moe" in text.model_type else Qwen3_5DecoderLayer
    modules["layers"] = torch.nn.ModuleList([layer(text, 0)])
    return torch.nn.ModuleDict(modules)


def _random(name, shape, family, generator):
    """Nothing is left at a value, such as 0 or 1, that would hide a mistake. Logits spread by about 2."""
    values = torch.randn(shape, generator=generator)
    if ".experts." in name:
        return values / shape[-1] ** 0.5
    if len(shape) > 1:
        gain = 2 if name.endswith(("lm_head.weight", "embed_tokens.weight")) else 1
        return values * gain / shape[1:].numel() ** 0.5
    if name.endswith("A_log"):
        return values - 2.5  # Slow decay, so that a wrong recurrent state shows many tokens later.
    centred = family == "qwen3_5" and "visual" not in name and "linear_attn" not in name
    return values * 0.2 + (name.endswith("weight") and not centred)


def _write_json(path, document):
    path.write_text(json.dumps(document), encoding="utf-8")
