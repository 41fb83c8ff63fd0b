"""Lists every parameter that will be served: where it is stored, and how it is encoded once loaded."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path

from tandem.checkpoint import openvino
from tandem.checkpoint.experts import common_format, is_fused, missing_name, split_fused
from tandem.checkpoint.files import IncompleteError, StoredTensor
from tandem.checkpoint.packing import StoredWeight, Tensors, take_weight
from tandem.checkpoint.params import (
    EMBEDDING,
    FLOAT32_ROLES,
    HEAD,
    FusedParam,
    FusedParams,
    ParamSlice,
    Role,
    rank_params,
)
from tandem.checkpoint.quant_config import SUPPORTED, QuantConfig
from tandem.checkpoint.quant_format import DENSE, QuantFormat, Quantization, quantized_format
from tandem.checkpoint.safetensors_index import read_index, shard_paths, short_name
from tandem.checkpoint.sharding import whole_model
from tandem.contracts.model_config import ModelConfig
from tandem.contracts.shard import Range
from tandem.errors import TandemError
from tandem.settings import FloatName

_SKIPPED = {
    r"mtp\.layers\.[1-9]\d*\..*": "drafts use the first MTP layer only",
    r"mtp\.(embed_tokens|lm_head|shared_head)\..*": "drafts use the model's own embedding and head",
    r"mtp\..*": "drafts do not use it, and cannot change an answer",
    r".*rotary.*\.inv_freq": "rotary frequencies come from the config",
    r".*\.(input|output)_(scale|zero_point)": "activations do not use stored scales",
    r".*\.(q|k|v|kv|prob)_(scale|zero_point)": "the KV cache does not use stored scales",
}
_SCALE_NAMES = ("scales", "weight_scale", "weight_scale_inv")

Formats = dict[str, QuantFormat]


@dataclass(frozen=True)
class Catalog:
    """The format of every parameter, and the tensors that store each parameter."""

    formats: Formats
    """Of each whole parameter. Where this differs from the stored encoding, the loader quantises."""
    stored: dict[str, StoredWeight] = field(default_factory=dict)
    """Empty when the catalog was made from a config alone."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Why each tensor that is present goes unused."""
    folded: bool = False
    """Norms are stored as 1 + w, and decay rates already exponentiated."""
    half_type: FloatName = "bfloat16"
    """The 16-bit type that the weights were saved in."""
    notes: tuple[str, ...] = ()
    """What the plan tells the user about these weights."""

    @property
    def quantizations(self) -> set[str]:
        return {quant.quantization for quant in self.formats.values() if quant.quantization}

    def runs(self, param: FusedParam) -> list[tuple[QuantFormat, list[ParamSlice]]]:
        """Group a parameter's parts into the tensors that the device holds.

        Neighbouring parts are joined where they have the same encoding.
        """

        def quant(part: ParamSlice) -> QuantFormat:
            if param.role not in ("projection", "table"):
                return DENSE
            whole = self.formats[part.name]
            present = Range(part.rows.start, min(part.rows.stop, part.shape[0]))
            return DENSE if whole.cut(present, part.columns) == DENSE else whole.cut(part.rows, part.columns)

        return [(key, list(parts)) for key, parts in groupby(param.parts, quant)]

    def nbytes(self, param: FusedParam, dtype: str) -> int:
        dense_dtype = "float32" if param.role in FLOAT32_ROLES else dtype
        return sum(
            quant.nbytes(sum(part.held_rows for part in parts), parts[0].columns.size, dense_dtype)
            for quant, parts in self.runs(param)
        )


def has_weights(folder: Path) -> bool:
    return any(folder.glob("*.safetensors")) or (folder / openvino.LANGUAGE_MODEL).exists()


def model_params(config: ModelConfig) -> FusedParams:
    return rank_params(config, whole_model(config))


def parameters(params: FusedParams) -> Iterator[tuple[Role, ParamSlice]]:
    """Yield each stored parameter once."""
    for param in params.values():
        for part in {part.name: part for part in param.parts if part.is_stored}.values():
            yield param.role, part


