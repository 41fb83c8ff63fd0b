"""Checks what the operating system must provide beside the card's driver: OpenCL, and Windows's commit limit."""

from collections.abc import Sequence

from tandem.contracts.deployment import CheckResult, DeviceInfo
from tandem.contracts.tensor_spec import GIB
from tandem.host.commit_limit import commit_bytes, commit_warning
from tandem.host.env import rank_environment
from tandem.host.isolated import IsolatedJob, run_jobs
from tandem.placement.memory_plan import FRONT_END_HOST_BYTES, RANK_HOST_BYTES
from tandem.settings import EngineSettings


def check_opencl(cards: Sequence[DeviceInfo]) -> list[CheckResult]:
    """Check that a rank on an Intel card finds a GPU through OpenCL."""
    if not cards or cards[0].kind != "xpu":
        return []
    (result,) = run_jobs([IsolatedJob("tandem.probes.opencl", None, rank_environment(cards[0], 0, 1))], timeout=10)
    if any(result.reports):
        return [CheckResult("OpenCL", True, "it lists an Intel GPU")]
    symptom = f"asking it {result.error}" if result.error else "it lists no Intel GPU"
    cure = "Without OpenCL, oneDNN's FP8 GEMM cannot serve. Install the OpenCL driver (on Linux, intel-opencl-icd)"
    return [CheckResult("OpenCL", False, f"{symptom}. {cure}")]


def commit_warnings(settings: EngineSettings, cards: Sequence[DeviceInfo]) -> list[str]:
    """Return a warning if Windows could not commit the memory of a model that fills these cards."""
    budgets = {card.device: int(card.memory_bytes * settings.gpu_memory_utilization) for card in cards}
    host = FRONT_END_HOST_BYTES + RANK_HOST_BYTES * len(cards) + int(settings.host_cache_gb * GIB)
    warning = commit_warning(commit_bytes(host, budgets.items()))
    return [warning] if warning else []
