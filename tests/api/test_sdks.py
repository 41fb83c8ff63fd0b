"""The official clients against a live port."""

import json

import anthropic
import openai
import pytest

from tests.support.scripted import call, tool, user

WEATHER = tool("weather", city={"type": "string"}, days={"type": "integer"})["function"]
OSLO = {"city": "Oslo", "days": 2}
CALLING = (
    f"I should look.\n</think>\n\nOne moment.\n\n{call('weather', **OSLO)}\n{call('weather', city='Lima', days=1)}"
)
ANSWER = "Got it.\n</think>\n\nSunny."


@pytest.fixture
def gpt(api):
    api.engine.say(CALLING, ANSWER)
    with openai.OpenAI(base_url=f"{api.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture
def claude(api):
    api.engine.say(CALLING, ANSWER)
    with anthropic.Anthropic(base_url=api.url, api_key="unused", max_retries=0) as client:
        yield client


def assert_history_is_what_the_model_wrote(api):
    assert f"<think>\n{CALLING}<|im_end|>\n<|im_start|>user\n<tool_response>\nsun" in api.engine.prompt


def test_chat_tool_loop(api, gpt):
    def turn():
        tools = [{"type": "function", "function": WEATHER}]
        with gpt.chat.completions.stream(model="mini", messages=messages, tools=tools) as stream:
            return stream.get_final_completion().choices[0].message

    messages = [user("Weather?")]
    message = turn()
    assert json.loads(message.tool_calls[0].function.arguments) == OSLO
    messages += [message, *({"role": "tool", "tool_call_id": each.id, "content": "sun"} for each in message.tool_calls)]
    assert turn().content == "Sunny."
    assert_history_is_what_the_model_wrote(api)


@pytest.mark.parametrize("memory", ["echo", "previous", "references", "packed"])
def test_responses_tool_loop(api, gpt, memory):
    def turn(**fields):
        tools, include = [{"type": "function", **WEATHER}], ["reasoning.encrypted_content"]
        with gpt.responses.stream(model="mini", tools=tools, include=include, **fields) as stream:
            events = list(stream)
            assert [event.sequence_number for event in events] == list(range(len(events)))
            return stream.get_final_response()

    first = turn(input="Weather?")
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call", "function_call"]
    assert json.loads(first.output[2].arguments) == OSLO
    results = [{"type": "function_call_output", "call_id": item.call_id, "output": "sun"} for item in first.output[2:]]
    past = {
        "echo": first.output,
        "references": [{"type": "item_reference", "id": item.id} for item in first.output],
        "packed": [{"type": "reasoning", "encrypted_content": first.output[0].encrypted_content}, *first.output[1:]],
    }
    if memory == "previous":
        second = turn(input=results, previous_response_id=first.id)
    else:
        second = turn(input=[user("Weather?"), *past[memory], *results])
    assert second.output_text == "Sunny."
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens - 8
    assert_history_is_what_the_model_wrote(api)


def test_stored_responses_can_be_fetched_and_deleted(gpt):
    kept = gpt.responses.create(model="mini", input="Hi", max_output_tokens=3)
    assert (kept.status, kept.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert gpt.responses.retrieve(kept.id) == kept
    gpt.responses.delete(kept.id)
    for gone in (kept, gpt.responses.create(model="mini", input="Hi", store=False)):
        with pytest.raises(openai.NotFoundError):
            gpt.responses.create(model="mini", input="Hi", previous_response_id=gone.id)


def test_responses_take_developer_messages_and_give_calls_their_declared_type(templated):
    patch = '*** Begin "é"\n\\end\x07'
    templated.engine.say(f"</think>{call('patch', input=patch)}\n{call('geo__weather', **OSLO)}", step=1)
    tools = [
        {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"}},
        {"type": "namespace", "name": "geo", "tools": [{"type": "function", **WEATHER}]},
        {"type": "web_search"},
    ]
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "Use British spelling"}]},
        user("Colour?"),
    ]
    events = templated.events("/v1/responses", instructions="Be kind", input=items, tools=tools)
    assert "Be kind\n\nUse British spelling" in templated.engine.prompt and "start: X" in templated.engine.prompt
    custom, function = output = events[-1]["response"]["output"]
    assert (custom["type"], custom["name"], custom["input"]) == ("custom_tool_call", "patch", patch)
    assert "".join(each["delta"] for each in events if each["type"] == "response.custom_tool_call_input.delta") == patch
    assert (function["type"], function["namespace"], function["name"]) == ("function_call", "geo", "weather")
    templated.ok("/v1/responses", input=[*items, *output], tools=tools)
    assert templated.engine.scripts[0].text.removeprefix("</think>") in templated.engine.prompt


def test_responses_logprobs_cover_the_answer(api):
    [_, message] = api.ok("/v1/responses", input="Hi", top_logprobs=1)["output"]
    assert "Hello." in "".join(entry["token"] for entry in message["content"][0]["logprobs"])


def test_messages_tool_loop_hits_the_cache_although_the_billing_header_changes(api, claude):
    def turn(stamp):
        system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={stamp};", "Be brief.")]
        tools = [
            {"name": "weather", "input_schema": WEATHER["parameters"]},
            {"type": "web_search_20250305", "name": "w"},
        ]
        fields = {"model": "claude-haiku-4-5", "max_tokens": 32000, "thinking": {"type": "adaptive"}}
        with claude.beta.messages.stream(system=system, messages=messages, tools=tools, **fields) as stream:
            return stream.get_final_message()

    messages = [user("Weather?")]
    first = turn("a1")
    assert [block.type for block in first.content] == ["thinking", "text", "tool_use", "tool_use"]
    assert (first.content[2].input, first.stop_reason) == (OSLO, "tool_use")
    results = [{"type": "tool_result", "tool_use_id": block.id, "content": "sun"} for block in first.content[2:]]
    messages += [{"role": "assistant", "content": first.content}, user(results)]
    second = turn("b2")
    assert (second.content[1].text, second.stop_reason) == ("Sunny.", "end_turn")
    assert second.usage.cache_read_input_tokens >= first.usage.input_tokens - 8
    assert second.usage.input_tokens + second.usage.cache_read_input_tokens == len(api.engine.request.prompt)
    assert_history_is_what_the_model_wrote(api)


def test_messages_thinking_controls_and_errors(api, claude):
    fields = {"model": "mini", "max_tokens": 50, "messages": [user("Hi")]}
    reply = claude.messages.create(thinking={"type": "enabled", "budget_tokens": 1}, **fields)
    assert (reply.content[0].thinking, reply.stop_reason) == ("I", "max_tokens")
    claude.messages.create(thinking={"type": "disabled"}, **fields)
    assert api.engine.prompt.endswith("</think>\n\n")
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as refusal:
        claude.messages.create(**fields | {"messages": [user("x " * 5000)]})
    assert refusal.value.body["type"] == "error"
