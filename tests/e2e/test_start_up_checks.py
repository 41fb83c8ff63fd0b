"""A real server on a faulty stand-in for a card: each fault is caught before it serves, and the answers stay right."""

import contextlib
import shutil

import pytest

from tandem.placement.devices import cpu_card
from tandem.placement.link_probe import LinkTest, run_link_test
from tests.support import stand_in_card
from tests.support.models.checkpoints import oracle, write_checkpoint
from tests.support.served import Client, ids
from tests.support.server import serve

SMALL = ("--max-model-len", "256", "--max-num-seqs", "2", "--num-speculative-tokens", "2")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture
def started(folder, tmp_path):
    @contextlib.contextmanager
    def start(*flags, **faults):
        """Yields the status, the failed proofs and the log of a server that has answered rightly."""
        with serve(folder, *SMALL, *flags, env=stand_in_card.environment(tmp_path, **faults)) as server:
            client = Client(server, oracle(folder))
            with client.http:
                client.ask(ids(90), 8)
                status = client.status()
            failed = {proof["subject"]: proof for proof in status["proofs"] if not proof["passed"]}
            yield status, failed, server.log()

    return start


def test_a_sound_link_and_sound_graphs_are_used(started):
    with started("--devices", "cpu,cpu", "-tp", "2", link="sound", graphs="sound") as (status, failed, _):
        assert (status["tensor_parallel_size"], status["link"], status["link_in_graphs"]) == (2, "device", True)
        assert status["graphs"] > 0 and not failed


@pytest.mark.parametrize(
    ("fault", "flags", "layout", "symptom"),
    [
        ("corrupts", ("-tp", "2"), (2, 1), "all-reduce of 67 rows gave 2 wrong values"),
        ("hangs", (), (1, 2), "hung for 2 s"),
        ("crashes", (), (1, 2), "crashed with exit code"),
    ],
)
def test_a_bad_link_is_given_up_for_the_host_link(started, fault, flags, layout, symptom):
    with started("--devices", "cpu,cpu", *flags, link=fault) as (status, failed, log):
        assert (status["tensor_parallel_size"], status["pipeline_parallel_size"], status["link"]) == (*layout, "host")
        assert symptom in failed["device link"]["detail"]
        assert log.count(symptom) == 1


def test_a_link_that_a_replay_spoils_fails_the_trial_in_graphs(tmp_path, monkeypatch):
    for name, value in stand_in_card.environment(tmp_path, link="spoilt by replay").items():
        monkeypatch.setenv(name, value)
    link_result = run_link_test([cpu_card()] * 2, LinkTest("device", 2, 64, "bfloat16", graphs=True))
    assert link_result.error == "an eager all-reduce of 1 rows gave 32 wrong values"


def test_bad_kernels_and_a_stale_graph_are_left_out_and_a_crash_is_not_repeated(started):
    with started(kernels=True, graphs="stale") as (status, failed, log):
        assert "off by 1.0e-02" in failed["swiglu: triton"]["detail"]
        assert "no C++ compiler" in failed["gated_norm: triton"]["detail"]
        assert "139" in failed["sample: triton"]["detail"]
        assert "differs from eager" in failed["graphs"]["detail"]
        assert any(subject.endswith(": vendor") for subject in failed)
        assert "fused_add_rms_norm: triton" in {proof["subject"] for proof in status["proofs"]} - failed.keys()
        assert {choice for name, choice in status["kernels"].items() if name != "fused_add_rms_norm"} == {"torch"}
        assert status["graphs"] == 0
        assert log.count("Not using swiglu") == log.count("Not using graphs") == log.count("Starting again") == 1
    with started(kernels=True) as (_, failed, log):
        assert failed["sample: triton"]["remembered"] and "Starting again" not in log


def test_ranks_that_prefer_different_gemms_answer_rightly_apart_and_then_choose_together(started, tmp_path):
    def choices(status):
        return [rank["kernels"]["decode dense gemm"] for rank in status["ranks"]]

    with started("--devices", "cpu,cpu", "-tp", "2", gemms="apart") as (status, failed, _):
        assert choices(status) == ["whole", "split"] and not failed
    shutil.rmtree(tmp_path / "cache")
    # "whole" has the better worst time.
    with started("--devices", "cpu,cpu", "-tp", "2", gemms="together") as (status, failed, _):
        assert choices(status) == ["whole", "whole"] and not failed
