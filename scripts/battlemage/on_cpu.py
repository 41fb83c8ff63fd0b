"""Launches Triton kernels on the CPU, in the form that Intel's Triton gives them for a B70.

Unlike Triton's interpreter, this runs Intel's layouts, sub-group operations, shared memory and barriers. A kernel's
LLVM IR changes in two places: a hint for the GPU's compiler is removed, and the matrix instruction gets a body.
"""

import ctypes
import re
from typing import Any

import triton
from triton._C.libtriton import intel

from battlemage.absent_card import pretend_b70
from battlemage.opencl import CpuDevice

_SCALARS = {
    "i1": ctypes.c_int8,
    "u1": ctypes.c_uint8,
    "i32": ctypes.c_int32,
    "i64": ctypes.c_int64,
    "fp32": ctypes.c_float,
}
_MATRIX_DECLARATION = re.compile(r"^declare .*@(_Z\d+intel_sub_group_(b?f16)_b?f16_matrix_mad_k16Dv8_s\w+)\(.*$", re.M)
_SHUFFLE = "_Z23intel_sub_group_shuffleDv8_fj"
_NO_UNROLL = '!1000000 = distinct !{!1000000, !1000001}\n!1000001 = !{!"llvm.loop.unroll.disable"}\n'
"""Metadata for the loop below. Unrolled copies of that loop take minutes to compile."""
_WIDEN = {
    "f16": """
  %{x}.half = bitcast <{n} x i16> %{x} to <{n} x half>
  %{x}.float = fpext <{n} x half> %{x}.half to <{n} x float>""",
    "bf16": """
  %{x}.low = zext <{n} x i16> %{x} to <{n} x i32>
  %{x}.high = shl <{n} x i32> %{x}.low, splat (i32 16)
  %{x}.float = bitcast <{n} x i32> %{x}.high to <{n} x float>""",
}
_MATRIX_BODY = """
define internal spir_func <8 x float> @{name}(<8 x i16> %a, <8 x i32> %pairs, <8 x float> %c) convergent {{
entry:
  %b = bitcast <8 x i32> %pairs to <16 x i16>{widen}
  br label %loop
loop:
  %k = phi i32 [0, %entry], [%next, %loop]
  %sum = phi <8 x float> [%c, %entry], [%added, %loop]
  %column = call spir_func <8 x float> @{shuffle}(<8 x float> %a.float, i32 %k)
  %factor = extractelement <16 x float> %b.float, i32 %k
  %first = insertelement <8 x float> poison, float %factor, i32 0
  %factors = shufflevector <8 x float> %first, <8 x float> poison, <8 x i32> zeroinitializer
  %product = fmul <8 x float> %column, %factors
  %added = fadd <8 x float> %sum, %product
  %next = add i32 %k, 1
  %done = icmp eq i32 %next, 16
  br i1 %done, label %exit, label %loop, !llvm.loop !1000000
exit:
  ret <8 x float> %added
}}
"""
"""Computes C[8, 16] + A[8, 16] x B[16, 16] on 16 lanes, as cl_intel_subgroup_matrix_multiply_accumulate defines it.

Lane i holds column i of each matrix. So in turn k, every lane takes lane k's column of A, times its own row k of B.
"""


def for_cpu(llvm_ir: str) -> str:
    """Return a kernel's LLVM IR in a form that the CPU's runtime accepts."""
    llvm_ir = re.sub(r" !max_work_group_size !\d+", "", llvm_ir)
    declarations = list(_MATRIX_DECLARATION.finditer(llvm_ir))
    for declaration in declarations:
        builtin, dtype = declaration.groups()
        widen = _WIDEN[dtype].format(x="a", n=8) + _WIDEN[dtype].format(x="b", n=16)
        body = _MATRIX_BODY.format(name=builtin, widen=widen, shuffle=_SHUFFLE)
        llvm_ir = llvm_ir.replace(declaration.group(), body).replace(builtin, f"multiply_{dtype}")
    if declarations:
        llvm_ir += f"\ndeclare spir_func <8 x float> @{_SHUFFLE}(<8 x float>, i32) convergent\n{_NO_UNROLL}"
    return llvm_ir


def launch_on_cpu(device: CpuDevice) -> set[str]:
    """From now on, compile each Triton launch for a B70, and run the result on `device`.

    Returns a set that gains the name of each kernel that has run.
    """
    pretend_b70()
    compile_kernel = triton.JITFunction.run
    built: dict[str, ctypes.c_void_p] = {}
    launched: set[str] = set()

    def run(self: Any, *arguments: Any, grid: tuple[int, ...], warmup: bool, **options: Any) -> None:
        kernel = compile_kernel(self, *arguments, grid=grid, warmup=True, **options)
        if kernel.hash not in built:
            built[kernel.hash] = device.build(*intel.translate_to_spirv(for_cpu(kernel.asm["llir"])))
        given = dict(zip(self.arg_names, arguments, strict=False)) | options
        values = [_as_c(kind, given[name]) for name, kind in kernel.src.signature.items() if kind != "constexpr"]
        lanes = kernel.metadata.num_warps * kernel.metadata.threads_per_warp
        device.launch(built[kernel.hash], values, kernel.metadata.shared, (*grid, 1, 1)[:3], lanes)
        launched.add(self.__name__)

    triton.JITFunction.run = run
    return launched


def _as_c(kind: str, value: Any) -> Any:
    if kind.startswith("*"):
        return ctypes.c_void_p(value.data_ptr())
    return _SCALARS[kind](value)
