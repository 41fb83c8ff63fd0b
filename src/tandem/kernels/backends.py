"""Every source of kernels for a kind of device, in order of preference. The reference comes after them all."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from tandem.kernels import fbgemm, onednn
from tandem.kernels.gemm import GemmBackend
from tandem.kernels.triton.tuning import Tuning, for_intel, for_nvidia


@dataclass(frozen=True)
class Backend:
    name: str
    ops: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """By the field names of `Ops`, with those signatures."""
    gemms: Sequence[GemmBackend] = ()


def backend_loaders(kind: str, fp8_activations: bool, planned_bytes: int) -> dict[str, Callable[[], Backend]]:
    """By the library that each needs. A loader raises if that is missing. `planned_bytes` is of all ranks."""
    if kind == "cpu":
        return {"FBGEMM": lambda: Backend("fbgemm", gemms=fbgemm.gemms(planned_bytes))}
    triton = {"Triton": partial(_triton, kind, fp8_activations)}
    return {"oneDNN": lambda: Backend("onednn", gemms=onednn.gemms()), **triton} if kind == "xpu" else dict(triton)


def triton_tuning(kind: str) -> Tuning:
    """For this process's card. Raises where Triton is not installed."""
    import triton

    card = getattr(torch, kind).get_device_properties(0)
    if kind == "cuda":
        return for_nvidia(card.multi_processor_count, card.major, card.shared_memory_per_block_optin)
    by_number = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 6)
    return for_intel(card.gpu_subslice_count, "256" if by_number else "large")


def _triton(kind: str, fp8_activations: bool) -> Backend:
    from tandem.kernels.triton import backend

    tuning = triton_tuning(kind)
    has_fp8_arithmetic = kind == "cuda" and torch.cuda.get_device_properties(0).major == 9
    return Backend("triton", backend.ops(tuning), backend.gemms(tuning, fp8_activations and has_fp8_arithmetic))