def expected_formats(params: FusedParams, quant_config: QuantConfig, listed: Collection[str] = ()) -> Formats:
    """Return how each parameter should be stored. The names `listed` in an index say for certain which are packed."""
    formats = {}
    for role, part in parameters(params):
        first = part.of_expert(0)  # A prediction takes all of a layer's experts to be stored like the first.
        module, scheme = first.name.removesuffix(".weight"), None
        if role in ("projection", "table"):
            scheme = quant_config.scheme_for(module, role == "projection")
            if any(f"{module}.{name}" in listed for name in _SCALE_NAMES):
                scheme = scheme or quant_config.scheme
            elif first.name in listed or is_fused(part, listed):
                scheme = None
        formats[part.name] = scheme.format(part.shape[0], part.width) if scheme else DENSE
    return formats


def assume_catalog(config: ModelConfig, quant_config: QuantConfig, quantization: Quantization | None) -> Catalog:
    """Return a catalog for random weights.

    The formats are those that the config describes, unless `quantization` overrules the config.
    """
    params = model_params(config)
    formats = expected_formats(params, quant_config)
    return Catalog(formats | _projection_formats(params, quantization) if quantization else formats)


def requantized(formats: Formats, params: FusedParams, quantization: Quantization | None, folder: Path) -> Formats:
    """Return what `--quantization` makes of stored formats."""
    present = {formats[part.name].quantization for role, part in parameters(params) if role == "projection"}
    if quantization is None or (quantization in present and "gguf" not in present):
        return formats
    if present & {"int4", "gguf"}:
        stored = "int4" if "int4" in present else "fewer than 8 bits"
        raise TandemError(
            f"{folder} is already quantised to {stored}, and --quantization {quantization} cannot bring back what "
            "that lost. Drop the flag, or serve an 8-bit or 16-bit checkpoint."
        )
    return formats | _projection_formats(params, quantization)


def unwanted_prefixes(config: ModelConfig) -> dict[str, str]:
    """Return the prefixes of the parameters that `config` leaves out, each with the reason."""
    unwanted = {}
    if not config.has_mtp:
        unwanted["mtp."] = "drafts are off"
    if config.vision is None:
        unwanted["visual."] = "images are off"
    return unwanted


def build_catalog(
    folder: Path,
    tensors: Tensors,
    is_untied: Callable[[Tensors], bool],
    config: ModelConfig,
    quant_config: QuantConfig,
    quantization: Quantization | None,
) -> tuple[ModelConfig, Catalog]:
    """Check a folder's tensors against `config`, which comes back without the MTP head or tower if they are absent.

    `is_untied` says whether a model that the config calls tied stores a head of its own after all.
    """
    unwanted = unwanted_prefixes(config)
    listed = [*tensors, *map(short_name, read_index(folder))]
    if config.tied_head and not any(name.startswith("embed_tokens.") for name in listed):
        # Of two names for one tensor, some writers keep the head's.
        tensors = {re.sub(r"^lm_head\.", "embed_tokens.", name): tensor for name, tensor in tensors.items()}
    config = replace(
        config,
        has_mtp=config.has_mtp and any(name.startswith("mtp.") for name in listed),
        vision=config.vision if any(name.startswith("visual.") for name in listed) else None,
        tied_head=config.tied_head and not is_untied(tensors),
    )
    if config.tied_head:
        unwanted["lm_head."] = "the head is tied to the embedding"
    params = model_params(config)
    catalog = take_all(folder, tensors, params, quant_config, unwanted)
    formats = requantized(catalog.formats, params, quantization, folder)
    return config, replace(catalog, formats=formats)


