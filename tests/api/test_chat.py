import json

import pytest

from tests.support.scripted import call, scripted_server, tool, user

PATH = "/v1/chat/completions"
TOOLS = [tool("seek", line={"type": "integer"}), tool("now"), tool("write", text={"type": "string"})]


def calls_of(message):
    return [(each["function"]["name"], each["function"]["arguments"]) for each in message["tool_calls"]]


def streamed_calls(chunks):
    calls = {}
    for chunk in chunks:
        for part in chunk["choices"][0]["delta"].get("tool_calls", []):
            if part["index"] in calls:
                calls[part["index"]]["function"]["arguments"] += part["function"]["arguments"]
            else:
                calls[part["index"]] = part
    return calls


@pytest.mark.parametrize("prefix", ["/v1", "/v3"])
def test_a_reply_has_both_reasoning_names_usage_and_timings(api, prefix):
    reply = api.ok(f"{prefix}/chat/completions", model="mini", messages=[user("Hi")], logprobs=True, top_logprobs=2)
    [choice] = reply["choices"]
    expected = {"role": "assistant", "content": "Hello.", "reasoning": "Hm.", "reasoning_content": "Hm."}
    assert choice["message"] == expected | {"tool_calls": []}
    generated = len(api.engine.encode("Hm.\n</think>\n\nHello.")) + 1
    assert reply["usage"]["completion_tokens"] == reply["timings"]["predicted_n"] == generated
    assert reply["usage"]["completion_tokens_details"] == {"reasoning_tokens": len(api.engine.encode("Hm.\n"))}
    assert [len(entry["top_logprobs"]) for entry in choice["logprobs"]["content"]] == [2] * generated
    assert 0 < reply["timings"]["draft_n_accepted"] <= reply["timings"]["draft_n"]
    assert reply["metrics"]["time_to_first_token_ms"] >= reply["metrics"]["queue_time_ms"] >= 0
    assert api.engine.request.max_tokens == api.engine.max_model_len - reply["usage"]["prompt_tokens"]
    assert api.chat(include_reasoning=False)["choices"][0]["message"]["reasoning"] is None


@pytest.mark.parametrize("step", [1, 2, 3, 4, 50])
def test_calls_stream_like_the_whole_reply_however_many_tags_come_at_once(api, step):
    api.engine.say(f"x</think>\n\n{call('seek', line=12)}\n{call('now')}", step=step)
    [choice] = api.chat(tools=TOOLS)["choices"]
    assert calls_of(choice["message"]) == [("seek", '{"line": 12}'), ("now", "{}")]
    assert (choice["message"]["content"], choice["finish_reason"]) == (None, "tool_calls")
    assert api.engine.request.constraint is None
    chunks = api.events(PATH, messages=[user("Hi")], tools=TOOLS)
    calls = streamed_calls(chunks)
    assert list(calls) == [0, 1] and calls[0]["id"] != calls[1]["id"]
    assert calls_of({"tool_calls": calls.values()}) == calls_of(choice["message"])
    assert chunks[-1]["choices"][0]["finish_reason"] == "tool_calls"


def test_a_call_inside_the_thinking_ends_in_tool_calls(api):
    api.engine.say("I need the time.\n" + call("now"))
    [choice] = api.chat(tools=TOOLS)["choices"]
    assert (choice["message"]["reasoning"], calls_of(choice["message"])) == ("I need the time.", [("now", "{}")])
    assert choice["finish_reason"] == "tool_calls"


def test_a_truncated_call_is_length_and_can_be_sent_back(templated):
    templated.engine.say("</think>" + call("write", text="Roses are red. " * 50))
    [choice] = templated.chat(tools=TOOLS, max_tokens=60)["choices"]
    assert choice["finish_reason"] == "length"
    with pytest.raises(ValueError):
        json.loads(calls_of(choice["message"])[0][1])
    templated.chat([user("Hi"), choice["message"], user("Go on")], tools=TOOLS)
    assert "<parameter=text>\nRoses are" in templated.engine.prompt


