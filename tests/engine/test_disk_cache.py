"""The disk cache under simulated ranks, whose answers are wrong if a single restored position is."""

import asyncio
import shutil

import pytest

from tandem.contracts.step import Chunk
from tandem.contracts.tensor_spec import GIB
from tandem.engine.disk_cache import tier
from tandem.engine.disk_cache.read_policy import ReadPolicy
from tandem.errors import TandemError
from tests.support.simulated.engine import ask, assert_right, workers
from tests.support.simulated.scheduler import expected, produced, request, text
from tests.support.simulated.worker import NAN_SEED
from tests.support.waiting import until

PAGE_BYTES = 12288
"""One layer and the MTP head, with the header, in whole blocks."""


@pytest.fixture
def folder(switches):
    return switches / "disk" / "tandem-cache"


@pytest.fixture
def start(start, folder, monkeypatch):
    monkeypatch.setattr(tier, "_WRITE_DELAY_SECONDS", 0.02)
    monkeypatch.setattr(ReadPolicy, "should_read", lambda *_: True)  # A simulated prefill costs nothing.
    return lambda stages=1, **settings: start(stages=stages, disk_cache=str(folder.parent), **settings)


def cached(engine, prompt, **fields):
    asked = request(prompt, 4, boundaries=(len(prompt) - 2,), **fields)
    (updates,) = ask(engine, asked)
    assert produced(updates) == expected(asked)
    return updates[-1].cached_tokens


def disk(engine):
    return engine.status()["disk_cache"]


def written(engine):
    until(lambda: not disk(engine)["writing"])


def restart(engine):
    restarts = engine.stats().restarts
    workers(engine)[0].kill()
    until(lambda: engine.stats().restarts > restarts)


@pytest.mark.parametrize(("needs_snapshots", "hits"), [(True, [998, 1098, 1198]), (False, [960, 1088, 1152])])
def test_a_conversation_outlasts_a_restart_sleep_and_a_new_server(start, needs_snapshots, hits):
    settings, prompt = {"stages": 2, "pools": {"needs_snapshots": needs_snapshots}}, text(1300)
    engine, found = start(**settings), []
    assert cached(engine, prompt[:1000]) == 0
    written(engine)
    restart(engine)
    found.append(cached(engine, prompt[:1100]))
    engine.sleep().result(60)
    found.append(cached(engine, prompt[:1200]))
    engine.drain(60)
    engine.close()
    engine = start(**settings)
    assert [*found, cached(engine, prompt)] == hits
    assert cached(engine, prompt, cache_salt="another tenant") == 0


def test_requests_that_come_together_share_one_restore(start):
    engine, prompt = start(), text(2000)
    cached(engine, prompt)
    written(engine)
    restart(engine)
    asked = [request(prompt + text(20, n)) for n in range(6)]
    answers = ask(engine, *asked)
    assert [produced(updates) for updates in answers] == list(map(expected, asked))
    assert min(updates[-1].cached_tokens for updates in answers) == disk(engine)["restored_tokens"] == 1998


def test_other_weights_and_other_types_miss(start, switches):
    engine = start()
    cached(engine, text(500))
    written(engine)
    assert cached(start(kv_cache_dtype="fp8"), text(500)) == 0
    assert cached(start(), text(500)) == 498
    (switches / "other-weights").touch()
    assert cached(start(), text(500)) == 0


def test_a_damaged_entry_falls_back_to_an_earlier_point_and_is_written_again(start, folder):
    engine, prompt = start(stages=2), text(1000)
    for length in (300, 1000):
        cached(engine, prompt[:length])
        written(engine)
    next(folder.glob("640-*.kv.1")).write_bytes(b"[[1, ")
    restart(engine)
    assert (cached(engine, prompt), disk(engine)["bad_entries"]) == (298, 1)
    written(engine)
    restart(engine)
    assert cached(engine, prompt) == 998


