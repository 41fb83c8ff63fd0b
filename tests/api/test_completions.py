import pytest

from tests.support.scripted import scripted_server, wait_until

PATH = "/v1/completions"


def test_sampling_fields_reach_the_engine_over_the_checkpoints_defaults(api):
    api.ok(PATH, prompt="Hi", temperature=None)
    sampling = api.engine.request.sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p, api.engine.request.max_tokens) == (0.7, 20, 0.95, 16)
    fields = {"temperature": 0.5, "top_p": 0.5, "min_p": 0.1, "seed": 7, "min_tokens": 2, "repetition_penalty": 1.1}
    fields |= {"presence_penalty": 1.0, "frequency_penalty": -1.0}
    others = {"logit_bias": {"5": -500}, "stop_token_ids": [9], "ignore_eos": True, "cache_salt": "s", "priority": -3}
    api.ok(PATH, prompt=[1, 2], top_k=-1, max_tokens=3, **fields, **others)
    request = api.engine.request
    assert {name: getattr(request.sampling, name) for name in fields} == fields
    assert (request.sampling.top_k, request.sampling.logit_bias, request.sampling.stop_token_ids) == (
        0,
        ((5, -100),),
        (9,),
    )
    assert (request.prompt, request.cache_salt, request.priority, request.constraint) == ([1, 2], "s", -3, None)


def test_choices_of_several_prompts_have_their_own_repeatable_seeds(api):
    api.engine.say("a", "b", "c", "d")
    reply = api.ok(PATH, prompt=["xy", [1, 2, 3]], n=2, seed=2**64 - 1)
    assert [(choice["index"], choice["text"]) for choice in reply["choices"]] == list(enumerate("abcd"))
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (5, 8)
    seeds = [generation.request.sampling.seed for generation in api.engine.generations]
    assert seeds[:2] == seeds[2:] and seeds[0] == -1 != seeds[1]


def test_characters_that_span_tokens_stream_whole(api):
    api.engine.say("語🙂\u2028é", step=1)
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = api.events(PATH, prompt="Hi", stream_options=options)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "語🙂\u2028é"
    assert last["choices"] == [] and last["usage"] == chunks[-1]["usage"]


@pytest.mark.parametrize("step", [1, 4])
@pytest.mark.parametrize("max_tokens", range(11, 19))
def test_a_stop_string_inside_a_draft_ends_text_usage_and_logprobs(api, step, max_tokens):
    text, up_to_stop = "b c d e f g h j k l m", "b c d e f g h"
    needed = len(api.engine.encode(up_to_stop))
    assert 11 < needed < 18
    api.engine.say(text, step=step)
    body = {"prompt": "Hi", "stop": [" g h"], "logprobs": 1, "max_tokens": max_tokens}
    reply = api.ok(PATH, **body)
    [choice] = reply["choices"]
    expected = ("b c d e f", "stop", " g h") if max_tokens >= needed else (text[:max_tokens], "length", None)
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == expected
    assert reply["usage"]["completion_tokens"] == len(choice["logprobs"]["tokens"]) == min(needed, max_tokens)
    assert "".join(chunk["choices"][0]["text"] for chunk in api.events(PATH, **body)) == choice["text"]
    wait_until(lambda: api.engine.stats().running == 0)


def test_stop_options(api):
    def text(**fields):
        [choice] = api.ok(PATH, prompt="Hi", **fields)["choices"]
        return choice["text"], choice["stop_reason"]

    api.engine.say("1.2.<|image_pad|>3")
    [two] = api.engine.encode("2")
    assert text(stop=".", include_stop_str_in_output=True) == ("1.", ".")
    assert text(stop=".", min_tokens=3) == ("1.2", ".")
    assert text(stop_token_ids=[two]) == ("1.", two)
    assert text(stop=[""]) == ("1.2.3", None)
    assert text(skip_special_tokens=False) == ("1.2.<|image_pad|>3", None)


@pytest.mark.parametrize(("max_tokens", "text"), [(0, "xyz"), (2, "xyz12")])
def test_echo_scores_the_prompt(api, max_tokens, text):
    api.engine.say("123")
    reply = api.ok(PATH, prompt=api.engine.encode("xyz"), echo=True, logprobs=2, max_tokens=max_tokens)
    [choice] = reply["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == (text, list(text))
    assert choice["logprobs"]["token_logprobs"] == [None] + [-0.5] * (len(text) - 1)
    assert choice["logprobs"]["text_offset"] == list(range(len(text)))
    assert choice["logprobs"]["top_logprobs"][1] == {"y": -0.5, "!": -2.0}
    assert reply["usage"]["completion_tokens"] == max_tokens


def test_prompt_logprobs_and_truncation(api):
    [choice] = api.ok(PATH, prompt=[5, 6, 7, 8], truncate_prompt_tokens=2, prompt_logprobs=1)["choices"]
    assert api.engine.request.prompt == [7, 8]
    assert choice["prompt_logprobs"] == [None, {"8": {"logprob": -0.5, "rank": 1, "decoded_token": ")"}}]


def test_token_ids_need_no_tokenizer(tmp_path):
    with scripted_server(tmp_path) as bare:
        bare.engine.say("", tokens=(10, 11, 12, 13), step=2)
        choices = [chunk["choices"][0] for chunk in bare.events(PATH, prompt=[4, 5], return_token_ids=True)]
        assert [token for choice in choices for token in choice["token_ids"]] == [10, 11, 12, 13, 2]
        assert choices[0]["prompt_token_ids"] == [4, 5] and choices[-1]["finish_reason"] == "stop"
        refusal = bare.post(PATH, json={"prompt": "text"})
        assert refusal.status_code == 400 and "--tokenizer" in refusal.text
