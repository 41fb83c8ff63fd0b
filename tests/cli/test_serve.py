"""The life of `tandem serve`: its port, its signals and its exit codes."""

import contextlib
import json
import shutil
import signal
import socket
import sys
import time

import httpx
import psutil
import pytest

from tandem.cli.listener import claim, open_to_clients
from tandem.errors import TandemError
from tests.support.models.checkpoints import write_checkpoint
from tests.support.server import TANDEM, ServerExited, launch, serve

posix = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), layers=2, mtp=False, max_position_embeddings=65536)


def stream(server, tokens):
    body = {"prompt": [5, 6, 7], "max_tokens": tokens, "ignore_eos": True, "stream": True}
    body["stream_options"] = {"include_usage": True}
    return httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=120)


def test_a_claimed_port_is_closed_to_clients_and_to_other_servers():
    with claim("127.0.0.1", 0) as listener:
        address = listener.getsockname()
        with pytest.raises(TandemError, match=f"Port {address[1]} .* already in use"):
            claim(*address)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
        open_to_clients(listener)
        with socket.create_connection(address):
            listener.accept()[0].close()
    with claim(*address) as again:  # though the closed connection lingers
        open_to_clients(again)


def test_a_taken_port_is_reported_before_the_model_is_looked_at(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(ServerExited) as exit:
        serve(tmp_path, "--port", taken.getsockname()[1]).__enter__()
    assert exit.value.code == 1
    assert "already in use" in exit.value.log
    assert "Traceback" not in exit.value.log


@posix
def test_sigterm_lets_a_running_request_finish(model, tmp_path):
    with serve(model, "--shutdown-timeout", "120", "--log-file", tmp_path / "log") as server:
        workers = psutil.Process(server.process.pid).children(recursive=True)
        with stream(server, 400) as response:
            lines = response.iter_lines()
            next(lines)
            for worker in workers:  # so that the request cannot end before the signal is seen
                worker.suspend()
            server.process.terminate()
            server.wait_for("Stopping")
            while httpx.get(f"{server.url}/health").status_code == 200:
                time.sleep(0.05)
            assert httpx.post(f"{server.url}/v1/completions", json={"prompt": [5]}).status_code == 503
            for worker in workers:
                worker.resume()
            events = [line[6:] for line in lines if line.startswith("data: ")]
        assert (json.loads(events[-2])["usage"]["completion_tokens"], events[-1]) == (400, "[DONE]")
        assert server.process.wait(60) == 0
        assert workers and not psutil.wait_procs(workers, 10)[1]
        assert "Ready at" in (tmp_path / "log").read_text(encoding="utf-8")


@posix
def test_a_second_ctrl_c_aborts(model):
    with serve(model, "--shutdown-timeout", "600") as server:
        workers = psutil.Process(server.process.pid).children(recursive=True)
        with stream(server, 60_000) as response:
            lines = response.iter_lines()
            next(lines)
            server.process.send_signal(signal.SIGINT)
            server.wait_for("Stopping")
            server.process.send_signal(signal.SIGINT)
            assert any('"error"' in line for line in lines)
        assert server.process.wait(60) == 130
        assert not psutil.wait_procs(workers, 10)[1]
        assert "Traceback" not in server.log()


@posix
def test_a_signal_during_start_up_leaves_no_worker(model):
    with launch(*TANDEM, "serve", model, "--port", "0", "--devices", "cpu,cpu") as server:
        while len(workers := psutil.Process(server.process.pid).children(recursive=True)) < 2:
            assert server.process.poll() is None
            time.sleep(0.05)
        server.process.terminate()
        assert server.process.wait(60) == 130
        assert not psutil.wait_procs(workers, 10)[1]
        assert "Ready at" not in server.log()
        assert "Traceback" not in server.log()


SIGNAL_IN_GENERATED_CODE = """
import runpy, signal, tandem.api.app
# Defining a dataclass runs such code. After a KeyboardInterrupt there, `python -m` ends by killing itself.
tandem.api.app.create_app = lambda *_: exec("signal.raise_signal(signal.SIGTERM)")
runpy.run_module("tandem", run_name="__main__")
"""


SIGNAL_IN_FINALIZER = """
import runpy, signal, weakref, tandem.api.app
# Python discards an exception that a finalizer raises.
tandem.api.app.create_app = lambda *_: weakref.finalize(set(), signal.raise_signal, signal.SIGTERM)
runpy.run_module("tandem", run_name="__main__")
"""


@posix
@pytest.mark.parametrize("script", [SIGNAL_IN_GENERATED_CODE, SIGNAL_IN_FINALIZER], ids=["generated code", "finalizer"])
def test_a_signal_while_the_api_loads_stops_the_start_cleanly(model, tmp_path, script):
    (tmp_path / "server.py").write_text(script, encoding="utf-8")
    command = (sys.executable, "-m", "server", "serve", model, "--port", "0", "--devices", "cpu")
    with launch(*command, cwd=tmp_path) as server:
        assert server.process.wait(60) == 130
        assert "Ready at" not in server.log() and "Traceback" not in server.log()


def test_a_broken_tokenizer_stops_the_workers_that_are_starting_and_records_no_fault(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    (folder / "tokenizer.json").write_text('{"model": "none"}', encoding="utf-8")
    cache = tmp_path / "cache"
    with launch(*TANDEM, "serve", folder, "--port", "0", "--devices", "cpu", env={"TANDEM_CACHE_DIR": cache}) as server:
        children = set()
        while server.process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                children.update(psutil.Process(server.process.pid).children(recursive=True))
            time.sleep(0.02)
        assert server.process.returncode == 1
        assert "Cannot load" in server.log() and "Traceback" not in server.log()
        assert not psutil.wait_procs(children, 10)[1]
    assert sorted(path.name for path in cache.glob("runs/*/*")) == ["log.txt", "run.json"]


def test_an_engine_that_cannot_come_back_exits_with_its_last_words(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    with serve(folder) as server:
        (folder / "model.safetensors").unlink()
        psutil.Process(httpx.get(f"{server.url}/status").json()["ranks"][0]["pid"]).kill()
        assert server.process.wait(300) == 1
        assert "safetensors" in server.log().partition("tandem: error: The engine has stopped for good.")[2]
