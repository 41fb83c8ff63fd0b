"""A product with every fused form, made of the references, for machines that have no FP8 arithmetic."""

from tandem.kernels.gemm import REFERENCE_GEMM, Gemm
from tandem.kernels.reference.elementwise import fused_add_rms_norm, gated_norm, swiglu

FUSED_FORMS = {"from_swiglu", "from_norm", "from_gated_norm"}


def fused_gemm(matrix, dtype, used):
    """`used` is a set that gains the name of each of those forms that is called."""
    run = REFERENCE_GEMM.bind(matrix, dtype).run

    def from_swiglu(gate_up):
        used.add("from_swiglu")
        return run(swiglu(gate_up, dtype))

    def from_norm(residual, update, scale, eps, kept):
        used.add("from_norm")
        normed = fused_add_rms_norm(residual, update, scale, eps, dtype)
        return run(normed if kept is None else kept.copy_(normed))

    def from_gated_norm(*arguments):
        used.add("from_gated_norm")
        return run(gated_norm(*arguments, dtype))

    return Gemm(run, from_swiglu=from_swiglu, from_norm=from_norm, from_gated_norm=from_gated_norm)
