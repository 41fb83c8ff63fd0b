import json
import logging

import pytest

from tandem.api.guards import uploads
from tandem.errors import TandemError
from tests.support.scripted import image_part, scripted_server, tool, user

CHAT = "/v1/chat/completions"


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "king", "content": "x"}]}, "messages[0].role"),
        ({"messages": [user([{"type": "video_url", "video_url": {"url": "data:,"}}])]}, "Video"),
        ({"messages": [user([{"type": "input_audio"}])]}, "input_audio"),
        ({"messages": [user([{"type": "image_url", "image_url": "data:image/png;base64,AAAA"}])]}, "image"),
        ({"messages": [user([image_part("red")] * 65)]}, "at most 64"),
        ({"messages": [{"role": "system", "content": [image_part("red")]}, user("x")]}, "system message"),
        ({"messages": [user("x " * 5000)]}, "maximum context length is 8192 tokens"),
        ({"messages": [user("x " * 1_000_000)]}, "maximum context length is 8192 tokens"),
        ({"messages": [user("")] * 50_001}, "50,000"),
        ({"max_tokens": 8192, "truncate_prompt_tokens": -1}, "maximum context length is 8192 tokens"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": float("nan")}, "JSON"),
        ({"top_p": float("inf")}, "JSON"),
        ({"seed": 2**64}, "seed"),
        ({"n": 129}, "128"),
        ({"best_of": 3}, "best_of"),
        ({"stop": ["x"] * 65}, "64"),
        ({"stop": "x" * 1025}, "1024"),
        ({"stop_token_ids": [10**6]}, "Token ids"),
        ({"logit_bias": {"-1": 1}}, "Token ids"),
        ({"logit_bias": {"x": 1}}, "token ids"),
        ({"logprobs": True, "top_logprobs": 21}, "20"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": [tool("a")], "tool_choice": {"function": {"name": "b"}}}, "not in `tools`"),
        ({"tools": [tool("a>b")]}, "name"),
        ({"chat_template": "{{ 1 }}"}, "--chat-template"),
        ({"chat_template_kwargs": {"messages": []}}, "messages"),
        ({"chat_template_kwargs": {"enable_thinking": "no"}}, "true or false"),
        ({"guided_grammar": 'start: text\ntext[stop="x"]: /.*/'}, "rollback"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "more than one"),
        ({"guided_regex": "a", "min_tokens": 5}, "min_tokens"),
        (schema_format({"type": "colour"}), "response_format"),
        (schema_format({"description": "x" * 2**20}), "1,048,576"),
        ({"extra": json.loads("[" * 70 + "]" * 70)}, "64 levels"),
    ],
)
def test_a_bad_request_is_a_400_that_names_the_cause(api, fields, words):
    response = api.post(CHAT, content=json.dumps({"messages": [user("Hi")]} | fields))
    error = response.json()["error"]
    assert (response.status_code, set(error)) == (400, {"message", "type", "param", "code"})
    assert words in error["message"]
    assert not api.engine.generations


@pytest.mark.parametrize("prompt", ["", [], [[]], [-1], [10**6], [10**30], [1, "a"], None])
def test_bad_prompts(api, prompt):
    assert api.post("/v1/completions", json={"prompt": prompt}).status_code == 400


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b'{"prompt": "\xff"}', b"[" * 100_000], ids=len)
def test_bodies_that_are_no_json_object(api, body):
    assert api.post("/v1/completions", content=body).status_code == 400


