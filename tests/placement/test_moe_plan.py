"""The plan of a mixture of experts, which holds many bytes and reads few of them in a step."""

import json

import pytest

from tandem.cli.launch import launch_parser, parse_launch
from tandem.cli.main import main
from tandem.cli.tune.config import write_config
from tandem.cli.tune.setups import DRAFTS, Setups, label
from tandem.contracts.deployment import DeviceInfo
from tandem.contracts.step import DecodeShape
from tandem.contracts.tensor_spec import GIB
from tandem.placement import link_probe
from tandem.placement.memory_plan import DoesNotFit, PlannedCard, plan_memory
from tandem.placement.prepare import prepare
from tandem.settings import EngineSettings
from tests.checkpoint.test_hub import publish  # noqa: F401
from tests.support.models.configs import HYBRID, MOE_35B, MOE_TEXT, describe

EXPERT_BYTES = 3 * 512 * 2048 * 2
B70S = [DeviceInfo(f"xpu:{index}", "B70", 32 * GIB) for index in range(2)]


def planned(folder, tp, chosen):
    document = MOE_35B | {"text_config": MOE_TEXT | {"num_experts_per_tok": chosen}}
    return plan_memory(*describe(folder, document), [PlannedCard(f"xpu:{rank}", 2**40) for rank in range(tp)], tp, 1)


@pytest.mark.parametrize("tp", [1, 2])
def test_a_step_reads_only_the_chosen_experts(tmp_path, tp):
    few, every = (planned(tmp_path, tp, chosen).ranks[0] for chosen in (8, 256))
    assert few.weight_bytes == every.weight_bytes and few.expert_bytes == 40 * 256 * EXPERT_BYTES // tp
    assert every.step_bytes - few.step_bytes == 40 * 248 * EXPERT_BYTES // tp
    assert every.draft_bytes - few.draft_bytes == 248 * EXPERT_BYTES // tp


@pytest.mark.parametrize(
    ("document", "flags", "advised"),
    [
        (MOE_35B, ["--quantization", "int4"], True),
        (MOE_35B, ["--quantization", "int4", "-dp", "2"], False),
        (MOE_35B, ["--quantization", "fp8"], False),
        (HYBRID, ["--quantization", "int4"], False),
    ],
    ids=["fits one card", "replicas already", "needs both cards", "dense"],
)
def test_a_model_that_fits_one_card_is_advised_to_run_a_replica_on_each(tmp_path, capsys, document, flags, advised):
    describe(tmp_path, document)
    assert main(["plan", str(tmp_path), "--card-memory", "32,32", *flags]) == 0
    assert ("a replica on each card instead: --data-parallel-size 2" in capsys.readouterr().out) == advised


def test_the_split_is_chosen_by_the_experts_that_the_drafts_touch(tmp_path, monkeypatch):
    """On this link a pipeline is the faster for one row, and tensor parallel for a row with three drafts."""
    link = link_probe.LinkResult(latency_us=36, gigabytes_per_second=9, memory_gigabytes_per_second=600)
    monkeypatch.setattr(link_probe, "probe_link", lambda cards, test: link)
    plain, drafting = (
        prepare(describe(tmp_path, MOE_35B, quantization="int4", load_format="dummy", **flags)[1], B70S)
        for flags in ({"num_speculative_tokens": 0}, {})
    )
    assert (plain.pp_size, drafting.tp_size) == (2, 2)
    assert drafting.reason.endswith("--data-parallel-size 2.")  # doctor and /status show the reason.


@pytest.mark.parametrize(("document", "depths"), [(MOE_35B, {"1", "2", "3"}), (HYBRID, {"2", "3", "5"})])
def test_tune_tries_shorter_drafts_on_a_mixture_of_experts(tmp_path, document, depths):
    describe(tmp_path, document)
    parser = launch_parser("tandem serve", "")
    setups = Setups(parser, parse_launch(parser, [str(tmp_path), "-q", "int4"], environment={}), B70S[:1])
    assert {setup[DRAFTS] for setup in setups._depths({})} == depths


def test_tune_tries_screening_where_the_plan_leaves_it_out_and_writes_a_config_that_turns_it_on(tmp_path):
    describe(tmp_path, HYBRID)
    parser, config = launch_parser("tandem serve", ""), tmp_path / "tuned.yaml"
    setups = Setups(parser, parse_launch(parser, [str(tmp_path), "-q", "int4"], environment={}), B70S[:1])
    assert setups._screening({"--max-model-len": "32768"}) == []
    [setup] = setups._screening({})
    write_config(config, setups.given | setup)
    assert parse_launch(parser, ["--config", str(config)], environment={}).engine.screen_head
    assert label(setup) == "--screen-head"


def test_a_single_draft_has_a_shape_of_its_own(tmp_path):
    """A step is timed with all its shape's rows, so in a shape of four rows one draft would cost as much as three."""
    assert DecodeShape(1, 2, max_query_len=2) in planned(tmp_path, 1, chosen=8).capacity.decode_shapes


def test_the_122b_is_refused_before_the_download(tmp_path, publish):  # noqa: F811
    sizes = {"hidden_size": 3072, "num_hidden_layers": 48, "num_attention_heads": 32, "linear_num_value_heads": 64}
    sizes |= {"moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024}
    four_bits = {"quant_method": "gptq", "bits": 4, "group_size": 128}
    repository = tmp_path / "repository"
    repository.mkdir()
    document = MOE_35B | {"text_config": MOE_TEXT | sizes, "quantization_config": four_bits}
    (repository / "config.json").write_text(json.dumps(document), encoding="utf-8")
    (repository / "model.safetensors").write_bytes(b"")
    downloaded = publish(repository)
    with pytest.raises(DoesNotFit, match="3 cards of 32 GiB"):
        prepare(EngineSettings("owner/model"), B70S)
    assert not downloaded("*.safetensors")
