import json
import random

import pytest

from tandem.chat.conversation import Tool, ToolChoice
from tandem.chat.grammar import precheck
from tandem.chat.grammar.compiler import GrammarCompiler, OutputFormat
from tandem.chat.grammar.constraint import AnswerConstraint
from tandem.chat.grammar.patterns import whole_string_regex
from tandem.chat.tokenizer import Tokenizer
from tandem.errors import RequestError
from tests.support.models.tokenizer import make_tokenizer
from tests.support.scripted import allows, call

DEFINITION = json.loads(make_tokenizer().to_str())
TOKENIZER = Tokenizer(DEFINITION)
END = "<|im_end|>"
VOCAB = -(-TOKENIZER.size // 32) * 32
COMPILER = GrammarCompiler(Tokenizer(DEFINITION, VOCAB, TOKENIZER.encode(END)), VOCAB, TOKENIZER.encode(END))
LEGS = {"type": "object", "properties": {"legs": {"type": "integer"}}, "required": ["legs"]}
LEGS |= {"additionalProperties": False}
PROPERTIES = {
    "fruit": {"enum": ["zq_7x", "fig"]},
    "count": {"type": "integer", "maximum": 9},
    "note": {"type": "string"},
    "code": {"type": "string", "pattern": "^[a-c]/\\d+$", "maxLength": 4},
    "box": {"$ref": "#/$defs/Box"},
    "size": {"anyOf": [{"enum": ["big"]}, {"type": "null"}]},
}
PICK = Tool("pick", None, {"properties": PROPERTIES, "required": ["fruit"], "$defs": {"Box": LEGS}}, strict=True)
FLIP = Tool("flip")


def constraint(kind=None, value=None, thinking="closed", budget=None, tools=(), choice=None, form="xml"):
    output = OutputFormat(kind, value, "format") if kind else None
    matcher = COMPILER.compile(output, tools, choice or ToolChoice(), form, guide_all=False)
    return AnswerConstraint(COMPILER.control_ids, thinking, budget, matcher)


def accepts(limits, text):
    tokens = TOKENIZER.encode(text + END)
    return len(limits.masks(tokens)) == len(tokens) + 1


@pytest.mark.parametrize(
    ("kind", "value", "good", "bad"),
    [
        ("json", LEGS, '{"legs": 24}', '{"legs": "24"}'),
        ("json", LEGS, '{\n  "legs": 24\n}', '{"legs":' + "\n" * 99 + "24}"),
        ("json", json.dumps(LEGS), '{"legs":24}', '{{"legs":24}'),
        ("regex", r"\d{3}", "123", "12"),
        ("choice", ["yes", "nö"], "nö", "maybe"),
        ("grammar", 'root ::= "a"+ "b"', "aab", "b"),
        ("grammar", 'start: "a"+ "b"', "aab", "aa"),
    ],
)
def test_output_formats_start_after_the_thinking(kind, value, good, bad):
    assert accepts(constraint(kind, value), good) and not accepts(constraint(kind, value), bad)
    thinking = constraint(kind, value, "open")
    assert accepts(thinking, f"{{ any\n</think>\n\n{good}") and accepts(thinking, f"</think>{good}")
    assert not accepts(thinking, f"x</think>\n\n{bad}") and not accepts(thinking, "never closed")
    may_think = constraint(kind, value, "possible")
    assert accepts(may_think, good) and accepts(may_think, f"<think>\nx</think>\n\n{good}")
    beside_tools = constraint(kind, value, tools=[FLIP])
    assert accepts(beside_tools, good) and accepts(beside_tools, call("flip")) and not accepts(beside_tools, bad)


@pytest.mark.parametrize("guided_call", [False, True])
def test_masks_over_drafts_equal_those_of_one_token_at_a_time(guided_call):
    options = {"tools": [PICK]} if guided_call else {"kind": "json", "value": LEGS}
    answer = "So.\n\n" + call("pick", fruit="fig", note="a\n<b") if guided_call else '{"legs": 24}'
    tokens = TOKENIZER.encode(f"Hm.</think>\n\n{answer}{END}")
    single, expected = constraint(thinking="open", **options), []
    for token in tokens:
        expected += single.masks([])
        single.advance([token])
    assert {len(mask) for mask in expected} == {VOCAB // 8}
    drafting, noise = constraint(thinking="open", **options), random.Random(0)
    for at, token in enumerate(tokens):
        drafting.masks([noise.randrange(VOCAB) for _ in range(3)])
        assert drafting.masks(tokens[at:-1][:3]) == expected[at : at + 4]
        drafting.advance([token])


def test_masks_stop_at_a_draft_that_is_not_allowed():
    assert len(constraint("choice", ["ab"]).masks(TOKENIZER.encode("axb"))) == 2


@pytest.mark.parametrize(
    ("arguments", "allowed"),
    [
        ({"fruit": "zq_7x"}, True),
        ({"fruit": "fig", "count": 9, "note": "a\n<b>\n", "code": "a/12", "box": {"legs": 1}, "size": None}, True),
        ({"fruit": "fig", "size": "big"}, True),
        ({"fruit": "apple"}, False),
        ({"count": 1}, False),
        ({"fruit": "fig", "count": 10}, False),
        ({"fruit": "fig", "code": "a/123"}, False),
        ({"fruit": "fig", "code": "d/1"}, False),
        ({"fruit": "fig", "box": {}}, False),
        ({"fruit": "fig", "size": "small"}, False),
        ({"fruit": "fig", "other": "x"}, False),
    ],
)
def test_a_strict_tool_is_held_to_its_schema(arguments, allowed):
    assert accepts(constraint(tools=[PICK, FLIP]), "Well.\n\n" + call("pick", **arguments)) == allowed
    in_json = f"<tool_call>\n{json.dumps({'name': 'pick', 'arguments': arguments})}\n</tool_call>"
    if "other" not in arguments:
        assert accepts(constraint(tools=[PICK], form="json"), in_json) == allowed


def test_tool_choice():
    tools, flip, pick = [PICK, FLIP], call("flip"), call("pick", fruit="fig")
    assert accepts(constraint(tools=tools), "Hello") and accepts(constraint(tools=tools), call("flip", side="any"))
    required = constraint(tools=tools, choice=ToolChoice("required"))
    assert accepts(required, f"{flip}\n{pick}") and not accepts(required, "Hello") and not accepts(required, "")
    named = constraint(tools=tools, choice=ToolChoice("required", ("flip",), parallel=False))
    assert accepts(named, flip) and not accepts(named, pick) and not accepts(named, f"{flip}\n{flip}")


def test_a_schema_that_cannot_be_compiled_only_matters_when_strict():
    parameters = {"properties": {"ids": {"type": "array", "items": {"$ref": "#/nowhere"}}}}
    assert accepts(constraint(tools=[Tool("f", None, parameters)], choice=ToolChoice("required")), call("f", ids=[1]))
    with pytest.raises(RequestError, match="tools"):
        constraint(tools=[Tool("f", None, parameters, strict=True)])


def test_the_budget_closes_the_thinking_and_is_free_until_then():
    limits, [letter], [close] = (
        constraint(thinking="open", budget=5),
        TOKENIZER.encode("x"),
        TOKENIZER.encode("</think>"),
    )
    limits.advance([letter] * 3)
    assert limits.free_tokens() == 2
    *free, forced = limits.masks([letter] * 4)
    assert free == [None, None] and [token for token in range(VOCAB) if allows(forced, token)] == [close]
    limits.advance([letter, letter, close])
    assert limits.free_tokens() > 10**6 and limits.masks([letter]) == [None, None]


def test_a_token_outside_the_grammar_is_an_error():
    with pytest.raises(RequestError, match="grammar"):
        constraint("regex", "a").advance(TOKENIZER.encode("b"))


LINKS = 20_000
CHAIN = {str(link): {"$ref": f"#/$defs/{link + 1}"} for link in range(LINKS)} | {str(LINKS): {"type": "integer"}}


@pytest.mark.parametrize(
    "options",
    [
        {"kind": "json", "value": {"$ref": "#/$defs/0", "$defs": CHAIN}},
        {
            "kind": "grammar",
            "value": "start: <|im_start|> r0\n"
            + "".join(f'r{link}: r{link + 1} "x"\n' for link in range(2 * LINKS))
            + f'r{2 * LINKS}: "a"',
        },
        {
            "tools": [Tool("f", None, {"properties": {"a": {"items": {"$ref": "#/$defs/0"}}}, "$defs": CHAIN})],
            "choice": ToolChoice("required"),
        },
    ],
    ids=["schema", "lark", "tool"],
)
def test_a_grammar_that_would_overflow_the_stack_is_refused(options):
    with pytest.raises(RequestError, match="nested too deeply"):
        constraint(**options)


def test_a_large_grammar_is_accepted():
    assert accepts(constraint("choice", [f"label {number}" for number in range(1000)]), "label 777")


NESTED_REPEATS = "((a{1000}){1000}){1000}"


def test_a_grammar_that_compiles_for_minutes_is_refused_at_the_timeout(monkeypatch):
    monkeypatch.setattr(precheck, "TIMEOUT_SECONDS", 0)
    with pytest.raises(RequestError, match="over 0 s to compile"):
        constraint("grammar", f"start: /{NESTED_REPEATS}/")


@pytest.mark.parametrize(
    "options",
    [
        {"kind": "regex", "value": NESTED_REPEATS},
        {"kind": "regex", "value": "b|c(?:x|[(]{600,}y){ 600,700 }"},
        {"kind": "json", "value": {"type": "string", "pattern": f"^{NESTED_REPEATS}$"}},
        {"tools": [Tool("f", None, {"properties": {"a": {"pattern": NESTED_REPEATS}}}, strict=True)]},
    ],
    ids=["regex", "late", "schema", "tool"],
)
def test_repeats_that_multiply_are_refused_before_anything_is_compiled(options, monkeypatch):
    monkeypatch.delattr(precheck, "run_bounded")
    with pytest.raises(RequestError, match="Lower its repeat counts"):
        constraint(**options)


@pytest.mark.parametrize(
    "regex", [r"(\w{1,200}\s?){1,2000}", r"a{1000}b{1000}", r"(a{1000}\){1000})", r"\x{1000}{1000}", "[a{9999999}]"]
)
def test_repeats_that_do_not_multiply_pass(regex):
    assert whole_string_regex(regex)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("grammar", f"start: /{NESTED_REPEATS}/"),
        ("grammar", "start: R0\n" + "".join(f"R{n}: R{n + 1} R{n + 1}\n" for n in range(30)) + 'R30: "a"'),
        ("regex", "a{250000}" * 100),
        ("json", {"type": "string", "pattern": "^" + "a{250000}" * 100}),
    ],
    ids=["lark", "doubling", "regex", "schema"],
)
def test_a_short_grammar_that_explodes_is_stopped_in_the_subprocess(kind, value, monkeypatch):
    monkeypatch.setattr(precheck, "MAX_MEMORY_BYTES", 64 << 20)
    monkeypatch.setattr(precheck, "_CPU_SECONDS", 0.6)
    with pytest.raises(RequestError, match=r"(64 MiB|1 s) to compile"):
        constraint(kind, value)


def test_the_text_that_a_grammar_forces_is_offered_as_drafts_but_not_while_thinking():
    sentence = "The only answer there is."
    forced = constraint("choice", [sentence]).forced_tokens()
    assert forced == TOKENIZER.encode(sentence)[: len(forced)] and len(forced) > 2
    assert constraint("choice", ["yes", "no"]).forced_tokens() == []
    assert constraint("choice", [sentence], thinking="open").forced_tokens() == []
