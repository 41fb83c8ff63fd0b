"""The parts of `tandem doctor` that need no worker, on two imagined B70s."""

import json
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from tandem.checkpoint.open import open_config
from tandem.cli.doctor import attention, command, dummy_model, machine
from tandem.cli.doctor.attention import AttentionResult, attention_warnings
from tandem.cli.doctor.prediction import Step, predict, scale_step
from tandem.cli.doctor.request import Outcome
from tandem.cli.main import UsageError
from tandem.contracts.attention_timing import AttentionTime
from tandem.contracts.deployment import DeviceInfo
from tandem.contracts.tensor_spec import GIB
from tandem.errors import TandemError
from tandem.placement.link_probe import LinkResult
from tandem.settings import EngineSettings
from tests.support.shared import SHARED

SAMPLES = Path(__file__).parent / "samples"


def arcs(count=2, gib=32, driver="1.15.38646+4"):
    return [
        DeviceInfo(f"xpu:{n}", "Arc Pro B70", gib * GIB, driver, {"ZE_AFFINITY_MASK": str(n)}) for n in range(count)
    ]


@pytest.fixture
def workers(monkeypatch):
    """Every start answers in 16 ms a token, but for the formats that a test puts in the returned dict."""
    errors = {}

    def serve_once(replicas, tokens, save_fault, prefill_tokens):
        error = errors.get(replicas[0].settings.quantization)
        return Outcome(error) if error else Outcome(answer={"ms_per_token": 16.0}, prefill_seconds=1.0)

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


def attention_at(gigabytes_per_second):
    """Attention of the whole model's four KV heads that reads its cache at this rate."""
    sizes = [(context, rows, context * 4096) for context in (50 * 1024, 128 * 1024) for rows in (4, 8)]
    return AttentionResult("triton", [AttentionTime(*size, size[2] / gigabytes_per_second / 1e9) for size in sizes])


def test_prefill_and_steps_with_drafts_at_long_contexts_are_predicted(tmp_path, workers):
    (run,) = run_formats(tmp_path, arcs(), quantization="fp8")
    link = LinkResult(latency_us=30, gigabytes_per_second=10)
    tensor, pipeline, _ = predict(run, 580, link, attention_at(400))
    assert (tensor["prefill_tokens_per_second"], pipeline["prefill_tokens_per_second"]) == (None, 2050)
    for row, kv_heads in ((tensor, 2), (pipeline, 4)):
        near, far = row["with_drafts"]
        ms_per_position = (16 + 3) * kv_heads * 1024 / 400e6
        assert far["step_ms"] - near["step_ms"] == pytest.approx(78 * 1024 * ms_per_position, abs=0.02)
        drafting_ms = near["step_ms"] - row["step_ms"] - 50 * 1024 * ms_per_position
        assert 3 / 64 < drafting_ms / row["step_ms"] < 3 * 3 / 64  # A pass is one layer and a small head.
    crashed = replace(attention_at(400), error="crashed")
    assert [row["with_drafts"] for row in predict(run, 580, link, crashed)] == [[], [], []]


def test_attention_far_below_the_bandwidth_gets_a_warning():
    fast, slow = attention_at(464).describe(580), attention_at(72.5).describe(580)
    assert fast["times"][-1]["share_of_bandwidth"] == 0.8 and attention_warnings(fast) == []
    assert "8 rows reaches only 12%" in attention_warnings(slow)[0]
    assert "hung for 9 s" in attention_warnings(AttentionResult("triton", error="hung for 9 s").describe(580))[0]


@pytest.mark.parametrize(
    ("disabled", "expected"), [({}, "triton"), ({"decode_attention: triton": "hung"}, "vllm-xpu-kernels")]
)
def test_intels_attention_is_not_reported_where_drafts_would_use_a_faster_one(
    disabled, expected, tmp_path, workers, monkeypatch
):
    rates = {"vllm-xpu-kernels": 70, "triton": 400}
    monkeypatch.setattr(
        attention, "_time_backend", lambda _, name, in_graphs: replace(attention_at(rates[name]), backend=name)
    )
    (run,) = run_formats(tmp_path, arcs(), quantization="fp8")
    status = {"ranks": [{"kernels": {"decode_attention": "vllm-xpu-kernels"}, "graphs": 2}], "banned": disabled}
    assert attention.time_attention(run.deployment, status).backend == expected


@pytest.mark.parametrize("model", [[], ["some/model"]])
def test_with_no_card_the_verdict_is_a_failure(model, monkeypatch, capsys):
    monkeypatch.setattr("tandem.placement.devices.find_cards", list)
    monkeypatch.setattr(command.signal, "signal", lambda *arguments: None)
    assert command.main(model) == 1
    verdict, *rest = capsys.readouterr().out.splitlines()
    assert verdict.startswith("FAIL") and "sees no card" in verdict and "--devices cpu" in verdict
    assert "Hardware" in rest


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("release", "words"), [("0.1.0", "pass  host link"), ("0.2.0", "int8    -pp 2        about")])
def test_the_reports_of_earlier_releases_open(release, words, encoding, tmp_path, capsys):
    saved = tmp_path / "doctor.json"
    text = (SAMPLES / f"doctor-{release}.json").read_text(encoding="utf-8")
    saved.write_text(text, encoding=encoding, newline="\r\n")
    assert command.main(["--read", str(saved)]) == 0
    shown = capsys.readouterr().out
    assert shown.startswith("PASS") and words in shown and "rank 1 on cpu" in shown
    report = json.loads(text)
    report["links"][0]["trouble"] = "gave wrong values"
    saved.write_text(json.dumps(report), encoding=encoding)
    command.main(["--read", str(saved)])
    assert "link: gave wrong values" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "words"), [('{"version": 2}', "Upgrade"), ('{"version": 1}', "damaged"), ("[", "damaged")]
)
def test_a_newer_or_damaged_report_is_refused(text, words, tmp_path):
    (tmp_path / "doctor.json").write_text(text)
    with pytest.raises(TandemError, match=words):
        command.main(["--read", str(tmp_path / "doctor.json")])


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
