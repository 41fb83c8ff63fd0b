"""Real workers restart after files have changed or gone under the running server."""

import os
import shutil
import sys

import psutil
import pytest

from tandem.checkpoint.safetensors_index import read_header
from tests.support.models.checkpoints import oracle, write_checkpoint
from tests.support.served import Client, ids
from tests.support.server import serve


def kill_a_worker(client):
    psutil.Process(client.status()["ranks"][0]["pid"]).kill()
    client.server.wait_for("Restarting the workers")


def test_a_restart_needs_neither_the_temporary_folder_nor_the_cache_folder(tmp_path):
    folder, scratch = write_checkpoint(tmp_path / "model"), tmp_path / "José"
    scratch.mkdir()
    environment = dict.fromkeys(["TMPDIR", "TEMP", "TMP", "TANDEM_CACHE_DIR"], scratch)
    with serve(folder, "-pp", 2, env=environment) as server:
        client = Client(server, oracle(folder))
        shutil.rmtree(scratch, ignore_errors=sys.platform == "win32")  # Windows keeps the log that is open.
        kill_a_worker(client)
        client.ask(ids(20))


@pytest.mark.skipif(not os.environ.get("TANDEM_TEST_SLOW"), reason="starts four workers; set TANDEM_TEST_SLOW=1")
@pytest.mark.parametrize("tensor", ["embed_tokens.weight", "visual.blocks.0.attn.qkv.weight"])
def test_weights_that_changed_on_disk_are_never_served(tmp_path, tensor):
    folder = write_checkpoint(tmp_path / "model", vision=True)
    file = folder / "model.safetensors"
    (stored,) = [one for one in read_header(file) if one.name.endswith(tensor)]
    with serve(folder) as server:
        client = Client(server, None)
        with file.open("r+b") as weights:  # A row that the canary never reads.
            weights.seek(stored.offset + 2 * stored.shape[1])
            weights.write(bytes(2 * stored.shape[1]))
        kill_a_worker(client)
        reply = client.stream(ids(20))
        assert reply.tokens == [] and str(file) in reply.error
        assert server.process.wait(60) != 0 and str(file) in server.log()
