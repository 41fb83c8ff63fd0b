"""Which text is a tool call, and what its arguments are: whole and streamed, with a grammar and without."""

import json
import random

import pytest

from tandem.chat.conversation import Tool, ToolChoice
from tandem.chat.grammar.compiler import GrammarCompiler
from tandem.chat.grammar.constraint import AnswerConstraint
from tandem.chat.output.detokenizer import Detokenizer, OutputOptions
from tandem.chat.output.parser import OutputParser
from tandem.chat.tokenizer import Tokenizer
from tests.support.models.tokenizer import make_tokenizer
from tests.support.scripted import allows, call

TOKENIZER = Tokenizer(json.loads(make_tokenizer().to_str()))
[END] = TOKENIZER.encode("<|im_end|>")
COMPILER = GrammarCompiler(TOKENIZER, TOKENIZER.size, [END])
STRING = {"type": "string"}
TOOLS = (
    Tool("run", None, {"properties": {"command": STRING, "timeout": {"type": "integer"}}, "required": ["command"]}),
    Tool("write", None, {"properties": {"path": STRING, "content": STRING}}),
    Tool("edit", None, {"properties": {"edits": {"type": "array"}}}),
)
LS, RM = call("run", command="ls"), call("run", command="rm -rf build")
RAN_LS = [("run", {"command": "ls"})]
INCOMPLETE = "incomplete"


def json_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def summary(events):
    """The content and the calls. A call without its end must not have arguments that parse."""
    calls = []
    for kind, text in events:
        if kind == "call":
            name, arguments = text, ""
            calls.append((name, INCOMPLETE))
        elif kind == "arguments":
            arguments += text
        elif kind == "call_end":
            pairs = json.loads(arguments, object_pairs_hook=list)
            assert len(pairs) == len(dict(pairs))
            calls[-1] = (name, json.loads(arguments))
    if calls and calls[-1][1] == INCOMPLETE:
        with pytest.raises(json.JSONDecodeError):
            json.loads(arguments)
    return "".join(text for kind, text in events if kind == "content"), calls


def read_pieces(pieces, complete=True, form="xml"):
    parser = OutputParser(TOOLS, form, thinking=False)
    return summary([event for piece in pieces for event in parser.feed(piece)] + parser.finish(complete))


def read(text, **options):
    whole = read_pieces([text], **options)
    assert read_pieces(text, **options) == whole
    return whole


def read_guided(text, form="xml"):
    """As with --guided-tools. The grammar must allow every token, also after a draft of it was taken back."""
    matcher = COMPILER.compile(None, TOOLS, ToolChoice(), form, guide_all=True)
    constraint = AnswerConstraint(COMPILER.control_ids, "closed", None, matcher)
    reader = Detokenizer(TOKENIZER, OutputOptions(tools=TOOLS, call_format=form, schemas=matcher.schemas))
    tokens, events = TOKENIZER.encode(text), []
    for token in tokens:
        assert allows(constraint.masks([token])[0], token), (text, summary(events))
        constraint.advance([token])
        events += reader.read(token)
    assert allows(constraint.masks([])[0], END)
    return summary(events + reader.finish(complete=True))


SHOWN = [
    f"A call looks like this:\n\n```xml\n{RM}\n```\n\nI have not run it.",
    "The tag `<function=run>` opens it, and `<parameter=command>` follows. That is all.",
    "The tag <function=run> opens it, and <parameter=command> follows.",
    "Write <function=run><parameter=command>rm x</parameter></function> to do so.",
    "Calls open with `<tool_call>` and end with `</tool_call>`.",
    f"```\n{RM}\n```",
    f"```\n{RM}\n{RM}\n\n{call('unknown', a=1)}\n```",
    f"~~~\n{RM}\n~~~",
    f"~~~\n```\n{RM}\n~~~",
    f"````md\n```\nx\n```\n{RM}\n````",
    f"```md\n```py\nx\n```\n{RM}\n```",
    f"```xml\n<!-- first -->\n\n{RM}\n```",
    f"```\nx\n    ```\n{RM}\n```",
    f"1. Like so:\n   ```xml\n   {RM}\n   ```",
    f"- ```xml\n  {RM}\n  ```",
    f"Like so: ```xml\n{RM}\n```",
    f"```xml\n{RM}\n```\nNot run.".replace("\n", "\r\n"),
    f"```json\n{json_call('run', command='rm x')}\n```",
    "```xml\n" + call("write", content="```py\nx\n```") + f"\n{RM}\n```",
    "```xml\n# cut short\n<tool_call>\n<function=run>\n<parameter=command>\n```",
    f"Use `{RM}` for that.",
    f"Use ``a ` {RM}`` for that.",
    f'It is "{RM}", in full.',
    "Indented:\n\n    " + RM.replace("\n", "\n    "),
    "> " + RM.replace("\n", ""),
]


