"""Rewrites a 16-bit test checkpoint in each quantised format, from the formats' descriptions and not Tandem's code."""

import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import torch
from safetensors.torch import load_file, save_file


def _compressed(layout, **weights):
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": {"weights": weights}}}


def _gptq(**fields):
    return {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False} | fields


def _auto_round(**fields):
    return {"quant_method": "auto-round", "bits": 4, "group_size": 64, "data_type": "int"} | fields


QUANTIZATION_CONFIGS = {
    "fp8": {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "fp8-tensor": {"quant_method": "fp8", "activation_scheme": "static"},
    "gptq": _gptq(),
    "gptq-asymmetric": _gptq(sym=False, group_size=32),
    "gptq-v2": _gptq(sym=False, checkpoint_format="gptq_v2"),
    "gptq-int8": _gptq(bits=8, sym=False, group_size=-1),
    "auto-round": _auto_round(sym=True, packing_format="auto_round:auto_gptq"),
    "auto-round-asymmetric": _auto_round(sym=False, packing_format="auto_round"),
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True},
    "auto-round-awq": _auto_round(sym=True, packing_format="auto_round:auto_awq"),
    "ct-int4": _compressed("pack-quantized", num_bits=4, type="int", symmetric=True, group_size=128),
    "ct-int4-asymmetric": _compressed("pack-quantized", num_bits=4, type="int", symmetric=False, group_size=32),
    "ct-int8-packed": _compressed("pack-quantized", num_bits=8, type="int", symmetric=False, group_size=64),
    "ct-int8": _compressed("int-quantized", num_bits=8, type="int", symmetric=True, strategy="channel"),
    "ct-int8-asymmetric": _compressed("int-quantized", num_bits=8, type="int", symmetric=False, strategy="channel"),
    "ct-fp8": _compressed("float-quantized", num_bits=8, type="float", strategy="channel"),
    "ct-fp8-block": _compressed("float-quantized", num_bits=8, type="float", block_structure=[128, 128]),
}
OPENVINO_SCHEMES = {
    "openvino-fp16": {"bits": 16, "group_size": -1, "sym": False},
    "openvino": {"bits": 8, "group_size": -1, "sym": False},
    "openvino-int4": {"bits": 4, "group_size": 64, "sym": False},
    "openvino-int4-symmetric": {"bits": 4, "group_size": -1, "sym": True},
}
"""These need a checkpoint with a vision tower, as the exporter does."""
FORMATS = (*QUANTIZATION_CONFIGS, *OPENVINO_SCHEMES)

_PROJECTION = r".*layers\.\d+\..*(_proj|in_proj_qkv|in_proj_z)\.weight"


def convert_checkpoint(source, target, format, *, quantized=_PROJECTION):
    """Writes `source` to `target` in `format`. Returns `target`, and a float32 twin that holds the same real values.

    The twin is what to hand to the oracle. `quantized` is a pattern for the names of the weights to pack.
    """
    target, twin = Path(target), Path(f"{target}-twin")
    for folder in (target, twin):
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(Path(source) / "model.safetensors")
    values = {name: tensor.float() for name, tensor in tensors.items()}
    if format in OPENVINO_SCHEMES:
        _write_openvino(target, values, OPENVINO_SCHEMES[format])
    else:
        config = QUANTIZATION_CONFIGS[format]
        # These are views, so the twin's fused experts receive the rounded values.
        tensors, views = separate_experts(tensors), separate_experts(values)
        for name in [name for name in tensors if re.fullmatch(quantized, name)]:
            del tensors[name]
            packed, rounded = _pack(views[name], config)
            views[name].copy_(rounded)
            tensors |= {name.removesuffix("weight") + key: value.contiguous() for key, value in packed.items()}
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, target / "model.safetensors")
        edit_json(target / "config.json", quantization_config=config)
    save_file(values, twin / "model.safetensors", {"format": "pt"})
    return target, twin


