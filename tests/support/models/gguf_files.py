"""Writes a checkpoint as GGUF in the way of llama.cpp's converter, and unpacks a GGUF file into a checkpoint.

Neither uses Tandem's code: tensor names and quantisation come from the gguf package.
"""

import json
import re
import shutil
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file

_ARCHITECTURES = {
    "qwen3_5": gguf.MODEL_ARCH.QWEN35,
    "qwen3_5_moe": gguf.MODEL_ARCH.QWEN35MOE,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
    "llama": gguf.MODEL_ARCH.LLAMA,
}
_MTP = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "shared_head_norm"}
_MERGER = {"norm": "v.post_ln", "linear_fc1": "mm.0", "linear_fc2": "mm.2"}
_MERGED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}


class Converter:
    """Knows where each value of one checkpoint goes in its GGUF files."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.config = json.loads((self.folder / "config.json").read_text(encoding="utf-8"))
        self.text = self.config.get("text_config", self.config)
        self.kind = self.config["model_type"].removesuffix("_text")
        self.layers = self.text["num_hidden_layers"]
        self.tensors = {}
        for path in self.folder.glob("*.safetensors"):
            self.tensors |= {name: value.float() for name, value in load_file(path).items()}
        self._names = gguf.get_tensor_name_map(_ARCHITECTURES[self.kind], self.layers + 1)
        self._tower_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 32)

    def converted(self):
        """Return float32 arrays by GGUF name."""
        arrays, experts = {}, {}
        for name, value in self.tensors.items():
            value = -value.exp() if name.endswith("A_log") else value + self._norm_offset(name)
            for target, expert, piece in self._pieces(name, value):
                if expert is None:
                    arrays[target] = piece.contiguous().numpy()
                else:
                    experts.setdefault(target, {})[expert] = piece
        return arrays | {name: np.stack([own[key] for key in sorted(own)]) for name, own in experts.items()}

    def unpack(self, paths, folder):
        """Write the checkpoint whose weights are the GGUF files' own, as the gguf package unpacks them."""
        arrays = {}
        for path in paths:
            for tensor in gguf.GGUFReader(path).tensors:
                arrays[tensor.name] = torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type).copy())
        for name in list(arrays):
            if (module := name.split(".")[-2]) in _MERGED:
                last = self.text["linear_num_value_heads"]
                last *= self.text["linear_value_head_dim"] if module == "attn_qkv_gate" else 1
                first, second = (name.replace(module, half) for half in _MERGED[module])
                arrays[first], arrays[second] = arrays[name][:-last], arrays[name][-last:]
        tensors = {}
        for name, original in self.tensors.items():
            value = torch.full((original.numel(),), torch.nan)
            for target, expert, places in self._pieces(name, torch.arange(len(value)).view(original.shape)):
                value[places.flatten()] = (arrays[target] if expert is None else arrays[target][expert]).flatten()
            value = (-value).log() if name.endswith("A_log") else value - self._norm_offset(name)
            tensors[name] = value.view(original.shape)
        folder = Path(folder)
        folder.mkdir()
        for path in [*self.folder.glob("*config.json"), *self.folder.glob("*.jinja"), self.folder / "tokenizer.json"]:
            shutil.copyfile(path, folder / path.name)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder

    def _norm_offset(self, name):
        is_norm = "norm" in name.split(".")[-2] and "visual" not in name and "linear_attn" not in name
        return 1 if is_norm and self.kind.startswith("qwen3_5") else 0

    def _pieces(self, name, value):
        """Return (GGUF name, expert or None, rearranged values) for each tensor that this one becomes."""
        name = name.replace("model.language_model.", "model.").replace("model.visual.", "visual.")
        name = name.replace("mtp.layers.0.", f"model.layers.{self.layers}.")
        module, suffix = re.fullmatch(r"(.*?)(\.weight|\.bias|)", name).groups()
        last = module.rpartition(".")[2]
        if name == "visual.patch_embed.proj.weight":
            return [("v.patch_embd.weight", None, value[:, :, 0]), ("v.patch_embd.weight.1", None, value[:, :, 1])]
        if name.startswith("visual.merger."):
            return [(_MERGER[last] + suffix, None, value)]
        if ".attn.qkv" in name:
            return [(f"v.blk.{name.split('.')[2]}.attn_qkv{suffix}", None, value)]
        if name.startswith("visual."):
            return [(self._tower_names.get_name(module) + suffix, None, value)]
        if name.startswith("mtp."):
            return [(f"blk.{self.layers}.nextn.{_MTP[last]}{suffix}", None, value)]
        if match := re.search(r"(\d+)\.mlp\.experts\.(?:(\d+)\.)?(\w+)_proj", name):
            kinds, expert = match[3].split("_"), match[2] and int(match[2])
            halves = zip(kinds, value.chunk(len(kinds), dim=-2), strict=True)
            return [(f"blk.{match[1]}.ffn_{kind}_exps.weight", expert, half) for kind, half in halves]
        if last == "dt_bias":
            module, suffix = module.replace("dt_bias", "dt_proj"), ".bias"
        if ".linear_attn." in name and last != "norm":
            value = self._tiled_heads(last, value.squeeze())
        if self.kind == "llama" and last in ("q_proj", "k_proj"):
            value = value.unflatten(0, (-1, 2, self.text["head_dim"] // 2)).transpose(1, 2).flatten(0, 2)
        return [(self._names.get_name(module) + suffix, None, value.squeeze())]

    def _tiled_heads(self, module, value):
        keys, heads = self.text["linear_num_key_heads"], self.text["linear_num_value_heads"]
        if module == "out_proj":
            return self._tiled_heads("", value.T).T
        start = 2 * keys * self.text["linear_key_head_dim"] if module in ("in_proj_qkv", "conv1d") else 0
        tiled = value[start:].unflatten(0, (keys, heads // keys, -1)).transpose(0, 1).flatten(0, 2)
        return torch.cat([value[:start], tiled])

    def fields(self):
        """Return the header of the language model's file."""
        text, rope = self.text, self.text["rope_parameters"]
        mtp = text.get("mtp_num_hidden_layers", 0)
        own = {
            "block_count": self.layers + mtp,
            "context_length": text["max_position_embeddings"],
            "embedding_length": text["hidden_size"],
            "feed_forward_length": text.get("intermediate_size"),
            "attention.head_count": text["num_attention_heads"],
            "attention.head_count_kv": text["num_key_value_heads"],
            "attention.key_length": text["head_dim"],
            "attention.layer_norm_rms_epsilon": text["rms_norm_eps"],
            "rope.freq_base": float(rope["rope_theta"]),
            "expert_count": text.get("num_experts") or text.get("num_local_experts"),
            "expert_used_count": text.get("num_experts_per_tok"),
            "expert_feed_forward_length": text.get("moe_intermediate_size"),
            "expert_shared_feed_forward_length": text.get("shared_expert_intermediate_size"),
        }
        if self.kind.startswith("qwen3_5"):
            own |= {
                "nextn_predict_layers": mtp,
                "rope.dimension_count": int(text["head_dim"] * rope["partial_rotary_factor"]),
                "rope.dimension_sections": [*rope["mrope_section"], 0],
                "attention.recurrent_layers": [kind == "linear_attention" for kind in text["layer_types"]],
                "ssm.conv_kernel": text["linear_conv_kernel_dim"],
                "ssm.state_size": text["linear_key_head_dim"],
                "ssm.group_count": text["linear_num_key_heads"],
                "ssm.time_step_rank": text["linear_num_value_heads"],
                "ssm.inner_size": text["linear_num_value_heads"] * text["linear_value_head_dim"],
            }
        architecture = gguf.MODEL_ARCH_NAMES[_ARCHITECTURES[self.kind]]
        fields = {f"{architecture}.{key}": value for key, value in own.items() if value is not None}
        fields |= vocabulary_fields(self.folder / "tokenizer.json", text["vocab_size"])
        return {"general.architecture": architecture, "general.name": "Tiny", **fields}

    def tower_fields(self):
        tower = self.config["vision_config"]
        return {
            "general.architecture": "clip",
            "general.name": "Tiny",
            "clip.projector_type": "qwen3vl_merger",
            "clip.vision.projection_dim": tower["out_hidden_size"],
            "clip.vision.block_count": tower["depth"],
            "clip.vision.embedding_length": tower["hidden_size"],
            "clip.vision.feed_forward_length": tower["intermediate_size"],
            "clip.vision.attention.head_count": tower["num_heads"],
            "clip.vision.patch_size": tower["patch_size"],
        }


def vocabulary_fields(path, size, rule="qwen35"):
    """Return the header fields for a tokenizer.json, padded to `size` tokens."""
    definition = json.loads(Path(path).read_text(encoding="utf-8"))
    tokens, types = [f"[PAD{number}]" for number in range(size)], [gguf.TokenType.UNUSED] * size
    for token, number in definition["model"]["vocab"].items():
        tokens[number], types[number] = token, gguf.TokenType.NORMAL
    for token in definition["added_tokens"]:
        is_control = token["special"] or token["content"].startswith("<|")
        tokens[token["id"]] = token["content"]
        types[token["id"]] = gguf.TokenType.CONTROL if is_control else gguf.TokenType.USER_DEFINED
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in definition["model"]["merges"]]
    own = {"model": "gpt2", "pre": rule, "tokens": tokens, "token_type": list(map(int, types)), "merges": merges}
    own["eos_token_id"] = tokens.index("<|im_end|>")
    return {f"tokenizer.ggml.{key}": value for key, value in own.items()}


def write_gguf(path, fields, arrays, matrix_type=lambda name: "F32", **options):
    """Write a file. `matrix_type` names the type of each matrix whose rows are whole blocks."""
    writer = gguf.GGUFWriter(path, fields["general.architecture"], **options)
    for key, value in fields.items():
        if key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, array in arrays.items():
        is_matrix = array.ndim > 1 and array.shape[-1] % 32 == 0
        kind = gguf.GGMLQuantizationType[matrix_type(name) if is_matrix else "F32"]
        writer.add_tensor(name, gguf.quantize(array, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


def split_tower(arrays):
    """Return the language model's arrays, and the vision tower's."""
    tower = {name: array for name, array in arrays.items() if name.startswith(("v.", "mm."))}
    return {name: array for name, array in arrays.items() if name not in tower}, tower