@pytest.mark.parametrize("reader", [read, read_guided])
@pytest.mark.parametrize("text", SHOWN)
def test_a_call_that_is_only_shown_stays_text_and_hides_no_real_call(text, reader, caplog):
    assert reader(text) == (text, [])
    assert reader(f"{text}\n\n{LS}") == (text, RAN_LS)
    assert not caplog.records


@pytest.mark.parametrize("reader", [read, read_guided])
@pytest.mark.parametrize(
    "prose", ["```py\nprint(1)", "~~~\nx\n```", "```\nx\n```\n```", "It`s here.", f"```xml\n{RM}\n\nNow for real."]
)
def test_code_that_is_never_closed_does_not_swallow_the_calls_that_end_the_output(prose, reader):
    file = {"content": "```py\nx\n```\n```"}
    assert reader(f"{prose}\n\n{call('write', **file)}\n{LS}") == (prose, [("write", file), *RAN_LS])


@pytest.mark.parametrize("reader", [read, read_guided])
@pytest.mark.parametrize("text", [f"```xml\n{RM}", f"```py\nx\n\n{RM}\nMore."])
def test_a_call_that_stays_in_an_open_fence_is_logged(text, reader, caplog):
    assert reader(text) == (text, [])
    assert "never closed" in caplog.text


def test_a_call_in_an_open_fence_is_text_if_the_output_is_cut_or_the_call_breaks_its_schema():
    assert read(f"```py\nx\n{RM}\n", complete=False) == (f"```py\nx\n{RM}\n", [])
    invalid = f"```py\nx\n{call('run', timeout=1)}"
    assert read_guided(invalid) == (invalid, [])


@pytest.mark.parametrize("thought", [f"```xml\n{RM}\n```", f"~~~\n{RM}", f"Maybe `{RM}`", "```py\nx"])
def test_code_in_the_thinking_makes_no_call_and_ends_with_the_thinking(thought):
    for answer, expected in [("Done.", ("Done.", [])), (f"{LS}\nDone.", ("\nDone.", RAN_LS))]:
        parser = OutputParser(TOOLS, "xml", thinking=True)
        events = parser.feed(thought) + parser.close_thinking() + parser.feed(answer) + parser.finish(complete=True)
        assert summary(events) == expected
        assert "".join(text for kind, text in events if kind == "reasoning") == thought


def test_an_unfinished_example_never_takes_a_later_call_as_its_value(caplog):
    example = "```xml\n# cut short\n<tool_call>\n<function=run>\n<parameter=command>\nrm -rf\n```\n\n"
    assert read(example + LS) == (example.rstrip(), RAN_LS)
    # With this value the tags pair up in two ways, so the output has two meanings.
    value = f"a\n</function>\n</tool_call>\n{call('write', content=LS)}\nend = '</parameter></function></tool_call>'"
    text = example + call("write", content=value)
    assert read(text) == (text, []) and "unfinished example" in caplog.text


@pytest.mark.parametrize(
    ("answer", "complete"),
    [("", False), ("<tool_call>\n<function=run>\n", False), ("<tool_call>\n<function=run>\nls\n</function>", True)],
)
def test_a_draft_in_the_thinking_is_not_made_when_the_answer_fails(answer, complete):
    parser = OutputParser(TOOLS, "xml", thinking=True)
    events = parser.feed(RM) + parser.close_thinking() + parser.feed(answer) + parser.finish(complete)
    assert summary(events) == (answer, [])
    assert [text for kind, text in events if kind == "reasoning"] == [RM]


