"""Builds and launches SPIR-V kernels on Intel's OpenCL runtime for CPUs."""

import ctypes
import os
from collections.abc import Sequence
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

_DEVICE_TYPE_CPU = 2
_PROGRAM_BUILD_LOG = 0x1183
_LIBRARIES = ("libintlc.so.5", "libimf.so", "libsvml.so", "libirng.so")
"""The runtime's own dependencies. They are loaded first, since its folder is not on the library path."""


class OpenCLError(RuntimeError):
    """An OpenCL call returned an error code."""


class CpuDevice:
    """An OpenCL context on the CPU. Kernels take the addresses of host memory as their pointers."""

    def __init__(self, runtime: Path) -> None:
        folder = runtime / "lib"
        os.environ["OCL_ICD_FILENAMES"] = str(folder / "libintelocl.so")
        # The runtime has chosen instructions that an AMD host lacks, when it was left to detect the CPU.
        os.environ.setdefault("CL_CONFIG_CPU_TARGET_ARCH", "core-avx2")
        for name in _LIBRARIES:
            ctypes.CDLL(str(folder / name))
        self._library = ctypes.CDLL(str(folder / "libOpenCL.so.1"))
        platform, self._device = c_void_p(), c_void_p()
        self._call("clGetPlatformIDs", 1, byref(platform), None)
        self._call("clGetDeviceIDs", platform, c_uint64(_DEVICE_TYPE_CPU), 1, byref(self._device), None)
        self._context = self._create("clCreateContext", None, 1, byref(self._device), None, None)
        self._queue = self._create("clCreateCommandQueueWithProperties", self._context, self._device, None)

    def build(self, spirv: bytes, name: str) -> c_void_p:
        """Compile a SPIR-V module for the CPU, and return its kernel of this name.

        The optimiser is slow, but must stay on: without it, the runtime's sub-group shuffles gave wrong values.
        """
        program = self._create("clCreateProgramWithIL", self._context, spirv, c_size_t(len(spirv)))
        if self._library.clBuildProgram(program, 1, byref(self._device), b"", None, None):
            log = ctypes.create_string_buffer(1 << 20)
            self._call(
                "clGetProgramBuildInfo", program, self._device, _PROGRAM_BUILD_LOG, c_size_t(len(log)), log, None
            )
            raise OpenCLError(f"{name} does not build: {' '.join(log.value.decode(errors='replace').split())}")
        return self._create("clCreateKernel", program, name.encode())

    def launch(
        self, kernel: c_void_p, arguments: Sequence[Any], shared_bytes: int, grid: Sequence[int], lanes: int
    ) -> None:
        """Run a three-dimensional grid of work-groups of `lanes` work-items each, and wait for it.

        `arguments` are ctypes values. Triton takes its shared memory as one more argument after them.
        """
        for index, argument in enumerate(arguments):
            if isinstance(argument, c_void_p):
                self._call("clSetKernelArgSVMPointer", kernel, index, argument)
            else:
                self._call("clSetKernelArg", kernel, index, c_size_t(ctypes.sizeof(argument)), byref(argument))
        if shared_bytes:
            self._call("clSetKernelArg", kernel, len(arguments), c_size_t(shared_bytes), None)
        whole, group = (c_size_t * 3)(grid[0] * lanes, grid[1], grid[2]), (c_size_t * 3)(lanes, 1, 1)
        self._call("clEnqueueNDRangeKernel", self._queue, kernel, 3, None, whole, group, 0, None, None)
        self._call("clFinish", self._queue)

    def _call(self, name: str, *arguments: object) -> None:
        if code := getattr(self._library, name)(*arguments):
            raise OpenCLError(f"{name} returned {code}")

    def _create(self, name: str, *arguments: object) -> c_void_p:
        """Call a function that returns a handle, and that reports an error through its last argument."""
        function, code = getattr(self._library, name), c_int()
        function.restype = c_void_p
        handle = function(*arguments, byref(code))
        if code.value:
            raise OpenCLError(f"{name} returned {code.value}")
        return c_void_p(handle)
