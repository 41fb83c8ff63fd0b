import pytest

from tandem.engine.disk_cache import writer
from tandem.engine.disk_cache.read_policy import ReadPolicy


@pytest.fixture
def folder(switches):
    return switches / "disk" / "tandem-cache"


@pytest.fixture
def start(start, folder, monkeypatch):
    monkeypatch.setattr(writer, "_WRITE_DELAY_SECONDS", 0.02)
    monkeypatch.setattr(ReadPolicy, "should_read", lambda *_: True)  # A simulated prefill costs nothing.
    return lambda stages=1, **settings: start(stages=stages, disk_cache=str(folder.parent), **settings)