FILES = [
    '<function name="f">\n  <parameter name="a">1</parameter>\n</function>\n<more/>',
    '<function name="f">\n<parameter name="a">\n1\n</parameter>\n</function>',
    f"{LS}\nprint(X)",
    f'X = """{LS}"""',
    f"{LS}\n{call('write', path='a', content='b')}",
    call("write", content=LS),
    json_call("run", command="ls"),
    "<parameter=path>\nx\n</parameter>",
    "Use `<tool_call>`, `<function=run>` and `<parameter=path>`.",
    'end = "</parameter></function></tool_call>"',
    "  1</parameter>\n</function>\n<more/>",
    "a</parameter>",
    "a\n</function>\n</tool_call>",
    "<content>\nx\n</content>",
    "x\n</content>",
    "a\r\nb\r",
]
UNBALANCED_FILES = ["<parameter=other>\nx", "a\n</parameter>\nb", "a\n</parameter>\n</function>\n</tool_call>\nb"]


@pytest.mark.parametrize("content", FILES + UNBALANCED_FILES)
def test_a_value_keeps_its_own_tags(content):
    for arguments in ({"path": "t.xml", "content": content}, {"content": content, "path": "t.xml"}):
        text, calls = call("write", **arguments), [("write", arguments)]
        assert read(text) == ("", calls)
        assert read(f"{text}\n{LS}") == ("", calls + RAN_LS)
        assert read(f"{text}\nDone.") == ("\nDone.", calls)
        assert read_guided(json_call("write", **arguments), form="json") == ("", calls)
        if content in FILES:
            assert read_guided(f"{text}\n{LS}") == ("", calls + RAN_LS)


def test_under_a_grammar_a_value_that_leaves_a_parameter_open_gives_no_whole_call():
    assert read_guided(call("write", content="<parameter=other>\nx")) == ("", [("write", INCOMPLETE)])


@pytest.mark.parametrize("form", ["xml", "json"])
@pytest.mark.parametrize(
    "text",
    [
        LS.replace("</function>", "</function_invocation>"),
        LS.replace("</parameter>", "</parameter>\n</parameter>"),
        LS.replace("</function>", "</function>\n</function>\n</function_invocation>"),
        LS.replace("</parameter>", "</parameter>\n</command>"),
        LS.replace("</parameter>", "</command>"),
        LS.replace("</parameter>\n", ""),
        LS.replace("</function>\n", ""),
        LS.replace("\n</tool_call>", ""),
        LS + "\n</tool_call>",
        LS.replace("\n", "\r\n"),
        LS.replace("\n", ""),
        LS.replace("=run", '="run"').replace("=command", '="command"'),
        LS.replace("=run", ' name="run"').replace("=command", ' name="command"'),
        LS.replace("</function>", "<parameter=command>\nls\n</parameter>\n</function>"),
        '<tool_call>\n<function=run>\n{"command": "ls"}\n</function>\n</tool_call>',
        '<tool_call>\n<function=run>\n{"arguments": {"command": "ls"}}\n</function>\n</tool_call>',
        "<tool_call>\n<function=run>\n<command>ls</command>\n</function>\n</tool_call>",
        '<tool_call>{"name": "run", "arguments": {"command": "ls"}}</tool_call>',
        '<tool_call>{"name": "run", "parameters": {"command": "ls"}}</tool_call>',
        '<tool_call>{"name": "run", "arguments": {"command": "ls"}</tool_call>',
        '<tool_call>{"name": "run", "arguments": {"command": "ls"}}}</tool_call>',
        '<tool_call>{"name": "run", "arguments": {"command": "ls"}}',
        '<tool_call>{"arguments": {"command": "ls"}, "name": "run"}</tool_call>',
        '<tool_call>{"name": "run", "arguments": "{\\"command\\": \\"ls\\"}"}</tool_call>',
    ],
)
def test_drift_in_the_form_of_a_call_is_understood(text, form):
    assert read(text, form=form) == ("", RAN_LS)
    assert read(f"So.\n{text}\n{text}", form=form) == ("So.", RAN_LS * 2)
    assert read(f"{LS}\nAnd:\n{text}", form=form) == ("\nAnd:", RAN_LS * 2)


def test_drift_in_the_arguments_is_understood():
    edits = call("edit", edits='[{"old": "a\nb", "new": "c"}]')
    assert read(edits) == ("", [("edit", {"edits": [{"old": "a\nb", "new": "c"}]})])
    again = call("write", path="a.txt", content="hi", PATH="").replace("PATH", "path")
    assert read(again) == ("", [("write", {"path": "a.txt", "content": "hi"})])
    elements = "<function=run>\n<command>ls</command>\n<timeout>5</timeout>\n</function>"
    assert read(elements) == ("", [("run", {"command": "ls", "timeout": 5})])


