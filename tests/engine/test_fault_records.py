"""The record of each kind of fault, from the live engine with simulated ranks."""

import contextlib
import dataclasses
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from tandem import __version__
from tandem.engine import fault_record, remote_node, supervisor
from tandem.engine.engine import AsyncEngine
from tandem.engine.faults import Fault
from tandem.errors import TandemError
from tandem.host import stacks
from tandem.host.cluster import Join
from tests.support.simulated.engine import ask, assert_right, deployment, workers
from tests.support.simulated.scheduler import request, text
from tests.support.simulated.worker import DEADLY_TOKEN


@pytest.fixture
def records():
    return []


@pytest.fixture
def start(switches, records):
    with contextlib.ExitStack() as engines:

        def start(**settings):
            engine = AsyncEngine(deployment(**settings), save_fault=records.append)
            engines.enter_context(contextlib.closing(engine)).start()
            return engine

        yield start


def test_a_frozen_worker_is_named_with_its_stack_and_its_step(start, records):
    engine = start(step_timeout=2)
    workers(engine)[1].suspend()
    assert_right(engine, request(text(100)))
    engine.close()
    (record,) = records
    assert record["suspect_ranks"] == [1]
    assert [worker["activity"] for worker in record["workers"]] == ["idle", "frozen"]
    frozen = record["workers"][1]
    assert any(call.startswith("main (support/simulated/worker.py:") for call in frozen["stacks"][0]["calls"])
    assert (frozen["kernels"], frozen["graphs"]) == ({"swiglu": "fancy"}, 4)
    step, finished = record["steps_in_flight"][0], record["last_finished_step"]
    assert (step["kind"], step["canary"], finished["canary"]) == ("prefill", False, True)
    assert step["step"] == finished["step"] + 1


def test_another_node_sends_the_stacks_of_its_workers(switches, records):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    master = deployment(nnodes=2, master_port=port, step_timeout=2)
    master = replace(master, placements=(master.placements[0], replace(master.placements[1], node=1)))
    settings = dataclasses.replace(master.settings, node_rank=1)

    def node():
        join = Join(1, 2, __version__, [], "m")
        while True:
            with contextlib.closing(remote_node._connect(settings)) as wire:
                if remote_node._serve_master(wire, join, settings, None):
                    return
            time.sleep(0.1)

    with ThreadPoolExecutor() as threads, contextlib.closing(AsyncEngine(master, save_fault=records.append)) as engine:
        threads.submit(node)
        engine.start()
        workers(engine)[1].suspend()
        assert_right(engine, request(text(100)))
    remote = records[0]["workers"][1]
    assert (records[0]["suspect_ranks"], remote["node"], remote["activity"]) == ([1], 1, "frozen")
    assert "simulated/worker.py" in str(remote["stacks"])


def test_each_crash_is_recorded_with_its_output_and_no_token(start, records):
    engine = start(stages=1)
    ask(engine, request([*text(100), DEADLY_TOKEN, *text(100)]))
    engine.close()
    assert len(records) == 3
    for record in records:
        (worker,) = record["workers"]
        assert (record["suspect_ranks"], worker["exit_code"], worker["output"]) == ([0], 3, ["device-side assert"])
        assert record["steps_in_flight"][0]["kind"] == "prefill" and str(DEADLY_TOKEN) not in str(record)


def test_a_hang_in_a_self_test_is_recorded_with_the_kernel(start, switches, records, monkeypatch):
    monkeypatch.setattr(supervisor, "_SELF_TEST_SECONDS", 1)
    (switches / "trial-hangs").touch()
    start(stages=1)
    (record,) = records
    assert (record["phase"], record["under_test"], record["suspect_ranks"]) == ("starting", "swiglu: fancy", [0])
    assert record["workers"][0]["stacks"][0]["calls"][2].startswith("main (support/simulated/worker.py:")


def test_the_fault_that_ends_the_engine_is_recorded(start, switches, records):
    (switches / "no-memory").touch()
    with pytest.raises(TandemError):
        start(stages=1)
    assert [record["workers"][0]["error"] for record in records] == ["The model needs 99 GiB."]


@pytest.mark.parametrize(
    ("activities", "reported_by", "expected"),
    [
        (["reported an error", "frozen"], (0,), [1]),
        (["reported an error", "busy"], (0,), [0]),
        (["busy", "busy"], (), [0, 1]),
        (["waiting for another rank", "unknown"], (), [1]),
        (["waiting for another rank", "idle"], (), [1]),
        (["idle", "idle"], (), []),
    ],
)
def test_which_ranks_are_suspected(activities, reported_by, expected):
    ranks = [{"rank": rank, "activity": activity} for rank, activity in enumerate(activities)]
    assert fault_record._suspect_ranks(Fault("", ranks=reported_by), ranks) == expected


def test_stacks_that_cannot_be_read_give_the_reason(monkeypatch):
    with subprocess.Popen([sys.executable, "-c", ""]) as ended:
        pass
    assert "not found" in stacks.read_stacks(ended.pid).error
    monkeypatch.setattr(stacks.shutil, "which", lambda name, path: None)
    assert "pip install py-spy" in stacks.read_stacks(os.getpid()).error
