"""Converts between torch's tensors and the torch-free `TensorSpec`."""

import torch
from torch import Tensor

from tandem.contracts.tensor_spec import TensorSpec


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def empty(spec: TensorSpec, device: torch.device, *leading: int) -> Tensor:
    return torch.empty((*leading, *spec.shape), dtype=getattr(torch, spec.dtype), device=device)


def zeroed(spec: TensorSpec, device: torch.device) -> Tensor:
    tensor = empty(spec, device)
    tensor.view(torch.uint8).zero_()  # not every device can fill FP8 tensors
    return tensor
