"""Fields of vLLM and llama.cpp that change an answer are honoured or refused."""

import pytest

from tests.support.scripted import user


@pytest.mark.parametrize(("side", "kept"), [("right", [5, 6]), ("left", [7, 8]), (None, [7, 8])])
def test_truncation_side(api, side, kept):
    api.ok("/v1/completions", prompt=[5, 6, 7, 8], truncate_prompt_tokens=2, truncation_side=side)
    assert api.engine.request.prompt == kept


@pytest.mark.parametrize("fields", [{"grammar": 'root ::= "7"'}, {"json_schema": {"const": 7}}])
def test_llama_cpps_formats(api, fields):
    assert api.chat(**fields)["choices"][0]["message"]["content"] == "7"


def test_llama_cpps_names(api):
    reply = api.chat(n_predict=5, n_cmpl=2, repeat_penalty=1.5, thinking_budget_tokens=1)
    assert [choice["message"]["reasoning"] for choice in reply["choices"]] == ["H", "H"]
    assert (api.engine.request.max_tokens, api.engine.request.sampling.repetition_penalty) == (5, 1.5)


@pytest.mark.parametrize("name", ["max_tokens", "n_predict"])
def test_minus_one_tokens_is_no_limit(api, name):
    for path, body in [("/v1/completions", {"prompt": "Hi"}), ("/v1/chat/completions", {"messages": [user("Hi")]})]:
        api.ok(path, **body, **{name: -1})
        assert len(api.engine.request.prompt) + api.engine.request.max_tokens == api.engine.max_model_len


@pytest.mark.parametrize(
    ("name", "neutral", "active"),
    [
        ("typical_p", 1.0, 0.9),
        ("mirostat", 0, 2),
        ("dry_multiplier", 0.0, 0.8),
        ("xtc_probability", 0, 0.5),
        ("top_n_sigma", -1.0, 1),
        ("grammar_lazy", False, True),
        ("bad_words", [], ["oak"]),
        ("logits_processors", None, ["x"]),
        ("repeat_last_n", -1, 64),
    ],
)
def test_a_sampler_that_tandem_lacks_is_refused_unless_it_is_off(api, name, neutral, active):
    for path in ("/v1/chat/completions", "/v1/messages"):
        body = {"messages": [user("Hi")], "presence_penalty": 1}
        api.ok(path, **body, **{name: neutral})
        refusal = api.post(path, json=body | {name: active})
        assert refusal.status_code == 400 and name in refusal.text


def test_tokenizer_info(api):
    info = api.get("/tokenizer_info").json()
    assert (info["eos_token"], info["tokenizer_class"]) == ("<|im_end|>", "PreTrainedTokenizerFast")
    assert "add_generation_prompt" in info["chat_template"]
