"""Streams one rank's weights to its device, piece by piece, into tensors that are already fused."""

from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor

from tandem.checkpoint.catalog import Catalog
from tandem.checkpoint.dflash import draft_params, read_draft
from tandem.checkpoint.open import read_folder
from tandem.checkpoint.packing import StoredWeight
from tandem.checkpoint.params import FLOAT32_ROLES, FusedParam, ParamSlice, Role, rank_params
from tandem.checkpoint.quant_format import BLOCK, QuantFormat
from tandem.contracts.drafter import dflash_dtype
from tandem.contracts.model_config import DFlashConfig, LayerKind, ModelConfig
from tandem.contracts.shard import Range, Shard
from tandem.device.tensors import dtype_name
from tandem.kernels.matrix import Matrix, Weight
from tandem.kernels.moe import ExpertBank, Experts
from tandem.loader.quantize import piece_rows, quantize_rows, zero_matrix
from tandem.loader.read import random_rows, read_rows
from tandem.model.weights import (
    AttentionWeights,
    DeltaNetWeights,
    DFlashConvWeights,
    DFlashLayerWeights,
    DFlashWeights,
    LayerWeights,
    MlpWeights,
    MoeWeights,
    MtpWeights,
    RankWeights,
)
from tandem.settings import EngineSettings, FloatName


def load_rank(
    folder: str,
    config: ModelConfig,
    settings: EngineSettings,
    shard: Shard,
    dtype: torch.dtype,
    device: torch.device,
    progress: Callable[[int, int], None],
    draft_folder: str | None = None,
) -> RankWeights:
    """Load one rank's weights to its device. `progress` is told the bytes on the device so far, and in all."""
    with_tensors = settings.load_format != "dummy"
    catalog = read_folder(Path(folder), settings, with_tensors).catalog
    wanted = {key: (catalog, param, dtype) for key, param in rank_params(config, shard).items()}
    dflash = config.dflash if shard.is_last else None
    if dflash:
        assert draft_folder is not None and shard.draft is not None
        draft = read_draft(Path(draft_folder), config, with_tensors)
        draft_catalog = draft.catalog(settings, on_cpu=device.type == "cpu")
        draft_dtype = getattr(torch, dflash_dtype(cast(FloatName, dtype_name(dtype))))
        own_params = draft_params(dflash, config, shard.draft)
        wanted |= {f"dflash.{key}": (draft_catalog, param, draft_dtype) for key, param in own_params.items()}
    sizes = {key: own.nbytes(param, dtype_name(dense)) for key, (own, param, dense) in wanted.items()}
    done, total = 0, sum(sizes.values())
    loaded: dict[str, Any] = {}
    for key, (own_catalog, param, dense) in wanted.items():
        loaded[key] = _load_param(own_catalog, param, dense, device)
        done += sizes[key]
        progress(done, total)

    mtp = None
    if shard.mtp:
        own = {name: loaded[f"mtp.{name}"] for name in ("embedding_norm", "hidden_norm", "fc", "norm")}
        mtp = MtpWeights(layer=_layer(loaded, "mtp.layers.0", "attention"), **own)
    vision = {key.removeprefix("visual."): value for key, value in loaded.items() if key.startswith("visual.")}
    return RankWeights(
        layers=tuple(_layer(loaded, f"layers.{index}", config.layers[index]) for index in range(*shard.layers)),
        embedding=loaded.get("embedding") if shard.is_first or shard.mtp or dflash else None,
        final_norm=loaded.get("final_norm"),
        head=loaded["embedding" if config.tied_head else "head"] if shard.is_last else None,
        mtp=mtp,
        vision=vision or None,
        dflash=_dflash(loaded, dflash) if dflash else None,
        sources=tuple((_files(source, param), loaded[key]) for key, (source, param, _) in wanted.items()),
    )


def _files(catalog: Catalog, param: FusedParam) -> str:
    names = [one.name for part in param.parts for one in part.each_expert()]
    stored = [catalog.stored[name] for name in names if name in catalog.stored]
    paths = {str(tensor.path) for weight in stored for tensor in (weight.data, weight.scales, weight.zeros) if tensor}
    return " or ".join(sorted(paths))