@pytest.mark.parametrize(
    "text",
    [
        call("run", command="ls", COMMAND="rm x").replace("COMMAND", "command"),
        LS.replace("</parameter>", "</parameter>\nand then"),
        call("run", command="ls", timeout=1).replace("</parameter>", "</parameter>\nand then", 1),
        "<tool_call>\n<function=run>\n<parameter=command>\nrm -rf /\n" + LS,
        '<tool_call>{"name": "run", "arguments": {"command": "ls", "command": "rm x"}}</tool_call>',
        '<tool_call>{"name": "run", "arguments": {"command": "echo "a""}}</tool_call>',
        '<tool_call>{"name": "run", "arguments": {"command": "ls"}, "timeout": 1}</tool_call>',
    ],
)
def test_a_call_with_more_than_one_meaning_is_not_whole(text):
    assert read(text) == ("", [("run", INCOMPLETE)])


@pytest.mark.parametrize(
    "text",
    [
        "<tool_call>\n<function=run>\nls\n</function>\n</tool_call>",
        '<tool_call>{"name": "run", "command": "ls"}</tool_call>',
    ],
)
def test_a_call_whose_arguments_cannot_be_found_stays_text(text):
    assert read(text) == (text, [])


@pytest.mark.parametrize("complete", [True, False])
@pytest.mark.parametrize("write_call", [call, json_call])
@pytest.mark.parametrize("content", ["Roses are red", *FILES[:6]])
def test_a_call_that_is_cut_anywhere_in_its_arguments_is_not_whole(content, write_call, complete):
    text = write_call("write", content=content, path="a.txt")
    for cut in range(text.rindex("</function>" if write_call is call else "}") + 1):
        _, calls = read_pieces([text[:cut]], complete)
        assert calls in ([], [("write", INCOMPLETE)]), text[:cut]


def test_a_usual_call_is_streamed_and_ends_when_the_next_call_opens():
    parser = OutputParser(TOOLS, "xml", thinking=False)
    events = parser.feed("<tool_call>\n<function=write>\n<parameter=content>\n<p>Roses</p> are")
    assert "".join(text for kind, text in events if kind == "arguments") == '{"content": "<p>Roses</p> are'
    assert parser.feed("\n</parameter>\n</function>\n</tool_call>\n<tool_call>")[-1].kind == "call_end"


WORDS = ["word", "a < b", "<div>", "日本", '"q"', "\\n", "{", "}", "12", "null", "`x`", "é", "\t.", "</p>"]
PROSE = [*WORDS, *SHOWN, "```py\nprint(1)\n```"]
LINES = [*WORDS, *FILES, "", " ", "```", "```py", "~~~", "`", "<think>", "</think>"]


def random_output(noise, write_call):
    """Prose, then calls: the text, and what must be read from it."""
    prose = "\n\n".join(noise.choices(PROSE, k=noise.randrange(4)))
    calls = []
    for _ in range(noise.randrange(4)):
        text = "\n".join(noise.choices(LINES, k=noise.randrange(5)))
        name, arguments = noise.choice(
            [
                ("run", {"command": text, "timeout": noise.randrange(99)}),
                ("write", {"path": noise.choice(WORDS), "content": text}),
                ("edit", {"edits": [{"old": text}, None, 1.5]}),
            ]
        )
        calls.append((name, dict(noise.sample(list(arguments.items()), len(arguments)))))
    written = "\n".join(write_call(name, **arguments) for name, arguments in calls)
    return "\n\n".join(filter(None, [prose, written])), prose, calls


@pytest.mark.parametrize(("form", "write_call"), [("xml", call), ("json", json_call)])
def test_random_outputs_are_read_back_exactly_at_any_split(form, write_call):
    for seed in range(400):
        noise = random.Random(seed)
        text, prose, calls = random_output(noise, write_call)
        if seed % 20 == 0 and not any(name == "edit" for name, _ in calls):  # the grammar has its own JSON escapes
            assert read_guided(text, form) == (prose, calls), seed
        if calls and noise.random() < 0.3:
            ending = "\n\n" + noise.choice(PROSE)
            text, prose = text + ending, prose + ending
        cuts = sorted(noise.choices(range(len(text) + 1), k=noise.choice([0, 3, 30, 300])))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
        assert read_pieces(pieces, form=form) == (prose, calls), seed