def separate_experts(tensors, prefix=""):
    """Returns `tensors` with the fused experts under `prefix` replaced by a view for each expert and projection."""
    result = {}
    for name, tensor in tensors.items():
        module, _, leaf = name.rpartition(".")
        if not (module.endswith(".experts") and name.startswith(prefix)):
            result[name] = tensor
            continue
        projections = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
        for expert, rows in enumerate(tensor):
            for projection, view in zip(projections, rows.chunk(len(projections)), strict=True):
                result[f"{module}.{expert}.{projection}.weight"] = view
    return result


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text(encoding="utf-8")) | changes), encoding="utf-8")


def _pack(weight, config):
    """The tensors that store `weight`, by the ends of their names, and the values that they stand for."""
    if config["quant_method"] == "fp8":
        block = config.get("weight_block_size")
        codes, scales, values = _round_fp8(weight, block or weight.shape)
        if block:
            return {"weight": codes, "weight_scale_inv": scales}, values
        return {"weight": codes, "weight_scale": scales.reshape(()), "input_scale": torch.ones(())}, values
    if config["quant_method"] == "compressed-tensors":
        return _pack_compressed(weight, config["format"], config["config_groups"]["group_0"]["weights"])
    bits, group = config["bits"], config["group_size"] if config["group_size"] > 0 else weight.shape[1]
    negative = config["quant_method"] == "auto-round" and config["sym"]
    codes, scales, zeros, values = _round(weight, bits, group, config.get("sym"), torch.float16, negative)
    if "awq" in config.get("packing_format", config["quant_method"]):
        return {"qweight": _awq_words(codes.T), "qzeros": _awq_words(zeros.T), "scales": scales.T}, values
    less_one = config.get("checkpoint_format") != "gptq_v2" and config.get("packing_format") != "auto_round"
    packed = {"qweight": _words(codes, bits).T, "qzeros": _words(zeros.T - int(less_one), bits), "scales": scales.T}
    if config["quant_method"] == "gptq":
        packed["g_idx"] = torch.arange(weight.shape[1], dtype=torch.int32) // group
    return packed, values


def _pack_compressed(weight, layout, scheme):
    if scheme["type"] == "float":
        codes, scales, values = _round_fp8(weight, scheme.get("block_structure") or (1, weight.shape[1]))
        return {"weight": codes, "weight_scale": scales}, values
    bits, group = scheme["num_bits"], scheme.get("group_size") or weight.shape[1]
    codes, scales, zeros, values = _round(weight, bits, group, scheme["symmetric"], torch.bfloat16)
    if layout == "pack-quantized":
        packed = {"weight_packed": _words(codes, bits), "weight_shape": torch.tensor(weight.shape)}
        zero_point = _words(zeros.T, bits).T
    else:
        packed, zero_point = {"weight": (codes - 128).to(torch.int8)}, (zeros - 128).to(torch.int8)
    return packed | {"weight_scale": scales} | (
        {} if scheme["symmetric"] else {"weight_zero_point": zero_point}
    ), values


