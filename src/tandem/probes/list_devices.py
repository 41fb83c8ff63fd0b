"""Asks the drivers which cards there are, in an isolated process."""

import ctypes
import sys
from typing import Any

import torch

from tandem.host.isolated import Report, job_main

_DISCRETE_INTEL_FAMILIES = (0x0B, 0x49, 0x56, 0xE2)
"""High bytes of the PCI ids of Max, Iris Xe MAX, Arc A and Arc B cards."""


def describe_xpu(index: int) -> dict[str, Any]:
    card = torch.xpu.get_device_properties(index)
    # Free memory is left out: on Battlemage, mem_get_info can ignore allocations, and under WSL it can raise.
    return {
        "name": card.name,
        "memory_bytes": card.total_memory,
        "driver": card.driver_version,
        "uuid": str(card.uuid),
        "integrated": getattr(card, "is_integrated_gpu", card.device_id >> 8 not in _DISCRETE_INTEL_FAMILIES),
    }


def describe_cuda(index: int) -> dict[str, Any]:
    card = torch.cuda.get_device_properties(index)
    try:
        free = torch.cuda.mem_get_info(index)[0]
    except RuntimeError:  # So full, or so exclusive, that no context can be made.
        free = 0
    return {"name": card.name, "memory_bytes": card.total_memory, "driver": _cuda_driver(), "free_bytes": free}


def _cuda_driver() -> str:
    version = ctypes.c_int()
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1").cuDriverGetVersion(
            ctypes.byref(version)
        )
    except OSError:
        return ""
    return f"CUDA {version.value // 1000}.{version.value % 1000 // 10}"


def scan(kind: str, report: Report) -> None:
    if kind == "xpu":
        if torch.xpu.is_available():
            torch.xpu.init()  # Until then, the count comes from Sysman and ignores ONEAPI_DEVICE_SELECTOR.
        report([describe_xpu(index) for index in range(torch.xpu.device_count())])
    else:
        report([describe_cuda(index) for index in range(torch.cuda.device_count())])


if __name__ == "__main__":
    job_main(scan)
