"""Turns that end too early, and tags that are only quoted."""

import json
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from tandem.cli.http_server import finish_answers
from tandem.errors import RequestError
from tests.support.scripted import call, tool, user, wait_until

SAVE = tool("save", text={"type": "string"})
ANY_JSON = {"response_format": {"type": "json_object"}}


def message_of(api, *texts, **fields):
    api.engine.say(*texts)
    return api.chat(**fields)["choices"][0]["message"]


def saved(message):
    return [json.loads(each["function"]["arguments"])["text"] for each in message["tool_calls"]]


@pytest.mark.parametrize("step", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("thought", ["Row 1 is odd, row", "Row 1 is odd.\n"])
def test_a_turn_that_ends_while_thinking_goes_on_to_an_answer(api, thought, step):
    api.engine.say(thought, "Odd.", step=step)
    reply = api.chat(logprobs=True, top_logprobs=1, return_token_ids=True, max_tokens=99, prompt_logprobs=0)
    [choice], [first, second] = reply["choices"], [each.request for each in api.engine.generations]
    assert (choice["message"]["reasoning"], choice["message"]["content"]) == (thought.strip(), "Odd.")
    closed = api.engine.encode(f"{thought.strip()}\n</think>\n\n")
    assert second.prompt == [*first.prompt, *closed] and second.max_tokens == 99 - len(closed)
    assert (first.continued_tokens, second.continued_tokens) == (0, len(closed))
    assert (second.sampling.seed, second.prompt_logprobs, first.constraint) == (first.sampling.seed, None, None)
    assert choice["token_ids"] == [*closed, *api.engine.encode("Odd.<|im_end|>")] and choice["finish_reason"] == "stop"
    usage = reply["usage"]
    assert usage["completion_tokens"] == len(choice["token_ids"]) == len(choice["logprobs"]["content"])
    assert usage["prompt_tokens"] == len(first.prompt)


def test_a_continued_turn_is_one_request_in_streams_and_metrics(api):
    before = api.get("/status").json()["totals"]["requests"].get("stop", 0)
    api.engine.say("Hm", call("save", text="a"))
    events = api.events("/v1/messages", messages=[user("Hi")], tools=[{"name": "save", "input_schema": {}}])
    blocks = [each["content_block"]["type"] for each in events if each["type"] == "content_block_start"]
    assert (blocks, events[-2]["delta"]["stop_reason"]) == (["thinking", "tool_use"], "tool_use")
    assert api.get("/status").json()["totals"]["requests"]["stop"] == before + 1


@pytest.mark.parametrize("limit", [3, 4, 5])
def test_no_room_for_an_answer_is_length(api, limit):
    api.engine.say("Hm")
    reply = api.chat(max_tokens=limit)
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("length", limit)
    assert len(api.engine.generations) == 1


def test_a_continuation_waits_for_a_full_queue(api, monkeypatch):
    outcomes, submit = [None, RequestError("Full", status=429), None], api.engine.submit

    def refusing_once(request):
        api.engine.refusal = outcomes.pop(0)
        return submit(request)

    monkeypatch.setattr(api.engine, "submit", refusing_once)
    assert message_of(api, "Hm", "Odd.")["content"] == "Odd." and not outcomes


def test_a_graceful_stop_waits_for_a_continuation_that_the_engine_has_not_seen_yet(api):
    api.engine.say("Hm", "Odd.", stall=0.2)
    with ThreadPoolExecutor(1) as client:
        reply = client.submit(api.chat)
        wait_until(lambda: api.service.is_generating() or reply.done())
        finish_answers(Mock(), api.service.is_generating, 60)  # This engine says at once that it is empty.
        assert [generation.over for generation in api.engine.generations] == [True, True]
    assert reply.result()["choices"][0]["message"]["content"] == "Odd."


def test_a_stop_token_or_a_raw_prompt_may_end_anywhere(api):
    api.engine.say("Hm!")
    assert api.chat(stop_token_ids=api.engine.encode("!"))["choices"][0]["message"]["content"] == ""
    assert api.ok("/v1/completions", prompt="<think>\n")["choices"][0]["text"] == "Hm!"
    assert len(api.engine.generations) == 2


@pytest.mark.parametrize("fields", [{}, {"tools": [SAVE]}, {"guided_regex": "Done\\."}, {"thinking_token_budget": 99}])
@pytest.mark.parametrize(
    "thought",
    [
        "The tag `</think>` ends it, so go on.",
        'Split at "</think>" or at </think> and (</think>)',
        "It is <think>text</think>, <|im_start|> and so on",
        "Like this:\n```\n<think>\n</think>\n```",
        "A block that is never closed:\n```py\nx",
    ],
)
def test_a_quoted_end_of_thinking_stays_reasoning(api, thought, fields):
    message = message_of(api, f"{thought}\n</think>\n\nDone.", **fields)
    assert (message["reasoning"], message["content"]) == (thought, "Done.")
    assert len(api.engine.generations) == 1


def test_an_end_of_thinking_that_only_looks_quoted_ends_it(api):
    for texts, fields in [
        (["Use `x`</think>\n\nDone."], {}),
        (["Use `x`</think>", "Done."], {}),
        (["Use `x`Done."], {"thinking_token_budget": len(api.engine.encode("Use `x`"))}),
    ]:
        message = message_of(api, *texts, **fields)
        assert (message["reasoning"], message["content"]) == ("Use `x`", "Done.")


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_control_tokens_in_an_argument_are_exact(api, choice):
    text = "a <|im_start|> b <think></think><|image_pad|>"
    fields = {"tools": [SAVE], "tool_choice": choice, "skip_special_tokens": True}
    assert saved(message_of(api, "</think>" + call("save", text=text), **fields)) == [text]


def test_special_tokens_in_an_answer_are_text_unless_skipped(api):
    assert message_of(api, "</think>a <|im_start|> b")["content"] == "a <|im_start|> b"
    assert message_of(api, "</think>a <|im_start|> b", skip_special_tokens=True)["content"] == "a  b"


def test_a_quoted_end_token_does_not_end_the_turn(api):
    whole = "</think>" + call("save", text='end = "<|im_end|>"')
    assert saved(message_of(api, *whole.split("<|im_end|>"), tools=[SAVE])) == ['end = "<|im_end|>"']
    assert message_of(api, "</think>It is `", "`.")["content"] == "It is `<|im_end|>`."
    message = message_of(api, "So `", "` ends", thinking_token_budget=7)
    assert (message["reasoning"], message["content"]) == ("So `<|im_end|>`", "ends")
    for ending in ("Use `x`", "```\nx\n```", 'He said "'):
        assert message_of(api, f"</think>{ending}", "More")["content"] == ending


def test_text_made_under_a_grammar_is_never_parsed_for_calls(api):
    text = json.dumps({"a": "use <function=save></function> here"})
    message = message_of(api, f"</think>{text}", tools=[SAVE], **ANY_JSON)
    assert (message["content"], message["tool_calls"]) == (text, [])
    assert saved(message_of(api, "</think>" + call("save", text="a"), tools=[SAVE], **ANY_JSON)) == ["a"]
    message = message_of(api, "</think><function=save></function>", tools=[tool("save", strict=True, text={})])
    assert (message["content"], message["tool_calls"]) == ("<function=save></function>", [])