def _round_fp8(weight, block):
    peaks = [[tile.abs().max() for tile in band.split(block[1], 1)] for band in weight.split(block[0])]
    scales = (torch.tensor(peaks) / 440).bfloat16()
    spread = torch.kron(scales.float(), torch.ones(tuple(block)))[: weight.shape[0], : weight.shape[1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


def _round(weight, bits, group, symmetric, scale_type, negative=False):
    """Unsigned codes [N, K], scales and zeros [N, groups], and the real values."""
    top = 2**bits - 1
    low = torch.stack([part.amin(1) for part in weight.split(group, 1)], 1).clamp(max=0)
    high = torch.stack([part.amax(1) for part in weight.split(group, 1)], 1).clamp(min=0)
    scales = ((2 * torch.maximum(high, -low) if symmetric else high - low) / top).to(scale_type)
    zeros = torch.full(scales.shape, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(0, top).long()
    if negative:
        scales = torch.where(high > -low, -scales, scales)
    owner = torch.arange(weight.shape[1]) // group
    codes = ((weight / scales[:, owner]).round().long() + zeros[:, owner]).clamp(0, top)
    return codes, scales, zeros, (codes - zeros[:, owner]) * scales[:, owner].float()


def _words(codes, bits):
    """Packs each row into int32 words, lowest bits first."""
    per_word = 32 // bits
    padded = np.pad(codes.numpy(), ((0, 0), (0, -codes.shape[1] % per_word)))
    words = sum(padded[:, place::per_word] * 2 ** (bits * place) for place in range(per_word))
    return torch.from_numpy((words % 2**32).astype(np.uint32).view(np.int32))


def _awq_words(codes):
    """Output j of eight goes to the nibble (0, 4, 1, 5, 2, 6, 3, 7)[j]."""
    padded = np.pad(codes.numpy(), ((0, 0), (0, -codes.shape[1] % 8)))
    words = sum(padded[:, j::8] * 16**nibble for j, nibble in enumerate((0, 4, 1, 5, 2, 6, 3, 7)))
    return torch.from_numpy(words.astype(np.uint32).view(np.int32))


class _Graph:
    """The constants of one OpenVINO part, each with the operation that it feeds."""

    def __init__(self, is_float16):
        self.is_float16 = is_float16
        self.root = ElementTree.Element("net", name="Model", version="11")
        self.layers, self.edges = (ElementTree.SubElement(self.root, tag) for tag in ("layers", "edges"))
        self.content = bytearray()
        self.constant(None, torch.tensor([True]))  # One byte, so that every later offset is odd.
        self.constant(None, torch.tensor(1e-6))

    def constant(self, name, tensor, consumer="Convert", bits=8):
        number = len(self.layers)
        kinds = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "uint8": "u8", "int8": "i8", "bool": "boolean"}
        kind, content = kinds[str(tensor.dtype).removeprefix("torch.")], tensor.flatten().view(torch.uint8).numpy()
        if bits == 4:
            nibbles = np.pad(content & 15, (0, len(content) % 2))
            kind, content = kind.replace("8", "4"), nibbles[0::2] + 16 * nibbles[1::2]
        data = {
            "element_type": kind,
            "shape": ", ".join(map(str, tensor.shape)),
            "offset": str(len(self.content)),
            "size": str(len(content)),
        }
        self.content += content.tobytes()
        name = name or f"Constant_{number}"
        layer = ElementTree.SubElement(self.layers, "layer", id=str(number), name=name, type="Const")
        ElementTree.SubElement(layer, "data", data)
        ElementTree.SubElement(self.layers, "layer", id=str(number + 1), name=consumer, type="Multiply")
        ElementTree.SubElement(self.edges, "edge", {"from-layer": str(number), "to-layer": str(number + 1)})

    def quantized(self, name, weight, signed, bits=8, group=-1):
        """Returns the real values."""
        if self.is_float16:
            self.constant(name if "_openvino_orig_" in name else f"{name}_compressed", weight.half())
            return weight.half().float()
        leading = weight.shape[: 2 if weight.dim() == 3 else 1]  # Only the experts' constants have three dimensions.
        rows = weight.reshape(leading.numel(), -1)
        codes, scales, zeros, values = _round(rows, bits, group if group > 0 else rows.shape[1], signed, torch.float16)
        shape = (*leading, rows.shape[1] // group, group) if group > 0 else weight.shape
        by_group = (*leading, -1) + (1,) * (len(shape) - len(leading) - 1)
        codes = (codes - 2 ** (bits - 1)).to(torch.int8) if signed else codes.to(torch.uint8)
        self.constant(name, codes.view(shape), bits=bits)
        self.constant(f"{name}/scale", scales.view(by_group))
        if not signed:
            self.constant(f"{name}/zero_point", zeros.to(torch.uint8).view(by_group), bits=bits)
        return values


_LAST_MATRICES = ("lm_head.weight", "mtp.layers.0.mlp.down_proj.weight")
"""The exporter leaves these in 8 bits."""
_OPENVINO_PARTS = (
    ("model.language_model.embed_tokens.", "text_embeddings_model", ""),
    ("model.visual.patch_embed.", "vision_embeddings_model", ""),
    ("model.visual.pos_embed.", "vision_embeddings_pos_model", ""),
    ("model.visual.", "vision_embeddings_merger_model", ""),
    ("mtp.", "mtp_model", ""),
    ("", "language_model", "model."),
)


def _write_openvino(folder, values, scheme):
    """Replaces each of `values` with what was stored."""
    graphs = {}
    head = "model.lm_head" if "lm_head.weight" in values else "model.model.language_model.embed_tokens"
    values.setdefault("lm_head.weight", values["model.language_model.embed_tokens.weight"])
    for name, value in values.items():
        prefix, part, own_prefix = next(entry for entry in _OPENVINO_PARTS if name.startswith(entry[0]))
        graph = graphs.setdefault(part, _Graph(is_float16=scheme["bits"] == 16))
        module, _, leaf = (own_prefix + name.removeprefix(prefix)).rpartition(".")
        module = head if name == "lm_head.weight" else module
        own, signed = ".".join(filter(None, ("self", module, f"_openvino_orig_{leaf}"))), "embeddings" in part
        if module.endswith("conv1d"):
            own = f"__module.{module.removesuffix('.conv1d')}/aten::_convolution/Reshape"
            values[name] = graph.quantized(own, value[:, None], signed).view(value.shape)
        elif module.endswith(".experts"):
            split = [f"__module.{module.removesuffix('.experts')}/prim::ListUnpack/VariadicSplit.{i}" for i in (0, 1)]
            owns = split if leaf == "gate_up_proj" else [f"self.{module}.{leaf}"]
            halves = [
                graph.quantized(own, half, scheme["sym"], scheme["bits"], scheme["group_size"]).view(half.shape)
                for own, half in zip(owns, value.chunk(len(owns), 1), strict=True)
            ]
            values[name] = torch.cat(halves, 1)
        elif module.endswith("mlp.gate"):
            own = f"self.{module}.weight"
            values[name] = graph.quantized(own, value, scheme["sym"], scheme["bits"], scheme["group_size"])
        elif value.dim() > 1 and not signed and name not in _LAST_MATRICES:
            values[name] = graph.quantized(own, value, scheme["sym"], scheme["bits"], scheme["group_size"])
        elif value.dim() > 1:
            values[name] = graph.quantized("self.proj.weight" if module == "proj" else own, value, signed).view(
                value.shape
            )
        elif leaf == "A_log":
            graph.constant(f"__module.{module}/aten::exp/Exp", value.exp())
        elif leaf == "dt_bias":
            graph.constant(None, value[None, None], f"__module.{module}/aten::add/Add_2")
        elif module == "proj":
            graph.constant("__module.proj/aten::_convolution/Reshape", value.view(1, -1, 1, 1, 1))
        elif "norm" not in module:
            graph.constant(own, value.bfloat16())
        elif signed:
            graph.constant(
                None, value[None], f"__module.{module}/aten::layer_norm/{'Add' if leaf == 'bias' else 'Multiply_1'}"
            )
        else:
            operation = "type_as/ConvertLike" if module == "norm" else "mul/Multiply_1"
            multiplier = value if module.endswith("linear_attn.norm") else value + 1
            graph.constant(None, multiplier[None, None], f"__module.{module}/aten::{operation}")
    for part, graph in graphs.items():
        ElementTree.ElementTree(graph.root).write(folder / f"openvino_{part}.xml")
        (folder / f"openvino_{part}.bin").write_bytes(graph.content)
    if scheme["bits"] < 16:
        settings = {"quantization_config": {"quantization_configs": {"lm_model": scheme, "mtp_model": scheme}}}
        (folder / "openvino_config.json").write_text(json.dumps(settings), encoding="utf-8")