def take_all(
    folder: Path, tensors: Tensors, params: FusedParams, quant_config: QuantConfig, unwanted: dict[str, str]
) -> Catalog:
    """Build a catalog from the tensors.

    Every parameter must be there, and every other tensor must be harmless. `unwanted` has reasons to skip tensors, by
    prefix.
    """
    stored, formats = {}, {}
    notes: list[str] = []
    for _, part in parameters(params):
        split_fused(tensors, part)
        names = [one.name for one in part.each_expert()]
        for name in names:
            weight = take_weight(tensors, name, part.shape, quant_config)
            if weight is None:
                raise _missing(folder, name, missing_name(part, name, tensors))
            stored[name] = weight
        formats[part.name] = common_format(stored[name].quant for name in names)
        if not notes and any(stored[name].quant != formats[part.name] for name in names):
            notes.append(f"Experts that differ in format are held unpacked, which takes more memory. See {part.name}.")
    skipped = {name: _reason_to_skip(name, tensor, unwanted) for name, tensor in tensors.items()}
    return Catalog(formats, stored, skipped, notes=tuple(notes))


def _projection_formats(params: FusedParams, quantization: Quantization) -> Formats:
    projections = (part for role, part in parameters(params) if role == "projection")
    return {part.name: quantized_format(quantization, part.shape[0], part.width) for part in projections}


def has_own_head(tensors: Tensors) -> bool:
    """Return whether a model said to be tied stores a head that is no copy of its embedding. Compares samples."""
    head, embedding = tensors.get(HEAD), tensors.get(EMBEDDING)
    if head is None or embedding is None:
        return "lm_head.qweight" in tensors or "lm_head.weight_packed" in tensors or head is not None
    if (head.dtype, head.shape) != (embedding.dtype, embedding.shape):
        return True
    starts = range(0, head.nbytes, head.nbytes // 16 + 1)
    return any(head.read_bytes(start, 4096) != embedding.read_bytes(start, 4096) for start in starts)


def _reason_to_skip(name: str, tensor: StoredTensor, unwanted: dict[str, str]) -> str:
    for prefix, reason in unwanted.items():
        if name.startswith(prefix):
            return reason
    for pattern, reason in _SKIPPED.items():
        if re.fullmatch(pattern, name):
            return reason
    if name.endswith((".bias", ".weight_zero_point")) and tensor.nbytes < 2**24 and not any(tensor.read_bytes()):
        return "it is all zeros"
    raise tensor.error(
        "has no place in the model that config.json describes, and ignoring it could change the answers. "
        "The config and the weights must come from the same checkpoint."
    )


def _missing(folder: Path, name: str, called: str) -> TandemError:
    error = TandemError
    if not shard_paths(folder):
        files = [file for file, prefix in openvino.PREFIXES.items() if prefix and name.startswith(prefix)]
        files.append(openvino.LANGUAGE_MODEL)
    else:
        module = name.removesuffix("weight")
        files = [file for tensor, file in read_index(folder).items() if short_name(tensor).startswith(module)]
        files += [path.name for path in paths] if len(paths := shard_paths(folder)) == 1 else []
        error = TandemError if read_index(folder) or (folder / "model.safetensors").exists() else IncompleteError
    cure = "Download the checkpoint again"
    if name.startswith(("mtp.", "visual.")):
        cure += ", or pass " + ("--num-speculative-tokens 0" if name.startswith("mtp.") else "--language-model-only")
    return error(f"{folder / files[0] if files else folder}: tensor {called} is missing. {cure}.")


def refuse_foreign_files(folder: Path) -> None:
    """Names the format of a folder whose only weights are in one that is not read."""
    if has_weights(folder):
        return
    for pattern, what in (
        ("*.gguf", "this GGUF file is not a model that can be used here; name the model's own file"),
        ("openvino_model.xml", "only OpenVINO exports of qwen3_5 models are supported"),
        ("pytorch_model*.bin", "pickled weights can run code and are never loaded; convert them to safetensors"),
        ("*.pt*", "pickled weights can run code and are never loaded; convert them to safetensors"),
    ):
        for path in sorted(folder.glob(pattern)):
            raise TandemError(f"{path}: {what}. {SUPPORTED}")


def no_weights(folder: Path) -> TandemError:
    refuse_foreign_files(folder)
    return TandemError(
        f"{folder} has no weights: no .safetensors files and no {openvino.LANGUAGE_MODEL}. "
        "Download them, or pass --load-format dummy for random ones."
    )