def _layer(loaded: dict[str, Any], layer: str, kind: LayerKind) -> LayerWeights:
    def take(*names: str) -> dict[str, Any]:
        return {name: loaded.get(f"{layer}.{name}") for name in names}

    mixer: AttentionWeights | DeltaNetWeights
    if kind == "attention":
        mixer = AttentionWeights(**take("qkv", "out", "q_norm", "k_norm"))
    else:
        conv = loaded[f"{layer}.conv"] = loaded[f"{layer}.conv"].T.contiguous()
        mixer = DeltaNetWeights(conv=conv, **take("qkvz", "ba", "decay_rate", "dt_bias", "norm", "out"))
    mlp = _moe(loaded, layer) if f"{layer}.router" in loaded else MlpWeights(**take("gate_up", "down"))
    return LayerWeights(mixer=mixer, mlp=mlp, **take("mixer_norm", "mlp_norm"))


def _moe(loaded: dict[str, Any], layer: str) -> MoeWeights:
    def bank(name: str) -> ExpertBank:
        return ExpertBank(**{matrix: loaded[f"{layer}.{name}.{matrix}"] for matrix in ("gate", "up", "down")})

    return MoeWeights(router=loaded[f"{layer}.router"], experts=Experts(routed=bank("routed"), shared=bank("shared")))


def _dflash(loaded: dict[str, Any], config: DFlashConfig) -> DFlashWeights:
    def build(kind: Any, prefix: str, **given: Any) -> Any:
        return kind(
            **{own.name: loaded[f"{prefix}.{own.name}"] for own in fields(kind) if own.name not in given}, **given
        )

    def layer(prefix: str) -> Any:
        convs = {}
        for name in ("attention_conv", "mlp_conv"):
            key = f"{prefix}.{name}.base_kernel"
            loaded[key] = loaded[key].unflatten(1, (config.conv_taps, -1))
            convs[name] = build(DFlashConvWeights, f"{prefix}.{name}")
        return build(DFlashLayerWeights, prefix, **convs)

    layers = tuple(layer(f"dflash.layers.{index}") for index in range(config.layers))
    return cast(DFlashWeights, build(DFlashWeights, "dflash", layers=layers))


def _load_param(catalog: Catalog, param: FusedParam, dtype: torch.dtype, device: torch.device) -> Weight | Tensor:
    is_float32 = param.role in FLOAT32_ROLES
    matrices = []
    for quant, parts in catalog.runs(param):
        outputs = sum(part.held_rows for part in parts)
        matrix = zero_matrix(quant, outputs, parts[0].columns.size, torch.float32 if is_float32 else dtype, device)
        row = 0
        for part in parts:
            for one in part.each_expert():
                if one.is_stored:
                    _fill(matrix, row, catalog.stored.get(one.name), catalog.formats[part.name], one, param.role)
                row += one.rows.size
        matrices.append(matrix if param.is_expert else matrix.interleave())  # The experts' GEMV reads along rows.
    values = matrices[0].data
    if param.role == "centred_norm" and not catalog.folded:
        values += 1
    elif param.role == "log_rate" and not catalog.folded:
        values.exp_()
    if len(param.parts[0].shape) == 1:
        return values.flatten()
    if is_float32:
        return values
    return matrices[0] if len(matrices) == 1 else tuple(matrices)


def _fill(
    matrix: Matrix, row: int, stored: StoredWeight | None, quant: QuantFormat, part: ParamSlice, role: Role
) -> None:
    """Reads and quantises whole rows of whole blocks before cutting, so the values do not depend on the layout."""
    device = matrix.data.device
    step, end = piece_rows(part.width), min(part.rows.stop, part.shape[0])
    for piece in range(part.rows.start // step * step, end if end > part.rows.start else 0, step):
        start, stop = max(piece, part.rows.start), min(piece + step, end)
        blocks = Range(start // BLOCK * BLOCK, min(-(-stop // BLOCK) * BLOCK, part.shape[0]))
        block = read_rows(stored, blocks, device) if stored else random_rows(part, role, blocks, device)
        if block.quant != quant:
            block = quantize_rows(block.values(Range(0, part.width)), quant)
        block = block.take(slice(start - blocks.start, stop - blocks.start))
        block.copy_into(matrix, row + start - part.rows.start, part.columns)
