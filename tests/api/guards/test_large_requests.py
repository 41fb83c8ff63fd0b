"""Large requests, scaled down with the budget. benchmarks/front_end.py measures them at full size."""

import asyncio
import http.client
import json
import socket
import sys
import tempfile
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ImageFile

from tandem.api import bodies, preprocess
from tandem.api.guards import uploads
from tandem.chat.images import cache
from tandem.chat.memory_budget import Charge, MemoryBudget
from tandem.chat.tokenizer import Tokenizer
from tests.support.scripted import image_part, scripted_server, user, wait_until

CHAT = "/v1/chat/completions"
MIB = 1 << 20


@pytest.fixture(scope="module")
def tight_server(chat_folder):
    with scripted_server(chat_folder, max_model_len=262_144, request_memory_gb=0.1) as client:
        yield client


@pytest.fixture
def tight(tight_server):
    tight_server.engine.reset()
    yield tight_server
    wait_until(lambda: memory(tight_server)["used_bytes"] == 0)


def memory(api):
    return api.get("/status").json()["request_memory"]


def at_once(api, requests):
    with ThreadPoolExecutor(len(requests)) as clients:
        return [reply.status_code for reply in clients.map(lambda body: api.post(CHAT, content=body), requests)]


def test_large_images_are_decoded_in_turn_and_all_are_answered(tight, monkeypatch):
    decoding, together, decode = [], [], cache.decode_image

    def watched(*arguments):
        decoding.append(None)
        try:
            return decode(*arguments)
        finally:
            together.append(len(decoding))
            decoding.pop()

    monkeypatch.setattr(cache, "decode_image", watched)
    images = [image_part((shade, 0, 0), (2400, 2400)) for shade in range(8)]
    assert at_once(tight, [json.dumps({"messages": [user([image])]}) for image in images]) == [200] * 8
    assert together == [1] * 8


def test_large_bodies_wait_for_memory_and_all_are_answered(tight):
    body = json.dumps({"messages": [user("Hi")], "padding": "x" * 20 * MIB}).encode()
    pieces = [body[start : start + 65536] for start in range(0, len(body), 65536)]
    tracemalloc.start()
    statuses = at_once(tight, [iter(pieces) for _ in range(8)])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert statuses == [200] * 8 and peak < memory(tight)["total_bytes"]


def test_images_that_can_never_fit_are_refused_before_any_is_decoded(tight, api, monkeypatch):
    small = [image_part((shade, 1, 1), (512, 512)) for shade in range(33)]
    huge = image_part("red", (4400, 4400))
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("decoded"))
    refusal = tight.post(CHAT, json={"messages": [user([small[0], huge])]})
    assert refusal.status_code == 413 and "--request-memory-gb" in refusal.text
    assert "maximum context length" in api.post(CHAT, json={"messages": [user(small)]}).text


def test_a_body_that_one_emoji_would_widen_past_the_budget_is_refused(tight):
    def status(first):
        return tight.post(CHAT, json={"messages": [user("Hi")], "padding": first + "x" * 16 * MIB}).status_code

    assert (status("x"), status("😀")) == (200, 413)


def test_the_default_budget_takes_the_largest_string_beside_an_emoji(api):
    padding = "日".encode() + b"x" * (uploads.MAX_BODY_BYTES - 100)
    body = b'{"prompt": "%s", "padding": "%s"}' % ("😀".encode(), padding)
    assert api.post("/v1/completions", content=body).status_code == 200


def test_a_small_request_passes_those_that_wait(tight):
    tight.engine.say("Ok", stall=60)
    body = {"messages": [user("Hi")], "padding": "x" * 25 * MIB, "stream": True}
    with ThreadPoolExecutor(1) as client:
        with tight.stream("POST", CHAT, json=body):
            tight.engine.say("Ok")
            waiting = client.submit(tight.post, CHAT, json=body)
            wait_until(lambda: memory(tight)["waiting"])
            assert tight.chat()["choices"] and not waiting.done()
        assert waiting.result().status_code == 200


def test_a_stored_history_counts_as_if_it_were_sent_again(tight):
    first = tight.ok("/v1/responses", input=[user("Hi") | {"padding": "x" * 8 * MIB}])
    tight.engine.say("Ok", stall=60)
    body = {"input": "And?", "previous_response_id": first["id"], "stream": True}
    with tight.stream("POST", "/v1/responses", json=body):
        assert memory(tight)["used_bytes"] > 8 * MIB


