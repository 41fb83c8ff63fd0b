import json
import os
import re
import subprocess

import pytest

from tandem.cli.doctor.text import as_text
from tandem.host.probe_cache import ProbeCache
from tests.support.models.checkpoints import write_checkpoint
from tests.support.planting import plant
from tests.support.server import TANDEM


def doctor(*flags, **environment):
    command = [*TANDEM, "doctor", *map(str, flags)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def examined(home):
    folder = write_checkpoint(home / "model")
    private = {"HOME": str(home), "USERPROFILE": str(home), "CCL_KVS_IP_PORT": "192.168.7.9_5000"}
    flags = ("--api-key", "open-sesame", "--host", "192.168.7.9", "--max-model-len", "128", "--json")
    return doctor(folder, "--devices", "cpu,cpu", *flags, **private)


def test_a_model_that_can_be_served_gets_a_whole_report(examined):
    assert examined.returncode == 0, examined.stderr
    report = json.loads(examined.stdout)
    assert (report["version"], report["can_serve"], report["error"]) == (1, True, None)
    assert report["answer"]["output_tokens"] == 32
    assert report["cards"][0]["gigabytes_per_second"]["memory"] > 0
    assert [(link["link"], link["latency_us"] > 0) for link in report["links"]] == [("host", True)]
    text = as_text(report)
    assert "rank 1 on cpu" in text and "pass  shm link" in text and text.startswith("PASS: The model can be served")
    assert [(time["rows"], time["share_of_bandwidth"] > 0) for time in report["attention"]["times"]] == [
        (4, True),
        (8, True),
    ] * 2


def test_the_report_holds_no_secret_address_or_home_path(examined, home):
    assert json.loads(examined.stdout)["launch_arguments"][1] == os.path.join("~", "model")
    for private in ("open-sesame", "192.168.7.9", home.name):
        assert private not in examined.stdout


def test_a_model_that_cannot_be_served_still_gets_a_report_and_forget_clears_records(tmp_path):
    ProbeCache([]).put("link", "wedged")
    result = doctor(tmp_path, "--devices", "cpu", "--forget")
    assert result.returncode == 1
    assert "reads its memory at" in result.stdout
    assert result.stdout.startswith("FAIL: The model cannot be served") and "has no config.json" in result.stdout
    assert ProbeCache([]).get("link") is None


def test_a_worker_that_cannot_start_is_reported_with_its_last_words(examined, home, tmp_path):
    failing = """
from tandem.errors import TandemError
from tandem.worker import startup
def start_rank(*arguments):
    raise TandemError("the card is full")
startup.start_rank = start_rank
"""
    result = doctor(home / "model", "--devices", "cpu", **plant(tmp_path, failing))
    assert result.returncode == 1
    assert "One rank on cpu" in result.stdout and "cannot be served. the card is full" in result.stdout


def test_with_no_model_the_machine_is_checked_and_each_layout_predicted():
    result = doctor("--devices", "cpu,cpu", "-tp", "2", "-q", "int8", "--json", ONEAPI_ROOT="/opt/intel/oneapi")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert (report["version"], report["can_serve"], report["shape"]) == (1, True, "Qwen3.8-27B")
    ((run,), (link,)) = report["formats"], report["links"]
    assert "decode int8 gemm" in run["kernels"] and link["latency_us"] > 0 and "ONEAPI_ROOT" in report["warnings"][0]
    layouts = [
        (row["tensor_parallel_size"], row["pipeline_parallel_size"], row["timed"]) for row in report["predictions"]
    ]
    assert layouts == [(2, 1, True), (1, 2, False), (1, 1, False)]
    assert all(row["step_ms"] > run["step_ms"] > 0 for row in report["predictions"])
    text = as_text(report)
    assert "Predicted for Qwen3.8-27B, not measured" in text and "narrowed for the CPU" in text
    assert re.search(r"int8 +-pp 2 +about [\d.]+ tok/s", text)
    assert re.search(r"int8 +-tp 2 +about .*; prefill about [\d.,]+ tok/s", text)
    assert re.search(r"int8 +-pp 2 +3 drafts: [\d.]+ ms at 50K.*, [\d.]+ ms at 128K", text)
    assert re.search(r"torch, 8 rows at 2K: .* \d+% of the bandwidth", text)
