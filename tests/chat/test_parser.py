import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.chat.conversation import Tool
from tandem.chat.output.parser import OutputParser
from tandem.chat.output.stop_strings import StopStrings
from tests.support.scripted import call

STRING = {"type": "string"}
PROPERTIES = {
    "text": STRING,
    "path": STRING,
    "n": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    "maybe": {"type": ["string", "null"]},
    "either": {"type": ["string", "integer"]},
    "flag": {"type": "boolean"},
    "level": {"enum": ["1", "2"]},
    "box": {"$ref": "#/$defs/Box"},
    "loop": {"$ref": "#/$defs/Loop"},
}
DEFINITIONS = {"Box": {"type": "object"}, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, {"type": "array"}]}}
TOOLS = [Tool("f", None, {"type": "object", "properties": PROPERTIES, "$defs": DEFINITIONS}), Tool("now")]


def parse(text, cuts=(), thinking=False, complete=True, form="xml", tools=TOOLS):
    """Pieces of one kind joined. The first `</think>` of a thinking output is taken as the token."""
    parser = OutputParser(tools, form, thinking)
    end = text.find("</think>") if thinking else -1
    token = range(end, end + len("</think>")) if end >= 0 else range(0)
    edges = sorted({0, len(text), token.start, token.stop, *(cut for cut in cuts if cut not in token)})
    events = []
    for start, stop in pairwise(edges):
        events += parser.close_thinking() if start in token else parser.feed(text[start:stop])
    joined = []
    for kind, event in events + parser.finish(complete):
        if joined and joined[-1][0] == kind:
            joined[-1] = (kind, joined[-1][1] + event)
        else:
            joined.append((kind, event))
    return joined


def read(text, **options):
    """(reasoning, content, calls), which must be the same whole and a character at a time."""
    events = parse(text, **options)
    assert parse(text, range(len(text)), **options) == events
    names = [event for kind, event in events if kind == "call"]
    arguments = [json.loads(event) for kind, event in events if kind == "arguments"]
    reasoning, content = ("".join(event for kind, event in events if kind == each) for each in ("reasoning", "content"))
    return reasoning, content, list(zip(names, arguments, strict=True))


def test_prose_then_parallel_calls():
    text = f"Why.\n</think>\n\nLet me see.\n\n{call('f', n=12)}\n{call('now')}\n"
    assert read(text, thinking=True) == ("Why.", "Let me see.", [("f", {"n": 12}), ("now", {})])


@pytest.mark.parametrize("ending", ["", "\n</think>", "\n</think>\n\n"])
def test_a_call_that_ends_the_thinking_is_real(ending):
    text = f"I need the listing.\n{call('f', path='src')}{ending}"
    assert read(text, thinking=True) == ("I need the listing.", "", [("f", {"path": "src"})])


def test_a_call_that_is_only_rehearsed_stays_reasoning():
    rehearsal = f"Maybe\n{call('f', path='/')}"
    assert read(f"{rehearsal}\nNo.\n</think>\n\nDone.", thinking=True) == (f"{rehearsal}\nNo.", "Done.", [])
    assert read(f"{rehearsal}\n</think>\n\n{call('now')}", thinking=True) == (rehearsal, "", [("now", {})])


@pytest.mark.parametrize("tools", [TOOLS, []])
@pytest.mark.parametrize("text", ["The tag <tool_call> opens a call.", "Ends in <tool_call>", "<function=other> a < b"])
def test_mentioning_a_tag_is_not_a_call(text, tools):
    assert read(text, tools=tools) == ("", text, [])
    assert read(f"{text}\n</think>\n\nOk", thinking=True, tools=tools) == (text, "Ok", [])


