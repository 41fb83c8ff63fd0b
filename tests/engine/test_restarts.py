"""Restarts that fail themselves."""

import errno
import subprocess
import time

import pytest

from tandem.contracts.messages import Failure
from tandem.engine import supervisor
from tandem.engine.faults import RankStatus, diagnose
from tests.support.simulated.engine import ask, assert_right, workers
from tests.support.simulated.scheduler import request, text


def killing_once(engine):
    return lambda so_far: len(so_far) == 3 and workers(engine)[0].kill()


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(supervisor, "_MAX_RETRY_DELAY", 0.01)


def test_new_workers_with_other_weights_never_serve_and_the_file_is_named(start, switches, monkeypatch):
    monkeypatch.setattr(supervisor, "_START_ATTEMPTS", 2)
    engine = start()
    (switches / "other-weights").touch()
    (updates,) = ask(engine, request(text(9), 5000), on_update=killing_once(engine))
    assert updates[-1].finish_reason == "error" and "m/second.safetensors" in updates[-1].error
    assert "first.safetensors" not in engine.failure.result(60)


@pytest.mark.parametrize(
    "error", [OSError(errno.EMFILE, "Too many open files"), MemoryError(), RuntimeError("can't start new thread")]
)
def test_a_restart_waits_out_a_shortage_in_the_front_end(start, monkeypatch, quick_retries, error):
    engine, popen, errors = start(stages=1), subprocess.Popen, [error] * 6

    def failing(*arguments, **options):
        if errors:
            raise errors.pop()
        return popen(*arguments, **options)

    monkeypatch.setattr(subprocess, "Popen", failing)
    assert_right(engine, request(text(9), 300), on_update=killing_once(engine))
    assert not errors


def test_a_shortage_that_lasts_ends_the_engine(start, switches, monkeypatch, quick_retries):
    monkeypatch.setattr(supervisor, "_SHORTAGE_SECONDS", 0.5)
    engine = start(stages=1)
    (switches / "card-taken").touch()
    workers(engine)[0].kill()
    assert "XPU out of memory" in engine.failure.result(60)


def test_a_worker_frozen_during_a_restart_is_noticed_by_the_step_timeout(start, switches, monkeypatch, caplog):
    monkeypatch.setattr(supervisor, "_MIN_SILENCE_SECONDS", 0)
    engine, began = start(step_timeout=3), time.perf_counter()
    (switches / "freezes").touch()
    assert_right(engine, request(text(9), 300), on_update=killing_once(engine))
    assert "rank 1 (starting) hung for" in caplog.text and time.perf_counter() - began < 100


def test_a_kill_during_a_canary_run_is_no_canary_failure(start, switches):
    engine = start(canary_interval=0.05)
    first, second = workers(engine)
    (switches / f"link-breaks-in-canary-{first.pid}").touch()
    (switches / f"killed-in-canary-{second.pid}").touch()
    assert_right(engine, request(text(9), 300))
    assert (engine.stats().restarts, engine.stats().canary_failures) == (1, 0)


@pytest.mark.parametrize(("code", "score"), [(-9, 1), (1, 1), (15, 1), (2**32 - 1, 1), (-11, 2), (0xC0000005, 2)])
def test_a_kill_from_outside_takes_half_the_blame_on_either_system(code, score):
    assert diagnose([RankStatus(0, exit_code=code)]).crash_score == score


@pytest.mark.parametrize(
    ("message", "shortage"),
    [
        ("RuntimeError: level_zero backend failed with error: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)", True),
        ("AcceleratorError: CUDA error: out of memory", True),
        ("RuntimeError: DefaultCPUAllocator: can't allocate memory", True),
        ("model.safetensors cannot be read: Too many open files in system.", True),
        ("RuntimeError: bind: Address already in use", True),
        ("RuntimeError: level_zero backend failed with error: 20 (UR_RESULT_ERROR_DEVICE_LOST)", False),
    ],
)
def test_a_workers_own_words_tell_a_shortage_from_a_fault(message, shortage):
    assert diagnose([RankStatus(0, failure=Failure(message), exit_code=1)]).shortage == shortage
