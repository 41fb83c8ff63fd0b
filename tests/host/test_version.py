import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import tandem
from tandem.host.cluster import Join, welcome
from tandem.settings import EngineSettings
from tandem.version import RELEASE, hash_source
from tests.support.planting import plant

PACKAGE = Path(tandem.__file__).parent


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(PACKAGE, tmp_path / "Prögram Files" / "tandem", ignore=shutil.ignore_patterns("__pycache__"))


def test_the_version_is_the_release_and_the_source_hash():
    assert tandem.__version__ == f"{RELEASE}+{hash_source(str(PACKAGE))}"
    assert re.fullmatch(r"\d+\.\d+\.\d+\+[0-9a-f]{12}", tandem.__version__)


def test_a_windows_checkout_with_stray_files_prints_the_same_version(copy):
    for file in copy.rglob("*.*"):
        file.write_bytes(file.read_bytes().replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"))
    for stray in ("errors.py.orig", ".errors.py.swp", "._errors.py", "Thumbs.db"):
        (copy / stray).write_bytes(b"\xff")
    environment = os.environ | {"PYTHONPATH": str(copy.parent)}
    printed = subprocess.check_output([sys.executable, "-m", "tandem", "--version"], env=environment, text=True)
    assert printed == f"tandem {tandem.__version__}\n"


def test_an_edit_a_rename_and_a_new_file_each_change_the_hash(copy):
    hashes = [hash_source(str(copy))]
    for name in ("kernels/triton/gemm.py", "api/static/chat.js"):
        (copy / name).write_bytes((copy / name).read_bytes() + b"\n")
        hashes.append(hash_source(str(copy)))
    (copy / "errors.py").rename(copy / "errors2.py")
    hashes.append(hash_source(str(copy)))
    (copy / "host" / "new.py").touch()
    hashes.append(hash_source(str(copy)))
    assert len(set(hashes)) == 5


START = """
import contextlib, json, os, sys
from tandem.engine.engine import AsyncEngine
from tandem.placement import link_probe
from tandem.placement.devices import cpu_card
from tests.support.simulated.engine import deployment

error = "rank 0 hung" if os.path.exists(sys.argv[1]) else None
link_probe.run_link_test = lambda cards, test: link_probe.LinkResult(error, 40.0, 9.0)
link = link_probe.probe_link([cpu_card()] * 2, link_probe.LinkTest("shm", 2, 64, "bfloat16"))
with contextlib.closing(AsyncEngine(deployment(stages=1))) as engine:
    engine.start()
    print(json.dumps([engine.status()["kernels"]["swiglu"], link.error]))
"""


def test_a_kernel_and_a_link_that_failed_stay_off_until_a_source_line_changes(copy, tmp_path):
    planted = plant(tmp_path, f"from tests.support.simulated.worker import main\nmain({str(tmp_path)!r})")
    path = os.pathsep.join([str(copy.parent), planted["PYTHONPATH"]])
    environment = os.environ | {"PYTHONPATH": path, "TANDEM_CACHE_DIR": str(tmp_path / "cache")}
    fault = tmp_path / "trial-crashes"

    def start():
        return json.loads(subprocess.check_output([sys.executable, "-c", START, fault], env=environment))

    fault.touch()
    assert start() == ["plain", "rank 0 hung"]
    fault.unlink()
    assert start() == ["plain", "rank 0 hung"]
    with (copy / "kernels" / "triton" / "elementwise.py").open("a", encoding="utf-8") as source:
        source.write("MENDED = True\n")
    assert start() == ["fancy", None]


def test_a_node_with_other_source_is_refused_with_both_versions():
    sent, settings = [], EngineSettings("model", nnodes=2)
    wire = SimpleNamespace(send=sent.append)
    assert welcome(wire, Join(1, 2, tandem.__version__, [], ""), settings)
    assert not welcome(wire, Join(1, 2, f"{RELEASE}+000000000000", [], ""), settings)
    assert tandem.__version__ in sent[0].error and "+000000000000" in sent[0].error
