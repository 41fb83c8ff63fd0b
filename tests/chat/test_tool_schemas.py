"""The grammar admits what the schema admits, and the parser returns what the grammar admitted."""

import json
import os
import random

import jsonschema
import pytest

from tandem.chat.conversation import Tool, ToolChoice
from tandem.chat.grammar import precheck
from tandem.chat.grammar.compiler import GrammarCompiler, OutputFormat
from tandem.chat.grammar.constraint import AnswerConstraint
from tandem.chat.output.detokenizer import Detokenizer, OutputOptions
from tandem.chat.output.parser import OutputParser
from tandem.chat.tokenizer import Tokenizer
from tandem.errors import RequestError
from tests.support.models.tokenizer import make_tokenizer
from tests.support.scripted import allows, call

TOKENIZER = Tokenizer(json.loads(make_tokenizer().to_str()) | {"normalizer": {"type": "NFC"}})
[END] = TOKENIZER.encode("<|im_end|>")
COMPILER = GrammarCompiler(TOKENIZER, TOKENIZER.size, [END])
REQUIRED = ToolChoice("required", parallel=False)
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
SEEDS = range(600 if os.environ.get("TANDEM_TEST_SLOW") else 60)


def obj(optional=(), **properties):
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


class Guided:
    def __init__(self, schema, form="xml", strict=True):
        self.form, self.tools = form, (Tool("f", None, schema, strict),)
        self.matcher = COMPILER.compile(None, self.tools, REQUIRED, form, guide_all=False)

    def constraint(self):
        return AnswerConstraint(COMPILER.control_ids, "closed", None, self.matcher.deep_copy())

    def text(self, arguments):
        if self.form == "json":
            return f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
        values = {k: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for k, v in arguments.items()}
        body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
        return f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"

    def result(self, arguments):
        """What the client gets when the model wants to write `arguments`; None if the grammar does not let it."""
        return self.result_of(self.text(arguments))

    def result_of(self, text):
        limits, rest, tokens = self.constraint(), text.encode(), []
        while rest:
            [mask] = limits.masks([])
            fitting = [token for token in BY_FIRST_BYTE[rest[0]] if rest.startswith(TOKENIZER.token_bytes(token))]
            if (token := next((token for token in fitting if allows(mask, token)), None)) is None:
                return None
            limits.advance([token])
            tokens.append(token)
            rest = rest[len(TOKENIZER.token_bytes(token)) :]
        return self.parse(tokens) if allows(limits.masks([])[0], END) else None

    def wander(self, noise):
        """A call of random tokens that the grammar allows, or None if it grows long."""
        limits, tokens = self.constraint(), []
        while len(tokens) < 400:
            [mask] = limits.masks([])
            if allows(mask, END):
                return self.parse(tokens) if tokens[-2:] == CALL_END else None  # or the call is left incomplete
            allowed = [token for token in range(TOKENIZER.size) if allows(mask, token)]
            fresh = [noise.choice([token for token in allowed if token in CLOSERS] or allowed)]
            fresh = noise.choice([fresh, [noise.choice(allowed)]])
            if noise.random() < 0.2 and len(limits.masks(VALUE_END)) > len(VALUE_END):
                fresh = VALUE_END
            limits.advance(fresh)
            tokens += fresh
        return None

    def parse(self, tokens):
        options = OutputOptions(tools=self.tools, call_format=self.form, schemas=self.matcher.schemas)
        reader = Detokenizer(TOKENIZER, options)
        events = [event for token in tokens for event in reader.read(token)] + reader.finish(complete=True)
        assert [event.kind for event in events if event.kind != "arguments"] == ["call", "call_end"]
        return json.loads("".join(event.text for event in events if event.kind == "arguments"))


LONGEST_FIRST = sorted(range(TOKENIZER.size), key=lambda token: -len(TOKENIZER.token_bytes(token)))
BY_FIRST_BYTE = [[t for t in LONGEST_FIRST if TOKENIZER.token_bytes(t)[:1] == bytes([byte])] for byte in range(256)]
CLOSERS = {token for text in '"]}\n/' for token in TOKENIZER.encode(text)}
CALL_END = TOKENIZER.encode("\n</tool_call>")
VALUE_END = TOKENIZER.encode("\n</parameter>\n")

