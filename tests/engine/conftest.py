import contextlib

import pytest

from tandem.engine.engine import AsyncEngine
from tests.support.planting import plant
from tests.support.simulated.engine import deployment, worker_processes


@pytest.fixture
def switches(tmp_path, monkeypatch):
    code = f"from tests.support.simulated.worker import main\nmain({str(tmp_path)!r})"
    for name, value in (plant(tmp_path, code) | {"TANDEM_CACHE_DIR": str(tmp_path / "records")}).items():
        monkeypatch.setenv(name, value)
    return tmp_path


@pytest.fixture
def start(switches):
    with contextlib.ExitStack() as engines:

        def start(replicas=1, **settings):
            deployments = [deployment(data_parallel_size=replicas, **settings)] * replicas
            engine = engines.enter_context(contextlib.closing(AsyncEngine(*deployments)))
            engine.start()
            assert worker_processes()  # or the check for leaks below could never fail
            return engine

        yield start
    assert not worker_processes()
