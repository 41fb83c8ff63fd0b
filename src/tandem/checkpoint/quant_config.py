"""What a config says about quantisation.

The tensors decide how each module is stored. The scheme adds what they cannot tell (a zero's offset, a short last
group), refuses methods whose tensors would be misread, and stands in for them where there are none.
"""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from msgspec import Struct

from tandem.checkpoint.files import read_optional_json, validated
from tandem.checkpoint.quant_format import BLOCK, DENSE, QuantFormat, Quantization, quantized_format
from tandem.checkpoint.safetensors_index import short_name
from tandem.errors import TandemError

SUPPORTED = "Use 16-bit weights, FP8, GPTQ, AWQ, AutoRound, compressed-tensors or OpenVINO."


@dataclass(frozen=True)
class QuantConfig:
    method: str = ""
    """fp8, gptq, awq, compressed-tensors, openvino, or empty for 16-bit weights."""
    quantization: Quantization | None = None
    group: int = 0
    """0: one scale for a whole row."""
    zero_offset: int = 0
    """What a GPTQ file's stored zeros lack."""
    act_order: bool = False
    symmetric: bool = True
    ignored_names: frozenset[str] = frozenset()
    ignored_patterns: tuple[re.Pattern[str], ...] = ()

    def likely_format(self, module: str, outputs: int, inputs: int) -> QuantFormat:
        """How a layer's projection is expected to be stored."""
        spellings = (module, f"model.{module}", f"model.language_model.{module}")
        ignored = any(pattern.match(name) for pattern in self.ignored_patterns for name in spellings)
        if self.quantization is None or ignored or module in self.ignored_names:
            return DENSE
        if self.quantization == "fp8":
            return quantized_format("fp8", outputs, inputs) if self.group else QuantFormat("fp8_row", inputs)
        group = self.group if self.group and inputs % self.group == 0 else inputs
        return replace(quantized_format(self.quantization, outputs, inputs), group=group)


