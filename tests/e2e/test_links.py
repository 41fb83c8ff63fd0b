"""Real servers over each host transport, held to transformers."""

import importlib.util

import pytest

from tests.support import stand_in_card
from tests.support.models.checkpoints import oracle, write_checkpoint
from tests.support.served import Client, ids
from tests.support.server import serve

FLAGS = ("--devices", "cpu", "--max-model-len", 2200, "--max-num-batched-tokens", 2100, "--max-num-seqs", 2)
FLAGS += ("--num-speculative-tokens", 2, "-tp", 2)
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(
    ("flags", "faults", "transport", "prompt"),
    [
        (("--screen-head",), {}, "shm", 2090),  # four microbatches
        (("--link", "shm-staged", "-pp", 2), {}, "shm-staged", 1100),
        ((), {"shared_memory": False}, "gloo", 1100),
        pytest.param(("--link", "shm-polling"), {"polling": "sound"}, "shm-polling", 20, marks=needs_triton),
        pytest.param(("--link", "shm-polling"), {"polling": "deaf"}, "shm", 20, marks=needs_triton),
    ],
)
def test_answers_are_right_over_each_transport(folder, tmp_path, flags, faults, transport, prompt):
    with serve(folder, *FLAGS, *flags, env=stand_in_card.environment(tmp_path, **faults)) as server:
        client = Client(server, oracle(folder))
        with client.http:
            client.ask(ids(prompt), 4)
            assert client.status()["transport"] == transport
        assert server.log().count("Not using shared memory") == (transport == "gloo")
