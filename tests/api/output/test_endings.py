"""Each API says in its own terms why an answer ended, and a Responses reply has all that its clients read."""

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.scripted import call, scripted_server, user

CONTEXT = 400
LONG = "</think>" + "1" * CONTEXT
SAVE = {"name": "save", "parameters": {"type": "object"}}
REQUIRED = (
    "id object created_at completed_at status incomplete_details model previous_response_id instructions output error "
    "tools tool_choice truncation parallel_tool_calls text top_p presence_penalty frequency_penalty top_logprobs "
    "temperature reasoning user usage max_output_tokens max_tool_calls store background service_tier metadata "
    "safety_identifier prompt_cache_key"
)


@pytest.fixture(scope="module")
def small(chat_folder):
    with scripted_server(chat_folder, max_model_len=CONTEXT) as client:
        yield client


def endings(api, limit):
    """Return how Messages and Responses end under a token limit. A stream must end as the whole reply does."""
    body = {"messages": [user("Hi")], "max_tokens": limit, "tools": [{"name": "save", "input_schema": {}}]}
    reason = api.ok("/v1/messages", **body)["stop_reason"]
    assert api.events("/v1/messages", **body)[-2]["delta"]["stop_reason"] == reason
    body = {"input": "Hi", "max_output_tokens": limit, "tools": [{"type": "function", **SAVE}]}
    whole, last = api.ok("/v1/responses", **body), api.events("/v1/responses", **body)[-1]
    assert last["type"] == f"response.{whole['status']}" and last["response"]["error"] == whole["error"]
    return reason, whole["status"], (whole["error"] or {}).get("code"), whole["incomplete_details"]


@pytest.mark.parametrize("limit", [None, 4000])
@pytest.mark.parametrize("text", [LONG, "1" * CONTEXT, "</think>" + call("save", text="1" * CONTEXT)])
def test_an_answer_that_the_context_ends_says_so(small, text, limit):
    small.engine.say(text)
    assert endings(small, limit) == ("model_context_window_exceeded", "failed", "context_length_exceeded", None)


@pytest.mark.parametrize(
    ("text", "limit"), [(LONG, 9), ("</think><tool_call>\n<function=save>\n<parameter=a>\nb", None)]
)
def test_a_limit_or_an_incomplete_call_is_not_the_end_of_the_context(small, text, limit):
    small.engine.say(text)
    assert endings(small, limit) == ("max_tokens", "incomplete", None, {"reason": "max_output_tokens"})


def test_chat_lowers_its_limit_and_completions_refuse(small):
    small.engine.say(LONG)
    reply = small.chat(max_tokens=65536)
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) == ("length", CONTEXT)
    refusal = small.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 65536})
    assert refusal.json()["error"]["code"] == "context_length_exceeded"


def test_thinking_is_the_summary_too_if_one_is_asked_for(api):
    api.engine.say("Let me see.\n</think>\n\nHello.")
    events = api.events("/v1/responses", input="Hi", reasoning={"summary": "auto"})
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event)
    summary = [event for event in events if "summary" in event["type"]]
    kinds = list(dict.fromkeys(event["type"].removeprefix("response.reasoning_summary_") for event in summary))
    assert kinds == ["part.added", "text.delta", "text.done", "part.done"]
    assert "".join(event.get("delta", "") for event in summary) == "Let me see."
    output = events[-1]["response"]["output"]
    assert output[0]["summary"] == [{"type": "summary_text", "text": "Let me see."}]
    assert api.ok("/v1/responses", input=[user("Hi"), *output, user("Again")])["output"][0]["summary"] == []
    assert api.engine.prompt.count("Let me see.") == 1


def test_a_response_has_every_required_field(api):
    for event in api.events("/v1/responses", input="Greet me."):
        assert "response" not in event or set(event["response"]) >= set(REQUIRED.split())
    api.engine.say("</think>7")
    schema = {"type": "json_schema", "name": "seven", "schema": {"const": 7}}
    tools = [{"type": "function", "name": "save"}]
    reply = api.ok("/v1/responses", input="Hi", tools=tools, text={"format": schema}, prompt_cache_key="k")
    Response.model_validate(reply)
    assert reply["tools"] == [tools[0] | {"description": None, "parameters": None, "strict": False}]
    assert reply["text"] == {"format": schema | {"description": None, "strict": True}}
    assert reply["prompt_cache_key"] == "k" and reply["completed_at"] >= reply["created_at"]
