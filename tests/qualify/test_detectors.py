import json
from pathlib import Path

import pytest

from tandem.qualify import prompts
from tandem.qualify.detectors import examine
from tandem.qualify.reply import Assembler, Reply
from tests.qualify.mock import LAYOUT

STORY = prompts.story(1)
OPENING = "Once upon a time a fox lived by the river, and every morning it went to look at the boats. "


def kind_of(text, finish="stop", prompt="", **fields):
    fault = examine(STORY, Reply(content=text, finish_reason=finish, **fields), prompt)
    return fault and fault.kind


@pytest.mark.parametrize(
    ("text", "finish", "kind"),
    [
        ("!!!!!", "stop", "wall"),
        (OPENING + "!" * 20, "length", "wall"),
        (OPENING + "!" * 40 + OPENING, "stop", "wall"),
        ("0" * 30, "stop", "wall"),
        (OPENING + "o" * 60, "length", "wall"),
        (OPENING + "|" * 200, "stop", "wall"),
        ("█" * 64, "length", "wall"),
        ("-" * 512, "length", "wall"),
        (OPENING + "\n" * 100, "length", "wall"),
        ("the " * 30, "stop", "loop"),
        ("! " * 60, "length", "loop"),
        (OPENING + "I must check that again. " * 12 + "I must", "length", "loop"),
        (OPENING * 5, "length", "loop"),
        ("```python\n" + "x = x + 1\n" * 100, "length", "loop"),
        ("caf\ufffd\ufffd au lait", "stop", "broken text"),
        ("one \x00\x01 two", "stop", "broken text"),
        ("déjà vu à l'été".encode().decode("latin-1"), "stop", "broken text"),
        ("ing的при ไม่tion한كم ed中ов ται了ness " * 2 + "und", "stop", "broken text"),
        (None, "stop", "null content"),
        (" \n", "stop", "empty content"),
        ("The", "stop", "one-token answer"),
    ],
)
def test_corruption_is_named(text, finish, kind):
    assert kind_of(text, finish) == kind


@pytest.mark.parametrize(
    "text",
    [
        OPENING + LAYOUT,
        "Results\n" + "=" * 120 + "\nAll good!!!!! Really.\n" + "─" * 200,
        "|" + "---|" * 40 + "\n|" + "   |" * 40,
        "```c\n/" + "*" * 79 + "\n * " + "!" * 70 + "\n */\nchar zeros[] = {" + "0x00, " * 64 + "};\n```",
        "The parent of a first commit is " + "0" * 40,
        "Progress: " + "█" * 50 + " 100%",
        "Contents " + ". " * 50 + "7",
        ", ".join(map(str, range(1, 120))),
        "English: Hello\nРусский: Привет\n日本語: こんにちは世界\n한국어: 안녕\nΕλληνικά: Γεια\nไทย: สวัสดี",
        "使用Python的API时，先调用open函数，再用read读取JSON文件，最后close即可。" + "São Paulo, NÃO, âme.",
        "Row, row, row your boat. Ha ha ha ha ha ha, said the fox.",
    ],
)
def test_code_tables_rules_and_languages_raise_no_alarm_wherever_they_are_cut(text):
    assert kind_of(text) is None
    assert {kind_of(OPENING + text[:end], "length") for end in range(0, len(text), 7)} == {None}


def test_this_projects_own_source_and_docs_raise_no_alarm():
    root = Path(__file__).parents[2]
    files = [*root.glob("src/tandem/qualify/*.py"), *root.glob("docs/*.md")]
    assert {str(file): kind for file in files if (kind := kind_of(file.read_text("utf-8")[:3000], "length"))} == {}


def test_a_character_cut_by_the_token_limit_is_not_broken_text():
    assert kind_of(OPENING + "\ufffd\ufffd", "length") is None


def test_what_the_prompt_holds_may_be_quoted():
    assert kind_of("You saw " + "!" * 50, prompt="Why do I get " + "!" * 60) is None


def test_reasoning_and_tool_arguments_are_watched_and_excuse_a_missing_answer():
    assert kind_of(None, "length", reasoning="!" * 50) == "wall"
    assert kind_of(None, tool_calls={0: {"name": "f", "arguments": '{"a": "' + "!" * 99}}) == "wall"
    assert kind_of(None, "length", reasoning=OPENING) is None
    assert kind_of(None, tool_calls={0: {"name": "f", "arguments": "{}"}}) is None


def assemble(*events):
    reply = Reply()
    assembler = Assembler(reply, streamed=True)
    for byte in "".join(f": ping\r\ndata:{json.dumps(e, ensure_ascii=False)}\r\n\r\n" for e in events).encode():
        assembler.feed(bytes([byte]), 0.0)
    assembler.finish(1.0)
    return reply


@pytest.mark.parametrize(
    "events",
    [
        [
            {"choices": [{"delta": {"reasoning_content": "hm"}}]},
            {"choices": [{"delta": {"content": "é\u2028🌏"}, "finish_reason": "length"}]},
        ],
        [
            {"type": "content_block_start", "index": 0, "content_block": {"type": "thinking", "thinking": ""}},
            {"type": "content_block_delta", "delta": {"thinking": "hm"}},
            {"type": "content_block_delta", "delta": {"text": "é\u2028🌏"}},
            {"type": "message_delta", "delta": {"stop_reason": "max_tokens"}},
        ],
        [
            {"type": "response.reasoning_text.delta", "delta": "hm"},
            {"type": "response.output_text.delta", "delta": "é\u2028🌏"},
            {"type": "response.incomplete", "response": {"status": "incomplete"}},
        ],
    ],
    ids=["chat", "messages", "responses"],
)
def test_a_stream_is_read_whatever_bytes_arrive_together(events):
    reply = assemble(*events)
    assert (reply.reasoning, reply.text, reply.finish_reason, reply.failure) == ("hm", "é\u2028🌏", "length", None)
    assert assemble(*events[:-1]).failure.kind == "cut stream"


@pytest.mark.parametrize("event", [{"error": {"message": "NaN"}}, [1], {"choices": [{"delta": {"content": 7}}]}])
def test_an_error_or_a_malformed_event_is_the_servers_fault(event):
    assert assemble(event).failure.kind == "server error"
