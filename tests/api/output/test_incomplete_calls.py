"""A call that is shown, cut short or uncertain is not delivered as a call to run, in any API."""

import json

import pytest

from tests.support.scripted import call, tool, user

SAVE = tool("save", text={"type": "string"})
SCHEMA = SAVE["function"]["parameters"]
MESSAGES = {"messages": [user("Hi")], "tools": [{"name": "save", "input_schema": SCHEMA}]}
RESPONSES = {"input": "Hi", "tools": [{"type": "function", "name": "save", "parameters": SCHEMA}]}
CUT = "<tool_call>\n<function=save>\n<parameter=text>\nRoses are"
TWO_VALUES = call("save", text="a", TEXT="b").replace("TEXT", "text") + "\n" + call("save", text="c")


@pytest.mark.parametrize("strict", [False, True])
def test_a_fenced_call_is_text_in_every_api(api, strict):
    text = f"A call looks like this:\n```xml\n{call('save', text='a')}\n```\nI have not run it."
    api.engine.say(f"</think>{text}")
    [choice] = api.chat(tools=[tool("save", strict=strict, text={"type": "string"})])["choices"]
    assert (choice["message"]["content"], choice["message"]["tool_calls"]) == (text, [])
    assert choice["finish_reason"] == "stop"
    assert api.ok("/v1/messages", **MESSAGES)["content"] == [{"type": "text", "text": text}]
    [item] = api.ok("/v1/responses", **RESPONSES)["output"]
    assert item["content"][0]["text"] == text


@pytest.mark.parametrize("text", [CUT, TWO_VALUES])
def test_an_incomplete_call_ends_the_answer_and_is_not_whole(api, text):
    api.engine.say(f"</think>{text}")
    [choice] = api.chat(tools=[SAVE])["choices"]
    [made] = choice["message"]["tool_calls"]
    assert choice["finish_reason"] == "length"
    with pytest.raises(json.JSONDecodeError):
        json.loads(made["function"]["arguments"])
    reply = api.ok("/v1/messages", **MESSAGES)
    assert (reply["stop_reason"], reply["content"]) == ("max_tokens", [])
    events = api.events("/v1/responses", **RESPONSES)
    [item] = events[-1]["response"]["output"]
    assert (events[-1]["type"], item["status"]) == ("response.incomplete", "incomplete")
    assert item["arguments"] == made["function"]["arguments"]
    assert not [event for event in events if event["type"].endswith(".done")]


def test_the_input_of_a_custom_call_is_not_delivered_in_part(api):
    api.engine.say(f"</think>{call('save', input='a')}\n{CUT.replace('=text', '=input')}")
    message = api.chat(tools=[{"type": "custom", "custom": {"name": "save"}}])["choices"][0]["message"]
    whole, cut = message["tool_calls"]
    assert (whole["custom"]["input"], cut["function"]["arguments"]) == ("a", '{"input": "Roses are')
    events = api.events("/v1/responses", input="Hi", tools=[{"type": "custom", "name": "save"}])
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert [item["input"] for item in done] == ["a"] and events[-1]["response"]["output"] == done


@pytest.mark.parametrize("text", [f"```xml\n<!-- a start -->\n{CUT}\n```", f'It starts with "{CUT}"'])
def test_a_turn_may_end_right_after_an_unfinished_example(api, text):
    api.engine.say(f"</think>{text}", "More.")
    [choice] = api.chat(tools=[SAVE])["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (text, "stop")


def test_a_turn_whose_thinking_ends_inside_a_call_goes_on_to_an_answer(api):
    api.engine.say(CUT, "Done.")
    message = api.chat(tools=[SAVE])["choices"][0]["message"]
    assert (message["reasoning"], message["content"], message["tool_calls"]) == (CUT, "Done.", [])