class _Weights(Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: list[int] | None = None
    actorder: str | bool | None = None


class _Group(Struct):
    weights: _Weights | None = None


class _Fields(Struct):
    quant_method: str = ""
    fmt: str = "e4m3"
    weight_block_size: list[int] | None = None
    bits: int = 4
    group_size: int = -1
    data_type: str = "int"
    desc_act: bool = False
    checkpoint_format: str = ""
    format: str = ""
    packing_format: str = ""
    backend: str = ""
    version: str = "gemm"
    dynamic: dict[str, Any] = {}
    extra_config: dict[str, dict[str, Any]] = {}
    config_groups: dict[str, _Group] = {}
    sparsity_config: dict[str, Any] = {}
    transform_config: dict[str, Any] = {}
    ignore: list[str] = []
    modules_to_not_convert: list[str] = []


def read_quant_config(document: dict[str, Any], folder: Path) -> QuantConfig:
    origin = folder / "config.json"
    given = document.get("quantization_config") or document["text_config"].get("quantization_config")
    given = given or document.get("compression_config")
    if (folder / "openvino_config.json").exists() and not any(folder.glob("*.safetensors")):
        return QuantConfig("openvino", "int8")
    for name in ("quantization_config.json", "quantize_config.json"):
        if not given and (folder / name).exists():
            origin = folder / name
            given = {"quant_method": "gptq"} | read_optional_json(origin)
    if not given:
        return QuantConfig()
    fields = validated(given, _Fields, f"{origin}, quantization_config")
    method = fields.quant_method.lower().replace("_", "-").removeprefix("intel/")
    readers = {
        "fp8": _fp8,
        "gptq": _gptq,
        "awq": _awq,
        "auto-round": _auto_round,
        "compressed-tensors": _compressed_tensors,
    }
    try:
        if method not in readers:
            raise _Unsupported(f"the quantisation method {fields.quant_method or '(unnamed)'}")
        quant_config = readers[method](fields)
    except _Unsupported as error:
        raise TandemError(f"{origin}: {error} is not supported. {SUPPORTED}") from error
    return _with_ignored_modules(quant_config, fields)


class _Unsupported(Exception):
    pass


def _integer_type(bits: int) -> Quantization:
    if bits not in (4, 8):
        raise _Unsupported(f"{bits}-bit quantisation")
    return "int4" if bits == 4 else "int8"


def _block_group(block: list[int] | None) -> int:
    if block and block != [BLOCK, BLOCK]:
        raise _Unsupported(f"FP8 in blocks of {block}")
    return BLOCK if block else 0


def _fp8(fields: _Fields) -> QuantConfig:
    if not fields.fmt.startswith("e4m3"):
        raise _Unsupported(f"the FP8 format {fields.fmt}")
    return QuantConfig("fp8", "fp8", _block_group(fields.weight_block_size))


def _gptq(fields: _Fields) -> QuantConfig:
    layout = (fields.checkpoint_format or fields.format or "gptq").lower()
    if layout not in ("gptq", "gptq_v2"):
        raise _Unsupported(f"the GPTQ checkpoint format {layout}")
    return QuantConfig(
        "gptq", _integer_type(fields.bits), max(fields.group_size, 0), int(layout == "gptq"), fields.desc_act
    )


def _awq(fields: _Fields) -> QuantConfig:
    layout = (fields.checkpoint_format or fields.format or fields.version).lower()
    if layout not in ("gemm", "awq") or "llm" in fields.backend:
        raise _Unsupported(f"the AWQ layout {fields.backend if layout == 'gemm' else layout}")
    return _awq_gemm(fields)


def _awq_gemm(fields: _Fields) -> QuantConfig:
    if fields.bits != 4:
        raise _Unsupported(f"{fields.bits}-bit AWQ")
    return QuantConfig("awq", "int4", max(fields.group_size, 0))


def _auto_round(fields: _Fields) -> QuantConfig:
    packing = fields.packing_format or fields.backend or "auto_round:auto_gptq"
    if fields.data_type not in ("int", "int_sym", "int_asym"):
        raise _Unsupported(f"AutoRound's data type {fields.data_type}")
    if packing.endswith("auto_awq"):
        return _awq_gemm(fields)
    if not ("gptq" in packing or packing == "auto_round"):
        raise _Unsupported(f"AutoRound's packing {packing}")
    offset = int("gptq" in packing and "gptqmodel" not in packing)
    return QuantConfig("gptq", _integer_type(fields.bits), max(fields.group_size, 0), offset)


def _compressed_tensors(fields: _Fields) -> QuantConfig:
    if fields.transform_config:
        raise _Unsupported("a checkpoint with rotated weights (transform_config)")
    if fields.sparsity_config.get("format", "dense") != "dense":
        raise _Unsupported(f"the sparse format {fields.sparsity_config['format']}")
    schemes = []
    for weights in (group.weights for group in fields.config_groups.values() if group.weights):
        if weights.type == "float" and weights.num_bits != 8:
            raise _Unsupported(f"{weights.num_bits}-bit floating point (NVFP4, MXFP4)")
        if weights.type == "float":
            schemes.append(QuantConfig("compressed-tensors", "fp8", _block_group(weights.block_structure)))
        elif weights.block_structure:
            raise _Unsupported("integer quantisation in blocks")
        else:
            quant_config = QuantConfig(
                "compressed-tensors", _integer_type(weights.num_bits), max(weights.group_size or 0, 0)
            )
            schemes.append(
                replace(quant_config, act_order=weights.actorder in ("group", True), symmetric=weights.symmetric)
            )
    if not schemes:
        return QuantConfig("compressed-tensors")
    return replace(schemes[0], symmetric=any(quant_config.symmetric for quant_config in schemes))


def _with_ignored_modules(quant_config: QuantConfig, fields: _Fields) -> QuantConfig:
    listed = fields.ignore + fields.modules_to_not_convert
    listed += [name for name, own in fields.extra_config.items() if own.get("bits") in (16, 32)]
    expressions = [name.removeprefix("re:") for name in listed if name.startswith("re:") or "*" in name]
    expressions += [key.removeprefix("-:") for key in fields.dynamic if key.startswith("-:")]
    patterns = []
    for expression in expressions:
        try:
            patterns.append(re.compile(expression))
        except re.error:
            continue  # Only an estimate depends on these.
    names = frozenset(short_name(name).removesuffix(".weight") for name in listed)
    return replace(quant_config, ignored_names=names, ignored_patterns=tuple(patterns))
