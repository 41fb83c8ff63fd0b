"""Schemas as generators write them are enforced alike in an output format and in both forms of a strict call."""

import json
import os

import pytest

from tandem.chat.conversation import ToolChoice
from tandem.chat.grammar.compiler import OutputFormat
from tandem.chat.grammar.constraint import AnswerConstraint
from tandem.errors import RequestError
from tests.chat.test_tool_schemas import COMPILER, END, STRING, TOKENIZER, Guided, obj
from tests.support.scripted import allows

DAYS, NO_DAYS = ["2020-02-29", "2000-02-29", "2021-12-31"], ["2020-02-30", "2021-02-29", "1900-02-29", "2020-04-31"]


def format_reader(schema):
    """Return a function that tells whether the output format admits a text."""
    matcher = COMPILER.compile(OutputFormat("json", schema, "response_format"), (), ToolChoice(), "xml", False)

    def admits(text):
        constraint = AnswerConstraint(COMPILER.control_ids, "closed", None, matcher.deep_copy())
        for token in TOKENIZER.encode(text):
            if not allows(constraint.masks([])[0], token):
                return False
            constraint.advance([token])
        return allows(constraint.masks([])[0], END)

    return admits


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (STRING | {"maxLength": 2.0}, ["ab"], ["abc"]),
        (STRING | {"maxLength": 2**63 - 1}, ["ab"], []),
        ({"type": "array", "minItems": 1.0, "maxItems": 2**53}, [[1]], [[]]),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, [5, -9 * 10**18], [2**63, -(2**63) - 1]),
        ({"type": "integer", "minimum": 0, "maximum": 2**62 + 1023}, [2**62], [-1, 2**62 + 1024]),
        ({"type": "number", "minimum": -1.7976931348623157e308, "maximum": 3.4e38}, [1.5], []),
        (STRING | {"format": "date"}, DAYS, NO_DAYS),
        (STRING | {"format": "date-time"}, ["2020-02-29T00:00:00Z"], ["2020-02-30T00:00:00Z"]),
    ],
)
def test_limits_are_enforced(schema, valid, invalid):
    admits, calls = format_reader(obj(a=schema)), [Guided(obj(a=schema), form) for form in ("xml", "json")]
    for value in valid + invalid:
        expected = {"a": value} if value in valid else None
        assert admits(json.dumps({"a": value})) == (value in valid), value
        assert [guided.result({"a": value}) for guided in calls] == [expected] * 2, value


def test_json_may_escape_any_character():
    schema, text = obj(a={"type": "array", "items": STRING}), json.dumps(["é日😀"])
    admits = format_reader(schema)
    assert admits(f'{{"a": {text}}}') and not admits('{"a": ["\\ud83d"]}')
    guided = Guided(schema)
    assert guided.result_of(guided.text({"a": text})) == {"a": ["é日😀"]}


@pytest.mark.parametrize("form", ["xml", "json"])
def test_a_strict_tool_refuses_a_one_of_whose_objects_can_overlap(form):
    with pytest.raises(RequestError, match="oneOf"):
        Guided({"type": "object", "oneOf": [{"required": ["foo", "bar"]}, {"required": ["foo", "baz"]}]}, form)
    closed = Guided({"oneOf": [obj(bar=STRING), obj(baz=STRING)]}, form)
    assert closed.result({"bar": "a"}) == {"bar": "a"} and closed.result({"bar": "a", "baz": "b"}) is None


def test_a_very_wide_object_is_served():
    names = [f"f{index}" for index in range(10_000 if os.environ.get("TANDEM_TEST_SLOW") else 1001)]
    admits = format_reader(obj(optional=names[1:], **dict.fromkeys(names, STRING)))
    assert admits(json.dumps({names[-1]: "a", "f0": "b"}))
    assert not admits('{"f0": 1}') and not admits('{"f1": "a"}')