def test_tool_choice_is_enforced(api):
    def names(text, **fields):
        api.engine.say(text)
        [choice] = api.chat(tools=[tool("roll"), tool("flip")], **fields)["choices"]
        return [name for name, _ in calls_of(choice["message"])], choice["finish_reason"]

    both = f"</think>\n\n{call('roll')}\n{call('flip')}"
    assert names("</think>\n\nHello", tool_choice="required")[0] in (["roll"], ["flip"])
    assert names(both, tool_choice={"type": "function", "function": {"name": "flip"}}) == (["flip"], "tool_calls")
    assert names(both, parallel_tool_calls=False) == (["roll"], "tool_calls")
    assert names(both, tool_choice="none") == ([], "stop")
    assert api.engine.request.prompt == api.engine.generations[-2].request.prompt
    assert api.engine.request.sampling.logit_bias == ((api.engine.encode("<tool_call>")[0], -100),)


def test_guided_tools_holds_every_call_to_its_schema(chat_folder):
    with scripted_server(chat_folder, guided_tools=True) as guided:
        guided.engine.say("</think>" + call("pick", fruit="apple"))
        [choice] = guided.chat(tools=[tool("pick", fruit={"enum": ["zq"]})])["choices"]
        assert calls_of(choice["message"]) == [("pick", '{"fruit": "zq"}')]


def test_a_stop_string_spares_reasoning_and_arguments(api):
    api.engine.say("Finish with END.</think>Seven END more")
    [choice] = api.chat(stop=["END"])["choices"]
    assert (choice["message"]["reasoning"], choice["message"]["content"]) == ("Finish with END.", "Seven ")
    reply = api.ok("/v1/messages", messages=[user("Hi")], stop_sequences=["END"])
    assert (reply["content"][1]["text"], reply["stop_reason"], reply["stop_sequence"]) == (
        "Seven ",
        "stop_sequence",
        "END",
    )
    api.engine.say("</think>" + call("write", text="THE END"))
    assert calls_of(api.chat(stop="END", tools=TOOLS)["choices"][0]["message"]) == [("write", '{"text": "THE END"}')]


def test_a_stop_string_in_held_text_counts_at_its_own_token(api):
    api.engine.say("</think>1\n2")
    reply = api.chat(stop="\n", tools=TOOLS)
    assert (reply["choices"][0]["message"]["content"], reply["usage"]["completion_tokens"]) == ("1", 3)


def test_the_end_of_thinking_spelt_in_plain_text_stays_reasoning(api):
    encode = api.engine.encode
    api.engine.say("", tokens=(*encode("a </"), *encode("think> b</think>c</think>")))
    message = api.chat()["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("a </think> b", "c</think>")


def test_the_thinking_budget_and_output_formats_reach_the_engine(api):
    api.engine.say("123456789")
    assert api.chat(thinking_token_budget=4)["choices"][0]["message"]["reasoning"] == "1234"
    api.engine.say("Hm</think>\n\nmaybe")
    fixed = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": 7}}}
    for fields in ({"response_format": fixed}, {"structured_outputs": {"choice": ["7"]}}, {"guided_regex": "7"}):
        message = api.chat(**fields)["choices"][0]["message"]
        assert (message["reasoning"], message["content"]) == ("Hm", "7")


def test_a_batch_gives_one_choice_for_each_conversation(api):
    api.engine.say("</think>a", "</think>b")
    reply = api.ok(f"{PATH}/batch", messages=[[user("1")], [user("2")]])
    assert [choice["message"]["content"] for choice in reply["choices"]] == ["a", "b"]


def test_a_template_with_json_calls_whose_model_opens_its_own_thinking(chat_folder):
    template = "{# <tool_call> </think> #}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    template += "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    with scripted_server(chat_folder, chat_template=template) as other:
        other.engine.say(
            '<think>\nHm\n</think>\n\n<tool_call>\n{"name": "seek", "arguments": {"line": 3}}\n</tool_call>', "Hi"
        )
        message = other.chat(tools=TOOLS)["choices"][0]["message"]
        assert (message["reasoning"], calls_of(message)) == ("Hm", [("seek", '{"line": 3}')])
        assert other.chat()["choices"][0]["message"]["content"] == "Hi"