def test_an_upload_that_stalls_is_closed_and_gives_its_memory_back(tight, monkeypatch):
    monkeypatch.setattr(uploads, "STALL_SECONDS", 0.3)
    with socket.create_connection(("127.0.0.1", tight.base_url.port)) as connection:
        connection.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {50 * MIB}\r\n\r\n{{".encode())
        connection.settimeout(3)
        assert b" 408 " in b"".join(iter(lambda: connection.recv(1000), b""))


@pytest.mark.parametrize("declared", [True, False])
def test_a_slow_upload_holds_up_no_other_large_request_and_arrives_whole(tight, monkeypatch, declared):
    monkeypatch.setattr(uploads, "SLOW_SECONDS", 0.05)
    body = json.dumps({"padding": "x" * 20 * MIB, "prompt": "The end"}).encode()
    begun, other_done = threading.Event(), threading.Event()

    def slowly():
        yield body[: 18 * MIB]
        begun.set()
        assert other_done.wait(20)
        yield body[18 * MIB :]

    headers = {"content-length": str(len(body))} if declared else {}
    with ThreadPoolExecutor(1) as client:
        slow = client.submit(tight.post, "/v1/completions", content=slowly(), headers=headers)
        begun.wait()
        tight.chat(padding="x" * 20 * MIB)
        other_done.set()
        assert slow.result().status_code == 200 and tight.engine.prompt == "The end"


def test_a_slow_upload_that_cannot_be_kept_is_told_why(tight, monkeypatch, tmp_path):
    monkeypatch.setattr(uploads, "SLOW_SECONDS", 0.05)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with socket.create_connection(("127.0.0.1", tight.base_url.port), timeout=20) as connection:
        connection.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {50 * MIB}\r\n\r\n{{".encode())
        response = http.client.HTTPResponse(connection)
        response.begin()
        assert response.status == 503 and b"temporary folder" in response.read()


@pytest.fixture
def tokenized(monkeypatch):
    """The lengths of the texts that reach the library."""
    lengths, run = [], Tokenizer._run
    monkeypatch.setattr(Tokenizer, "_run", lambda self, text: lengths.append(len(text)) or run(self, text))
    return lengths


@pytest.mark.parametrize("unit", ["😀", "日本", "a b ", "<think>", "😀 <think>"])
def test_the_limit_on_counted_tokens_holds_for_any_text(api, unit, monkeypatch, tokenized):
    monkeypatch.setattr(preprocess, "MAX_TOKENIZED", 20_000)
    count = len(api.engine.encode(unit * 2)) - len(api.engine.encode(unit))
    assert 19_900 < api.ok("/tokenize", prompt=unit * (19_990 // count))["count"] <= 20_000
    for repeats in (20_010 // count, 1_000_000):
        tokenized.clear()
        refusal = api.post("/tokenize", json={"prompt": unit * repeats})
        assert refusal.status_code == 400 and "over 20,000 tokens" in refusal.text
        assert sum(tokenized) < 100_000


def test_megabytes_of_control_tokens_are_refused_without_being_split(api):
    body = json.dumps({"prompt": "<think>" * MIB}).encode()
    tracemalloc.start()
    refusal = api.post("/v1/completions", content=body)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert refusal.json()["error"]["code"] == "context_length_exceeded" and peak < 5 * len(body)


def test_a_conversation_too_large_to_render_is_told_that_it_is_too_long(api):
    refusal = api.post(CHAT, json={"messages": [user("a <b> " * 10 * MIB)]})
    assert refusal.json()["error"]["code"] == "context_length_exceeded"


def test_the_event_loop_turns_between_the_choices_of_a_long_prompt(tight, monkeypatch):
    order, submit = [], tight.engine.submit

    def watched(request):
        order.append("submit")
        asyncio.get_running_loop().call_soon(order.append, "turn")
        return submit(request)

    monkeypatch.setattr(tight.engine, "submit", watched)
    assert len(tight.ok("/v1/completions", prompt=[5] * 10_000, n=128, max_tokens=1)["choices"]) == 128
    assert order == ["submit", "turn"] * 128


def test_commas_and_brackets_inside_a_string_are_not_values(api):
    api.chat(padding='\\"' + "," * 4_100_000 + "[{" * 100)


values = st.recursive(
    st.none() | st.integers() | st.text('\\",[{u é日😀'),
    lambda inner: st.lists(inner, min_size=1) | st.dictionaries(st.text('\\",a'), inner, min_size=1),
    max_leaves=12,
)


@settings(max_examples=60)
@given(value=values, chunk=st.integers(1, 40), escaped=st.booleans())
def test_values_are_counted_wherever_a_chunk_ends(value, chunk, escaped):
    def walk(node):
        children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
        return [node, *(found for child in children for found in walk(child))]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bodies, "_SCAN_BYTES", chunk)
        marks, _ = bodies._scan(bytearray(json.dumps(value, ensure_ascii=escaped).encode()))
    assert marks[b","] + marks[b"["] + marks[b"{"] == len(walk(value)) - 1


@pytest.mark.parametrize("escaped", [False, True])
@pytest.mark.parametrize("ending", ["a", "\n", "é", "日", "\né日", "😀", "\n日😀"])
def test_decoding_a_string_stays_within_its_charge(ending, escaped, monkeypatch):
    size = 16 * MIB  # The margin below then covers what other threads allocate meanwhile.
    text, charge, charged = "x" * size + ending, Charge(MemoryBudget(600 * MIB)), []
    raw, subtract = bytearray(json.dumps([text], ensure_ascii=escaped).encode()), charge.subtract
    monkeypatch.setattr(charge, "subtract", lambda freed: charged.append(charge.size) or subtract(freed))
    tracemalloc.start()
    bodies.decode_json(raw, charge, "a test")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < charged[0] + 0.51 * size  # The decoder's buffer has half as much again, which it never touches.
    assert charge.size == pytest.approx(sys.getsizeof(text), rel=0.01)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_a_body_as_windows_saves_it(api, encoding):
    assert api.post("/v1/completions", content='{"prompt": "é😀"}'.encode(encoding)).status_code == 200
    assert api.engine.prompt == "é😀"


def test_only_lone_surrogates_are_replaced(api):
    assert api.post("/v1/completions", content=rb'{"prompt": "\ud83d\ude00 \\ud83d \ude00\ud83d"}').status_code == 200
    assert api.engine.prompt == "😀 \\ud83d \ufffd\ufffd"
