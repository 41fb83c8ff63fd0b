import os
import sys

import pytest

from tandem.contracts.deployment import DeviceInfo
from tandem.host import env
from tandem.host.env import rank_environment, without_oneapi
from tandem.placement.devices import cpu_card

ARC = DeviceInfo("xpu:1", "Arc Pro B70", 2**35, mask={"ZE_AFFINITY_MASK": "1"})


def test_oneccl_settings_are_made_unless_the_user_made_them(monkeypatch):
    monkeypatch.setenv("CCL_ATL_TRANSPORT", "mpi")
    monkeypatch.setenv("ZE_AFFINITY_MASK", "0,1")
    made = rank_environment(ARC, 1, 2)
    assert made["CCL_ATL_TRANSPORT"] == "mpi"
    assert made["CCL_SYCL_ALLREDUCE_SIMPLE_THRESHOLD"] == "4294967296"
    assert (made["ZE_AFFINITY_MASK"], made["LOCAL_RANK"], made["LOCAL_WORLD_SIZE"]) == ("1", "1", "2")
    assert "CCL_SYCL_ALLREDUCE_SIMPLE_THRESHOLD" not in rank_environment(cpu_card(), 0, 1)


@pytest.mark.parametrize(
    ("asked", "ranks", "threads"), [("", 1, "12"), ("", 4, "3"), ("", 16, "1"), ("5", 4, "5"), ("lots", 2, "6")]
)
def test_cpu_ranks_share_the_cores_unless_told_otherwise(monkeypatch, asked, ranks, threads):
    monkeypatch.setattr(env, "_usable_cores", lambda: 12)
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    assert rank_environment(cpu_card(), 0, ranks)["OMP_NUM_THREADS"] == threads


@pytest.mark.parametrize(
    ("system", "one_machine", "interface"), [("linux", True, "lo"), ("linux", False, None), ("win32", True, None)]
)
def test_links_stay_on_loopback_on_one_machine(monkeypatch, system, one_machine, interface):
    card = cpu_card()
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setattr(sys, "platform", system)
    assert rank_environment(card, 0, 2, one_machine=one_machine).get("GLOO_SOCKET_IFNAME") == interface


def test_triton_keeps_its_cache_beside_the_records_where_that_can_be_written(monkeypatch, tmp_path):
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    monkeypatch.setenv("TANDEM_CACHE_DIR", str(tmp_path))
    assert rank_environment(ARC, 0, 1)["TRITON_CACHE_DIR"] == str(tmp_path / "triton")
    (tmp_path / "file").touch()
    monkeypatch.setenv("TANDEM_CACHE_DIR", str(tmp_path / "file"))
    assert "TRITON_CACHE_DIR" not in rank_environment(ARC, 0, 1)


def test_an_inherited_oneapi_toolkit_is_kept_from_intel_ranks(tmp_path):
    folders = {name: tmp_path / name for name in ("oneapi", "system", "other")}
    for name, programs in {"oneapi": ["icpx"], "system": ["icpx", "c++"], "other": []}.items():
        folders[name].mkdir()
        for program in programs:
            (folders[name] / (program + ".exe" * (os.name == "nt"))).touch(0o755)
    given = {"PATH": os.pathsep.join(map(str, folders.values())), "ONEAPI_ROOT": "x", "SYCL_CACHE_PERSISTENT": "1"}
    assert without_oneapi(given) == {"PATH": f"{folders['system']}{os.pathsep}{folders['other']}"}


@pytest.mark.parametrize(("installed", "kept"), [({"intel-sycl-rt": "2026.0"}, 1), ({}, 2)])
def test_a_toolkits_libraries_are_dropped_only_if_pytorch_has_its_own(monkeypatch, installed, kept):
    monkeypatch.setattr(env, "software_versions", lambda: installed)
    folders = ["/usr/local/lib", "/opt/intel/oneapi/compiler/2025.3/lib"]
    made = without_oneapi({"LD_LIBRARY_PATH": os.pathsep.join(folders)})
    assert made["LD_LIBRARY_PATH"].split(os.pathsep) == folders[:kept]