TEXTS = [
    "",
    "a",
    "ab",
    "12",
    "null",
    "one\ntwo",
    " b\n",
    "a\n</parameter> b",
    '"q"\\',
    "cafe\u0301",
    "<think>",
    "日本語",
]
SCALARS = [*TEXTS, 0, 7, -3, 12, 2.5, True, False, None]
NAMES = ["a", "ab", "path", "n", "a>b", "x y", "é"]


def random_schema(noise, depth):
    pick = noise.choice
    leaves = [
        lambda: {"type": pick(["string", "integer", "number", "boolean", "null"])},
        lambda: {"type": noise.sample(["string", "integer", "boolean", "null", "array"], 2)},
        lambda: STRING | {"minLength": noise.randrange(3), "maxLength": noise.randrange(2, 8)},
        lambda: STRING | {"pattern": pick(["\\S", "^a", "b$", "^[a-z]+$", "^a$|2", "(^o|l$)", "^$|^\\d+$"])},
        lambda: {"type": pick(["integer", "number"]), "minimum": noise.randrange(-4, 3), "maximum": pick([7, 99])},
        lambda: {"enum": noise.sample(SCALARS, 3)},
        lambda: {"const": pick(SCALARS)},
        lambda: {"$ref": "#/$defs/tree"},
    ]
    nodes = [
        lambda: random_object(noise, depth - 1),
        lambda: {"type": "array", "items": random_schema(noise, depth - 1), "minItems": pick([0, 1]), "maxItems": 2},
        lambda: {"anyOf": [random_schema(noise, depth - 1), random_schema(noise, 0)]},
        lambda: {"allOf": [{"type": ["string", "null"]}, {"maxLength": 3}, pick([{}, STRING])]},
    ]
    return pick(leaves + nodes * 2 * (depth > 0))()


def random_object(noise, depth):
    names = noise.sample(NAMES, noise.randrange(1, 4))
    schema = obj(noise.sample(names, noise.randrange(len(names))), **{n: random_schema(noise, depth) for n in names})
    return schema | {"additionalProperties": noise.choice([False, False, INTEGER])}


def random_parameters(noise):
    options = [random_object(noise, 2) for _ in range(noise.choice([1, 1, 2]))]
    for index, option in enumerate(options if len(options) > 1 else []):
        option["properties"]["op"] = {"const": f"op{index}"}
        option["required"].append("op")
    tree = obj(["kids"], v=INTEGER, kids={"type": "array", "items": {"$ref": "#/$defs/tree"}})
    return ({"oneOf": options} if len(options) > 1 else options[0]) | {"$defs": {"tree": tree}}


def random_value(noise, schema, root):
    """Often valid. Its keys are in any order, but for the one that picks a `oneOf` option: see docs/tools.md."""
    if noise.random() < 0.04:
        return noise.choice(SCALARS)
    if "$ref" in schema:
        return random_value(noise, root["$defs"]["tree"], root)
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return random_value(noise, noise.choice(options), root)
    if "properties" in schema:
        names = [
            name for name in schema["properties"] if noise.random() < (0.97 if name in schema["required"] else 0.5)
        ]
        names = sorted(names, key=lambda name: -1 if name == "op" else noise.random())
        value = {name: random_value(noise, schema["properties"][name], root) for name in names}
        return value | ({"more": noise.choice([1, "a"])} if noise.random() < 0.1 else {})
    if "items" in schema:
        return [random_value(noise, schema["items"], root) for _ in range(noise.choice([0, 1, 1, 2, 2, 3]))]
    fitting = list(filter(jsonschema.Draft202012Validator(schema).is_valid, [*SCALARS, [1]]))
    return noise.choice(fitting if fitting and noise.random() < 0.9 else SCALARS)


