"""Results that arrive after the index or the prefix cache has moved on."""

import random

from tandem.engine.disk_cache import writer
from tandem.engine.disk_cache.index import DiskIndex
from tandem.engine.disk_cache.write_policy import Source
from tandem.settings import EngineSettings
from tests.support.simulated.disk import DiskSimulation, LateThread
from tests.support.simulated.scheduler import Simulation, request, text


def test_a_read_that_ends_after_a_reset_caches_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_WRITE_DELAY_SECONDS", 0)
    simulation = DiskSimulation(tmp_path, random.Random(0), corruption_rate=0)
    simulation.ask(request(text(300), boundaries=(298,)))
    simulation.restart()
    simulation.hold_results = True
    first = simulation.submit(request(text(300)))
    while not simulation.held_results:
        simulation.step()
    simulation.reset_cache()
    simulation.hold_results = False
    simulation.finish(first)
    assert simulation.ask(request(text(300))).cached_tokens == 0


def test_a_survey_that_arrives_late_does_not_bring_back_a_deleted_entry(tmp_path):
    entry = f"64-{'a' * 32}-{'b' * 32}.kv"
    (tmp_path / "tandem-cache").mkdir()
    (tmp_path / "tandem-cache" / f"{entry}.0").write_bytes(b"state")
    file_thread = LateThread()
    index = DiskIndex(EngineSettings("m", disk_cache=str(tmp_path)), lambda event: event(), file_thread)
    assert list(index.entries) == [entry]
    index.refresh()
    index.remove(entry)
    file_thread.run_all()
    assert (list(index.entries), index.nbytes) == ([], 0)


def test_a_page_and_a_snapshot_in_host_memory_are_known_to_be_reused():
    simulation = Simulation(pages=12, host_pages=8, snapshots=1, host_snapshots=2)
    first = simulation.ask(request(text(257), 1))
    simulation.ask(request(text(700, 1), 1))
    cache = simulation.scheduler.queue.cache
    node = cache.lookup("", first.keys, 256).nodes[-1]
    snapshot = cache.snapshots.kept[node]
    assert node.on_host and snapshot.on_host
    sources = [
        Source("page", False, True, node.page, cache.generations[True, node.page]),
        Source("snapshot", True, True, snapshot.index, cache.snapshots.generations[True, snapshot.index]),
    ]
    assert [source.was_reused(cache) for source in sources] == [False, False]
    for seed in range(2, 8):
        simulation.ask(request(text(321, seed), 1))
    assert [source.was_reused(cache) for source in sources] == [True, True]
