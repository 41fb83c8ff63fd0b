"""A GEMM with every fused form, made of the references, for machines that have no FP8 arithmetic."""

from tandem.kernels.gemm import REFERENCE_GEMM, Gemm
from tandem.kernels.reference.elementwise import fused_add_rms_norm, gated_norm, swiglu

FUSED_FORMS = {"after_swiglu", "after_norm", "after_gated_norm"}


def fused_gemm(matrix, dtype, used):
    """`used` is a set that gains the name of each of those forms that is called."""
    run = REFERENCE_GEMM.bind(matrix, dtype).run

    def after_swiglu(gate_up):
        used.add("after_swiglu")
        return run(swiglu(gate_up, dtype))

    def after_norm(residual, update, scale, eps, kept):
        used.add("after_norm")
        normed = fused_add_rms_norm(residual, update, scale, eps, dtype)
        return run(normed if kept is None else kept.copy_(normed))

    def after_gated_norm(*arguments):
        used.add("after_gated_norm")
        return run(gated_norm(*arguments, dtype))

    return Gemm(run, after_swiglu=after_swiglu, after_norm=after_norm, after_gated_norm=after_gated_norm)
