"""The recipe for several machines: `deploy/router.py` with the real vllm-router, in front of two servers."""

import contextlib
import importlib.util
import itertools
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.support.models.checkpoints import write_checkpoint
from tests.support.planting import PROJECT
from tests.support.server import TANDEM, launch
from tests.support.waiting import until

KEY = "shared-by-both-servers"
APIS = ("chat/completions", "messages", "responses")

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm_router"), reason="vllm-router is for x86-64 Linux")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The router, and the two servers."""
    model = write_checkpoint(tmp_path_factory.mktemp("model"), layers=4, mtp=False)
    serve = (*TANDEM, "serve", model, "--port", 0, "--devices", "cpu", "--served-model-name", "m", "--api-key", KEY)
    with launch(*serve) as first, launch(*serve) as second:
        urls = [server.wait_until_ready().url for server in (first, second)]
        port, metrics_port = free_ports(2)
        flags = ("--port", port, "--prometheus-port", metrics_port)
        with launch(sys.executable, PROJECT / "deploy/router.py", *urls, *flags, env={"TANDEM_API_KEY": KEY}) as router:
            router.url = f"http://127.0.0.1:{port}"
            until(lambda: port in {address.port for address in listening(router)})
            yield router, [first, second]


def listening(router):
    return [one.laddr for one in psutil.Process(router.process.pid).net_connections() if one.status == "LISTEN"]


class Conversation:
    """One client's conversation in one API."""

    def __init__(self, url, api, name):
        self.url, self.api, self.name = f"{url}/v1/{api}", api, name
        self.headers = {"Authorization": f"Bearer {KEY}", "x-session-id": name}
        self.retries = 0
        self.history = []
        self.prompt_tokens = 0

    def take_turn(self):
        """Returns how many tokens of the previous turn's prompt were not found in the cache."""
        self.history.append({"role": "user", "content": f"{self.name} asks question {len(self.history)}. " * 6})
        body = {"messages": self.history, "max_tokens": 2}
        if self.api == "responses":
            body = {"input": self.history, "max_output_tokens": 2}
        while (
            response := httpx.post(self.url, json=body | {"model": "m"}, headers=self.headers, timeout=300)
        ).is_server_error and self.retries < 30:
            self.retries += 1  # The SDKs and the agents retry too.
            time.sleep(0.5)
        assert response.status_code == 200, response.text
        self.history.append({"role": "assistant", "content": "An answer."})
        usage = response.json()["usage"]
        if self.api == "messages":
            cached = usage["cache_read_input_tokens"]
            total = usage["input_tokens"] + cached + usage.get("cache_creation_input_tokens", 0)
        else:
            name = "input_tokens" if self.api == "responses" else "prompt_tokens"
            cached, total = usage[f"{name}_details"]["cached_tokens"], usage[name]
        previous, self.prompt_tokens = self.prompt_tokens, total
        return previous - cached


def answered(server):
    return server.log().count(" prompt tokens ")


def two_for_each_api_on_different_servers(router, servers):
    """Returns six conversations after their first turn. The hash depends on the ports, so names are tried in turn."""
    found = {}
    for number in itertools.count():
        api = APIS[len(found) // 2]
        conversation, before = Conversation(router.url, api, f"{number} session"), list(map(answered, servers))
        conversation.take_turn()
        until(lambda before=before: list(map(answered, servers)) != before)
        found.setdefault((api, answered(servers[0]) > before[0]), conversation)
        if len(found) == 6:
            return list(found.values())


def hits_at_once(conversations):
    """Returns, for each conversation's next turn, whether all but the previous prompt's last few tokens were cached."""
    with ThreadPoolExecutor(len(conversations)) as threads:
        return [missed <= 64 for missed in threads.map(Conversation.take_turn, conversations)]


def test_the_router_listens_only_on_loopback_and_asks_for_the_key(cluster):
    router, servers = cluster
    assert {address.ip for address in listening(router)} == {"127.0.0.1"}
    body = {"model": "m", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
    for headers in ({}, {"Authorization": "Bearer wrong"}):
        for path in (*(f"v1/{api}" for api in APIS), f"remove_worker?url={servers[0].url}"):
            assert httpx.post(f"{router.url}/{path}", json=body, headers=headers).status_code == 401


def test_six_conversations_hit_the_cache_and_go_on_when_a_server_dies(cluster):
    router, servers = cluster
    conversations = two_for_each_api_on_different_servers(router, servers)
    assert min(one.prompt_tokens for one in conversations) > 128
    for _ in range(2):
        for one in conversations:  # One client's bad requests must not make the router give up on a server.
            refused = [
                httpx.post(
                    one.url, json={"model": "m", "messages": [], "input": [], "temperature": -1}, headers=one.headers
                )
                for _ in range(2)
            ]
            assert {response.status_code for response in refused} == {400}
        assert hits_at_once(conversations) == [True] * 6
    assert [one.retries for one in conversations] == [0] * 6

    servers[0].process.kill()
    servers[0].process.wait()
    assert sorted(hits_at_once(conversations)) == [False] * 3 + [True] * 3
    assert not any(one.retries for one in conversations if one.api == "chat/completions")
    assert hits_at_once(conversations) == [True] * 6
