"""Two replicas behind one engine."""

import asyncio

from tandem.engine import supervisor
from tests.support.simulated.engine import ask, assert_right, workers
from tests.support.simulated.scheduler import EvenAfter, expected, produced, request, text
from tests.support.waiting import until


def generated(engine):
    return [replica["generated_tokens"] for replica in engine.status()["replicas"]]


def served_by(engine, asked):
    """The replica that answered, and how many tokens it had cached."""
    before = generated(engine)
    (updates,) = ask(engine, asked)
    assert produced(updates) == expected(asked)
    (replica,) = [index for index, count in enumerate(generated(engine)) if count > before[index]]
    return replica, updates[-1].cached_tokens


def turn(prompt, max_tokens=12, system=0):
    return request(prompt, max_tokens, boundaries=(system, len(prompt) - 2) if system else (len(prompt) - 2,))


def test_the_status_lists_every_replicas_ranks_and_load_is_shared(start):
    engine = start(replicas=2, stages=2)
    status = engine.status()
    assert [(rank["rank"], rank["replica"], rank["stage"]) for rank in status["ranks"]] == [
        (0, 0, 0),
        (1, 0, 1),
        (2, 1, 0),
        (3, 1, 1),
    ]
    assert (status["data_parallel_size"], status["pools"]["pages_total"], engine.max_requests) == (2, 1024, 1032)
    assert_right(engine, *[request(text(100, n), 40, constraint=EvenAfter(3) if n % 2 else None) for n in range(8)])
    assert generated(engine) == [160, 160]


def test_a_conversation_stays_with_the_replica_that_holds_it_even_when_that_is_the_busier(start):
    engine = start(replicas=2, stages=1)
    first, second = text(300, 1), text(300, 2)
    assert [served_by(engine, turn(prompt)) for prompt in (first, second)] == [(0, 0), (1, 0)]
    assert [served_by(engine, turn(prompt + text(50))) for prompt in (second, first)] == [(1, 298), (0, 298)]
    before = generated(engine)
    answers = ask(engine, turn(second + text(50) + text(9, 3), 100), turn(second + text(50) + text(9, 4), 100))
    assert [updates[-1].cached_tokens for updates in answers] == [348, 348]
    assert generated(engine) == [before[0], before[1] + 200]


def test_agents_that_share_a_system_prompt_are_spread(start):
    engine, system = start(replicas=2, stages=1), text(500)
    assert served_by(engine, turn(system + text(30, 1), system=500)) == (0, 0)
    assert served_by(engine, turn(system + text(30, 2), system=500)) == (0, 500)
    assert_right(engine, *[turn(system + text(30, n), 100, system=500) for n in (3, 4)])
    assert generated(engine) == [124, 100]


def test_a_request_that_lacks_pages_moves_to_an_idle_replica(start):
    engine, prompt = start(replicas=2, stages=1), text(200)
    served_by(engine, turn(prompt))
    # All three follow their prefix, but only two fit the pool.
    assert_right(engine, *[turn(prompt + text(12_000, n)) for n in range(3)])
    assert generated(engine) == [36, 12]


def test_streams_move_at_once_from_a_dead_replica_and_health_holds(start, switches):
    engine, reasons = start(replicas=2, stages=1), set()
    (victim,) = workers(engine, 1)
    (switches / "card-taken").touch()  # so the streams cannot have waited for its restart

    def kill_once(updates):
        reasons.add(engine.unhealthy_reason())
        if len(updates) == 10 and victim.is_running():
            victim.kill()

    asked = [request(text(100, n), 200, constraint=EvenAfter(5) if n > 1 else None) for n in range(4)]
    assert_right(engine, *asked, on_update=kill_once)
    assert reasons == {None} and generated(engine)[0] > 600
    assert [bool(replica["trouble"]) for replica in engine.status()["replicas"]] == [False, True]

    (switches / "card-taken").unlink()
    until(lambda: not engine.status()["replicas"][1]["trouble"])
    assert served_by(engine, request(text(50, 9))) == (1, 0)
    assert engine.stats().restarts == 1


def test_the_engine_outlives_a_replica_that_is_given_up_but_not_the_last(start, switches, monkeypatch):
    monkeypatch.setattr(supervisor, "_START_ATTEMPTS", 1)
    engine = start(replicas=2, stages=1)
    (switches / "broken").touch()
    workers(engine, 0)[0].kill()
    until(lambda: engine.status()["replicas"][0]["state"] == "failed")
    assert_right(engine, request(text(9)), request(text(9, 1)))
    assert engine.unhealthy_reason() is None and [rank["rank"] for rank in engine.status()["ranks"]] == [1]
    workers(engine, 1)[0].kill()
    assert "the driver is gone" in engine.failure.result(60)


def test_cancelling_finds_a_request_on_any_replica(start):
    engine = start(replicas=2, stages=1)

    async def cancel_all():
        generations = [engine.submit(request(text(9, n), 9000)) for n in range(12)]
        for generation in generations:
            generation.cancel()
        return {[one async for one in each][-1].finish_reason for each in generations}

    assert asyncio.run(cancel_all()) == {"abort"}
    assert (engine.stats().running, engine.stats().waiting, engine.stats().pages_used) == (0, 0, 0)
