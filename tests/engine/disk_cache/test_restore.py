"""The disk cache under simulated ranks, whose answers are wrong if a single restored position is."""

import asyncio
from array import array

import pytest

from tandem.contracts.step import Chunk
from tandem.engine.disk_cache import names
from tandem.engine.disk_cache.read_policy import ReadPolicy
from tandem.errors import TandemError
from tandem.host.probe_cache import software_versions
from tests.engine.disk_cache.steps import cached, disk, entry_files, restart, written
from tests.support.simulated.engine import ask, assert_right
from tests.support.simulated.scheduler import expected, produced, request, text
from tests.support.simulated.worker import NAN_SEED, PAGE_BYTES
from tests.support.waiting import until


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


def test_other_weights_other_types_and_other_code_miss(start, switches, monkeypatch):
    engine = start()
    cached(engine, text(500))
    written(engine)
    assert cached(start(kv_cache_dtype="fp8"), text(500)) == 0
    for change in ("other-weights", "other-code"):
        (switches / change).touch()
        assert cached(start(), text(500)) == 0
        (switches / change).unlink()
    assert cached(start(), text(500)) == 498
    monkeypatch.setattr(names, "software_versions", lambda: software_versions() | {"torch": "99"})
    assert cached(start(), text(500)) == 0


def test_prompts_that_differ_only_in_their_first_token_share_no_name():
    one, other = (names.EntryNames("model", "", array("q", [first, *text(299)])) for first in (1, 2))
    assert not {*one.pages(300), one.snapshot(300)} & {*other.pages(300), other.snapshot(300)}


def test_what_only_the_host_cache_holds_is_written_too(start, switches):
    engine = start(pools={"pages": 41, "snapshots": 2, "host_pages": 200, "host_snapshots": 20})
    prompts = [text(1000, agent) for agent in range(4)]
    (switches / "disk-hangs").touch()  # All four finish, and move to host memory, before anything is written.
    assert_right(engine, *[request(prompt, 4, boundaries=(500, 998)) for prompt in prompts])
    (switches / "disk-hangs").unlink()
    engine.sleep().result(60)
    assert [cached(engine, prompt) for prompt in prompts] == [998] * 4
    assert [cached(engine, prompt[:500] + text(9, 9)) for prompt in prompts] == [500] * 4


def test_a_reset_deletes_the_entries_and_later_entries_outlast_a_new_server(start, switches, folder):
    engine = start()
    cached(engine, text(500, 1))
    written(engine)
    (switches / "disk-hangs").touch()
    cached(engine, text(500, 2))
    until(lambda: list(folder.glob("staging-*")) and disk(engine)["written_bytes"] > 9 * PAGE_BYTES)
    engine.reset_prefix_cache().result(60)
    assert (entry_files(folder), disk(engine)["bytes"]) == ([], 0)
    (switches / "disk-hangs").unlink()
    assert cached(engine, text(300, 1)) == cached(engine, text(500, 3)) == 0
    engine.drain(60)
    engine.close()
    engine = start()
    assert [cached(engine, text(500, seed)) for seed in (1, 2, 3)] == [298, 0, 498]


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


@pytest.mark.parametrize("pools", [{"pages": 33, "snapshots": 8}, {"snapshots": 1}], ids=["pages", "snapshots"])
def test_state_that_gets_a_new_owner_while_it_is_written_is_thrown_away(start, switches, pools):
    engine = start(pools=pools)
    (switches / "disk-hangs").touch()
    cached(engine, text(1026, 1))  # The snapshot ends a page, so its loss frees no page.
    until(lambda: disk(engine)["bytes"])
    cached(engine, text(2000, 2))
    (switches / "disk-hangs").unlink()
    written(engine)
    assert (cached(engine, text(1026, 1)), engine.stats().restarts) == (0, 0)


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


def test_nan_deletes_the_entries_that_the_request_read(start):
    engine = start()
    cached(engine, text(500, 1))
    written(engine)
    ask(engine, request(text(600, 1), seed=NAN_SEED))
    assert cached(engine, text(500, 1)) == 0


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
