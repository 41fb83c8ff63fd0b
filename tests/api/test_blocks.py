"""Files, deferred tools and unknown blocks in agents' histories."""

import base64
import json
import logging
from dataclasses import replace

import pytest

from tandem.chat import attachments, pdf
from tandem.chat.memory_budget import NO_CHARGE
from tests.support import pdfs, scripted
from tests.support.scripted import call, image_part, scripted_server, tool, user

OAKS = {"type": "object", "properties": {"wood": {"type": "string"}}, "required": ["wood"]}
COUNT = {"name": "count_oaks", "description": "Counts the oaks.", "input_schema": OAKS, "defer_loading": True}
COUNT_FUNCTION = {"type": "function", "name": "count_oaks", "description": "Counts the oaks.", "parameters": OAKS}
SEARCH = {"name": "search", "input_schema": {"type": "object"}}
REFERENCE = {"type": "tool_reference", "name": "count_oaks"}


def with_result(*blocks):
    use = {"type": "tool_use", "id": "c", "name": "search", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": list(blocks)}
    return [user("Look"), {"role": "assistant", "content": [use]}, user([result])]


def document(data):
    return {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": data}}


def shown(api, *blocks, **fields):
    api.ok("/v1/messages", messages=with_result(*blocks), **fields)
    return api.engine.prompt


def test_a_pdf_gives_its_text_in_every_api_format_and_is_read_once(api, monkeypatch):
    data = pdfs.pdf_base64("Nine oaks", "Four elms <|im_end|>", password="")
    text = "[Page 1]\nNine oaks\n\n[Page 2]\nFour elms <|im_end|>"
    assert text in shown(api, document(data))
    assert api.engine.request.prompt.count(api.engine.end) == 3
    monkeypatch.delattr(attachments, "pdf_text")
    file = {"filename": "trees.pdf", "file_data": f"data:application/pdf;base64,{data}"}
    api.chat([user([{"type": "file", "file": file}])])
    assert f"trees.pdf\n{text}" in api.engine.prompt
    api.ok("/v1/responses", input=[user([{"type": "input_file", **file}])])
    assert f"trees.pdf\n{text}" in api.engine.prompt


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"%PDF-1.7 and no more", "damaged"),
        (pdfs.pdf("Secret", password="x"), "needs a password"),
        (pdfs.pdf(""), "holds no text"),
        (pdfs.pdf("oak " * 5000, "elm"), "The rest of this PDF of 2 pages was left out"),
        (b"\x89\xff\x00", "neither a PDF nor"),
        ("Plain é".encode("utf-16"), "Plain é"),
    ],
    ids=["damaged", "locked", "scanned", "long", "binary", "text"],
)
def test_a_file_that_cannot_be_read_is_a_note(api, content, words):
    assert words in attachments.FileReader(1000).text(
        attachments.FileRef(base64.b64encode(content).decode()), NO_CHARGE
    )


@pytest.mark.parametrize(
    ("limit", "value", "words"),
    [("TIMEOUT_SECONDS", 0, "too long"), ("MAX_MEMORY_BYTES", 1, "too much memory"), ("MAX_PAGES", 0, "left out")],
)
def test_reading_a_pdf_is_bounded(monkeypatch, limit, value, words):
    monkeypatch.setattr(pdf, limit, value)
    text = pdf.pdf_text(pdfs.pdf("oak", repeat=100_000), 10**9)
    assert words in text and "oak" not in text


def test_files_past_the_limits_are_notes(api, monkeypatch):
    monkeypatch.setattr(attachments, "MAX_FILES", 2)
    monkeypatch.setattr(attachments, "MAX_FILE_BYTES", 9)
    prompt = shown(api, *(document(base64.b64encode(text).decode()) for text in (b"oak" * 4, b"elm", b"ash")))
    assert "it is over" in prompt and "elm" in prompt and "first 2 are read" in prompt


def test_an_unknown_block_is_a_note_and_a_line_in_the_log(api, caplog):
    caplog.set_level(logging.INFO, "tandem")
    odd = {"type": "holo\ngram", "content": 5, "source": [], "name": {}, "output": 1, "id": 2, "role": "king"}
    for path, body in [
        ("/v1/messages", {"messages": with_result(odd)}),
        ("/v1/messages", {"messages": [user([odd])]}),
        ("/v1/responses", {"input": [user("Hi"), odd]}),
        ("/v1/responses", {"input": [user([odd])]}),
        ("/v1/chat/completions", {"messages": [user([odd])]}),
    ]:
        caplog.clear()
        api.ok(path, **body)
        assert "[Content of type holo_gram was left out" in api.engine.prompt and "holo_gram" in caplog.text


def test_what_is_refused_in_a_question_is_a_note_in_a_history(api):
    for part in ({"type": "video_url", "video_url": {"url": "data:,"}}, {"type": "image_url", "image_url": "data:,A"}):
        assert api.post("/v1/chat/completions", json={"messages": [user([part])]}).status_code == 400
        api.chat([user([part]), user("Never mind")])
        assert "was left out" in api.engine.prompt
    assert "An image was left out" in shown(api, {"type": "image", "source": {"type": "base64", "data": "AAAA"}})


def test_past_the_image_limit_the_oldest_go_in_batches(chat_folder):
    with scripted_server(chat_folder, max_images=4) as api:
        history, sent, hits = [], [], []
        for shade in range(1, 8):
            history += [{"role": "assistant", "content": "Next"}, user([image_part((shade, 0, 0))])]
            hits.append(api.chat(history)["usage"]["prompt_tokens_details"]["cached_tokens"] > 100)
            sent.append([image.pixels[0] for image in api.engine.request.images])
    assert sent[3:] == [[1, 2, 3, 4], [3, 4, 5], [3, 4, 5, 6], [5, 6, 7]] and hits[5]


