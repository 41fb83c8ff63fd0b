import json
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from tandem.contracts.components import GEMM, GRAPHS, KernelCandidate, KernelKey
from tandem.contracts.deployment import DeviceInfo
from tandem.host import probe_cache
from tandem.host.probe_cache import ProbeCache, clear_probe_cache

ARC = DeviceInfo("xpu:0", "Arc Pro B70", 32 * 2**30, "1.14.37020")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TANDEM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_later_start_reads_what_an_earlier_one_stored(cache):
    ProbeCache([ARC]).put("gemm/int4: 5120×5120", {"choice": "onednn", "times": [1.5, 2]})
    ProbeCache([ARC]).disable(GRAPHS, "hung")
    later = ProbeCache([replace(ARC, free_bytes=123)])
    assert later.get("gemm/int4: 5120×5120") == {"choice": "onednn", "times": [1.5, 2]}
    assert later.get("graphs") is None
    assert later.disabled() == {GRAPHS: "hung"}
    assert later.path.is_relative_to(cache)


@pytest.mark.parametrize("change", [{"name": "Arc B580"}, {"driver": "1.15"}, {"device": "xpu:1"}])
def test_another_card_or_driver_starts_afresh(change):
    ProbeCache([ARC]).disable(GRAPHS, "hung")
    assert ProbeCache([replace(ARC, **change)]).disabled() == {}


def test_another_version_of_tandem_starts_afresh(monkeypatch):
    ProbeCache([ARC]).put("link", "wedged")
    monkeypatch.setattr(probe_cache, "__version__", "99.0")
    assert ProbeCache([ARC]).get("link") is None


def test_records_of_an_older_format_are_dropped_without_a_warning(monkeypatch, caplog):
    with monkeypatch.context() as older:
        older.setattr(probe_cache, "VERSION", 1)
        ProbeCache([ARC]).put("link", "wedged")
        ProbeCache([ARC]).disable(GRAPHS, "hung")
    assert (ProbeCache([ARC]).get("link"), ProbeCache([ARC]).disabled(), caplog.text) == (None, {}, "")


def test_a_disabled_kernel_is_found_again_after_its_text_is_reworded(monkeypatch):
    kernel = KernelCandidate(KernelKey(GEMM, "decode", "int4"), "triton")
    ProbeCache([ARC]).disable(kernel, "crashed")
    monkeypatch.setattr(KernelKey, "__str__", lambda _: "other words")
    assert ProbeCache([ARC]).disabled() == {kernel: "crashed"}


def test_forgetting_removes_records_and_enables_everything():
    ProbeCache([ARC]).put("link", "wedged")
    ProbeCache([ARC]).disable(GRAPHS, "hung")
    clear_probe_cache()
    assert (ProbeCache([ARC]).get("link"), ProbeCache([ARC]).disabled()) == (None, {})


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b"7", b"\xff\xfe", b'{"version": 2}'])
def test_a_corrupt_record_counts_as_missing_and_is_replaced(content):
    store = ProbeCache([ARC])
    store.put("link", 1)
    store.disable(GRAPHS, "hung")
    for file in store.path.iterdir():
        file.write_bytes(content)
    assert (store.get("link"), store.disabled()) == (None, {})
    store.put("link", 2)
    assert ProbeCache([ARC]).get("link") == 2


def test_a_newer_format_is_refused_by_name(caplog):
    store = ProbeCache([ARC])
    store.put("link", 1)
    (file,) = store.path.iterdir()
    file.write_text(json.dumps({"version": 99, "name": "link", "value": 1}))
    assert store.get("link") is None
    assert "version 99" in caplog.text


def test_an_unwritable_folder_keeps_records_for_this_run(cache, caplog):
    cache.write_text("a file where the folder should be")
    store = ProbeCache([ARC])
    store.put("link", [1])
    store.disable(GRAPHS, "hung")
    assert (store.get("link"), store.disabled()) == ([1], {GRAPHS: "hung"})
    assert caplog.text.count("TANDEM_CACHE_DIR") == 1


def test_processes_writing_at_once_lose_nothing_and_never_show_half_a_record():
    program = """
import sys
from tandem.contracts.components import Feature
from tandem.host.probe_cache import ProbeCache
store = ProbeCache([])
for turn in range(20):
    store.disable(Feature(f"{sys.argv[1]}{turn}"), "crashed")
    store.put("shared", [sys.argv[1]] * 5000)
    assert len(store.get("shared")) == 5000
assert "torch" not in sys.modules
"""
    writers = [subprocess.Popen([sys.executable, "-c", program, name]) for name in "abc"]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert len(ProbeCache([]).disabled()) == 60


def test_a_record_that_is_being_replaced_is_waited_for(monkeypatch, caplog):
    store = ProbeCache([ARC])
    store.put("link", 1)
    refusals, read = [PermissionError(13, "Permission denied")] * 3, Path.read_bytes

    def as_on_windows(path):
        if refusals:
            raise refusals.pop()
        return read(path)

    monkeypatch.setattr(Path, "read_bytes", as_on_windows)
    assert (store.get("link"), refusals, caplog.text) == (1, [], "")
