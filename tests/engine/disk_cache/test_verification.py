"""Only state from workers that have passed a canary since they wrote it is ever read."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tandem.engine.core import EngineCore
from tandem.engine.disk_cache import tier, writer
from tandem.engine.engine import AsyncEngine
from tests.engine.disk_cache.steps import cached, disk, restart, written
from tests.support.simulated.engine import ask, deployment, workers
from tests.support.simulated.scheduler import request, text
from tests.support.waiting import until

GOOD, SPOILED = text(500, 1), text(500, 2)


def write_wrong_state(engine, switches, pid, *more_switches):
    """Have a worker go wrong after it has answered SPOILED, and before it writes that conversation."""
    (switches / "disk-hangs").touch()
    cached(engine, SPOILED)
    for name in ("drift", *more_switches):
        (switches / f"{name}-{pid}").touch()
    (switches / "disk-hangs").unlink()


@pytest.mark.parametrize(
    ("fault", "settings"),
    [
        ("drift", {}),
        ("killed-in-canary", {}),
        ("killed-in-canary", {"canary_interval": 0}),
        ("hangs-in-canary", {"step_timeout": 2}),
    ],
    ids=["the canary fails", "a crash", "a crash with the canary off", "a hang"],
)
def test_what_faulty_workers_wrote_goes_with_them(start, switches, fault, settings):
    engine = start(**settings)
    cached(engine, GOOD)
    written(engine)
    durable = disk(engine)["entries"]
    write_wrong_state(engine, switches, workers(engine)[0].pid, fault)
    until(lambda: engine.stats().restarts and not engine.unhealthy_reason())
    assert disk(engine)["entries"] == durable
    assert [cached(engine, GOOD), cached(engine, SPOILED), engine.stats().restarts] == [498, 0, 1]


def test_sleep_checks_the_workers_first_even_with_the_canary_off(start, switches):
    engine = start(canary_interval=0)
    cached(engine, GOOD)
    engine.sleep().result(60)
    engine.wake_up().result(60)
    write_wrong_state(engine, switches, workers(engine)[0].pid)
    engine.sleep().result(60)
    assert [cached(engine, GOOD), cached(engine, SPOILED), engine.stats().canary_failures] == [498, 0, 1]


def test_a_killed_front_end_leaves_only_verified_entries(start, switches, folder):
    program = f"import tests.engine.disk_cache.test_verification as test; test.serve_until_killed({str(switches)!r})"
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as front_end:
        try:
            assert front_end.stdout.readline().strip() == b"written"
            children = psutil.Process(front_end.pid).children(recursive=True)
        finally:
            front_end.kill()
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
    assert list(folder.rglob("*.tmp"))
    engine = start()
    assert not list(folder.rglob("*.tmp"))
    assert [cached(engine, GOOD), cached(engine, SPOILED), engine.stats().restarts] == [498, 0, 0]


def serve_until_killed(switches):
    switches, writer._WRITE_DELAY_SECONDS = Path(switches), 0.02
    engine = AsyncEngine(deployment(stages=1, disk_cache=str(switches / "disk")))
    engine.start()
    cached(engine, GOOD)
    written(engine)
    write_wrong_state(engine, switches, workers(engine)[0].pid, "hangs-in-canary")
    until(lambda: disk(engine)["unverified_entries"])
    print("written", flush=True)
    time.sleep(60)


def test_one_replica_neither_reads_nor_verifies_what_the_other_wrote(start, switches, folder):
    engine = start(replicas=2)
    (faulty,) = workers(engine, replica=0)
    write_wrong_state(engine, switches, faulty.pid, "hangs-in-canary")
    until(lambda: disk(engine)["unverified_entries"])
    unverified = disk(engine)["unverified_entries"]
    # The second replica gets this prompt, since its cache is the emptier one. Its canary then passes.
    assert cached(engine, GOOD) == 0
    until(lambda: list(folder.glob("*.state.0")))
    assert disk(engine)["unverified_entries"] == unverified
    faulty.kill()
    until(lambda: engine.stats().restarts)
    engine.sleep().result(60)
    assert [cached(engine, GOOD), cached(engine, SPOILED), engine.stats().restarts] == [498, 0, 1]


def test_a_canary_does_not_verify_what_was_written_while_it_ran(start, switches, folder):
    engine = start()
    hang = switches / f"hangs-in-canary-{workers(engine)[0].pid}"
    (switches / "disk-hangs").touch()
    cached(engine, SPOILED)
    until(lambda: list(folder.glob("staging-*")))
    ask(engine, request(text(9), 1))  # The write job reaches the worker before this request's steps end.
    hang.touch()
    core = engine._cores[0]
    engine._events.put(core._start_canary)
    until(lambda: core.canary.running)
    (switches / "disk-hangs").unlink()
    until(lambda: disk(engine)["unverified_entries"])
    runs = engine.status()["canary"]["runs"]
    hang.unlink()
    written(engine)
    assert (engine.status()["canary"]["runs"], disk(engine)["unverified_entries"]) == (runs + 2, 0)


def test_a_busy_server_with_the_canary_off_verifies_on_demand_and_in_time(start, folder, monkeypatch):
    monkeypatch.setattr(EngineCore, "load", 1)  # An idle server would verify at once.
    engine = start(canary_interval=0, pools={"pages": 12})
    for prompt in (GOOD, text(700, 3)):  # The second prompt evicts the first from the card.
        cached(engine, prompt)
        written(engine)
    assert not list(folder.glob("*.state.0"))
    assert (cached(engine, GOOD), engine.status()["canary"]["runs"]) == (498, 2)

    monkeypatch.setattr(tier, "_VERIFY_WITHIN_SECONDS", 0.05)
    cached(engine, text(500, 4))
    written(engine)
    until(lambda: not list(folder.rglob("*.tmp")))
    restart(engine)
    assert cached(engine, text(500, 4)) == 498


def test_a_canary_that_differs_once_drops_the_entries_and_holds_no_request_back(start, switches, monkeypatch):
    monkeypatch.setattr(EngineCore, "load", 1)
    (switches / "drift-in-run-2").touch()
    engine = start(canary_interval=0, pools={"pages": 12})
    for prompt in (SPOILED, text(700, 3)):
        cached(engine, prompt)
        written(engine)
    assert (cached(engine, SPOILED), engine.status()["canary"]["runs"], engine.stats().restarts) == (0, 2, 0)
