"""Defines the norms and the gates."""

import torch
import torch.nn.functional as F
from torch import Tensor


def sum_splits(partial: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Add a GEMM's split-K partials [splits, rows, outputs] in float32. Returns [rows, outputs]."""
    return (partial[0] if partial.shape[0] == 1 else partial.sum(0, dtype=torch.float32)).to(dtype)


def rms_norm(x: Tensor, scale: Tensor, eps: float) -> Tensor:
    return x * torch.linalg.vecdot(x, x)[..., None].div_(x.shape[-1]).add_(eps).rsqrt_() * scale


def fused_add_rms_norm(
    residual: Tensor, update: Tensor | None, scale: Tensor, eps: float, dtype: torch.dtype
) -> Tensor:
    """Add the partials `update` to the float32 `residual` in place, and return the RMS norm of the sum."""
    if update is not None:
        residual += sum_splits(update)
    return rms_norm(residual.float(), scale, eps).to(dtype)


def swiglu(gate_up: Tensor, dtype: torch.dtype) -> Tensor:
    gate, up = sum_splits(gate_up).chunk(2, dim=-1)
    return F.silu(gate).mul_(up).to(dtype)


def gated_norm(mixed: Tensor, qkvz: Tensor, scale: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    """Normalise float32 [rows, heads, dim] by head, and gate the result with the z at the end of `qkvz`."""
    gate = sum_splits(qkvz[..., -mixed[0].numel() :])
    return (rms_norm(mixed, scale, eps).flatten(1) * F.silu(gate)).to(dtype)
