"""Real ranks resume from the disk after `kill -9`. Set TANDEM_TEST_SLOW=1 for the miniature, with either drafter."""

import json
import os

import pytest

from tests.support.corruption import Corrupter
from tests.support.models.checkpoints import oracle, write_checkpoint
from tests.support.served import Client, ids
from tests.support.server import serve
from tests.support.shared import MODELS, needs_shared
from tests.support.waiting import until


def kill_once_written(client):
    until(lambda: not client.status()["disk_cache"]["writing"])
    client.server.process.kill()


def test_restored_state_gives_transformers_answer_and_a_damaged_file_misses(tmp_path):
    folder, flags = write_checkpoint(tmp_path / "model"), ("-pp", 2, "--disk-cache", tmp_path / "Zoë's cache")
    with serve(folder, *flags) as server:
        client = Client(server, oracle(folder))
        replies = [client.ask(ids(length, length), 40) for length in (200, 100)]
        kill_once_written(client)
    damaged = list(tmp_path.glob("*/tandem-cache/99-*.state.1")) + list(tmp_path.glob("*/tandem-cache/139-*.kv.0"))
    assert len(damaged) == 2
    for file in damaged:
        os.truncate(file, 1000)
    with serve(folder, *flags) as server:
        client = Client(server, oracle(folder))
        assert [client.ask(one.prompt + one.tokens + ids(9), 12).cached for one in replies] == [239, 0]


@needs_shared
@pytest.mark.skipif(not os.environ.get("TANDEM_TEST_SLOW"), reason="takes minutes; set TANDEM_TEST_SLOW=1")
@pytest.mark.parametrize("drafter", [(), ("--draft-model", MODELS / "mini-dflash2")], ids=["mtp", "dflash"])
@pytest.mark.parametrize("split", ["-tp", "-pp"])
def test_the_miniatures_restored_answers_and_drafts_equal_uncached_ones(tmp_path, split, drafter):
    flags = (split, 2, *drafter, "--num-speculative-tokens", 3, "--disk-cache", tmp_path)
    story = "The secret code is 48151. " + "The fox ran to the river. " * 40
    messages = [{"role": "user", "content": story + "What is the secret code?"}]
    body = {"messages": messages, "temperature": 0, "chat_template_kwargs": {"enable_thinking": False}}

    def ask(client, **fields):
        reply = client.http.post("/v1/chat/completions", json=body | fields).json()
        answer = reply["choices"][0]["message"]["content"], reply["timings"]["draft_n_accepted"]
        return answer, reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["usage"]["prompt_tokens"]

    with serve(MODELS / "mini-bf16", *flags) as server:
        (code, _), _, length = ask(client := Client(server, None))
        kill_once_written(client)
    assert "48151" in code
    messages += [{"role": "assistant", "content": code}, {"role": "user", "content": "Count from 1 to 20."}]
    with serve(MODELS / "mini-bf16", *flags) as server:
        (restored, hit, _), (fresh, miss, _) = ask(client := Client(server, None)), ask(client, cache_salt="new")
    assert restored == fresh and restored[1] > 0 and hit >= length - 8 and miss == 0


@needs_shared
@pytest.mark.skipif(not os.environ.get("TANDEM_TEST_SLOW"), reason="takes a minute; set TANDEM_TEST_SLOW=1")
def test_the_miniature_answers_rightly_after_a_corrupted_worker_has_written_and_died(tmp_path):
    cases = json.loads((MODELS / "cases.json").read_text(encoding="utf-8"))
    (case,) = [case for case in cases if case["name"] == "needle-8"]
    corrupter, right = Corrupter(tmp_path), case["expect"]["text"]

    def ask(client):
        reply = client.http.post("/v1" + case["path"], json=case["body"] | {"temperature": 0, "max_tokens": 20}).json()
        return reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    with serve(MODELS / "mini-bf16", "--disk-cache", tmp_path, env=corrupter.environment) as server:
        client = Client(server, None)
        corrupter.corrupt(client.status()["ranks"][0]["pid"])
        assert ask(client)[0] != right
        until(lambda: client.status()["restarts"])
        assert client.status()["disk_cache"]["written_bytes"] > 0
        assert ask(client) == (right, 0)
        kill_once_written(client)
    with serve(MODELS / "mini-bf16", "--disk-cache", tmp_path) as server:
        answer, cached = ask(Client(server, None))
    assert answer == right and cached > 0
