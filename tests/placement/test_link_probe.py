"""What the start-up records keep of a link probe that failed."""

import os

import pytest

from tandem.contracts.deployment import DeviceInfo
from tandem.host.isolated import JobResult
from tandem.placement import link_probe
from tandem.placement.link_probe import LinkTest, probe_link

ARCS = [DeviceInfo(f"xpu:{index}", "B70", 2**35, mask={"ZE_AFFINITY_MASK": str(index)}) for index in range(2)]
POLLING = LinkTest("shm-polling", 2, 64, "bfloat16")
PASSED = JobResult([{"latency_us": 9.0, "gigabytes_per_second": 9.0}], None)


@pytest.fixture
def outcomes(tmp_path, monkeypatch):
    """What the next probes' processes will report. The machine has an empty PATH."""
    scripted = []
    monkeypatch.setenv("TANDEM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(link_probe, "run_jobs", lambda jobs, *_, **__: [scripted.pop(0)] * len(jobs))
    return scripted


def install_compiler(folder):
    (folder / ("cl.exe" if os.name == "nt" else "g++")).touch(0o755)


def test_a_link_that_lacked_a_compiler_starts_no_process_and_is_tried_once_there_is_one(outcomes, tmp_path):
    for _ in range(2):
        result = probe_link(ARCS, POLLING)
        assert "C++ compiler" in result.error and not result.remembered
    install_compiler(tmp_path)
    outcomes.append(PASSED)
    assert probe_link(ARCS, POLLING).latency_us == 9.0


def reported(error):
    return JobResult([{"trouble": error}], "crashed with exit code 1")


def crashed(error):
    return JobResult(["connecting"], f"crashed with exit code 1 ({error})")


@pytest.mark.parametrize(
    ("failure", "remembered"),
    [
        (reported("shm-polling is not available (RuntimeError: compilation terminated.)"), False),
        (reported("registered shared memory is not available (OSError: cannot open shared object file)"), False),
        (crashed("ImportError: libccl.so.1: undefined symbol"), False),
        (crashed("RuntimeError: Distributed package doesn't have XCCL built in"), False),
        (reported("an eager all-reduce of 4 rows gave 3 wrong values"), True),
        (crashed("Fatal Python error: Segmentation fault"), True),
        (JobResult(["exchanging 4 rows"], "hung for 90 s"), True),
    ],
)
def test_missing_software_is_not_remembered_but_a_fault_is(outcomes, tmp_path, failure, remembered):
    install_compiler(tmp_path)
    outcomes += [failure, PASSED]
    first, second = probe_link(ARCS, POLLING), probe_link(ARCS, POLLING)
    assert first.error
    assert (second.error, second.remembered) == ((first.error, True) if remembered else (None, False))
