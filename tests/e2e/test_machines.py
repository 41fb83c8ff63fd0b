"""Two machines, played by two network namespaces that this test makes and joins with a virtual cable."""

import contextlib
import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.models.checkpoints import oracle, write_checkpoint
from tests.support.served import Client, Reply, ids
from tests.support.server import TANDEM, launch
from tests.support.shared import MODELS, SHARED, needs_shared

MASTER = "10.77.0.1"
STEP_TIMEOUT = 5

# The server listens inside the first namespace, so its client runs there too.
_STREAM = """
import sys, httpx
with httpx.stream("POST", sys.argv[1] + "/v1/completions", content=sys.argv[2], timeout=200, trust_env=False,
                  headers={"Content-Type": "application/json"}) as response:
    for line in response.iter_lines():
        if line.startswith("data: {"):
            print(line[5:], flush=True)
"""


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@pytest.fixture
def machines():
    names = [f"tandem-{os.getpid()}-{index}" for index in range(2)]
    with contextlib.ExitStack() as cleanup:
        try:
            for name in names:
                ip("netns", "add", name)
                cleanup.callback(ip, "netns", "delete", name)
            ip("-n", names[0], "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", names[1])
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("making network namespaces needs Linux, iproute2 and root")
        for index, name in enumerate(names):
            ip("-n", name, "address", "add", f"10.77.0.{index + 1}/24", "dev", "cable")
            ip("-n", name, "link", "set", "cable", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names


def on(machine, *command):
    return ["ip", "netns", "exec", machine, *map(str, command)]


@contextlib.contextmanager
def cluster(machines, folders, *flags):
    common = ("-pp", 2, "--nnodes", 2, "--master-addr", MASTER, "--num-speculative-tokens", 3, *flags)
    with (
        launch(*on(machines[1], *TANDEM, "serve", folders[1], *common, "--node-rank", 1)) as node,
        launch(*on(machines[0], *TANDEM, "serve", folders[0], *common)) as master,
    ):
        yield master.wait_until_ready(), node


@contextlib.contextmanager
def stream(machine, url, prompt, max_tokens):
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
    body |= {"ignore_eos": True, "stream": True, "return_token_ids": True}
    command = on(machine, sys.executable, "-c", _STREAM, url, json.dumps(body))
    with subprocess.Popen(command, stdout=subprocess.PIPE) as client:
        yield map(json.loads, client.stdout)


def test_a_stream_outlives_a_short_cut_and_gets_an_error_from_a_lasting_one(machines, tmp_path):
    folder = write_checkpoint(tmp_path / "first")
    folders = [folder, shutil.copytree(folder, tmp_path / "second")]
    with cluster(machines, folders, "--step-timeout", STEP_TIMEOUT) as (master, node):
        with stream(machines[0], master.url, ids(100), 60) as events:
            first = next(events)
            ip("-n", machines[1], "link", "set", "cable", "down")
            master.wait_for("Restarting the workers")
            ip("-n", machines[1], "link", "set", "cable", "up")
            tokens = [token for event in [first, *events] for token in event["choices"][0].get("token_ids") or []]
        assert len(tokens) == 60
        Client(master, oracle(folder)).assert_greedy(Reply(ids(100), tokens))

        with stream(machines[0], master.url, ids(10), 3000) as events:
            next(events)
            ip("-n", machines[1], "link", "set", "cable", "down")
            *_, last = events
        assert "Node 1 did not connect" in last["error"]["message"]
        assert master.process.wait(60) != 0
        node.wait_for("(?s)Lost the master.*Lost the master", 60)


@needs_shared
@pytest.mark.skipif(not os.environ.get("TANDEM_TEST_SLOW"), reason="takes minutes; set TANDEM_TEST_SLOW=1")
def test_two_stages_on_two_machines_give_the_known_answers(machines):
    with cluster(machines, [MODELS / "mini-bf16"] * 2) as (master, node):
        check = on(machines[0], sys.executable, SHARED / "conformance.py", f"{master.url}/v1")
        subprocess.run([*check, "--groups", "text,reasoning,tools,vision,logprobs"], check=True)
        master.process.terminate()
        assert node.process.wait(60) == 0
