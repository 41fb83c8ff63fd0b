from tandem.contracts.components import GEMM, GRAPHS, POLLING_LINK, KernelCandidate, KernelKey
from tandem.contracts.deployment import CheckResult
from tandem.engine.fallback_warnings import fallback_warnings

GEMMS = [KernelKey(GEMM, "decode", "int4", (outputs, 8)) for outputs in (8, 16)]


def test_a_missing_compiler_is_one_warning_with_a_cost_and_a_fix():
    keys = [*map(KernelKey, ("gated_norm", "swiglu", "sample")), *GEMMS]
    error = "RuntimeError: Failed to find C++ compiler."
    checks = [CheckResult(KernelCandidate(key, "triton"), False, error) for key in keys]
    [warning] = fallback_warnings([*checks, *checks, CheckResult(GRAPHS, True)])
    assert warning.startswith("Not using gated_norm: triton; swiglu: triton; sample: triton and 1 more: RuntimeError")
    assert "a few times the usual time" in warning and "Install a C++ compiler" in warning


def test_a_gemm_that_is_wrong_at_every_shape_is_one_warning_and_a_crash_says_how_to_retry():
    checks = [CheckResult(KernelCandidate(key, "onednn"), False, f"off by {key.shape[0]}") for key in GEMMS]
    wrong, crashed = fallback_warnings([*checks, CheckResult(GRAPHS, False, "it crashed", remembered=True)])
    assert wrong.startswith("Not using decode int4 gemm: onednn: off by 8. The next fastest GEMM")
    assert "several times slower" in crashed and "--forget" in crashed


def test_the_advice_does_not_depend_on_how_a_subject_is_worded(monkeypatch):
    monkeypatch.setattr(KernelCandidate, "__str__", lambda _: "graphs")
    gemm, link = fallback_warnings(
        [CheckResult(KernelCandidate(GEMMS[0], "triton"), False, "wrong"), CheckResult(POLLING_LINK, False, "hung")]
    )
    assert "next fastest GEMM" in gemm and "Exchanges between the cards" in link