@pytest.mark.parametrize("form", ["xml", "json"])
def test_generated_schemas_and_values_agree_with_jsonschema(form, monkeypatch):
    monkeypatch.setattr(precheck, "_compile_in_subprocess", lambda job: precheck._compile(*json.loads(job)))  # Speed.
    seen = {"valid": 0, "refused": 0, "wandered": 0}
    for seed in SEEDS:
        noise = random.Random(seed)
        schema = random_parameters(noise)
        guided, is_valid = Guided(schema, form), jsonschema.Draft202012Validator(schema).is_valid
        for _ in range(6):
            value = random_value(noise, schema, schema)
            if not isinstance(value, dict):
                continue
            result = guided.result(value)
            if result is None:
                assert not is_valid(value), (seed, schema, value)
            else:  # XML spells 12 and "12" alike, so there the result is the reading that is valid
                assert is_valid(result), (seed, schema, value, result)
                assert guided.text({key: result[key] for key in value}) == guided.text(value), (seed, schema, result)
                assert result.keys() == value.keys()
            seen["refused" if result is None else "valid"] += 1
        if seed % 3 == 0 and (result := guided.wander(noise)) is not None:
            assert is_valid(result), (seed, schema, result)
            seen["wandered"] += 1
    assert min(seen.values()) >= 5, seen


def admits_as_format(schema, value):
    matcher = COMPILER.compile(OutputFormat("json", schema, "format"), (), ToolChoice(), None, guide_all=False)
    tokens = [*TOKENIZER.encode(json.dumps(value)), END]
    return len(AnswerConstraint(COMPILER.control_ids, "closed", None, matcher).masks(tokens)) == len(tokens) + 1


OPERATIONS = {
    "oneOf": [obj(op={"const": "add"}, n=INTEGER), obj(op={"const": "del"}, id=STRING, n=STRING, optional=["n"])]
}
FAMILY = obj(["kids", "b"], a=INTEGER, kids={"type": "array", "items": {"$ref": "#"}}, b={"$ref": "#/properties/a"})
READ = obj(["offset", "limit"], path=STRING, offset=INTEGER, limit=INTEGER)
MANY = obj([f"p{index}" for index in range(66, 70)], **{f"p{index}": INTEGER for index in range(70)})


@pytest.mark.parametrize("form", ["xml", "json"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (OPERATIONS, {"op": "del", "id": "k"}, {"op": "add", "id": "k"}),
        (OPERATIONS, {"n": "12", "id": "k", "op": "del"}, {"n": "x", "op": "add"}),
        (OPERATIONS, {"n": 12, "op": "add"}, {"n": 12}),
        (FAMILY, {"a": 1, "kids": [{"b": 2, "a": 3}], "b": 4}, {"a": 1, "kids": [{"b": 2}]}),
        (FAMILY, {"b": 1, "a": 1}, {"a": 1, "b": "x"}),
        (obj(a=STRING | {"pattern": "\\S"}), {"a": "one\ntwo"}, {"a": " \n "}),
        (obj(a={"anyOf": [INTEGER]}, b={"$ref": "#/properties/a/anyOf/0"}), {"a": 1, "b": 2}, {"a": 1, "b": "x"}),
        (obj(a=INTEGER | {"$anchor": "n"}, b={"$ref": "#n"}), {"a": 1, "b": 2}, {"a": 1, "b": "x"}),
        (READ, {"path": "p", "limit": 5, "offset": 2}, {"limit": 5, "offset": 2}),
        (obj(a={"enum": ["cafe\u0301.txt"]}), {"a": "cafe\u0301.txt"}, {"a": "caf\u00e9.txt"}),
        (obj(a={"enum": ["strip <think> tags"]}), {"a": "strip <think> tags"}, {"a": "strip"}),
        (obj(a={"enum": ["x <tool_call> <|im_end|>"]}), {"a": "x <tool_call> <|im_end|>"}, {"a": "x"}),
        (obj(**{"a>b": STRING}), {"a>b": "a"}, {"a": "a"}),
        (obj(a=STRING | {"format": "uuid4"}), {"a": "123e4567-e89b-42d3-a456-426614174000"}, {"a": "1"}),
        (obj(a={"type": "INTEGER", "nullable": True}), {"a": None}, {"a": "x"}),
        (obj(a={"type": "array", "items": [INTEGER, STRING]}), {"a": [1, "x"]}, {"a": ["x", 1]}),
        (MANY, {f"p{index}": 1 for index in [69, *range(63, -1, -1), 64, 65]}, {"p0": 1}),
    ],
)
def test_examples(schema, good, bad, form):
    guided = Guided(schema, form)
    assert guided.result(good) == good and guided.result(bad) is None