def test_the_bound_holds_and_what_was_used_last_stays(start, folder):
    folder.mkdir(parents=True)
    (folder / "notes.txt").touch()
    engine = start(disk_cache_gb=40 * PAGE_BYTES / GIB)
    for seed, length in [(1, 1000), (2, 1000), (1, 1100), (3, 1000), (4, 5000)]:
        cached(engine, text(length, seed))
        written(engine)
        assert disk(engine)["bytes"] <= 40 * PAGE_BYTES
    until(lambda: len(list(folder.iterdir())) == disk(engine)["entries"] + 1)
    restart(engine)
    assert [cached(engine, text(1100, seed)) for seed in (1, 3, 2)] == [1098, 998, 0]
    written(engine)
    engine.close()
    assert 0 < disk(start(disk_cache_gb=20 * 4096 / GIB))["bytes"] <= 20 * 4096
    until(lambda: len(list(folder.iterdir())) <= 21)
    assert (folder / "notes.txt").exists()


def test_a_full_disk_only_stops_the_writing_and_a_deleted_folder_is_made_again(start, switches, folder, monkeypatch):
    monkeypatch.setattr(tier, "_PAUSE_SECONDS", 0)
    engine = start()
    (switches / "disk-full").touch()
    cached(engine, text(500))
    written(engine)
    until(lambda: not list(folder.iterdir()))
    assert (disk(engine)["bytes"], engine.stats().restarts) == (0, 0)
    (switches / "disk-full").unlink()
    shutil.rmtree(folder)
    cached(engine, text(500))
    written(engine)
    restart(engine)
    assert cached(engine, text(500)) == 498


def test_pages_that_get_a_new_owner_while_they_are_written_are_thrown_away(start, switches):
    engine = start(pools={"pages": 33, "snapshots": 2})
    (switches / "disk-hangs").touch()
    cached(engine, text(1000, 1))
    until(lambda: disk(engine)["bytes"])
    assert_right(engine, request(text(2000, 2)))
    (switches / "disk-hangs").unlink()
    written(engine)
    assert cached(engine, text(1000, 1)) == 0


def test_a_disk_that_hangs_delays_one_request_by_the_step_timeout_and_no_other(start, switches):
    engine = start(step_timeout=3)
    cached(engine, text(500))
    written(engine)
    restart(engine)
    (switches / "disk-hangs").touch()

    async def finish(asked):
        assert produced([update async for update in engine.submit(asked)]) == expected(asked)
        return len(asked.prompt)

    async def order():
        tasks = [asyncio.create_task(finish(one)) for one in (request(text(600)), request(text(99, 1)))]
        return [await task for task in asyncio.as_completed(tasks)]

    assert asyncio.run(order()) == [99, 600]
    assert (engine.stats().restarts, disk(engine)["restored_tokens"]) == (1, 0)


def test_what_wrong_workers_wrote_goes_with_them(start, switches):
    engine = start()
    cached(engine, text(500, 1))
    written(engine)
    (switches / "disk-hangs").touch()
    cached(engine, text(500, 2))
    (switches / f"drift-{workers(engine)[0].pid}").touch()
    (switches / "disk-hangs").unlink()
    until(lambda: engine.stats().canary_failures)
    assert [cached(engine, text(500, seed)) for seed in (1, 2)] == [498, 0]

    written(engine)
    ask(engine, request(text(600, 1), seed=NAN_SEED))
    assert cached(engine, text(500, 1)) == 0


def test_with_the_canary_off_the_record_of_unverified_entries_is_no_larger_than_the_cache(start):
    engine = start(canary_interval=0, disk_cache_gb=20 * PAGE_BYTES / GIB)
    for seed in range(4):
        cached(engine, text(1000, seed))
        written(engine)
    index = engine._cores[0].disk.index
    assert 0 < len(index.entries) < 40  # Of more than 60 that were written.
    assert index.unverified[0] == set(index.entries)


def test_a_folder_that_cannot_be_made_is_refused_at_the_start(start, switches):
    (switches / "disk").touch()
    with pytest.raises(TandemError, match="Cannot use --disk-cache"):
        start()


def test_a_restore_must_beat_recomputing_and_a_slow_spell_is_forgotten():
    policy = ReadPolicy()
    assert policy.should_read(10**12, 0, 100)
    policy.observe_read(pages=100, nbytes=10**9, seconds=1.0)
    policy.observe_prefill([Chunk(0, 0, [1] * 2000)], seconds=1.0)
    assert policy.should_read(7 * 10**9, 0, 100_000)
    decisions = [policy.should_read(150 * 10**6, 0, 100) for _ in range(30)]
    assert decisions[:5] == [False] * 5 and decisions[-1]