def test_a_body_over_the_limit_is_refused_with_or_without_a_length(api, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_BODY_BYTES", 1000)
    for content in (b" " * 1001, iter([b" " * 600] * 2)):
        assert api.post(CHAT, content=content, headers={"connection": "close"}).status_code == 413


def test_a_body_of_millions_of_values_is_refused_unparsed(api):
    assert api.post(CHAT, content=b"[" + b"[[]]," * 1_500_000 + b"0]").status_code == 413


def test_half_a_surrogate_pair_is_replaced(api):
    assert api.post("/v1/completions", content=rb'{"prompt": "a\ud83d"}').status_code == 200
    assert api.engine.prompt == "a\ufffd"


def test_an_unknown_model_or_route_is_a_404(api):
    response = api.post(CHAT, json={"model": "other", "messages": [user("Hi")]})
    assert response.status_code == 404 and "mini" in response.json()["error"]["message"]
    assert api.get("/v1/nothing").json()["error"]["code"] == 404


@pytest.mark.parametrize("protect_metrics", [False, True])
def test_the_key_guards_every_route_but_the_open_ones(chat_folder, protect_metrics):
    with scripted_server(chat_folder, api_keys=("first", "second"), protect_metrics=protect_metrics) as api:
        paths = api.get("/openapi.json", headers={"x-api-key": "second"}).json()["paths"]
        routes = [(method, path) for path, methods in paths.items() for method in methods]
        routes += [("get", "/"), ("get", "/openapi.json"), ("get", "/v3/models"), ("get", "/health/x")]
        opened = {path for method, path in routes if api.request(method, path).status_code != 401}
        assert opened == {"/", "/health", "/ping"} | (set() if protect_metrics else {"/metrics"})
        for value, status in [
            (b"Bearer first", 200),
            (b"bearer second", 200),
            (b"Bearer firs", 401),
            (b"Bearer \xe9", 401),
        ]:
            assert api.get("/v1/models", headers={"authorization": value}).status_code == status


def test_only_listed_origins_may_call_from_a_browser(chat_folder, api):
    preflight = {"origin": "http://localhost:3000", "access-control-request-method": "POST"}
    assert "access-control-allow-origin" not in api.options(CHAT, headers=preflight).headers
    plain = {"origin": "http://localhost:3000", "content-type": "text/plain"}
    with scripted_server(chat_folder, api_keys=("k",), allowed_origins=("http://localhost:3000",)) as shared:
        assert shared.options(CHAT, headers=preflight).headers["access-control-allow-origin"] == "http://localhost:3000"
        assert shared.options(CHAT, headers=preflight | {"origin": "http://localhost:1"}).status_code == 403
        plain["x-api-key"] = "k"
        assert shared.post("/v1/completions", content='{"prompt": "x"}', headers=plain).status_code == 415


def test_prompts_and_keys_stay_out_of_the_log_and_the_status(chat_folder, caplog, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "hush-key")
    monkeypatch.setenv("ZE_AFFINITY_MASK", "0,1")
    caplog.set_level(logging.DEBUG, "tandem")
    with scripted_server(chat_folder, api_keys=("hush-key",)) as api:
        api.headers["x-api-key"] = "hush-key"
        api.engine.say("hush-answer")
        api.chat("hush-prompt")
        api.post(CHAT, json={"messages": [{"role": "hush-role"}]})
        status = api.get("/status")
    assert "prompt tokens" in caplog.text and "refused with 400" in caplog.text
    assert "hush" not in caplog.text + status.text and status.json()["environment"]["ZE_AFFINITY_MASK"] == "0,1"


def test_templates_run_in_a_sandbox(chat_folder):
    with scripted_server(chat_folder, chat_template="{{ messages.__class__.__mro__ }}") as api:
        assert "unsafe" in api.post(CHAT, json={"messages": [user("Hi")]}).json()["error"]["message"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"chat_template": "missing.jinja"}, "not a file"),
        ({"chat_template": "{% if %}"}, "line 1"),
        ({"override_generation_config": {"top_p": 3}}, "top_p"),
        ({"default_chat_template_kwargs": {"reasoning_effort": "frantic"}}, "effort"),
    ],
)
def test_bad_settings_are_refused_at_start(chat_folder, settings, words):
    with pytest.raises(TandemError, match=words), scripted_server(chat_folder, **settings):
        pass
