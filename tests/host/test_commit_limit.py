"""Windows's commit limit, with the system's answers scripted."""

import json
import sys
from types import SimpleNamespace

import psutil
import pytest

from tandem.cli import plan
from tandem.cli.doctor.system import commit_warnings
from tandem.cli.main import main
from tandem.contracts.deployment import DeviceInfo
from tandem.errors import TandemError
from tandem.host import commit_limit
from tandem.host.commit_limit import CommitLimit, check_commit_limit, page_file_growth
from tandem.placement import prepare
from tandem.placement.replicas import prepare_replicas
from tandem.settings import EngineSettings
from tests.support.models.checkpoints import write_checkpoint

GIB = 2**30
ARCS = [DeviceInfo(f"xpu:{index}", "B70", 32 * GIB, mask={"ZE_AFFINITY_MASK": str(index)}) for index in range(2)]


@pytest.fixture
def windows(monkeypatch):
    def install(available, growth):
        state = CommitLimit(32 * GIB, 36 * GIB, int(available * GIB), growth * GIB)
        monkeypatch.setattr(commit_limit, "read_commit_limit", lambda: state)

    return install


@pytest.mark.parametrize(
    ("settings", "volume", "free", "growth"),
    [
        ([r"?:\pagefile.sys"], 256, 100, 28),  # an eighth of the volume
        ([r"C:\pagefile.sys 0 0"], 2048, 1000, 92),  # three times RAM
        ([r"?:\pagefile.sys"], 2048, 10, 10),
        ([r"c:\pagefile.sys 4096 8192", r"\??\D:\pagefile.sys 1024 65536"], 256, 100, 68),
        ([r"C:\pagefile.sys 4096 4096"], 256, 100, 0),
        ([""], 256, 100, 0),
    ],
)
def test_a_page_file_grows_as_far_as_its_setting_and_its_volume_allow(monkeypatch, settings, volume, free, growth):
    usage = SimpleNamespace(total=volume * GIB, free=free * GIB)
    monkeypatch.setattr(commit_limit.shutil, "disk_usage", lambda _: usage)
    assert page_file_growth(settings, ram=32 * GIB, present_size=4 * GIB) == growth * GIB


def test_a_need_is_silent_warned_of_or_refused(windows):
    windows(available=28, growth=28)
    assert check_commit_limit(28 * GIB) is None
    assert "If loading runs out of memory" in check_commit_limit(60 * GIB)
    # 4 GiB now, 50 more for the need, and 8 to spare.
    with pytest.raises(TandemError, match=r"about 78 GiB; 28 of 36 GiB are free.*page file's initial size to 63488 MB"):
        check_commit_limit(78 * GIB)


def test_plan_serve_and_doctor_name_the_page_file_when_the_limit_is_too_low(windows, tmp_path, monkeypatch, capsys):
    folder = str(write_checkpoint(tmp_path))
    for module in (plan, prepare):
        monkeypatch.setattr(module, "local_cards", lambda _: ARCS)
    settings = EngineSettings(folder, pipeline_parallel_size=2, host_cache_gb=16)
    command = ["plan", folder, "-pp", "2", "--host-cache-gb", "16", "--json"]

    windows(available=100, growth=0)
    assert main(command) == 0 and commit_warnings(settings, ARCS) == []
    (layout,), (deployment,) = json.loads(capsys.readouterr().out)["layouts"], prepare_replicas(settings)
    vram = sum(rank["total_bytes"] for rank in layout["ranks"])
    assert deployment.commit_bytes == layout["commit_bytes"] == layout["host_bytes"] + vram > 20 * GIB

    windows(available=8, growth=4)
    with pytest.raises(TandemError, match="page file"):
        prepare_replicas(settings)
    assert "about 78 GiB" in commit_warnings(settings, ARCS)[0]
    assert main(command) == 1
    report = json.loads(capsys.readouterr().out)
    assert not report["fits"] and "page file" in report["refusals"][0]
    assert main([*command[:-1], "--card-memory", "32,32"]) == 0  # The cards may be another machine's.
    assert "page file's initial size" in capsys.readouterr().out


def test_only_windows_has_a_commit_limit():
    state = commit_limit.read_commit_limit()
    if sys.platform != "win32":
        assert state is None
    else:
        assert state.ram == psutil.virtual_memory().total and 0 < state.available <= state.limit