def test_a_value_ends_at_its_first_closing_tag_and_only_if_it_is_valid():
    guided, text = Guided(obj(a=STRING | {"minLength": 2})), call("f", a="xy")
    assert guided.result_of(text.replace("</parameter>\n", "</parameter>\n\n</parameter>\n")) is None
    assert guided.result_of(text.replace("xy", "x\n</parameter>\ny")) is None
    assert guided.result_of(text.replace("</function>", "<parameter=a>\nxy\n</parameter>\n</function>")) is None
    assert Guided(obj(a=STRING)).result_of(text.replace("xy\n", "")) == {"a": ""}


def test_a_free_call_may_have_an_odd_parameter_name():
    parser = OutputParser([Tool("f", None, obj(**{"a>b": STRING}))], "xml", False)
    events = parser.feed(call("f", **{"a>b": "a"})) + parser.finish(complete=True)
    assert "".join(event.text for event in events if event.kind == "arguments") == '{"a>b": "a"}'


@pytest.mark.parametrize(
    ("keyword", "schema", "value"),
    [
        ("uniqueItems", {"type": "array", "items": INTEGER, "uniqueItems": True}, [1]),
        ("not", INTEGER | {"not": {"const": 2}}, 1),
        ("pattern", STRING | {"pattern": "^(?!x)"}, "a"),
        ("oneOf", {"oneOf": [INTEGER, {"type": "number"}]}, 1.5),
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_let_go_unless_the_tool_is_strict(keyword, schema, value):
    parameters = obj(a=schema, n=INTEGER, id=STRING | {"format": "colour"})
    good, guided = {"a": value, "n": 1, "id": "x"}, Guided(parameters, strict=False)
    assert guided.result(good) == good and guided.result(good | {"n": "x"}) is None
    with pytest.raises(RequestError, match=f"strict tool `f`, `{keyword}`"):
        Guided(parameters)
    assert admits_as_format(parameters, good) and not admits_as_format(parameters, good | {"n": "x"})


@pytest.mark.parametrize(
    "schema",
    [
        FAMILY,
        {"$ref": "#/$defs/A b", "$defs": {"A b": obj(["kids"], a=INTEGER, kids={"items": {"$ref": "#/$defs/A%20b"}})}},
        obj(["kids"], a=INTEGER, kids={"items": {"allOf": [{"$ref": "#"}], "description": "One", "nullable": True}}),
    ],
)
def test_a_format_may_be_recursive(schema):
    assert admits_as_format(schema, {"a": 1, "kids": [{"a": 2, "kids": [{"a": 3}]}]})
    assert not admits_as_format(schema, {"a": 1, "kids": [{"a": 2, "kids": [{"a": "x"}]}]})


def test_the_same_tools_are_compiled_once_and_each_request_starts_afresh(monkeypatch):
    first = Guided(obj(once=INTEGER))
    first.matcher.consume(TOKENIZER.control_ids["<tool_call>"])
    monkeypatch.delattr(GrammarCompiler, "_call_matcher")
    assert Guided(obj(once=INTEGER)).result({"once": 1}) == {"once": 1}


def test_a_short_schema_of_countless_alternatives_is_refused():
    either = {"allOf": [{"anyOf": [{"minimum": index}, {"maximum": index}]} for index in range(40)]}
    with pytest.raises(RequestError, match="too many alternatives"):
        Guided(obj(a=either))


@pytest.mark.parametrize(("count", "parameters"), [(2048, 1), (100, 20)])
def test_many_tools_take_one_trial_even_if_one_is_faulty(monkeypatch, count, parameters):
    runs, run = [], precheck.run_bounded
    monkeypatch.setattr(precheck, "run_bounded", lambda *args, **options: runs.append(1) or run(*args, **options))
    schema = obj(**{f"p{index}": INTEGER | {"maximum": index + 1} for index in range(parameters)})
    faulty = Tool("faulty", None, obj(a=INTEGER | {"minimum": 2, "maximum": 1}))
    tools = [faulty, *(Tool(f"tool{index}", None, schema) for index in range(1, count))]
    matcher = COMPILER.compile(None, tools, REQUIRED, "xml", guide_all=False)
    assert len(runs) == 1 and len(matcher.schemas) == count - 1
    for text in (call("faulty", b=1), call(f"tool{count - 1}", **dict.fromkeys(schema["properties"], 1))):
        tokens = [*TOKENIZER.encode(text), END]
        limits = AnswerConstraint(COMPILER.control_ids, "closed", None, matcher.deep_copy())
        assert len(limits.masks(tokens)) == len(tokens) + 1
