"""Walks the installed SDKs' types. After an upgrade, a failure here names what is new."""

import collections.abc
import types
import typing

import anthropic.types
import anthropic.types.beta
import openai.types
import pytest
import typing_extensions
from anthropic.types.beta.message_create_params import MessageCreateParamsBase
from openai.types import chat, responses
from openai.types.chat.completion_create_params import CompletionCreateParamsBase
from openai.types.responses.response_create_params import ResponseCreateParamsBase
from pydantic import TypeAdapter

from tandem.api.anthropic.messages_request import MessagesRequest
from tandem.api.openai.chat_request import ChatRequest
from tandem.api.openai.responses_request import ResponsesRequest
from tests.support.scripted import call, tool, user

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
WORD = "sycamore"


def fields_of(shape):
    return typing_extensions.get_type_hints(shape)


def members(shape):
    """The alternatives of a union, or of the items of a list."""
    origin = typing.get_origin(shape)
    if origin in (typing.Union, types.UnionType, list, collections.abc.Iterable, collections.abc.Sequence):
        return [member for argument in typing.get_args(shape) for member in members(argument)]
    return [shape]


def examples(shape, depth=0):
    """Values that between them take every alternative of every union. Deep down, optional fields are left out."""
    origin, arguments = typing.get_origin(shape), typing.get_args(shape)
    if typing_extensions.is_typeddict(shape):
        hints = typing_extensions.get_type_hints(shape, include_extras=True)
        choices = {
            name: values
            for name, hint in fields_of(shape).items()
            if (depth < 2 or name == "type" or "Required[" in str(hints[name])[:30])
            and (values := examples(hint, depth + 1))
        }
        count = max(map(len, choices.values()), default=1)
        return [{name: values[index % len(values)] for name, values in choices.items()} for index in range(count)]
    if origin in (typing.Union, types.UnionType):
        return [value for argument in arguments for value in examples(argument, depth)]
    if origin in (list, collections.abc.Iterable, collections.abc.Sequence):
        return [[value] for value in examples(arguments[0], depth)] if depth < 5 else [[]]
    if origin is typing.Literal:
        return list(arguments[:1] if depth > 2 else arguments[:8])
    return {str: [WORD], int: [1], float: [1.0], bool: [False], object: [{}], dict: [{}]}.get(origin or shape, [])


def by_type(shape):
    found = collections.defaultdict(list)
    for member in filter(typing_extensions.is_typeddict, members(shape)):
        for value in examples(member):
            found[value.get("type") or value["role"]].append(value)
    return found


def content_of(message_types):
    return typing.Union[tuple(fields_of(each)["content"] for each in message_types if "content" in fields_of(each))]  # noqa: UP007


def typed_dicts(shape):
    return list(filter(typing_extensions.is_typeddict, members(shape)))


TURNS = typed_dicts(fields_of(MessageCreateParamsBase)["messages"])
RESULTS = [each for each in typed_dicts(content_of(TURNS)) if each.__name__ == "BetaToolResultBlockParam"]
ITEMS = fields_of(ResponseCreateParamsBase)["input"]
CHAT_TURNS = fields_of(CompletionCreateParamsBase)["messages"]
HI, REPLY = user("Hi"), {"role": "assistant", "content": "Hello"}
STORED_ELSEWHERE = {"item_reference"}

# Each place: its union, a request with a value there, and the types that knowingly become a note or are dropped.
PLACES = {
    "block": (
        content_of(TURNS),
        lambda value: (MESSAGES, {"messages": [HI, REPLY | {"content": [value]}, user([value]), HI]}),
        "container_upload fallback mcp_tool_listing redacted_thinking",
    ),
    "block in a result": (
        content_of(RESULTS),
        lambda value: (MESSAGES, {"messages": [user([{"type": "tool_result", "content": [value]}])]}),
        "browser_state",
    ),
    "item": (
        ITEMS,
        lambda value: (RESPONSES, {"input": [HI, value, HI]}),
        "code_interpreter_call compaction compaction_trigger file_search_call image_generation_call mcp_list_tools "
        "mcp_approval_request mcp_approval_response program program_output reasoning_deadline video_metadata_call "
        "video_read_call web_search_call",
    ),
    "part of an item": (
        content_of(each for each in typed_dicts(ITEMS) if "role" in fields_of(each)),
        lambda value: (RESPONSES, {"input": [user([value]), HI]}),
        "input_audio input_video_reference",
    ),
    "chat message": (CHAT_TURNS, lambda value: (CHAT, {"messages": [HI, value, HI]}), ""),
    "chat part": (
        content_of(typed_dicts(CHAT_TURNS)),
        lambda value: (CHAT, {"messages": [user([value]), HI]}),
        "input_audio",
    ),
}


