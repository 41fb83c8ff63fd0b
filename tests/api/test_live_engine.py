"""Grammars, budgets and images meet real drafts: on random weights, and on the trained miniature when it is here."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.models.checkpoints import write_checkpoint
from tests.support.scripted import Client, image_part, tool, user
from tests.support.server import serve
from tests.support.shared import MODELS, needs_shared

FLAGS = ("--num-speculative-tokens", "3", "--max-model-len", "2048", "--max-num-seqs", "4")
QUIET = {"chat_template_kwargs": {"enable_thinking": False}, "temperature": 0}


def served(folder):
    with serve(folder, *FLAGS) as server, Client(base_url=server.url, timeout=300, trust_env=False) as client:
        yield client


@pytest.fixture(scope="module")
def untrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("untrained")
    write_checkpoint(folder, vision=True)
    yield from served(folder)


@pytest.fixture(scope="module")
def trained():
    yield from served(MODELS / "mini-bf16")


@pytest.fixture(params=["untrained", pytest.param("trained", marks=needs_shared)])
def live(request):
    return request.getfixturevalue(request.param)


def content(reply):
    return reply["choices"][0]["message"]["content"]


def test_json_starts_right_after_the_thinking_wherever_that_ends_in_a_draft(live):
    legs = {"legs": {"type": "integer", "minimum": 0, "maximum": 999}}
    schema = {"type": "object", "properties": legs, "required": ["legs"], "additionalProperties": False}
    fields = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}, "temperature": 0}
    for budget in (0, 1, 2, 3, 4, 20):
        reply = live.chat("What is 17*23?", thinking_token_budget=budget, max_tokens=300, **fields)
        assert content(reply).startswith("{") and isinstance(json.loads(content(reply))["legs"], int)
    assert reply["timings"]["draft_n"] > 0


def test_a_strict_tool_that_no_draft_fits(live):
    tools = [tool("pick", strict=True, fruit={"enum": ["zq_7x"]})]
    [choice] = live.chat("Pick a fruit.", tools=tools, tool_choice={"function": {"name": "pick"}}, **QUIET)["choices"]
    assert [json.loads(each["function"]["arguments"]) for each in choice["message"]["tool_calls"]] == [
        {"fruit": "zq_7x"}
    ]
    assert choice["finish_reason"] == "tool_calls" and live.get("/health").status_code == 200


def test_the_budget_min_p_and_bias_hold_at_every_position(live):
    fields = {"thinking_token_budget": 6, "min_p": 0.05, "seed": 1, "max_tokens": 24, "return_token_ids": True}
    favourite = live.chat("What is 17*23?", **fields)["choices"][0]["token_ids"][2]
    reply = live.chat("What is 17*23?", logit_bias={str(favourite): -100}, min_tokens=12, **fields)
    tokens = reply["choices"][0]["token_ids"]
    assert favourite not in tokens and tokens[6:7] == live.ok("/tokenize", prompt="</think>")["tokens"]
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == 6 and content(reply)


def test_images_beside_a_text_request(live):
    def ask(colour):
        question = [image_part(colour), {"type": "text", "text": "What color is this image?"}]
        return live.chat([user(question)], max_tokens=8, logprobs=True, **QUIET)["choices"][0]

    def count():
        return content(live.chat("Count from 1 to 30.", max_tokens=40, **QUIET))

    alone = count()
    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(count)
        green, orange = ask("green"), ask("orange")
    assert beside.result() == alone and green["logprobs"] != orange["logprobs"]


@needs_shared
def test_the_miniature_names_a_colour_and_ends_forced_calls_by_itself(trained):
    for colour, rgb in [("green", (40, 170, 60)), ("yellow", (235, 220, 40))]:
        question = [image_part(rgb), {"type": "text", "text": "What color is this image?"}]
        assert colour in content(trained.chat([user(question)], max_tokens=16, **QUIET))
    tools = [tool("roll"), tool("flip")]
    for mode, reason in [("required", "tool_calls"), ({"function": {"name": "flip"}}, "tool_calls"), ("none", "stop")]:
        reply = trained.chat("Say hello in French.", tools=tools, tool_choice=mode, temperature=0, max_tokens=300)
        assert reply["choices"][0]["finish_reason"] == reason


def test_a_turn_that_ends_while_thinking_goes_on_from_the_cache_wherever_that_is_in_a_draft(live):
    def computed():
        families = text_string_to_metric_families(live.get("/metrics").text)
        return next(
            s.value for family in families for s in family.samples if s.name == "vllm:iteration_tokens_total_sum"
        )

    [end] = live.ok("/tokenize", prompt="<|im_end|>")["tokens"]
    fields = {"logit_bias": {str(end): 100}, "temperature": 0, "return_token_ids": True, "logprobs": True}
    question = "The fox ran. " * 40 + "What is 17*23?"
    live.chat(question, max_tokens=1)
    for length in range(1, 6):
        before = computed()
        reply = live.chat(question, min_tokens=length, **fields)
        [choice] = reply["choices"]
        written = live.ok("/detokenize", tokens=choice["token_ids"][length:-2])["prompt"]
        assert written.lstrip("\n") == "</think>\n\n" and choice["finish_reason"] == "stop"
        assert reply["usage"]["completion_tokens"] == len(choice["logprobs"]["content"])
        assert computed() - before < reply["usage"]["prompt_tokens"] / 2


def test_an_answer_whose_echo_differs_resumes_from_inside_with_the_right_state(live):
    [digit] = live.ok("/tokenize", prompt="7")["tokens"]
    # The final line break is trimmed from an echo, so the snapshot inside the answer is kept.
    bias = {"logit_bias": {str(digit): 100}, "structured_outputs": {"regex": r"7{60}\n"}}
    first = live.chat("Count", **bias, **QUIET)
    history = [user("Count"), first["choices"][0]["message"], user("Go on")]
    scored = QUIET | {"max_tokens": 3, "logprobs": True}
    cached, fresh = live.chat(history, **scored), live.chat(history, cache_salt="fresh", **scored)
    assert 32 <= cached["usage"]["prompt_tokens_details"]["cached_tokens"] - first["usage"]["prompt_tokens"] <= 60
    scores = [[each["logprob"] for each in reply["choices"][0]["logprobs"]["content"]] for reply in (cached, fresh)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)
