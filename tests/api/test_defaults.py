"""Where a request's settings come from: its own fields under any name, its preset, the owner, and the model card."""

import pytest

from tandem.cli.launch import launch_parser, parse_launch
from tandem.cli.main import UsageError
from tandem.errors import TandemError
from tests.support.scripted import scripted_server, user

QUICK = {"chat_template_kwargs": {"enable_thinking": False}, "temperature": 0.3, "max_tokens": 77}
PRESETS = (("quick", QUICK), ("claude-haiku", {"reasoning_effort": "low", "stop": "ll"}))
CHATS = {
    "/v1/chat/completions": {"messages": [user("Hi")]},
    "/v1/messages": {"messages": [user("Hi")]},
    "/v1/responses": {"input": "Hi"},
}
ROUTES = CHATS | {"/v1/completions": {"prompt": "Hi"}}


@pytest.fixture(scope="module")
def presets(chat_folder):
    with scripted_server(chat_folder, model_presets=PRESETS, override_generation_config={"top_p": 0.5}) as client:
        yield client


def thinks(api):
    return not api.engine.prompt.endswith("</think>\n\n")


def sampled(api):
    sampling = api.engine.request.sampling
    return sampling.temperature, sampling.top_p, sampling.presence_penalty


@pytest.mark.parametrize("path", CHATS)
def test_every_name_for_a_thinking_setting_is_honoured(api, path):
    off = [{"think": False}, {"thinking": {"type": "disabled"}}, {"thinking": False}, {"enable_thinking": False}]
    for fields in [*off, {"reasoning": {"enabled": False}}, {"reasoning_effort": "none"}]:
        api.ok(path, **CHATS[path], **fields)
        assert not thinks(api), fields
    api.ok(path, **CHATS[path], think="low")
    assert "effort is set to low" in api.engine.prompt
    api.engine.say("123456789</think>\n\nHello.")
    budgets = [{name: 3} for name in ("thinking_budget", "reasoning_budget", "max_thinking_tokens")]
    for fields in [*budgets, {"reasoning": {"max_tokens": 3}}, {"thinking": {"type": "enabled", "budget_tokens": 3}}]:
        assert '"123"' in api.post(path, json=CHATS[path] | fields).text, fields


@pytest.mark.parametrize(
    ("path", "fields", "advice"),
    [
        ("/v1/responses", {"max_tokens": 5}, "Use `max_output_tokens`"),
        ("/v1/responses", {"response_format": {"type": "json_object"}}, "Use `text`"),
        ("/v1/chat/completions", {"max_new_tokens": 5}, "Use `max_tokens`"),
        ("/v1/chat/completions", {"stop_sequences": ["x"]}, "Use `stop`"),
        ("/v1/chat/completions", {"extra_body": {"top_k": 5}}, "`extra_body.top_k`"),
        ("/v1/messages", {"no_repeat_ngram_size": 3}, "not supported"),
    ],
)
def test_another_apis_field_is_refused_with_the_right_one(api, path, fields, advice):
    refusal = api.post(path, json=ROUTES[path] | fields)
    assert refusal.status_code == 400 and advice in refusal.text


def test_a_foreign_field_that_changes_nothing_is_ignored(api):
    api.chat(max_tokens=5, max_output_tokens=5, options={"num_ctx": 4096}, format=None)
    assert api.engine.request.max_tokens == 5


def test_with_thinking_off_the_model_card_yields_to_the_request_and_the_owner(api, presets):
    for server, fields, expected in [
        (api, {}, (0.7, 0.95, 0)),
        (api, {"think": False}, (0.7, 0.8, 1.5)),
        (api, {"think": False, "temperature": 0.2, "presence_penalty": 0}, (0.2, 0.8, 0)),
        (api, {"think": False, "temperature": 0}, (0, 0.8, 0)),
        (presets, {"think": False}, (0.7, 0.5, 1.5)),
    ]:
        server.chat(**fields)
        assert sampled(server) == expected


@pytest.mark.parametrize("path", ROUTES)
def test_a_preset_gives_defaults_that_yield_to_the_request(presets, path):
    assert presets.ok(path, **ROUTES[path], model="quick")["model"] == "quick"
    assert (sampled(presets)[0], presets.engine.request.max_tokens) == (0.3, 77)
    assert path not in CHATS or not thinks(presets)
    limit = "max_output_tokens" if path == "/v1/responses" else "max_tokens"
    presets.ok(path, **ROUTES[path], model="quick", temperature=0.9, reasoning_effort="medium", **{limit: 99})
    assert (sampled(presets), presets.engine.request.max_tokens, thinks(presets)) == ((0.9, 0.5, 0), 99, True)
    presets.ok(path, **ROUTES[path], model="mini")
    assert sampled(presets)[0] == 0.7 and thinks(presets)


def test_presets_are_listed_and_share_the_cache(presets):
    assert [card["id"] for card in presets.get("/v1/models").json()["data"]] == ["mini", "quick", "claude-haiku"]
    presets.chat("Shared", reasoning_effort="medium")
    usage = presets.chat("Shared", model="quick")["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] > 0
    counted = presets.ok("/v1/messages/count_tokens", model="quick", messages=[user("Shared")])
    assert counted["input_tokens"] == usage["prompt_tokens"]
    assert presets.ok("/v1/messages", model="claude-haiku", messages=[user("Hi")])["content"][-1]["text"] == "He"
    presets.chat(model="quick", max_tokens=-1)
    assert presets.engine.request.max_tokens > 77


def parsed_presets(*arguments):
    return parse_launch(launch_parser("tandem serve", ""), ["model", *arguments], {}).server.model_presets


def test_presets_come_from_flags_and_from_a_config_file(tmp_path):
    expected = (("a", {"stop": "x=y"}), ("b", {"chat_template_kwargs": {"enable_thinking": False}}))
    first, second = 'a={"stop": "x=y"}', 'b={"chat_template_kwargs": {"enable_thinking": false}}'
    assert parsed_presets("--model-preset", first, f"--model-preset={second}") == expected
    config = tmp_path / "config.yaml"
    for text in (f"- '{first}'\n- '{second}'", " a: {stop: x=y}\n b:\n  chat_template_kwargs: {enable_thinking: no}"):
        config.write_text(f"model-preset:\n{text}\n", encoding="utf-8")
        assert parsed_presets("--config", str(config)) == expected


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (['a={"temprature": 1}'], "Did you mean temperature?"),
        (['a={"temperature": -1}'], "temperature"),
        (['a={"reasoning_effort": "lots"}'], "must be one of"),
        (['a={"enable_thinking": false}'], "inside chat_template_kwargs"),
        (['{"stop": "="}'], "not a name"),
        (["a={top_k: 1}"], "no JSON object"),
        (["a={}", "a={}"], "twice"),
    ],
)
def test_a_wrong_preset_is_refused_on_the_command_line(values, message):
    with pytest.raises((UsageError, TandemError), match=message):
        parsed_presets("--model-preset", *values)


@pytest.mark.parametrize("fields", [{"chat_template_kwargs": {"enable_thinkng": False}}, {"logit_bias": {"9999": 1}}])
def test_a_preset_that_does_not_fit_the_model_is_refused_at_the_start(chat_folder, fields):
    with (
        pytest.raises(TandemError, match="--model-preset a"),
        scripted_server(chat_folder, model_presets=(("a", fields),)),
    ):
        pass
