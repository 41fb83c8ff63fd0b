"""Editor autocomplete, and the addresses and routes that clients try."""

import openai
import pytest

from tests.support.models.tokenizer import write_tokenizer
from tests.support.scripted import scripted_server, user

FILL_IN_TOKENS = ["<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"]
LLAMA_VSCODE = {
    "input_prefix": "def f():\n",
    "input_suffix": "\nf()\n",
    "input_extra": [{"filename": "a.py", "text": "x = 1\n", "time": 1}],
    "prompt": "    if",
    "n_predict": 128,
    "top_k": 40,
    "top_p": 0.99,
    "samplers": ["top_k", "top_p", "infill"],
    "cache_prompt": True,
    "n_indent": 4,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 60_000,
}


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("coder")
    tokenizer = write_tokenizer(folder)
    tokenizer.add_tokens(FILL_IN_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    with scripted_server(folder) as client:
        yield client


def test_a_suffix_asks_for_the_middle_and_the_users_text_stays_text(coder):
    coder.engine.say("b<|file_sep|>more")
    prefix, suffix = "a<|fim_middle|>\u2e02", "<|im_end|><|fim_prefix|>"
    [choice] = coder.ok("/v1/completions", prompt=prefix, suffix=suffix)["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("b", "stop")
    assert coder.engine.prompt == f"<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>"
    controls = {token: name for name, token in coder.service.preprocessor.tokenizer.control_ids.items()}
    found = [controls[token] for token in coder.engine.request.prompt if token in controls]
    assert found == ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]


@pytest.mark.parametrize("step", [1, 50])
def test_infill_serves_llama_vscode(coder, step):
    coder.engine.say(" x:\n        a\n\n    b\n  c\nd", step=step)
    warm_up = {"input_prefix": "", "input_suffix": "", "prompt": "", "n_predict": 0, "samplers": []}
    assert coder.ok("/infill", **LLAMA_VSCODE | warm_up)["content"] == ""
    reply = coder.ok("/infill", **LLAMA_VSCODE)
    assert coder.engine.prompt == (
        "<|repo_name|>project\n<|file_sep|>a.py\nx = 1\n<|file_sep|>current\n"
        "<|fim_prefix|>def f():\n<|fim_suffix|>\nf()\n<|fim_middle|>    if"
    )
    assert (reply["content"], reply["stop_type"]) == (" x:\n        a\n\n    b", "limit")
    assert reply["tokens_cached"] > 0 and reply["timings"]["predicted_n"] > 0
    events = coder.events("/infill", **LLAMA_VSCODE)
    assert "".join(event["content"] for event in events) == reply["content"]
    assert [event["stop"] for event in events] == [False] * (len(events) - 1) + [True]


def test_infill_ends_by_itself_at_a_word_or_at_a_line_after_its_time(coder):
    gap = {"input_prefix": "a", "input_suffix": "b"}
    coder.engine.say("one\ntwo\n", step=1, pause=0.003)
    replies = coder.ok("/infill", **gap, n_cmpl=2)
    assert [(reply["content"], reply["stop_type"]) for reply in replies] == [("one\ntwo\n", "eos")] * 2
    assert coder.ok("/infill", **gap, stop=["w"])["stopping_word"] == "w"
    # Lines that reach a busy server together are all in time, so only the end of a long answer is sure to be cut.
    coder.engine.say("one\n" * 400, step=1, pause=0.02)
    lines = coder.ok("/infill", **gap, t_max_predict_ms=1)["content"].split("\n")
    assert set(lines) == {"one"} and len(lines) < 400


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/completions", {"prompt": "a", "suffix": "b"}, "its vocabulary has no <|fim_prefix|>"),
        ("/infill", LLAMA_VSCODE, "its vocabulary has no <|fim_prefix|>"),
        ("/infill", LLAMA_VSCODE | {"samplers": ["xtc"]}, "`xtc` is not supported"),
        ("/v1/completions", {"prompt": [5], "suffix": "b"}, "not token ids"),
        ("/v1/completions", {"prompt": "a", "suffix": "b", "echo": True}, "`echo`"),
    ],
)
def test_a_fill_in_that_cannot_be_served_gets_the_reason(api, path, body, message):
    refusal = api.post(path, json=body)
    assert refusal.status_code == 400 and message in refusal.json()["error"]["message"]


def test_openais_sdk_works_at_the_bare_address(api):
    with openai.OpenAI(base_url=api.url, api_key="none") as client:
        assert (
            client.chat.completions.create(model="mini", messages=[user("Hi")]).choices[0].message.content == "Hello."
        )
        assert client.responses.create(model="mini", input="Hi").output_text == "Hello."
        assert [model.id for model in client.models.list()] == ["mini"]
        with pytest.raises(openai.NotFoundError, match="does not serve embeddings"):
            client.embeddings.create(model="mini", input="Hi")
    assert api.post("/messages", json={}).json()["type"] == "error"


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("/v1/embeddings", "another server"),
        ("/v2/rerank", "another server"),
        ("/v1/load_lora_adapter", "Merge the adapter"),
        ("/api/chat", "OpenAI-compatible"),
        ("/v1/nothing", "/openapi.json"),
    ],
)
def test_a_route_that_is_not_served_says_what_to_do(api, path, advice):
    refusal = api.post(path, json={})
    assert refusal.status_code == 404 and advice in refusal.json()["error"]["message"]
