"""Makes Intel's Triton believe in a B70, so that every launch compiles just as it would there and then runs nothing."""

from collections.abc import Callable
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

B70 = {
    "name": "bmg-g31",
    "sub_group_sizes": [16, 32],
    "has_bfloat16_conversions": True,
    "has_subgroup_2d_block_io": True,
    "has_subgroup_matrix_multiply_accumulate": True,
    "has_subgroup_matrix_multiply_accumulate_tensor_float32": True,
}


class AbsentCard:
    """Stands in for Triton's driver, and describes a B70."""

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> None:
        return None

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("xpu", B70, 32)


def pretend_b70() -> None:
    """Make Triton compile for a B70. A kernel can then be compiled with `warmup=True`, but not launched."""

    def describe(self: Any, target: GPUTarget) -> None:
        # The real constructor builds a SYCL extension, only to learn what B70 above already says.
        vars(self).update(target=target, device_arch="", binary_ext="spv")
        self.properties = self.parse_target(target.arch)

    triton.backends.backends["intel"].compiler.__init__ = describe
    triton.runtime.driver.set_active(AbsentCard())


def compile_instead_of_launching(wanted: Callable[[str], object], seen: Callable[[str, Any], None]) -> None:
    """From now on each launch of a wanted kernel calls `seen(kernel's name, compiled kernel or the exception)`."""
    pretend_b70()
    launch = triton.JITFunction.run

    def compile_only(self: Any, *arguments: Any, grid: Any, warmup: bool, **options: Any) -> None:
        if not wanted(self.__name__):
            return
        try:
            seen(self.__name__, launch(self, *arguments, grid=grid, warmup=True, **options))
        except Exception as error:
            seen(self.__name__, error)

    triton.JITFunction.run = compile_only