@pytest.mark.parametrize(
    ("key", "raw", "value"),
    [
        ("n", "7", 7),
        ("n", "null", None),
        ("n", "seven", "seven"),
        ("n", "NaN", "NaN"),
        ("n", "1e999", "1e999"),
        ("text", "0042", "0042"),
        ("text", "null", "null"),
        ("text", '{"a": 1}', '{"a": 1}'),
        ("text", "", ""),
        ("text", "\t\ttotal += 1 \n", "\t\ttotal += 1 \n"),
        ("text", "\n\nx\n\n", "\n\nx\n\n"),
        ("text", "a </parameter> b\n</function> c <tool_call>", "a </parameter> b\n</function> c <tool_call>"),
        ("maybe", "null", None),
        ("maybe", "nullable", "nullable"),
        ("maybe", "12", "12"),
        ("either", "12", 12),
        ("either", "1.5", "1.5"),
        ("flag", "True", True),
        ("level", "1", "1"),
        ("box", '{"w":2}', {"w": 2}),
        ("box", "{'w': True}", {"w": True}),
        ("loop", "[1]", [1]),
        ("undeclared", "3", 3),
        ("undeclared", "007", "007"),
    ],
)
def test_values_are_typed_by_the_schema_and_otherwise_exact(key, raw, value):
    [(_, arguments)] = read(call("f", **{key: raw}))[2]
    assert json.dumps(arguments) == json.dumps({key: value})


@pytest.mark.parametrize(
    "missing", ["</parameter>", "</parameter>\n", "\n</tool_call>", "<tool_call>\n", "</function>"]
)
def test_missing_tags_are_forgiven(missing):
    text = call("f", text="TODO", path="src").replace(missing, "")
    assert read(text) == ("", "", [("f", {"text": "TODO", "path": "src"})])


def test_a_call_that_is_cut_short_does_not_look_whole():
    events = parse("<tool_call>\n<function=f>\n<parameter=text>\nRoses are", complete=False)
    assert events == [("call", "f"), ("arguments", '{"text": "Roses are')]


def test_calls_in_json_form():
    arguments = {"text": 'a "}" </tool_call>\n', "box": {"w": [1]}}
    calls = [json.dumps({"name": "f", "arguments": arguments}), '{"name": "now"}']
    text = "Sure.\n" + "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in calls)
    assert read(text, form="json") == ("", "Sure.", [("f", arguments), ("now", {})])


FRAGMENTS = [
    *["<tool_call>", "</tool_call>", "<tool_call>\n<function=f>\n", "<function=f>", "<function=", "</function>"],
    *[f"<parameter={key}>" for key in ("text", "path", "n", "maybe", "either", "box", "other")],
    *["</parameter>", "\n</parameter>\n", "</think>", call("f", text="a", n=1), call("now")],
    *['<tool_call>\n{"name": "f", "arguments": ', '{"a": "', "\\", "{", "}", "[", "]", '"', "<", ">"],
    *["\n", "\n", "\n\n", " ", " " * 70, "null", "12", "word", "é"],
    *["```", "\n```\n", "\n```xml\n", "\n~~~\n", "`", "\r\n", "\r", "    ", "<text>", "</text>", "</function_x>"],
    *["\n</function>\n</tool_call>", "<tool_call>\n<function=f>\n<parameter=text>\n", '{"a": 1}}', '<tool_call>{"'],
]
outputs = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=24).map("".join)


@settings(max_examples=300)
@given(outputs, st.data(), st.booleans(), st.booleans(), st.sampled_from(["xml", "json"]))
def test_any_cutting_parses_like_the_whole(text, data, thinking, complete, form):
    options = {"thinking": thinking, "complete": complete, "form": form}
    whole = parse(text, **options)
    assert parse(text, data.draw(st.sets(st.integers(0, len(text)))), **options) == whole
    assert parse(text, range(len(text)), **options) == whole
    kinds = [kind for kind, _ in whole]
    for index, (kind, event) in enumerate(whole):
        if kind == "arguments" and kinds[index + 1 : index + 2] == ["call_end"]:
            assert isinstance(json.loads(event), dict)
        elif kind == "arguments":
            assert index == len(whole) - 1
            with pytest.raises(json.JSONDecodeError):
                json.loads(event)


@settings(max_examples=100)
@given(
    st.text("ab", max_size=12),
    st.lists(st.text("ab", min_size=1, max_size=4), min_size=1, max_size=3),
    st.integers(1, 5),
)
def test_the_stop_string_that_is_complete_first_wins(text, stops, size):
    matcher, shown = StopStrings(stops, include_stop=False), ""
    for start in range(0, len(text), size):
        if matcher.matched is None:
            shown += matcher.feed(text[start : start + size])
    hits = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
    assert shown + matcher.flush() == (text[: min(hits)[1]] if hits else text)
