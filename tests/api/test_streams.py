"""Silence, failures, and clients that leave or stop reading."""

import contextlib
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tandem.chat.grammar.compiler import GrammarCompiler
from tandem.errors import RequestError
from tests.support.scripted import call, scripted_server, tool, user, wait_until

WRITE = tool("write", text={"type": "string"})
BODIES = {
    "/v1/chat/completions": {"messages": [user("Hi")], "tools": [WRITE]},
    "/v1/responses": {"input": "Hi", "tools": [{"type": "function", **WRITE["function"]}]},
    "/v1/messages": {
        "messages": [user("Hi")],
        "tools": [{"name": "write", "input_schema": WRITE["function"]["parameters"]}],
    },
}


@contextlib.contextmanager
def unread_request(api, path, body):
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect((api.base_url.host, api.base_url.port))
        data = json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
        connection.sendall(head.encode() + data)
        wait_until(lambda: api.engine.generations)
        yield


def finished(api, reason):
    return api.get("/status").json()["totals"]["requests"][reason]


@pytest.mark.parametrize("path", BODIES)
def test_a_stall_gets_real_events_and_arguments_stream_as_they_are_made(chat_folder, path):
    with scripted_server(chat_folder, heartbeat_seconds=0.02) as api:
        api.engine.say("", stall=600)
        with api.stream("POST", path, json=BODIES[path] | {"stream": True}) as response:
            data = (line for line in response.iter_lines() if line.startswith("data: {"))
            heartbeat = [json.loads(next(data)[6:]) for _ in range(4)][-1]
        assert heartbeat.get("type") in ("ping", "response.in_progress") or heartbeat["choices"][0]["delta"] == {}
        api.engine.say("</think>" + call("write", text="7" * 3000), step=30, pause=0.001)
        assert sum("7" * 25 in json.dumps(event) for event in api.events(path, **BODIES[path])) > 50


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("timing", [{"stall": 600}, {"pause": 600}])
def test_leaving_aborts_every_choice(api, stream, timing):
    before = finished(api, "abort")
    api.engine.say("a long answer", **timing)
    with unread_request(api, "/v1/completions", {"prompt": "Hi", "n": 2, "stream": stream}):
        wait_until(lambda: api.engine.stats().running == 2)
    wait_until(lambda: api.engine.stats().running == 0 and api.get("/load").json() == {"server_load": 0})
    assert finished(api, "abort") == before + 2


def test_a_client_that_stops_reading_holds_up_nobody(api):
    before = finished(api, "stop")
    api.engine.say("7" * 4000, "Hi", step=20)
    body = {"messages": [user("Hi")], "stream": True, "logprobs": True, "top_logprobs": 20}
    with unread_request(api, "/v1/chat/completions", body):
        wait_until(lambda: finished(api, "stop") == before + 1)
        assert api.ok("/v1/completions", prompt="x")["choices"][0]["text"] == "Hi"


def test_slow_grammars_hold_up_nobody(api, monkeypatch):
    release, compiling, original = threading.Event(), [], GrammarCompiler.compile

    def slow(self, output, *others):
        if output:
            compiling.append(output)
            release.wait(120)
        return original(self, output, *others)

    monkeypatch.setattr(GrammarCompiler, "compile", slow)
    with ThreadPoolExecutor(12) as pool:
        stuck = [pool.submit(api.chat, guided_regex="7") for _ in range(12)]
        try:
            wait_until(lambda: len(compiling) == 12)
            assert api.chat()["choices"][0]["message"]["content"] == "Hello."
        finally:
            release.set()
    assert [future.result()["choices"][0]["message"]["content"] for future in stuck] == ["7"] * 12


@pytest.mark.parametrize("path", BODIES)
def test_an_engine_error_is_never_a_finished_answer(api, path):
    api.engine.say("some text", error="The logits were not finite.")
    response = api.post(path, json=BODIES[path])
    assert (response.status_code, response.json()["error"]["message"]) == (500, "The logits were not finite.")
    last = api.events(path, **BODIES[path])[-1]
    assert last.get("response", last)["error"]["message"] == "The logits were not finite."


def test_a_full_queue_is_a_429_with_retry_after(api):
    api.engine.refusal = RequestError("The queue is full.", status=429)
    response = api.post("/v1/completions", json={"prompt": "Hi", "stream": True})
    assert response.status_code == 429 and int(response.headers["retry-after"]) > 0
