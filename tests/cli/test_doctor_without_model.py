"""The parts of `tandem doctor` that need no worker, on two imagined B70s."""

import json
import os
import shutil
import sys
from dataclasses import replace

import pytest

from tandem.checkpoint.open import open_config
from tandem.cli.doctor import command, dummy_model, machine
from tandem.cli.doctor.prediction import Step, predict, scale_step
from tandem.cli.doctor.request import Outcome
from tandem.cli.main import UsageError
from tandem.contracts.deployment import DeviceInfo
from tandem.contracts.tensor_spec import GIB
from tandem.placement.link_probe import LinkResult
from tandem.settings import EngineSettings
from tests.support.shared import SHARED


def arcs(count=2, gib=32, driver="1.15.38646+4"):
    return [
        DeviceInfo(f"xpu:{n}", "Arc Pro B70", gib * GIB, driver, {"ZE_AFFINITY_MASK": str(n)}) for n in range(count)
    ]


@pytest.fixture
def workers(monkeypatch):
    """Every start answers in 16 ms a token, but for the formats that a test puts in the returned dict."""
    errors = {}

    def serve_once(replicas, tokens):
        error = errors.get(replicas[0].settings.quantization)
        return Outcome(error) if error else Outcome(answer={"ms_per_token": 16.0})

    monkeypatch.setattr(dummy_model, "serve_once", serve_once)
    return errors


def run_formats(folder, cards, **flags):
    return dummy_model.run_formats(EngineSettings("", pipeline_parallel_size=len(cards), **flags), cards, folder)


def test_only_the_layers_are_scaled_up():
    timed, wanted = Step(6 * 10**9, 10**9, 0.5), Step(12 * 10**9, 5 * 10**8, 3.0)
    assert scale_step(timed, 0.5 + 2 + 18, wanted, 500) == pytest.approx(3 + 1 + 36)
    assert scale_step(timed, 1.0, wanted, 500) == pytest.approx(3 + 1 + 24)  # never beyond the bandwidth


def test_two_b70s_get_every_format_and_layout(tmp_path, workers):
    runs = run_formats(tmp_path, arcs())
    assert [(run.format, len(run.deployment.config.layers)) for run in runs] == [
        *(("fp8", 16), ("int8", 16), ("int4", 16), ("16-bit", 16))
    ]
    assert {(run.deployment.config.hidden_size, run.deployment.dtype) for run in runs} == {(5120, "float16")}
    tensor, pipeline, alone = predict(runs[0], 580, LinkResult(latency_us=30, gigabytes_per_second=10))
    head = 248320 * 5120 * 2 / 580e6
    layers = 4 * (16 - 0.5 - head)
    assert (pipeline["step_ms"], pipeline["timed"]) == (pytest.approx(layers + head + 0.5, abs=0.05), True)
    assert tensor["step_ms"] == pytest.approx((layers + head) / 2 + 130 * 0.03, abs=0.1)
    assert tensor["tokens_per_second"] == pytest.approx(1000 / tensor["step_ms"], abs=0.1)
    assert tensor["max_model_len"] == 262144 and alone["max_model_len"] is None
    assert predict(runs[0], 580, LinkResult("hung"))[0]["trouble"] == "no link passed its probe"


def test_a_small_card_runs_fewer_layers(tmp_path, workers):
    runs = run_formats(tmp_path, arcs(1, gib=10))
    assert [len(run.deployment.config.layers) for run in runs] == [8, 8, 8, 4]
    (run,) = run_formats(tmp_path, arcs(1, gib=4), quantization="int4")
    assert (run.deployment, predict(run, 400, None)) == (None, [])


def test_a_format_that_fails_is_named_and_the_others_are_still_predicted(workers, monkeypatch, capsys):
    workers["fp8"] = workers["int8"] = "the card is lost"
    measured = {"device": "xpu:0", "gigabytes_per_second": {"memory": 580}}
    monkeypatch.setattr(command, "local_cards", lambda settings: arcs(1, driver="1.14.37020+3"))
    monkeypatch.setattr(command, "_measure_card", lambda card: measured)
    monkeypatch.setattr(command.signal, "signal", lambda *arguments: None)
    assert command.main(["--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert report["error"] == "With fp8, int8 weights: the card is lost"
    assert [row["format"] for row in report["predictions"]] == ["int4", "16-bit"]
    assert "older than 26.22" in report["warnings"][0] and report["compiler"][0]["subject"] == "C++ compiler"


def test_several_machines_need_a_model():
    with pytest.raises(UsageError, match="one machine"):
        command.main(["--nnodes", "2"])


@pytest.mark.skipif(not (SHARED / "qwen3.8-27b/bf16").is_dir(), reason="the published config is not here")
def test_the_shape_is_the_published_one(tmp_path, workers):
    (run,) = run_formats(tmp_path, arcs(), quantization="fp8")
    ours = open_config(run.whole_model).config
    published = open_config(EngineSettings(str(SHARED / "qwen3.8-27b/bf16"))).config
    assert ours == replace(published, eos_token_ids=())


@pytest.mark.parametrize(
    ("driver", "count", "expected"),
    [
        ("1.14.37020+3", 1, ["older than 26.22"]),
        ("1.15.37833+4", 1, ["older than 26.22"]),
        ("1.15.37833+4", 2, ["older than 26.22", "26.14"]),
        ("1.15.38646", 2, []),
        ("unknown", 2, []),
    ],
)
def test_known_bad_drivers(driver, count, expected):
    warnings = machine.driver_warnings(arcs(count, driver=driver))
    assert all(words in warning for words, warning in zip(expected, warnings, strict=True))


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"PATH": "/usr/bin:/home/someone/oneapi-notes/bin", "ONEAPI_DEVICE_SELECTOR": "level_zero:0"}, []),
        ({"LD_LIBRARY_PATH": "/opt/intel/oneapi/ccl/2022.0/lib", "SETVARS_COMPLETED": "1"}, ["COMPLETED, LD_LIB"]),
        ({"PATH": r"C:\Program Files (x86)\Intel\oneAPI\compiler\bin"}, ["(PATH)"]),
        ({"SYCL_CACHE_PERSISTENT": "1"}, ["Unset it"]),
    ],
)
def test_an_inherited_oneapi_environment(environment, expected):
    warnings = machine.environment_warnings(environment)
    assert all(words in warning for words, warning in zip(expected, warnings, strict=True))


def test_a_missing_compiler_is_named_with_its_cure(tmp_path):
    check, *_ = machine.check_compiler("xpu", {"PATH": str(tmp_path)})
    assert (check.subject, check.passed) == ("C++ compiler", False) and "Install" in check.detail
    assert machine.check_compiler("cpu", {}) == []


@pytest.mark.skipif(sys.platform == "win32" or not shutil.which("g++"), reason="needs g++")
@pytest.mark.parametrize(("header", "passes"), [("", True), ("#include <no_such_header.h>", False)])
def test_the_compiler_itself_is_asked_for_the_headers(tmp_path, header, passes):
    (tmp_path / "include/level_zero").mkdir(parents=True)
    (tmp_path / "include/level_zero/ze_api.h").write_text(header)
    checks = machine.check_compiler("xpu", {"PATH": os.environ["PATH"], "ZE_PATH": str(tmp_path)})
    assert {check.subject: check.passed for check in checks}["level_zero/ze_api.h"] is passes
