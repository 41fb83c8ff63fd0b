"""Asks the OpenCL loader for Intel GPUs, in an isolated process. Some of oneDNN's GEMMs are built through OpenCL."""

import ctypes
import sys

import torch  # noqa: F401  If PyTorch brings an OpenCL loader of its own, this import loads that one.

from tandem.host.isolated import Report, job_main

_DEVICE_TYPE_GPU = 1 << 2
_PLATFORM_VENDOR = 0x0903
_MOST_PLATFORMS = 32


def count_intel_gpus(_: object, report: Report) -> None:
    loader = ctypes.CDLL("OpenCL.dll" if sys.platform == "win32" else "libOpenCL.so.1")
    platforms, count = (ctypes.c_void_p * _MOST_PLATFORMS)(), ctypes.c_uint()
    loader.clGetPlatformIDs(_MOST_PLATFORMS, platforms, ctypes.byref(count))  # A failure leaves the count at 0.
    total = 0
    for platform in map(ctypes.c_void_p, platforms[: count.value]):
        vendor, gpus = ctypes.create_string_buffer(256), ctypes.c_uint()
        loader.clGetPlatformInfo(platform, _PLATFORM_VENDOR, ctypes.c_size_t(len(vendor)), vendor, None)
        if b"Intel" in vendor.value:
            loader.clGetDeviceIDs(platform, ctypes.c_uint64(_DEVICE_TYPE_GPU), 0, None, ctypes.byref(gpus))
            total += gpus.value
    report(total)


if __name__ == "__main__":
    job_main(count_intel_gpus)
