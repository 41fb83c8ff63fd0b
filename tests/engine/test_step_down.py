from tandem.contracts.deployment import CheckResult
from tandem.engine.step_down import warnings


def test_a_missing_compiler_is_one_warning_with_a_cost_and_a_cure():
    names = ["add_norm", "swiglu", "sample", "decode int4 product [8 x 8]", "decode int4 product [16 x 8]"]
    checks = [CheckResult(f"{name}: triton", False, "RuntimeError: Failed to find C++ compiler.") for name in names]
    [warning] = warnings([*checks, *checks, CheckResult("graphs", True)])
    assert warning.startswith("Not using add_norm: triton; swiglu: triton; sample: triton and 1 more: RuntimeError")
    assert "a few times the usual time" in warning and "Install a C++ compiler" in warning


def test_a_gemm_that_is_wrong_at_every_shape_is_one_warning_and_a_crash_says_how_to_retry():
    checks = [CheckResult(f"decode int8 product [{n} x 8]: onednn int8", False, f"off by {n}") for n in (8, 16)]
    wrong, crashed = warnings([*checks, CheckResult("graphs", False, "it crashed", remembered=True)])
    assert "next fastest GEMM" in wrong
    assert "several times slower" in crashed and "--forget" in crashed
