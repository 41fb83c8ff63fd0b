"""One warning for each thing that a start had to do without, with its likely cost and its cure."""

import re
from collections.abc import Iterable

from tandem.contracts.deployment import CheckResult
from tandem.host.probe_cache import HOW_TO_FORGET

_COMPILER = "Install a C++ compiler (on Windows, Visual Studio's Build Tools); the next start tries again."
_REPORT = "Update the driver; the next start tries again. If that does not help, report `tandem doctor`'s output."
_ADVICE = {
    r"^graphs": ("Decoding is several times slower.", _REPORT),
    r"^prefill graphs": ("Short prompts wait up to 0.1 s longer.", _REPORT),
    r"^Triton$": ("Decoding takes two to three times as long, and more with quantised weights.", "Install Triton."),
    r"^vllm-xpu-kernels$": ("FP8 weights and long contexts are slower.", "Install the package's xpu extra."),
    r"^the matrix engines": ("Triton's attention and GEMMs are many times slower.", "Install intel-ocloc."),
    r"shared memory|^shm": ("Exchanges between the cards are slower.", "`tandem doctor` says more."),
    r"product": ("The next fastest GEMM serves, and may be much slower.", _REPORT),
    r"": ("The next fastest kernel serves; a step may take up to twice as long.", _REPORT),
}
"""By a pattern for the subject; the first that matches holds."""


def warnings(checks: Iterable[CheckResult]) -> list[str]:
    """Kernels that failed for one cause, as all do without a compiler, share a warning whatever their shapes."""
    by_cause: dict[tuple[str, bool], dict[str, None]] = {}
    seen = set()
    for check in checks:
        subject = re.sub(r" \[.*?\]", "", check.subject)
        if not check.passed and subject not in seen:
            seen.add(subject)
            by_cause.setdefault((check.detail, check.remembered), {})[subject] = None
    return [_warning(list(subjects), *cause) for cause, subjects in by_cause.items()]


def _warning(subjects: list[str], detail: str, remembered: bool) -> str:
    cost, cure = next(advice for pattern, advice in _ADVICE.items() if re.search(pattern, subjects[0]))
    if len(subjects) > 3:
        cost = "Expect a few times the usual time for a step."
    if remembered:
        cure = f"This is remembered from an earlier start; {HOW_TO_FORGET}."
    elif re.search(r"(?i)compiler|\b(cl|icpx|g\+\+|gcc)\b|\.h\b", detail):
        cure = _COMPILER
    more = f" and {len(subjects) - 3} more" if len(subjects) > 3 else ""
    return f"Not using {'; '.join(subjects[:3])}{more}: {detail.rstrip('.')}. {cost} {cure}"
