import asyncio
import random

import pytest

from tandem.engine.core import EngineCore
from tandem.errors import RequestError
from tests.support.simulated.engine import ask, assert_right, worker_processes, workers
from tests.support.simulated.scheduler import expected, produced, request, text
from tests.support.waiting import until


def test_an_idle_server_frees_its_cards_stays_healthy_and_wakes_for_a_request(start):
    engine = start(replicas=2, stages=1, idle_timeout=0.3)
    for seed in range(2):
        until(lambda: engine.stats().sleeping)
        assert (worker_processes(), engine.status()["ranks"], engine.unhealthy_reason()) == ([], [], None)
        assert_right(engine, request(text(50, seed), 900))  # which outlasts the idle timeout
    assert engine.stats().restarts == 0


def test_a_replica_goes_through_its_states_in_order(start, monkeypatch):
    states, enter = [], EngineCore._enter

    def record(core, state):
        if state is not core.state:
            states.append(state.value)
        enter(core, state)

    monkeypatch.setattr(EngineCore, "_enter", record)
    engine = start(stages=1)
    engine.sleep().result(60)
    assert engine.status()["replicas"][0]["state"] == "sleeping"
    engine.wake_up().result(60)
    workers(engine)[0].kill()
    until(lambda: engine.stats().restarts and not engine.unhealthy_reason())
    up = ["checking", "serving"]
    assert states == [*up, "stopping", "sleeping", "waking", *up, "starting", *up]


def test_sleep_waits_for_open_requests_and_waking_waits_for_the_workers(start):
    engine, calls = start(), []

    def ask_to_sleep(updates):
        if len(updates) == 1:
            calls.append(engine.sleep())
        assert len(updates) > 20 or not calls[0].done()

    assert_right(engine, request(text(9), 300), on_update=ask_to_sleep)
    calls[0].result(60)
    assert engine.stats().sleeping and not worker_processes()
    engine.sleep().result(60)
    engine.wake_up().result(60)
    assert not engine.stats().sleeping and len(worker_processes()) == len(engine.status()["ranks"]) == 2
    engine.wake_up().result(60)


def test_requests_that_arrive_while_it_falls_asleep_or_wakes_are_all_answered(start, caplog):
    caplog.set_level("INFO", "tandem")
    engine, dice = start(stages=1), random.Random(0)

    async def answer(asked, delay):
        await asyncio.sleep(delay)
        assert engine.unhealthy_reason() is None
        assert produced([update async for update in engine.submit(asked)]) == expected(asked)

    async def race(delay, once_begun):
        """A request that comes before the workers begin to end spares them, so some rounds wait for that."""
        naps = caplog.text.count("Going to sleep")
        asleep = asyncio.wrap_future(engine.sleep())
        while once_begun and caplog.text.count("Going to sleep") == naps:
            await asyncio.sleep(0.001)
        await asyncio.gather(asleep, *[answer(request(text(20, n)), delay + n * dice.random() / 20) for n in range(4)])

    for delay, once_begun in [(0, False), (0, True), (0.001, False), (0.003, True), (0.01, False), (0.05, True)]:
        asyncio.run(race(delay, once_begun))
    assert caplog.text.count("Waking up") >= 3 and engine.stats().restarts == 0


def test_a_server_whose_card_was_taken_meanwhile_says_so_and_sleeps_on(start, switches):
    engine = start(stages=1)
    engine.sleep().result(60)
    (switches / "card-taken").touch()
    (updates,) = ask(engine, request(text(9)))
    assert updates[-1].finish_reason == "abort" and "out of memory" in updates[-1].error
    with pytest.raises(RequestError, match="could not start"):
        engine.wake_up().result(60)
    until(lambda: engine.stats().sleeping)
    (switches / "card-taken").unlink()
    assert_right(engine, request(text(9)))
