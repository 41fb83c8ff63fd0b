import json
import re

import pytest

from tandem.cli.main import main
from tests.support.models.checkpoints import write_checkpoint
from tests.support.models.configs import HYBRID_FP8
from tests.support.shared import SHARED, needs_shared

GIB = 2**30


@pytest.fixture(scope="module")
def config_only(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("model"))
    (folder / "model.safetensors").unlink()
    return str(folder)


def plan(capsys, *flags):
    code = main(["plan", *map(str, flags), "--json"])
    return code, json.loads(capsys.readouterr().out)


def test_two_cards_get_both_layouts_and_a_speed_limit(config_only, capsys):
    code, report = plan(capsys, config_only, "--card-memory", "8,8GB", "--bandwidth", "100")
    tensor, pipeline, _ = report["layouts"]
    assert (code, tensor["tensor_parallel_size"], pipeline["pipeline_parallel_size"]) == (0, 2, 2)
    assert [layer for rank in pipeline["ranks"] for layer in rank["layers"]] == [0, 1, 2, 3]
    assert tensor["limit_tokens_per_second"] == pytest.approx(100e9 / tensor["step_bytes"])
    for rank in tensor["ranks"] + pipeline["ranks"]:
        parts = sum(rank[f"{part}_bytes"] for part in ("weight", "state", "kv", "working"))
        assert parts == rank["total_bytes"] <= rank["budget_bytes"] == int(0.9 * 8 * GIB)


def test_with_no_card_the_plan_points_to_card_memory(config_only, capsys, caplog, monkeypatch):
    monkeypatch.setattr("tandem.placement.devices.find_cards", list)
    for flags in (["--devices", "cpu"], ["--card-memory", "8"]):
        plan(capsys, config_only, *flags)
    assert "--card-memory" not in caplog.text
    plan(capsys, config_only)
    assert "--card-memory 32,32" in caplog.text


def test_serves_flags_shape_the_plan(config_only, capsys):
    flags = ["--card-memory", "16", "--devices", "cuda:0,cuda:0", "-pp", "2", "--layer-partition", "1,3"]
    assert main(["plan", config_only, *flags, "--max-model-len", "128", "--kv-cache-tokens", "4K"]) == 0
    text = capsys.readouterr().out
    for expected in ("Pipeline parallel over 2", "cuda:0  0-0", "1-3 +MTP", "4,096 tokens", "at most 128", "608 GB/s"):
        assert expected in text


def test_a_model_that_cannot_fit_is_an_error_with_the_numbers(config_only, capsys):
    assert main(["plan", config_only, "--card-memory", "0.01"]) == 1
    assert "may use 0.01 GiB" in capsys.readouterr().err
    code, report = plan(capsys, config_only, "--card-memory", "0.01")
    assert (code, report["fits"]) == (1, False)


@pytest.fixture
def full_size(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(HYBRID_FP8))
    return tmp_path


def test_replicas_are_shown_when_they_fit_and_planned_when_asked_for(full_size, capsys):
    report = plan(capsys, full_size, "--card-memory", "32,32")[1]
    assert [layout["data_parallel_size"] for layout in report["layouts"]] == [1, 1] and not report["refusals"]
    flags = (full_size, "--card-memory", "32,32", "-q", "int4")
    offered = plan(capsys, *flags)[1]["layouts"][2]
    assert [(rank["replica"], rank["device"], len(rank["layers"])) for rank in offered["ranks"]] == [
        (0, "xpu:0", 64),
        (1, "xpu:1", 64),
    ]
    assert plan(capsys, *flags, "-dp", 2)[1]["layouts"] == [offered]
    assert (
        plan(capsys, full_size, "--card-memory", "32", "-q", "int4")[1]["layouts"][0]["kv_cache_tokens"]
        == offered["kv_cache_tokens"]
    )
    code, report = plan(capsys, full_size, "--card-memory", "32,32", "-dp", 2)
    assert code == 1 and report["refusals"][0].startswith("Data parallel over 2 (-dp 2): The model does not fit")


def test_each_alternative_is_what_its_flags_give(full_size, capsys):
    flags = (full_size, "--card-memory", "32,32", "-tp", 2)
    [layout] = plan(capsys, *flags)[1]["layouts"]
    assert layout["full_contexts"] == layout["kv_cache_tokens"] / 262144
    assert [other["flags"] for other in layout["alternatives"]] == ["--kv-cache-dtype fp8", "--max-num-seqs 4"]
    for other in layout["alternatives"]:
        [changed] = plan(capsys, *flags, *other.pop("flags").split())[1]["layouts"]
        assert other.items() <= changed.items()
    assert main(["plan", *map(str, flags)]) == 0
    text = capsys.readouterr().out
    assert re.search(r"1\.1 full contexts.*\n +with --kv-cache-dtype fp8: .* 2\.\d full", text)
    assert re.search(r"Graphs: up to 0\.\d\d GiB.*\n +if the link cuts graphs.*: 1\.46 GiB, and a KV cache of", text)


@pytest.mark.parametrize(
    ("memory", "taken", "reason"),
    [("8,8", "tensor", "cannot measure the links"), ("8,16", "pipeline", "the cards differ in size")],
)
def test_it_names_the_layout_that_serve_should_take(config_only, capsys, memory, taken, reason):
    assert plan(capsys, config_only, "--card-memory", memory)[1]["serve"][f"{taken}_parallel_size"] == 2
    assert main(["plan", config_only, "--card-memory", memory]) == 0
    assert re.search(f"serve should take {taken} parallel over 2, because .*{reason}", capsys.readouterr().out)


@needs_shared
def test_the_27b_fits_two_cards_of_32_but_not_one_of_24(capsys):
    folder = SHARED / "qwen3.8-27b" / "fp8"
    code, report = plan(capsys, folder, "--card-memory", "32,32")
    assert code == 0
    for layout in report["layouts"]:
        assert all(13 * GIB < rank["weight_bytes"] < 17 * GIB for rank in layout["ranks"])
    code, report = plan(capsys, folder, "--card-memory", "24")
    assert code == 1
    assert "2 cards of 24 GiB" in report["refusals"][0]
