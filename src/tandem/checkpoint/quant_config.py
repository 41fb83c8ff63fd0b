"""Reads what a config says about quantisation.

The tensors decide how each module is stored. The scheme adds what they cannot tell (a zero's offset, a short last
group), refuses methods whose tensors would be misread, and stands in for them where there are none.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from msgspec import Struct

from tandem.checkpoint.files import read_optional_json, validated
from tandem.checkpoint.quant_format import BLOCK, Quantization
from tandem.checkpoint.schemes import ModuleRules, Scheme
from tandem.errors import LOSSY_FIGURES, TandemError

INSTEAD = (
    "For Qwen3.8-27B, download Qwen/Qwen3.8-27B-FP8; on one card, add --quantization int4, "
    f"which loses some quality ({LOSSY_FIGURES})."
)
SUPPORTED = f"Tandem reads 16-bit, FP8, GPTQ, AWQ, AutoRound, compressed-tensors, OpenVINO and GGUF weights. {INSTEAD}"
_CLASSES = {"Linear": r"re:(?!.*(embed|conv1d))", "Embedding": r"re:.*(embed_tokens|pos_embed)$"}
"""compressed-tensors may name modules by their class."""


@dataclass(frozen=True)
class QuantConfig:
    """How a checkpoint is quantised, in one form for every tool that writes checkpoints."""

    method: str = ""
    """fp8, gptq, awq, compressed-tensors, openvino, or empty for 16-bit weights."""
    quantization: Quantization | None = None
    group: int = 0
    """0: one scale for a whole row."""
    zero_offset: int = 0
    """What a GPTQ file's stored zeros lack."""
    act_order: bool = False
    symmetric: bool = True
    rules: ModuleRules = field(default_factory=ModuleRules)

    @property
    def scheme(self) -> Scheme | None:
        return Scheme(self.quantization, self.group) if self.quantization else None

    def scheme_for(self, module: str, is_projection: bool) -> Scheme | None:
        """Return how a matrix is expected to be stored. Unless a rule says otherwise, only projections are packed."""
        return self.rules.find(module, self.scheme if is_projection else None)


class _Weights(Struct):
    """How compressed-tensors describes the weights of one group of modules."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: list[int] | None = None
    actorder: str | bool | None = None


class _Group(Struct):
    """One entry of compressed-tensors' `config_groups`."""

    weights: _Weights | None = None
    targets: list[str] = []


class _Override(Struct):
    """Settings for some modules that differ from the rest of the checkpoint."""

    bits: int = 4
    group_size: int = -1


class _OpenVinoPart(Struct):
    """How one part of an OpenVINO export is quantised."""

    bits: int = 8
    dtype: str = ""
    group_size: int = 128
    ratio: float = 1.0
    all_layers: bool = False


class _OpenVinoParts(Struct):
    """The settings of an OpenVINO export that quantises each part in its own way."""

    quantization_configs: dict[str, dict[str, Any]] = {}


class _Fields(Struct):
    """The fields of `quantization_config` that Tandem reads, for all methods together."""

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
    ignored_layers: list[str] = []
    lm_head: bool = False
    static_groups: bool = False
    block_name_to_quantize: Any = None
    to_quant_block_names: Any = None
    quant_algo: str = ""


def read_quant_config(document: dict[str, Any], folder: Path) -> QuantConfig:
    origin = folder / "config.json"
    given = document.get("quantization_config") or document["text_config"].get("quantization_config")
    given = given or document.get("compression_config")
    if (folder / "openvino_config.json").exists() and not any(folder.glob("*.safetensors")):
        return _openvino(folder / "openvino_config.json")
    for name in ("quantization_config.json", "quantize_config.json"):
        if not given and (folder / name).exists():
            origin = folder / name
            given = {"quant_method": "gptq"} | read_optional_json(origin)
    if not given and (folder / "hf_quant_config.json").exists():
        origin, given = folder / "hf_quant_config.json", {"quant_method": "modelopt"}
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
            algorithm = f" ({fields.quant_algo})" if fields.quant_algo else ""
            raise _Unsupported(f"the quantisation method {fields.quant_method or '(unnamed)'}{algorithm}")
        quant_config = readers[method](fields)
        return replace(quant_config, rules=_module_rules(fields, quant_config.scheme))
    except _Unsupported as error:
        raise TandemError(f"{origin}: {error} is not supported. {SUPPORTED}") from error


