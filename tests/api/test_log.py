import logging
import re

import pytest

from tandem.api import refusal_log, request_log
from tandem.api.metrics import throughput
from tests.support.scripted import scripted_server, tool, user, wait_until

CHAT = "/v1/chat/completions"


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "tandem")
    return lambda words: [record.getMessage() for record in caplog.records if words in record.getMessage()]


def recent(api):
    wait_until(lambda: not api.get("/status").json()["open_requests"])
    return api.get("/status").json()["requests"]["recent"][0]


def test_a_requests_line_has_its_times_rates_and_drafts(api, lines):
    api.engine.say("Hm.\n</think>\n\nHello there.", stall=0.05, pause=0.01)
    reply = api.chat()
    figures, timings = recent(api), reply["timings"]
    [line] = lines(f"{figures['id']}:")
    assert re.search(r"stop; queued [\d.]+ s; first token [\d.]+ s; prefill [\d,]+ tok/s; decode [\d.]+ tok/s; ", line)
    assert line.endswith(f"{timings['draft_n_accepted']} of {timings['draft_n']} drafts accepted")
    assert figures["prefill_rate"] == pytest.approx(timings["prompt_per_second"], rel=0.01)
    assert figures["decode_rate"] == pytest.approx(timings["predicted_per_second"], rel=0.01)
    assert figures["first_token_seconds"] * 1000 == pytest.approx(reply["metrics"]["time_to_first_token_ms"], abs=0.01)


CALLS = [{"id": name, "type": "function", "function": {"name": "look", "arguments": "{}"}} for name in "ab"]
HISTORY = [
    {"role": "system", "content": "one@"},
    user("two@"),
    {"role": "assistant", "content": "three@", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "a", "content": "four@"},
    {"role": "tool", "tool_call_id": "b", "content": "five@"},
    user("six@"),
]


@pytest.mark.parametrize("number", range(1, 7))
def test_a_miss_names_its_token_and_message(templated, number, lines, monkeypatch):
    engine, submit = templated.engine, templated.engine.submit

    def parting(request):
        marks = [at for at, token in enumerate(request.prompt) if "@" in engine.tokenizer.decode([token])]
        request.progress.diverges_at = marks[number - 1]
        return submit(request)

    monkeypatch.setattr(engine, "submit", parting)
    templated.chat(HISTORY, tools=[tool("look")])
    token, role = engine.request.progress.diverges_at, HISTORY[number - 1]["role"]
    assert recent(templated)["cache_miss"] == {"token": token, "message": number, "messages": 6, "role": role}
    assert lines(f"diverges from the cache at token {token:,}, in message {number} of 6 ({role})")


def test_a_long_prefill_shows_its_progress_and_true_rate(chat_folder, lines, monkeypatch):
    monkeypatch.setattr(throughput, "INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(request_log, "PREFILL_NOTICE_SECONDS", 0)
    with scripted_server(chat_folder) as api:
        api.engine.say("Ok", stall=60)
        with api.stream("POST", "/v1/completions", json={"prompt": [5] * 5000, "stream": True}):
            progress = api.engine.request.progress
            progress.updated_at, progress.position = progress.scheduled_at + 2, 1000
            wait_until(lambda: lines("prefill at 1,000 of 5,000 tokens, 500 tok/s, about 8 s left"))
            wait_until(lambda: set(lines("Avg prompt throughput")) - set(lines("Avg prompt throughput: 0.0")))
            [running] = api.get("/status").json()["requests"]["running"]
            assert (running["state"], running["computed_tokens"]) == ("prefill", 1000)
        assert (recent(api)["state"], recent(api)["computed_tokens"]) == ("abort", 1000)


def test_every_refusal_has_its_reason_and_quotes_no_request(chat_folder, lines, monkeypatch):
    monkeypatch.setattr(refusal_log, "LINES_PER_INTERVAL", 100)
    template = "{% if 'hush' in messages[0].content %}{{ raise_exception(messages[0].content) }}{% endif %}x"
    with scripted_server(chat_folder, api_keys=("right",), chat_template=template) as api:
        api.get("/v1/models", headers={"x-api-key": "hush"})
        api.headers["x-api-key"] = "right"
        api.get("/v1/em%0Abeddings?key=hush")
        api.post("/tokenize", json={})
        api.post("/v1/completions", json={"prompt": [1] * 9000})
        for fields in [
            {"model": "gpt"},
            {"messages": [{"role": "hush"}]},
            {"messages": [user("hush")]},
            {"messages": [user("1 hush")]},
            {"guided_regex": "(hush"},
            {"guided_json": {"type": "hush"}},
            {"temperature": "hush"},
        ]:
            api.post(CHAT, json={"messages": [user("Hi")]} | fields)
    refusals = lines(" refused with ")
    assert len(refusals) == 11 and not lines("hush")
    for line, words in zip(
        refusals,
        [
            "/v1/models refused with 401: The API key is missing or wrong",
            "/v1/em?beddings refused with 404: Not Found (GET)",
            "/tokenize refused with 400: Send a `prompt`",
            "maximum context length is 8192 tokens. The prompt is too long",
            "404: The model `gpt` does not exist",
            "messages[0].role: Invalid",
            "The chat template refused the conversation",
            "The chat template refused the conversation",
            "`guided_regex` cannot be",
            "`guided_json` cannot be",
            "temperature: Expected `float",
        ],
        strict=True,
    ):
        assert words in line


def test_a_flood_of_refusals_is_counted_and_hides_no_other_kind(chat_folder, lines):
    with scripted_server(chat_folder) as api:
        for _ in range(30):
            api.get("/nothing")
        api.post(CHAT, json={})
        assert (len(lines("refused with 404")), len(lines("refused with 400"))) == (5, 1)
        api.service.refusals.end_interval()
        assert lines("25 more requests were refused with 404")


def test_the_start_names_the_format_the_drafter_and_the_tool_format(chat_folder, lines):
    with scripted_server(chat_folder) as api:
        api.get("/health")
    assert lines("Serving mini: fp8 weights, drafter mtp, XML tool calls, images, a context of 8,192 tokens")