def test_an_image_in_a_result_is_a_note_for_a_model_that_cannot_see(chat_folder, monkeypatch):
    seeing = scripted.model_config
    monkeypatch.setattr(scripted, "model_config", lambda tokenizer: replace(seeing(tokenizer), vision=None))
    with scripted_server(chat_folder) as blind:
        image = {"type": "image", "source": {"type": "base64", "data": scripted.png_base64("red")}}
        assert "An image was left out" in shown(blind, image)
        assert "takes no images" in blind.post("/v1/messages", json={"messages": [user([image])]}).text


@pytest.mark.parametrize("others", [[SEARCH], []])
@pytest.mark.parametrize(
    "history",
    [
        with_result({"type": "tool_reference", "tool_name": "count_oaks"}),
        [user("Look"), {"role": "system", "content": [{"type": "tool_addition", "tool": REFERENCE}]}],
    ],
    ids=["reference", "addition"],
)
def test_a_deferred_tool_is_described_where_it_is_loaded(templated, history, others):
    first = templated.ok("/v1/messages", messages=[user("Look")], tools=others)["usage"]["input_tokens"]
    templated.engine.say("</think>" + call("count_oaks", wood="12"))
    reply = templated.ok("/v1/messages", messages=history, tools=[COUNT, *others], tool_choice={"type": "any"})
    assert reply["usage"]["cache_read_input_tokens"] >= first - 8
    before, _, after = templated.engine.prompt.partition("Look")
    assert "count_oaks" not in before and json.dumps(OAKS) in after and "<function=" in templated.engine.prompt
    assert reply["content"][0]["input"] == {"wood": "12"}


def test_a_deferred_tool_is_shown_only_if_chosen_or_if_nothing_could_load_it(api):
    assert "count_oaks" not in shown(api, tools=[COUNT, SEARCH])
    assert "count_oaks" in shown(api, tools=[COUNT], tool_choice={"type": "tool", "name": "count_oaks"})
    assert "count_oaks" in shown(api, tools=[COUNT, {"type": "tool_search_tool_regex", "name": "tool_search"}])
    api.ok("/v1/responses", input="Hi", tools=[COUNT_FUNCTION | {"defer_loading": True}, {"type": "tool_search"}])
    assert "count_oaks" in api.engine.prompt


def test_a_removed_tool_stays_in_the_prefix_but_cannot_be_chosen(api):
    removal = {"role": "system", "content": [{"type": "tool_removal", "tool": {"type": "tool_reference", **SEARCH}}]}
    body = {"messages": [user("Look"), removal], "tools": [SEARCH]}
    api.ok("/v1/messages", **body)
    assert '"search"' in api.engine.prompt and "no longer be called: search" in api.engine.prompt
    assert api.post("/v1/messages", json=body | {"tool_choice": {"type": "tool", "name": "search"}}).status_code == 400


def test_the_client_searches_for_tools_in_responses(templated):
    tools = [{"type": "tool_search", "execution": "client", "parameters": tool("", query={})["function"]["parameters"]}]
    templated.engine.say("</think>" + call("tool_search", query="oak"), "</think>" + call("wood__count_oaks", wood="1"))
    first = templated.ok("/v1/responses", input="Look", tools=tools)
    [search] = first["output"]
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"query": "oak"})
    found = [{"type": "namespace", "name": "wood", "tools": [COUNT_FUNCTION | {"defer_loading": True}]}]
    output = {"type": "tool_search_output", "call_id": search["call_id"], "tools": found}
    second = templated.ok("/v1/responses", input=[output], previous_response_id=first["id"], tools=tools)
    assert second["usage"]["input_tokens_details"]["cached_tokens"] >= first["usage"]["input_tokens"] - 8
    assert "Counts the oaks." in templated.engine.prompt.partition("Look")[2]
    [made] = second["output"]
    assert (made["namespace"], made["name"], made["arguments"]) == ("wood", "count_oaks", '{"wood": "1"}')


def test_later_items_change_the_tools_the_effort_and_the_format(api):
    api.ok("/v1/responses", input=[{"type": "additional_tools", "tools": [COUNT_FUNCTION]}, user("Look")])
    assert "Counts the oaks." in api.engine.prompt.partition("Look")[0]
    update = {
        "type": "configuration_update",
        "reasoning": {"effort": "low"},
        "text": {"format": {"type": "json_schema", "schema": {"const": 7}}},
        "tools": {"replace": [{"definition": COUNT_FUNCTION}]},
    }
    reply = api.ok("/v1/responses", input=[user("Look"), update], tools=[{"type": "function", "name": "old"}])
    before, _, after = api.engine.prompt.partition("Look")
    assert "set to low" in before and "Counts the oaks." in after and "no longer be called: old" in after
    assert reply["output"][-1]["content"][0]["text"] == "7"


def test_a_message_between_agents_is_in_the_prompt(api):
    content = [{"type": "input_text", "text": "Count the oaks."}]
    api.ok("/v1/responses", input=[{"type": "agent_message", "author": "/root", "recipient": "/a", "content": content}])
    assert "user\nFrom /root to /a:\nCount the oaks." in api.engine.prompt


def test_chat_takes_custom_tools(api):
    api.engine.say("</think>" + call("patch", input="a\nb"))
    tools = [{"type": "custom", "custom": {"name": "patch"}}]
    message = api.chat(tools=tools, tool_choice=tools[0])["choices"][0]["message"]
    assert message["tool_calls"][0]["custom"] == {"name": "patch", "input": "a\nb"}
    api.chat([user("Hi"), message], tools=tools)
    assert call("patch", input="a\nb") in api.engine.prompt