class _Unsupported(Exception):
    """The checkpoint uses a kind of quantisation that Tandem cannot read."""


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
    reordered = fields.desc_act and not fields.static_groups
    return QuantConfig("gptq", _integer_type(fields.bits), max(fields.group_size, 0), int(layout == "gptq"), reordered)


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
    groups = [group.weights for group in fields.config_groups.values() if group.weights]
    if not groups:
        return QuantConfig("compressed-tensors")
    first, *_ = map(_group_scheme, groups)
    return QuantConfig(
        "compressed-tensors",
        *first,
        act_order=groups[0].type != "float" and groups[0].actorder in ("group", True),
        symmetric=any(weights.symmetric or weights.type == "float" for weights in groups),
    )


def _group_scheme(weights: _Weights) -> Scheme:
    if weights.type == "float" and weights.num_bits != 8:
        raise _Unsupported(f"{weights.num_bits}-bit floating point (NVFP4, MXFP4)")
    if weights.type == "float":
        return Scheme("fp8", _block_group(weights.block_structure))
    if weights.block_structure:
        raise _Unsupported("integer quantisation in blocks")
    return Scheme(_integer_type(weights.num_bits), max(weights.group_size or 0, 0))


def _module_rules(fields: _Fields, default: Scheme | None) -> ModuleRules:
    """Read every quantiser's way to treat some modules differently. The most binding rules come first."""
    rules = ModuleRules()

    def changed(own: dict[str, Any]) -> Scheme | None:
        given = validated({"bits": fields.bits, "group_size": fields.group_size} | own, _Override, "a module's scheme")
        return None if given.bits >= 16 else Scheme(_integer_type(given.bits), max(given.group_size, 0))

    for name in fields.ignore + fields.modules_to_not_convert + fields.ignored_layers:
        rules.add(name, None)
    for name, own in fields.extra_config.items():
        rules.add(name, changed(own))
    for key, own in fields.dynamic.items():
        is_left_alone = key.startswith("-:") or not isinstance(own, dict)
        rules.add("re:" + key.removeprefix("-:").removeprefix("+:"), None if is_left_alone else changed(own))
    targets = [
        (name, group.weights) for group in fields.config_groups.values() if group.weights for name in group.targets
    ]
    for name, weights in sorted(targets, key=lambda target: target[0] in _CLASSES):
        rules.add(_CLASSES.get(name, name), _group_scheme(weights))
    if targets:
        rules.add("re:", None)
    if fields.lm_head:
        rules.add("lm_head", default)
    if (blocks := fields.block_name_to_quantize or fields.to_quant_block_names) and "mtp" not in str(blocks):
        rules.add("mtp", None)
    return rules


def _openvino(origin: Path) -> QuantConfig:
    """Predict an OpenVINO export's formats. optimum-intel keeps 8 bits for all but the language models' matrices, and
    for the last matrix of each language model.
    """
    document = read_optional_json(origin).get("quantization_config") or {}
    parts = validated(document, _OpenVinoParts, origin).quantization_configs or {"lm_model": document}
    language, mtp = (validated(parts.get(name, {}), _OpenVinoPart, origin) for name in ("lm_model", "mtp_model"))
    rules, backup = ModuleRules(), Scheme("int8", 0)
    rules.add("re:embed_tokens|visual", backup)
    for part, last, rest in ((mtp, "mtp.layers.0.mlp.down_proj", "re:mtp"), (language, "lm_head", "re:")):
        if part.dtype not in ("", "int4", "int8"):
            raise TandemError(f"{origin}: the weight format {part.dtype} is not supported. {SUPPORTED}")
        # With a ratio, only the graph says which matrices have 4 bits.
        scheme = Scheme("int4", max(part.group_size, 0)) if part.bits == 4 and part.ratio == 1 else backup
        rules.add(last, scheme if part.all_layers else backup)
        rules.add(rest, scheme)
    return QuantConfig("openvino", "int8", rules=rules)
