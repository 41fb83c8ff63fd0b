"""The live engine over real processes and sockets, with simulated ranks inside them."""

import asyncio
import contextlib
import socket
import threading
import time

import psutil
import pytest

from tandem.contracts.messages import Hello
from tandem.contracts.request import Image
from tandem.engine import supervisor
from tandem.engine.engine import AsyncEngine
from tandem.errors import RequestError, TandemError
from tandem.host.wire import frame
from tests.support.simulated.engine import ask, assert_right, deployment, workers
from tests.support.simulated.rank import IMAGE_TOKEN, VOCAB
from tests.support.simulated.scheduler import EvenAfter, expected, produced, request, text
from tests.support.simulated.worker import DEADLY_TOKEN, NAN_SEED
from tests.support.waiting import until


@pytest.mark.parametrize("stages", [1, 2])
def test_requests_are_answered_and_the_status_describes_the_ranks(start, stages, caplog):
    caplog.set_level("INFO", "tandem")
    engine = start(stages=stages, canary_interval=0.01)
    assert_right(engine, *[request(text(700, n), 60, constraint=EvenAfter(9) if n % 3 else None) for n in range(7)])
    status = engine.status()
    assert [rank["layers"] for rank in status["ranks"]] == [[stage] for stage in range(stages)]
    assert status["canary"]["runs"] > 1 and status["restarts"] == 0
    assert (status["pools"]["slots_used"], status["pools"]["pages_used"], engine.unhealthy_reason()) == (0, 0, None)
    assert "GPU KV cache size: 32,768 tokens" in caplog.text
    assert "Maximum concurrency for 16,384 tokens per request: 2.00x" in caplog.text


