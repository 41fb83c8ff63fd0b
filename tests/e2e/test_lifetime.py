"""No worker outlives `tandem serve`, however it ends. The ranks are simulated; the processes and signals are real."""

import json
import signal
import sys

import httpx
import psutil
import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.planting import plant
from tests.support.server import serve
from tests.support.waiting import until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), vocab_size=512)


@pytest.fixture
def server(folder, tmp_path):
    environment = plant(tmp_path, f"from tests.support.simulated_worker import main\nmain({str(tmp_path)!r})")
    with serve(folder, "-pp", 2, "--shutdown-timeout", 100, env=environment) as server:
        yield server


def workers(server):
    return [psutil.Process(rank["pid"]) for rank in httpx.get(f"{server.url}/status").json()["ranks"]]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_open_streams_finish_and_then_ends_every_worker(server, number):
    ranks = workers(server)
    body = {"prompt": [1, 2], "max_tokens": 600, "ignore_eos": True, "stream": True}
    with httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=100) as response:
        lines = filter(None, response.iter_lines())
        next(lines)
        server.process.send_signal(number)
        *_, last, done = lines
    assert (json.loads(last[5:])["choices"][0]["finish_reason"], done) == ("length", "data: [DONE]")
    assert server.process.wait(60) == 0
    assert all(map(has_ended, ranks))


def test_even_a_frozen_worker_ends_with_a_killed_front_end(server):
    ranks = workers(server)
    ranks[0].suspend()
    server.process.kill()
    until(lambda: all(map(has_ended, ranks)), 30)


def test_repeated_failure_exits_non_zero_with_the_workers_last_words(server, tmp_path):
    (tmp_path / "broken").touch()
    workers(server)[1].kill()
    assert server.process.wait(100) != 0
    assert "the driver is gone" in server.log()
