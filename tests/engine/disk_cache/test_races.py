"""Results that arrive after the index or the prefix cache has moved on."""

import random

from tandem.engine.disk_cache import writer
from tandem.engine.disk_cache.index import DiskIndex
from tandem.settings import EngineSettings
from tests.support.simulated.disk import DiskSimulation, LateThread
from tests.support.simulated.scheduler import request, text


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
