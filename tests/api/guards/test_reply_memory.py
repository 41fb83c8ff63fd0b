"""Replies that are far larger than their requests, and clients that do not read them."""

import json
import socket
import time
import tracemalloc

import pytest

from tandem import connections
from tandem.api.guards import reply_memory
from tests.support.scripted import scripted_server, user, wait_until

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
MIB = 1 << 20
HI = {"messages": [user("Hi")]}
SCORED = {"logprobs": True, "top_logprobs": 20}


@pytest.fixture(scope="module")
def tight_server(chat_folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(connections, "REQUEST_SECONDS", 1.0)  # The server then checks its connections every 0.1 s.
        with scripted_server(chat_folder, max_model_len=262_144, request_memory_gb=0.04) as client:
            yield client


@pytest.fixture
def tight(tight_server):
    tight_server.engine.reset()
    yield tight_server
    wait_until(lambda: tight_server.service.memory.used == 0)


@pytest.mark.parametrize(
    ("path", "body", "costly"),
    [
        (COMPLETIONS, {"prompt": [5] * 5000}, {"prompt_logprobs": 20}),
        (COMPLETIONS, {"prompt": [5] * 5000, "logprobs": 20}, {"echo": True}),
        (COMPLETIONS, {"prompt": [5] * 12_000, "n": 100}, {"return_token_ids": True}),
        (COMPLETIONS, {"prompt": "a b " * 50_000, "truncate_prompt_tokens": 9, "n": 100}, {"echo": True}),
        (CHAT, HI | {"n": 64, "max_tokens": 2000}, SCORED),
        (RESPONSES, {"input": "Hi"}, {"metadata": {"a": "x" * 4 * MIB}}),
        (RESPONSES, {"input": "Hi"}, {"prompt_cache_key": "x" * 4 * MIB}),
    ],
)
def test_a_reply_that_cannot_fit_is_refused_before_it_is_generated(tight, path, body, costly):
    refusal = tight.post(path, json=body | costly)
    assert refusal.status_code == 413 and "of its reply" in refusal.text and not tight.engine.generations
    tight.ok(path, **body)


def test_fields_that_every_heartbeat_repeats_have_a_limit_of_their_own(api):
    refusal = api.post(RESPONSES, json={"input": "Hi", "metadata": {"a": "x" * 8 * MIB}})
    assert refusal.status_code == 413 and "`metadata`" in refusal.text


def test_an_answer_without_a_limit_is_charged_as_its_log_probabilities_grow(tight, monkeypatch):
    monkeypatch.setattr(reply_memory, "_BYTES_PER_LOGPROB", 40_000)  # About 40 tokens fit.
    monkeypatch.setattr(reply_memory, "_RESERVED_TOKENS", 4)
    monkeypatch.setattr(reply_memory, "_RESERVED_TOKENS_IF_STREAMED", 4)
    tight.engine.say("</think>" + "1" * 25)
    assert tight.chat(**SCORED)["choices"][0]["message"]["content"] == "1" * 25
    tight.engine.say("</think>" + "1" * 90, pause=0.002)
    refusal = tight.post(CHAT, json=HI | SCORED)
    assert refusal.status_code == 413 and tight.engine.generations[-1].over
    assert tight.events(CHAT, **HI, **SCORED)[-1]["choices"][0]["finish_reason"] == "stop"
    assert tight.events(RESPONSES, input="Hi", top_logprobs=20)[-1]["type"] == "response.failed"


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, HI | SCORED | {"max_tokens": 400}),
        (COMPLETIONS, {"prompt": [5] * 400, "max_tokens": 1, "prompt_logprobs": 20, "stream": True}),
        (RESPONSES, {"input": "Hi", "top_logprobs": 20, "max_output_tokens": 400, "stream": True}),
        (RESPONSES, {"input": "Hi", "metadata": {"a": "x" * 2 * MIB}, "stream": True}),
    ],
)
def test_a_reply_stays_within_its_charge(tight, path, body):
    tight.engine.say("</think>" + "1" * 398, stall=0.05, step=50)
    content = json.dumps(body).encode()
    charged = []
    tight.engine.cached_prefix = lambda request: charged.append(tight.service.memory.used) or 0
    tracemalloc.start()
    with tight.stream("POST", path, content=content) as reply:
        size = sum(map(len, reply.iter_raw()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    del tight.engine.cached_prefix
    assert reply.status_code == 200 and 300_000 < size < peak < charged[0] + MIB  # The client's buffers count too.


def request_large_reply(api, path, body):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    client.connect(("127.0.0.1", api.base_url.port))
    content = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(content)}\r\n\r\n"
    client.sendall(head.encode() + content)
    assert client.recv(12) == b"HTTP/1.1 200"
    return client


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_stops_reading_is_dropped_and_its_memory_is_freed(tight, monkeypatch, stream):
    body = {"messages": [user("Hi"), {"role": "assistant", "content": "a" * 80_000}], "stream": stream}
    with request_large_reply(tight, CHAT, body | {"echo": True, "n": 100, "truncate_prompt_tokens": 9}):
        time.sleep(0.2)
        assert tight.service.memory.used > 8_000_000
        monkeypatch.setattr(connections, "UNREAD_SECONDS", 0.2)
        wait_until(lambda: tight.service.memory.used == 0 and tight.service.open_requests == 0)
