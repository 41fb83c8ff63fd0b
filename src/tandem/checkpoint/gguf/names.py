"""Gives the GGUF name of each parameter of a Hugging Face checkpoint."""

import re

_OUTER = {"embed_tokens": "token_embd", "lm_head": "output", "norm": "output_norm"}
_LAYER = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
    **{f"mlp.experts.*.{name}_proj": f"ffn_{name}_exps" for name in ("gate", "up", "down")},
    **{f"mlp.shared_expert.{name}_proj": f"ffn_{name}_shexp" for name in ("gate", "up", "down")},
}
_MTP = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "shared_head_norm"}
_TOWER = {
    "patch_embed.proj": "v.patch_embd",
    "pos_embed": "v.position_embd",
    "merger.norm": "v.post_ln",
    "merger.linear_fc1": "mm.0",
    "merger.linear_fc2": "mm.2",
}
_TOWER_BLOCK = {
    "norm1": "ln1",
    "norm2": "ln2",
    "attn.qkv": "attn_qkv",
    "attn.proj": "attn_out",
    "mlp.linear_fc1": "ffn_up",
    "mlp.linear_fc2": "ffn_down",
}

MERGED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
"""The tensors that some converters merge, and the matrices in each, in the order of their rows."""


def gguf_name(parameter: str, layers: int, is_hybrid: bool) -> str:
    """Return the name of the tensor that holds `parameter`. The MTP head is stored as the layer after the last."""
    module = re.sub(r"\.(weight|bias)$", "", parameter)
    suffix = parameter.removeprefix(module)
    module = module.replace("mtp.layers.0.", f"layers.{layers}.")
    if match := re.fullmatch(r"layers\.(\d+)\.(.*)", module):
        mlp_norm = {"post_attention_layernorm": "post_attention_norm" if is_hybrid else "ffn_norm"}
        return f"blk.{match[1]}.{(_LAYER | mlp_norm)[match[2]]}{suffix}"
    if match := re.fullmatch(r"visual\.blocks\.(\d+)\.(.*)", module):
        return f"v.blk.{match[1]}.{_TOWER_BLOCK[match[2]]}{suffix}"
    if module.startswith("visual."):
        return _TOWER[module.removeprefix("visual.")] + suffix
    if module.startswith("mtp."):
        return f"blk.{layers}.nextn.{_MTP[module.removeprefix('mtp.')]}{suffix}"
    return _OUTER[module] + suffix
