"""Turns failed start-up self-tests into warnings that say what the fallback costs and how to fix the cause."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from tandem.contracts import components
from tandem.contracts.components import Component, KernelCandidate
from tandem.contracts.deployment import CheckResult
from tandem.host.probe_cache import HOW_TO_FORGET


class _Advice(NamedTuple):
    """The two last sentences of a warning."""

    cost: str
    fix: str


_INSTALL_COMPILER = "Install a C++ compiler (on Windows, Visual Studio's Build Tools); the next start tries again."
_NEW_DRIVER = "Update the driver; the next start tries again. If that does not help, report `tandem doctor`'s output."
_COMPILER_ERROR = re.compile(r"compiler|compilation terminated|\b(cl|icpx|g\+\+|gcc)\b|\.h\b", re.IGNORECASE)
"""Matches the errors that Triton raises when a compiler or a header is missing."""
_NO_PRIMITIVE = "could not create a primitive"
"""oneDNN's error when a GEMM needs the OpenCL driver, and that driver is missing."""
_MAX_NAMED = 3
"""A warning names this many components, and counts the rest."""

_KERNEL_ADVICE = _Advice("The next fastest kernel serves; a step may take up to twice as long.", _NEW_DRIVER)
_GEMM_ADVICE = _Advice("The next fastest GEMM serves, and may be much slower.", _NEW_DRIVER)
_HEAD_ADVICE = _Advice("Each step may have to read the whole output head, which is a little slower.", _NEW_DRIVER)
_LINK_ADVICE = _Advice("Exchanges between the cards are slower.", "`tandem doctor` says more.")
_FEATURE_ADVICE: dict[Component | str, _Advice] = {
    components.GRAPHS: _Advice("Decoding is several times slower.", _NEW_DRIVER),
    components.PREFILL_GRAPHS: _Advice("Short prompts wait up to 0.1 s longer.", _NEW_DRIVER),
    components.TRITON: _Advice(
        "Decoding takes two to three times as long, and more with quantised weights.", "Install Triton."
    ),
    components.TRITON_MATRIX_ENGINES: _Advice(
        "Triton's attention and GEMMs are many times slower.", "Install intel-ocloc."
    ),
    components.XPU_KERNELS: _Advice("FP8 weights and long contexts are slower.", "Install the package's xpu extra."),
    components.SHARED_MEMORY: _LINK_ADVICE,
    components.REGISTERED_MEMORY: _LINK_ADVICE,
    components.POLLING_LINK: _LINK_ADVICE,
}


def fallback_warnings(checks: Iterable[CheckResult]) -> list[str]:
    """Return one warning for each cause of failure.

    Components that failed with the same error share a warning, because a missing compiler fails every Triton kernel.
    A GEMM that failed at several shapes, or on several ranks, is named once.
    """
    first_failures: dict[Component | str, CheckResult] = {}
    for check in checks:
        if check.passed:
            continue
        subject = check.subject.without_shape() if isinstance(check.subject, KernelCandidate) else check.subject
        first_failures.setdefault(subject, check)
    by_cause: dict[tuple[str, bool], list[Component | str]] = {}
    for subject, check in first_failures.items():
        by_cause.setdefault((check.detail, check.remembered), []).append(subject)
    return [_warning(subjects, error, remembered) for (error, remembered), subjects in by_cause.items()]


def _advice(subject: Component | str) -> _Advice:
    if isinstance(subject, KernelCandidate) and subject.key.op == components.GEMM:
        return _GEMM_ADVICE
    if isinstance(subject, KernelCandidate) and subject.key.op == components.SCREENED_HEAD:
        return _HEAD_ADVICE
    return _FEATURE_ADVICE.get(subject, _KERNEL_ADVICE)


def _warning(subjects: list[Component | str], error: str, remembered: bool) -> str:
    cost, fix = _advice(subjects[0])
    names = "; ".join(map(str, subjects[:_MAX_NAMED]))
    if len(subjects) > _MAX_NAMED:
        names += f" and {len(subjects) - _MAX_NAMED} more"
        cost = "Expect a few times the usual time for a step."
    if remembered:
        fix = f"This is remembered from an earlier start; {HOW_TO_FORGET}."
    elif _COMPILER_ERROR.search(error):
        fix = _INSTALL_COMPILER
    elif _NO_PRIMITIVE in error:
        fix = "Install the OpenCL driver (on Linux, intel-opencl-icd); the next start tries again."
    return f"Not using {names}: {error.rstrip('.')}. {cost} {fix}"
