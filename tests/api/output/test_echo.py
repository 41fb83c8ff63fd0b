"""The prediction of where an answer's echo differs agrees with the prompt that the echo really gives."""

import pytest

from tests.support.scripted import call, tool, user

TOOLS = [tool("f", a={"type": "string"}, b={"type": ["array", "boolean", "number"]})]
THOUGHT, PROSE = "What is the name of the world? " * 3 + "Hm.", "Hello to you 日 and the é world, 12 times."


def answer(thought=THOUGHT + "\n", gap="\n\n", prose=PROSE + "\n\n", b="[1, 2]", end=""):
    return f"{thought}</think>{gap}{prose}{call('f', a=PROSE, b=b)}\n{call('f', a=PROSE, b='1')}{end}"


def predicted_and_real(api, tokens):
    """Return the longest prefix of an answer that is predicted to come back, and the longest that does."""
    api.engine.say("", tokens=tuple(tokens))
    message = api.chat(tools=TOOLS)["choices"][0]["message"]
    first = api.engine.request
    api.chat([user("Hi"), message, user("Next")], tools=TOOLS)
    echoed = api.engine.request.prompt[len(first.prompt) :]
    real = next((index for index, token in enumerate(tokens) if token != echoed[index]), len(tokens))
    matching = [count for count, token in enumerate(tokens, 1) if first.echo.still_matches([token])]
    return max(matching, default=0), real


@pytest.mark.parametrize(
    "text", [answer(), answer(b='[{"x": "é", "y": 1.5}]'), answer(prose=""), f"{THOUGHT}\n</think>\n\n{PROSE}"]
)
def test_an_answer_in_the_templates_form_is_expected_back_whole(templated, text):
    tokens = templated.engine.encode(text)
    assert predicted_and_real(templated, tokens) == (len(tokens), len(tokens))


@pytest.mark.parametrize(
    "change",
    [
        {"b": "[1,2]"},
        {"b": "[\n  1\n]"},
        {"b": "True"},
        {"b": "1.50"},
        {"thought": THOUGHT},
        {"thought": THOUGHT + "\n\n"},
        {"gap": "\n"},
        {"gap": "\n\n\n"},
        {"prose": PROSE + "\n"},
        {"prose": PROSE + " <|im_start|> is a tag.\n\n"},
    ],
)
def test_another_layout_is_noticed_where_it_starts(templated, change):
    tokens = templated.engine.encode(answer(**change))
    predicted, real = predicted_and_real(templated, tokens)
    assert real < len(tokens) and -16 <= predicted - real <= 4


def test_an_unusual_spelling_is_noticed_where_it_starts(templated):
    encode = templated.engine.encode
    before, after = answer().split("you 日 and the", 1)
    tokens = encode(before + "you 日 and") + encode(" t") + encode("h") + encode("e" + after)
    predicted, real = predicted_and_real(templated, tokens)
    assert real < len(tokens) and -4 <= predicted - real <= 2
