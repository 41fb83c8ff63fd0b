"""Every parameter that will be served: where it is stored, and how it is encoded once loaded."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path

from tandem.checkpoint import openvino
from tandem.checkpoint.files import StoredTensor
from tandem.checkpoint.packing import StoredWeight, Tensors, take_weight
from tandem.checkpoint.params import EMBEDDING, FLOAT32_ROLES, HEAD, FusedParam, ParamSlice, Role, rank_params
from tandem.checkpoint.quant_config import SUPPORTED, QuantConfig
from tandem.checkpoint.quant_format import DENSE, QuantFormat, Quantization, quantized_format
from tandem.checkpoint.safetensors_index import read_index, read_safetensors, shard_paths, short_name
from tandem.checkpoint.sharding import whole_model
from tandem.contracts.model_config import ModelConfig
from tandem.contracts.shard import Range
from tandem.errors import TandemError

_SKIPPED = {
    r"mtp\.layers\.[1-9]\d*\..*": "drafts use the first MTP layer only",
    r"mtp\.(embed_tokens|lm_head|shared_head)\..*": "drafts use the model's own embedding and head",
    r".*rotary.*\.inv_freq": "rotary frequencies come from the config",
    r".*\.(input|output)_(scale|zero_point)": "activations do not use stored scales",
    r".*\.(q|k|v|kv|prob)_(scale|zero_point)": "the KV cache does not use stored scales",
}


@dataclass(frozen=True)
class Catalog:
    formats: dict[str, QuantFormat]
    """Of each whole parameter. Where this differs from the stored encoding, the loader quantises."""
    stored: dict[str, StoredWeight] = field(default_factory=dict)
    """Empty when the catalog was made from a config alone."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Why each tensor that is present goes unused."""
    folded: bool = False
    """Norms are stored as 1 + w, and decay rates already exponentiated."""

    @property
    def quantizations(self) -> set[str]:
        return {quant.quantization for quant in self.formats.values() if quant.quantization}

    def runs(self, param: FusedParam) -> list[tuple[QuantFormat, list[ParamSlice]]]:
        """A stack's device tensors: neighbouring parts are joined where they have the same encoding."""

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
            quant.nbytes(sum(part.rows.size for part in parts), parts[0].columns.size, dense_dtype)
            for quant, parts in self.runs(param)
        )


def has_weights(folder: Path) -> bool:
    return any(folder.glob("*.safetensors")) or (folder / openvino.LANGUAGE_MODEL).exists()


def assume_catalog(config: ModelConfig, quant_config: QuantConfig, quantization: Quantization | None) -> Catalog:
    """What a checkpoint with this config is expected to hold. `quantization` overrules the scheme."""
    formats = {}
    for role, part in _parameters(config):
        outputs, inputs = part.shape[0], part.width
        formats[part.name] = DENSE
        if role == "projection" and quantization:
            formats[part.name] = quantized_format(quantization, outputs, inputs)
        elif role == "projection" or (role == "table" and quant_config.method == "openvino"):
            formats[part.name] = quant_config.likely_format(part.name.removesuffix(".weight"), outputs, inputs)
    return Catalog(formats)


def read_catalog(
    folder: Path, config: ModelConfig, quant_config: QuantConfig, quantization: Quantization | None
) -> tuple[ModelConfig, Catalog]:
    """Checks every tensor against `config`, which comes back without the MTP head or tower if they are absent."""
    unwanted = {"mtp.": "drafts are off"} if not config.has_mtp else {}
    unwanted |= {"visual.": "images are off"} if config.vision is None else {}
    is_openvino = (folder / openvino.LANGUAGE_MODEL).exists() and not shard_paths(folder)
    if not is_openvino and not shard_paths(folder):
        raise _no_weights(folder)
    tensors = openvino.read_openvino(folder, tuple(unwanted)) if is_openvino else read_safetensors(folder)
    listed = [*tensors, *map(short_name, read_index(folder))]
    config = replace(
        config,
        has_mtp=config.has_mtp and any(name.startswith("mtp.") for name in listed),
        vision=config.vision if any(name.startswith("visual.") for name in listed) else None,
        tied_head=config.tied_head and not _has_own_head(tensors),
    )
    if config.tied_head:
        unwanted["lm_head."] = "the head is tied to the embedding"
    stored, projections = {}, []
    for role, part in _parameters(config):
        weight = take_weight(tensors, part.name, part.shape, quant_config)
        if weight is None:
            raise _missing(folder, part.name, is_openvino)
        stored[part.name] = weight
        projections += [part] if role == "projection" else []
    skipped = {name: _reason_to_skip(name, tensor, unwanted) for name, tensor in tensors.items()}
    formats = {name: weight.quant for name, weight in stored.items()}
    present = {kind for part in projections if (kind := formats[part.name].quantization)}
    if quantization and not present:
        formats |= {part.name: quantized_format(quantization, part.shape[0], part.width) for part in projections}
    elif quantization and quantization not in present:
        raise TandemError(
            f"{folder} is already quantised to {min(present)}, and --quantization {quantization} needs 16-bit weights. "
            "Drop the flag, or serve the unquantised checkpoint."
        )
    return config, Catalog(formats, stored, skipped, folded=is_openvino)


def _parameters(config: ModelConfig) -> Iterator[tuple[Role, ParamSlice]]:
    for param in rank_params(config, whole_model(config)).values():
        for part in {part.name: part for part in param.parts}.values():
            yield param.role, part


def _has_own_head(tensors: Tensors) -> bool:
    """Whether a model said to be tied stores a head that is no copy of its embedding. Compares samples."""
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


def _missing(folder: Path, name: str, is_openvino: bool) -> TandemError:
    if is_openvino:
        files = [file for file, prefix in openvino.PREFIXES.items() if prefix and name.startswith(prefix)]
        files.append(openvino.LANGUAGE_MODEL)
    else:
        module = name.removesuffix("weight")
        files = [file for tensor, file in read_index(folder).items() if short_name(tensor).startswith(module)]
        files += [path.name for path in paths] if len(paths := shard_paths(folder)) == 1 else []
    cure = "Download the checkpoint again"
    if name.startswith(("mtp.", "visual.")):
        cure += ", or pass " + ("--num-speculative-tokens 0" if name.startswith("mtp.") else "--language-model-only")
    return TandemError(f"{folder / files[0] if files else folder}: tensor {name} is missing. {cure}.")


def refuse_foreign_files(folder: Path) -> None:
    """Names the format of a folder whose only weights are in one that is not read."""
    if has_weights(folder):
        return
    for pattern, what in (
        ("*.gguf", "GGUF files are not supported"),
        ("openvino_model.xml", "only OpenVINO exports of qwen3_5 models are supported"),
        ("pytorch_model*.bin", "pickled weights can run code and are never loaded; convert them to safetensors"),
        ("*.pt*", "pickled weights can run code and are never loaded; convert them to safetensors"),
    ):
        for path in sorted(folder.glob(pattern)):
            raise TandemError(f"{path}: {what}. {SUPPORTED}")


def _no_weights(folder: Path) -> TandemError:
    refuse_foreign_files(folder)
    return TandemError(
        f"{folder} has no weights: no .safetensors files and no {openvino.LANGUAGE_MODEL}. "
        "Download them, or pass --load-format dummy for random ones."
    )