@pytest.mark.parametrize("place", PLACES)
def test_every_type_in_a_history_is_rendered_or_knowingly_left_out(api, place):
    shape, request, known = PLACES[place]
    api.engine.say("</think>")
    api.chat([HI, HI])
    empty, left_out = api.engine.prompt, set()
    for kind, values in by_type(shape).items():
        rendered = kind in STORED_ELSEWHERE
        for value in [] if rendered else values:
            path, body = request(value)
            api.ok(path, **body)
            prompt = api.engine.prompt
            noted = f"Content of type {kind} " in prompt or kind.startswith("redacted")
            rendered |= prompt != empty and not noted
        left_out |= set() if rendered else {kind}
    assert left_out == set(known.split())


# Bookkeeping, hints, and features of the vendors' own servers: none changes the answer here.
@pytest.mark.parametrize(
    ("path", "theirs", "ours", "ignored"),
    [
        (
            CHAT,
            CompletionCreateParamsBase,
            ChatRequest,
            "function_call metadata modalities moderation prediction prompt_cache_key prompt_cache_options "
            "prompt_cache_retention safety_identifier service_tier store user verbosity",
        ),
        (
            RESPONSES,
            ResponseCreateParamsBase,
            ResponsesRequest,
            "access_programs background_options context_management image moderation "
            "prompt_cache_options prompt_cache_retention service_tier storage_routing "
            "stream_options truncation",
        ),
        (
            MESSAGES,
            MessageCreateParamsBase,
            MessagesRequest,
            "betas billing_policy cache_control container context_management diagnostics fallback_credit_token "
            "fallbacks inference_geo metadata server_timeout_minutes service_tier speed user_profile_id workspace_id",
        ),
    ],
    ids=["chat", "responses", "messages"],
)
def test_every_option_is_read_or_knowingly_ignored(api, path, theirs, ours, ignored):
    options = fields_of(theirs)
    assert set(options) - set(ours.__struct_fields__) == set(ignored.split())
    api.engine.say("</think>")
    for name in {"tools", "thinking", "reasoning", "reasoning_effort", "output_config", "text"} & set(options):
        values = examples(options[name], depth=1)
        for value in values:
            api.ok(path, **{"messages": [HI], "input": "Hi", name: value})


@pytest.mark.parametrize("limit", [500, 30])
def test_replies_and_events_validate(api, limit):
    calls = [call("now"), call("patch", input="a"), call("tool_search", query="b")]
    api.engine.say("Hm.\n</think>\n\nSo.\n\n" + "\n".join(calls))
    items = [{"type": "function", "name": "now"}, {"type": "custom", "name": "patch"}]
    items.append({"type": "tool_search", "execution": "client"})
    in_chat = {"messages": [HI], "tools": [tool("now"), {"type": "custom", "custom": {"name": "patch"}}]}
    in_messages = {"messages": [HI], "tools": [{"name": "now", "input_schema": {}}], "max_tokens": limit}
    scored = {"max_tokens": limit, "stream_options": {"include_usage": True}}
    for path, body, whole, event in [
        (CHAT, in_chat | scored | {"logprobs": True}, chat.ChatCompletion, chat.ChatCompletionChunk),
        ("/v1/completions", scored | {"prompt": "Hi", "logprobs": 1}, openai.types.Completion, None),
        (
            RESPONSES,
            {"input": "Hi", "tools": items, "top_logprobs": 1, "max_output_tokens": limit},
            responses.Response,
            responses.ResponseStreamEvent,
        ),
        (MESSAGES, in_messages, anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
        (MESSAGES, in_messages, anthropic.types.beta.BetaMessage, anthropic.types.beta.BetaRawMessageStreamEvent),
    ]:
        whole.model_validate(api.ok(path, **body))
        adapter = TypeAdapter(event or whole)
        for each in api.events(path, **body) if event else []:  # the SDK's type has no unfinished completion
            adapter.validate_python(each)
    api.engine.say("Hm", error="It broke.")
    TypeAdapter(responses.ResponseStreamEvent).validate_python(api.events(RESPONSES, input="Hi")[-1])
    openai.types.Model.model_validate(api.get("/v1/models").json()["data"][0])