def test_a_stream_survives_many_kills_with_nothing_lost_or_repeated(start):
    engine = start()

    def kill_now_and_then(updates):
        if len(updates) % 20 == 0:
            with contextlib.suppress(psutil.NoSuchProcess):  # These updates were queued before the last kill.
                workers(engine)[len(updates) // 20 % 2].kill()

    assert_right(engine, request(text(300), 700), on_update=kill_now_and_then)
    assert engine.stats().restarts >= 9


def test_a_frozen_worker_with_a_full_socket_is_replaced_by_the_deadline(start):
    engine = start(step_timeout=2)
    frozen = workers(engine)[1]
    frozen.suspend()
    huge = Image(1, 1, 1, b"digest", bytes(20_000_000))
    reasons = set()
    watcher = threading.Thread(target=until, args=[lambda: reasons.add(engine.unhealthy_reason()) or len(reasons) > 1])
    watcher.start()
    assert_right(engine, request([5, IMAGE_TOKEN, 6], images=(huge,)))
    watcher.join()
    assert any("--step-timeout (2 s)" in unhealthy_reason for unhealthy_reason in reasons if unhealthy_reason)
    assert not frozen.is_running()


def test_a_request_that_keeps_killing_workers_fails_alone(start):
    engine = start(stages=1)
    innocent = [request(text(100, n), 40) for n in range(3)]
    deadly, *others = ask(engine, request([*text(50), DEADLY_TOKEN, 1, 2]), *innocent)
    assert deadly[-1].finish_reason == "error" and "each time they ran this request" in deadly[-1].error
    assert [produced(updates) for updates in others] == [expected(one) for one in innocent]
    assert engine.stats().restarts == 3


def test_workers_that_cannot_come_back_end_the_engine_with_their_last_words(start, switches):
    engine = start()
    (switches / "broken").touch()
    (updates,) = ask(
        engine, request(text(9), 5000), on_update=lambda so_far: len(so_far) == 3 and workers(engine)[0].kill()
    )
    assert updates[-1].finish_reason == "error"
    assert "exited with code 3\nthe driver is gone" in engine.failure.result(60)
    with pytest.raises(RequestError) as refusal:
        ask(engine, request([1]))
    assert refusal.value.status == 503


def test_a_permanent_failure_is_reported_in_the_workers_words(start, switches):
    (switches / "no-memory").touch()
    with pytest.raises(TandemError, match=r"^The model needs 99 GiB\.$"):
        start()


@pytest.mark.parametrize("fault", ["trial-crashes", "trial-hangs"])
def test_a_trial_that_kills_or_hangs_a_worker_is_banned_and_remembered(start, switches, fault, monkeypatch, caplog):
    monkeypatch.setattr(supervisor, "_SELF_TEST_SECONDS", 2)
    (switches / fault).touch()
    assert start(stages=1).status()["kernels"] == {"swiglu": "plain"}
    (switches / fault).unlink()
    assert start(stages=1).status()["kernels"] == {"swiglu": "plain"}
    assert caplog.text.count("Starting again without swiglu: fancy") == 1


def test_a_kernel_that_ran_out_of_memory_is_tried_again_at_the_next_start(start, switches):
    (switches / "trial-lacks-memory").touch()
    assert start(stages=1).status()["kernels"] == {"swiglu": "plain"}
    (switches / "trial-lacks-memory").unlink()
    assert start(stages=1).status()["kernels"] == {"swiglu": "fancy"}


def test_an_idle_server_rests_and_the_canary_catches_its_drift_before_the_next_answer(start, switches):
    engine = start(stages=1, canary_interval=0.1)
    (switches / f"drift-{workers(engine)[0].pid}").touch()
    until(lambda: engine.status()["canary"]["due"])
    time.sleep(0.3)
    assert engine.stats().canary_runs == 1
    assert_right(engine, request(text(20)))
    assert (engine.stats().canary_failures, engine.stats().restarts) == (1, 1)


def test_a_canary_that_is_wrong_once_restarts_nothing(start, switches, caplog):
    (switches / "drift-in-run-3").touch()  # The first two runs make the baseline.
    engine = start(stages=1, canary_interval=0.01)
    assert_right(engine, request(text(50), 200))
    assert "The canary differed once" in caplog.text
    assert (engine.stats().canary_failures, engine.stats().restarts) == (0, 0)


@pytest.mark.parametrize("stages", [1, 2])
def test_no_request_step_is_in_flight_while_a_mismatch_is_confirmed(start, switches, stages):
    engine = start(stages=stages, canary_interval=0.05)
    (core,) = engine._cores
    advance, seen = core.canary.advance, []

    def watched(outputs):
        seen.append((core.canary.runs, core.scheduler.tokens_produced, core._channel.busy))
        return advance(outputs)

    core.canary.advance = watched
    drift = switches / f"canary-drifts-{workers(engine)[-1].pid}"
    assert_right(engine, request(text(50), 400), on_update=lambda so_far: len(so_far) == 3 and drift.touch())
    assert (engine.stats().canary_failures, engine.stats().restarts) == (1, 1)
    assert not any(busy for _, _, busy in seen)
    assert len(set(seen)) == len({check for check, _, _ in seen})  # No token came during any check.


@pytest.mark.parametrize(("rank", "what"), [(0, "tokens"), (1, "drafts")])
def test_ranks_that_disagree_are_replaced_before_a_token_of_that_step_is_sent(start, switches, rank, what, caplog):
    engine = start(stages=1, tp=2)
    switch = switches / f"other-{what}-{workers(engine)[rank].pid}"
    assert_right(engine, request(text(50), 200), on_update=lambda so_far: len(so_far) == 3 and switch.touch())
    assert engine.stats().restarts == 1 and "ranks 0 and 1 disagree" in caplog.text


def test_a_request_that_is_never_finite_fails_without_a_restart(start):
    engine = start(stages=1)
    good = request(text(100), 80)
    bad, other = ask(engine, request(text(100, 1), seed=NAN_SEED), good)
    assert produced(bad) == [] and "non-finite" in bad[-1].error
    assert produced(other) == expected(good)
    assert (engine.stats().restarts, engine.stats().corrupted_requests) == (0, 1)


def test_non_finite_values_under_graphs_step_down_to_eager_and_lose_no_request(start, switches):
    engine = start(stages=1)
    assert_right(engine, request(text(100), 200), on_update=lambda _: (switches / "graphs-nan").touch())
    assert engine.status()["graphs"] == 0 and "graphs" in engine.status()["banned"]


def test_a_polling_link_that_times_out_before_it_has_served_is_replaced_at_once(start, switches, caplog):
    (switches / "polling-times-out").touch()
    engine = start(stages=1)
    assert_right(engine, request(text(100), 20))
    assert "shm-polling" in engine.status()["banned"] and engine.status()["restarts"] == 1
    assert "--link shm" in caplog.text


def test_a_polling_link_that_has_served_survives_one_timeout_but_not_two(start, switches):
    engine = start(stages=1)
    for is_replaced in (False, True):
        (switches / f"polling-times-out-{workers(engine)[0].pid}").touch()
        assert_right(engine, request(text(100, is_replaced), 20))
        assert ("shm-polling" in engine.status()["banned"]) == is_replaced


def test_a_slow_constraint_holds_up_nobody_else(start):
    engine, other_has_finished = start(stages=1), threading.Event()

    class Slow(EvenAfter):
        def masks(self, drafts):
            assert other_has_finished.wait(60)
            return super().masks(drafts)

    def notice(updates):
        if updates[-1].finish_reason:
            other_has_finished.set()

    assert_right(engine, request(text(9), constraint=Slow()), request(text(9, 1), 100), on_update=notice)


def test_a_full_queue_is_refused_and_cancelling_makes_room(start):
    engine = start(stages=1, max_queued_requests=2)

    async def overfill():
        generations = [engine.submit(request(text(9, n), 9000)) for n in range(6)]
        with pytest.raises(RequestError) as refusal:
            engine.submit(request([1]))
        for generation in generations:
            generation.cancel()
        return refusal.value.status, {[one async for one in each][-1].finish_reason for each in generations}

    assert asyncio.run(overfill()) == (429, {"abort"})
    assert_right(engine, request([1]))


@pytest.mark.parametrize("bad", [request([]), request([VOCAB]), request([-1]), request([1], 16384), request([1], 0)])
def test_requests_that_would_harm_a_worker_are_refused(switches, bad):
    with pytest.raises(RequestError) as refusal:
        ask(AsyncEngine(deployment()), bad)
    assert refusal.value.status == 400


def test_draining_lets_open_requests_finish_and_closing_ends_them(start):
    engine = start(stages=1)
    drain = threading.Thread(target=engine.drain, args=[300])
    assert_right(engine, request(text(9), 200), on_update=lambda so_far: len(so_far) == 1 and drain.start())
    drain.join()
    assert "shutting down" in engine.unhealthy_reason()
    with pytest.raises(RequestError, match="shutting down"):
        ask(engine, request(text(9)))
    assert_right(engine, request(text(9), continued_tokens=4))
    engine.close()
    with pytest.raises(RequestError, match="shutting down"):
        ask(engine, request(text(9), continued_tokens=4))

    engine = start(stages=1)
    (updates,) = ask(engine, request(text(9), 9000), on_update=lambda _: engine.close())
    assert "shutting down" in updates[-1].error and not engine.failure.done()


def test_a_connection_without_the_secret_learns_nothing_and_harms_nothing(start):
    engine = start(stages=1)
    (link,) = workers(engine)[0].net_connections()
    assert link.raddr.ip == "127.0.0.1"
    for greeting in (frame(Hello(0, "guess")), b"GET / HTTP/1.1\r\n\r\n"):
        with socket.create_connection(link.raddr) as stranger, contextlib.suppress(ConnectionResetError):
            stranger.sendall(greeting)
            assert stranger.recv(100) == b""
    assert_right(engine, request(text(9)))
    assert engine.stats().restarts == 0
