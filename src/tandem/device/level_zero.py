"""Makes host memory that we already have visible to an Intel card (ZE_extension_external_memmap_sysmem).

PyTorch has no call for this. Its `xpu_host_register` serves copies only: Triton refuses such a pointer.
"""

import ctypes
import sys
from ctypes import POINTER, byref, c_size_t, c_uint32, c_uint64, c_void_p

ZE_INIT_FLAG_GPU_ONLY = 0x1
ZE_STRUCTURE_TYPE_CONTEXT_DESC = 0xD
ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC = 0x16
ZE_STRUCTURE_TYPE_EXTERNAL_MEMMAP_SYSMEM_EXT_DESC = 0x00020037


class ze_context_desc_t(ctypes.Structure):
    """Level Zero's description of a context."""

    _fields_ = (("stype", c_uint32), ("pNext", c_void_p), ("flags", c_uint32))


class ze_host_mem_alloc_desc_t(ctypes.Structure):
    """Level Zero's description of an allocation in host memory."""

    _fields_ = (("stype", c_uint32), ("pNext", c_void_p), ("flags", c_uint32))


class ze_external_memmap_sysmem_ext_desc_t(ctypes.Structure):
    """Level Zero's extension that makes an allocation use memory that is mapped already."""

    _fields_ = (("stype", c_uint32), ("pNext", c_void_p), ("pSystemMemory", c_void_p), ("size", c_uint64))


SIGNATURES = {
    "zeInit": (c_uint32,),
    "zeDriverGet": (POINTER(c_uint32), POINTER(c_void_p)),
    "zeContextCreate": (c_void_p, POINTER(ze_context_desc_t), POINTER(c_void_p)),
    "zeMemAllocHost": (c_void_p, POINTER(ze_host_mem_alloc_desc_t), c_size_t, c_size_t, POINTER(c_void_p)),
}
LOADER = "ze_loader.dll" if sys.platform == "win32" else "libze_loader.so.1"


def import_host_memory(address: int, size: int) -> None:
    """Let the card reach this host memory for as long as the process lives.

    The address and the size are multiples of the page size. Needs compute runtime 25.40 or later.
    """
    loader = ctypes.CDLL(LOADER)

    def call(name: str, *arguments: object) -> None:
        function = getattr(loader, name)
        function.argtypes, function.restype = SIGNATURES[name], c_uint32
        if code := function(*arguments):
            raise RuntimeError(f"{name} failed with {code:#x}; Intel's driver may be older than 25.40")

    driver, context, imported = c_void_p(), c_void_p(), c_void_p()
    call("zeInit", ZE_INIT_FLAG_GPU_ONLY)
    call("zeDriverGet", byref(c_uint32(1)), byref(driver))
    call("zeContextCreate", driver, byref(ze_context_desc_t(ZE_STRUCTURE_TYPE_CONTEXT_DESC)), byref(context))
    mapping = ze_external_memmap_sysmem_ext_desc_t(
        ZE_STRUCTURE_TYPE_EXTERNAL_MEMMAP_SYSMEM_EXT_DESC, None, address, size
    )
    description = ze_host_mem_alloc_desc_t(ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC, ctypes.addressof(mapping))
    call("zeMemAllocHost", context, byref(description), size, 4096, byref(imported))
    if imported.value != address:  # an older driver ignores the extension, and allocates other memory
        raise RuntimeError("Intel's driver cannot import host memory; it may be older than 25.40")
