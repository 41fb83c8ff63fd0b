"""Clients cannot take the open files that a restart needs."""

import contextlib
import socket
import sys
from functools import partial

import httpx
import psutil
import pytest

from tests.support.models.checkpoints import oracle, write_checkpoint
from tests.support.served import Client, ids, together
from tests.support.server import TANDEM, launch


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such limit")
def test_streams_resume_when_a_worker_dies_among_more_connections_than_open_files(tmp_path, open_files):
    folder = write_checkpoint(tmp_path, layers=2, mtp=False)
    limited = ("sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh")  # the hard limit too, so that it cannot be raised
    with launch(*limited, *TANDEM, "serve", folder, "--port", 0) as server, contextlib.ExitStack() as idle:
        client = Client(server.wait_until_ready(), oracle(folder))
        worker = psutil.Process(client.status()["ranks"][0]["pid"])
        address, progress = ("127.0.0.1", httpx.URL(server.url).port), []

        def flood_and_kill(tokens):
            if tokens and not progress:
                worker.suspend()
                progress.append(len(tokens))
                for _ in range(1100):
                    idle.enter_context(socket.create_connection(address))
                assert httpx.get(f"{server.url}/ping", timeout=60).status_code == 200
                assert 700 < psutil.Process(server.process.pid).num_fds() < 900
                worker.kill()

        together(partial(client.ask, ids(20), 300, on_tokens=flood_and_kill), partial(client.ask, ids(30, 1), 300))
        assert progress[0] < 300 and client.stats()["restarts"] == 1
        assert "Traceback" not in server.log() and "Too many open files" not in server.log()
