"""No worker outlives `tandem serve`, however it ends. The ranks are simulated; the processes and signals are real."""

import contextlib
import json
import signal
import socket
import sys

import httpx
import psutil
import pytest

from tests.support.models.checkpoints import write_checkpoint
from tests.support.planting import plant
from tests.support.server import TANDEM, launch, serve
from tests.support.waiting import until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), vocab_size=512)


@pytest.fixture
def environment(tmp_path):
    return plant(tmp_path, f"from tests.support.simulated.worker import main\nmain({str(tmp_path)!r})")


@pytest.fixture
def server(folder, environment):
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


def test_a_stream_outlives_a_kill_while_silent_connections_outnumber_the_open_files(folder, environment, open_files):
    limited = ("sh", "-c", 'ulimit -Sn 64 && ulimit -Hn 1024 && exec "$@"', "sh")
    body = {"prompt": [1, 2], "max_tokens": 2000, "ignore_eos": True, "stream": True}
    with (
        launch(*limited, *TANDEM, "serve", folder, "--port", 0, "-pp", 2, env=environment) as server,
        contextlib.ExitStack() as silent,
    ):
        ranks, url = workers(server.wait_until_ready()), httpx.URL(server.url)
        assert psutil.Process(server.process.pid).rlimit(psutil.RLIMIT_NOFILE) == (1024, 1024)
        with httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=100) as response:
            lines = filter(None, response.iter_lines())
            next(lines)
            ranks[0].suspend()
            for _ in range(1100):
                silent.enter_context(socket.create_connection((url.host, url.port)))
            until(lambda: psutil.Process(server.process.pid).num_fds() > 700)
            ranks[0].kill()
            *_, last, _ = lines
        assert json.loads(last[5:])["choices"][0]["finish_reason"] == "length"
        assert "The workers are back" in server.log() and "Traceback" not in server.log()


def test_vllms_sleep_routes_end_the_workers_and_a_stream_gets_heartbeats_while_they_return(folder, environment):
    flags = ("-dp", 2, "--enable-sleep-mode", "--heartbeat-seconds", 0.02)
    with serve(folder, *flags, env=environment) as server, httpx.Client(base_url=server.url, timeout=100) as http:
        ranks = workers(server)
        assert http.post("/sleep?level=2").json() == http.get("/is_sleeping").json() == {"is_sleeping": True}
        assert len(ranks) == 2 and all(map(has_ended, ranks)) and http.get("/health").status_code == 200
        assert 'sleep_state="discard_all"} 1.0' in http.get("/metrics").text

        body = {"prompt": [1, 2], "max_tokens": 3, "ignore_eos": True, "stream": True}
        *earlier, last, _ = filter(None, http.post("/v1/completions", json=body).text.splitlines())
        assert len(earlier) > 3 and json.loads(last[5:])["choices"][0]["finish_reason"] == "length"
        http.post("/sleep")
        assert http.post("/wake_up").json() == {"is_sleeping": False} and len(workers(server)) == 2


def test_what_the_flags_rule_out_is_a_400_that_names_them(folder, environment):
    with (
        serve(folder, "--max-queued-requests", 20, "--max-num-seqs", 4, env=environment) as server,
        httpx.Client(base_url=server.url, timeout=100) as http,
    ):
        fits, never = (http.post("/v1/completions", json={"prompt": [1], "max_tokens": 1, "n": n}) for n in (24, 32))
        assert len(fits.json()["choices"]) == 24
        assert never.status_code == 400 and "--max-queued-requests" in never.text
        refusal = http.post("/sleep")
        assert refusal.status_code == 400 and "--enable-sleep-mode" in refusal.text
