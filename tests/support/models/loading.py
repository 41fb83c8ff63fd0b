"""Loads every rank of a layout in this process."""

import dataclasses

import torch

from tandem.checkpoint.open import open_checkpoint
from tandem.kernels.matrix import Matrix
from tandem.loader.load import load_rank
from tandem.placement.memory_plan import PlannedCard, plan_memory
from tandem.settings import EngineSettings

CPU = torch.device("cpu")


def load_all(folder, tp=1, pp=1, dtype=torch.float32, **flags):
    """The checkpoint, its memory plan, and each rank's weights."""
    settings = EngineSettings(str(folder), dtype=str(dtype).removeprefix("torch."), **flags)
    checkpoint = open_checkpoint(settings)
    plan = plan_memory(checkpoint, settings, [PlannedCard("cpu", 2**40)] * (tp * pp), tp, pp)
    ranks = [
        load_rank(
            checkpoint.folder, checkpoint.config, settings, shard, dtype, CPU, lambda *_: None, checkpoint.draft_folder
        )
        for shard in plan.shards
    ]
    return checkpoint, plan, ranks


def leaves(value, path=""):
    """Every matrix and tensor under `value`, by path. Stacked matrices of several formats stay a tuple."""
    if isinstance(value, Matrix | torch.Tensor) or (isinstance(value, tuple) and isinstance(value[0], Matrix)):
        return {path[1:]: value}
    if value is None:
        return {}
    if dataclasses.is_dataclass(value):
        value = {name: field for name, field in vars(value).items() if name != "sources"}
    children = value.items() if isinstance(value, dict) else enumerate(value)
    return {name: leaf for key, child in children for name, leaf in leaves(child, f"{path}.{key}").items()}


def real(weight):
    """The float32 values of a leaf."""
    if isinstance(weight, tuple):
        return torch.cat([real(matrix) for matrix in weight])
    return weight.dequantize(torch.float32) if isinstance(weight, Matrix) else weight.float()


def tensors_of(weights):
    """Each distinct tensor that a rank holds."""
    found = {}
    for leaf in leaves(weights).values():
        for item in leaf if isinstance(leaf, tuple) else (leaf,):
            for tensor in (item.data, item.scales, item.zeros) if isinstance(item, Matrix) else (item,):
                if tensor is not None:
                    found[id(tensor)] = tensor
    return list(found.values())
