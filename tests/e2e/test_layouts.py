"""Real servers on one random checkpoint: no layout, draft depth, chunk size or company changes an answer."""

import base64
import contextlib
import io
import string
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from PIL import Image

from tests.support.models.checkpoints import TOKEN_SIDE, oracle, oracle_logits, write_checkpoint
from tests.support.served import Client, ids, together
from tests.support.server import serve

DRAFTS, CHUNK, CONTEXT = 3, 64, 512
DRAFTING = ("--num-speculative-tokens", DRAFTS, "--max-num-seqs", 4)
SPLITS = {"TP4": (4, 1), "PP3": (1, 3), "TP2xPP2": (2, 2)}
SAMPLED = {"temperature": 4.0, "top_k": 300, "top_p": 0.98, "frequency_penalty": 0.2}
"""Hot enough that the shared noise often makes a random MTP head agree with the model."""
PROMPTS = [ids(length, seed=length) for length in (3, 30, 70, 95)]


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    heads = {"kv_heads": 1, "linear_num_key_heads": 4, "linear_num_value_heads": 8}
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), tied=True, vision=True, **heads)
    model = oracle(folder)

    @contextlib.contextmanager
    def started(*flags, ranks=1):
        with serve(folder, "--devices", ",".join(["cpu"] * ranks), "--max-model-len", CONTEXT, *flags) as server:
            yield Client(server, model)

    return started


@pytest.fixture(scope="module")
def plain(start):
    """One slot, no drafts, no cache, and whole prompts."""
    with start("--num-speculative-tokens", 0, "--max-num-seqs", 1, "--no-enable-prefix-caching") as client:
        yield client


@pytest.fixture(scope="module")
def drafting(start):
    """Small chunks, and a pool that one full context fills."""
    with start(*DRAFTING, "--max-num-batched-tokens", CHUNK, "--kv-cache-tokens", CONTEXT) as client:
        yield client


@pytest.fixture(scope="module")
def adaptive(start):
    with start("--max-num-batched-tokens", 23) as client:
        yield client


@pytest.fixture(scope="module", params=SPLITS)
def split(request, start):
    tp, pp = SPLITS[request.param]
    with start("-tp", tp, "-pp", pp, *DRAFTING, "--max-num-batched-tokens", 40, ranks=tp * pp) as client:
        layers = [str(rank["layers"]) for rank in client.status()["ranks"]]
        assert (len(layers), len(set(layers))) == (tp * pp, pp)
        yield client


@pytest.fixture(params=["drafting", "adaptive"])
def unsplit(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def seeded(plain):
    return [tokens_of(sample(plain, prompt)) for prompt in PROMPTS]


def post(client, path, **body):
    reply = client.http.post(path, json=body)
    assert reply.is_success, reply.text
    return reply.json()


def complete(client, prompt, max_tokens, **fields):
    fields = {"temperature": 0, "ignore_eos": True, "return_token_ids": True} | fields
    return post(client, "/v1/completions", prompt=prompt, max_tokens=max_tokens, **fields)


def sample(client, prompt, seed=11):
    return complete(client, prompt, 24, seed=seed, **SAMPLED)


def tokens_of(reply):
    return reply["choices"][0]["token_ids"]


def acceptance(replies):
    accepted, drafted = (sum(reply["timings"][name] for reply in replies) for name in ("draft_n_accepted", "draft_n"))
    return accepted / drafted


def assert_scores(client, tokens, scores, images=()):
    """`scores` are the log probabilities of the last of `tokens`."""
    logprobs = oracle_logits(client.model, tokens[:-1], images).log_softmax(-1)
    expected = logprobs[torch.arange(len(logprobs)), tokens[1:]]
    assert scores == pytest.approx(expected[-len(scores) :].tolist(), abs=2e-4)


def ask_exactly(client, prompt, max_tokens=4, **options):
    """Scores show a slightly wrong state, which the choice of tokens may hide."""
    reply = client.ask(prompt, max_tokens, logprobs=0, **options)
    assert_scores(client, prompt + reply.tokens, reply.logprobs)
    return reply


@contextlib.contextmanager
def beside_a_decoder(client):
    """The block starts ten tokens into another request's answer."""
    under_way = threading.Event()

    def watch(tokens):
        if len(tokens) >= 10:
            under_way.set()

    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(ask_exactly, client, ids(5, seed=99), 120, on_tokens=watch)
        assert under_way.wait(60)
        yield
        answer.result()


def test_a_split_model_scores_a_prompt_and_its_answer_as_transformers_does(split):
    [choice] = complete(split, ids(131), 6, echo=True, logprobs=0)["choices"]
    assert_scores(split, ids(131) + choice["token_ids"][-6:], choice["logprobs"]["token_logprobs"][1:])
    assert len(choice["logprobs"]["token_logprobs"]) == 131 + 6


def test_a_split_model_sees_an_image_as_transformers_does(split):
    size, png = (6 * TOKEN_SIDE, 8 * TOKEN_SIDE, 3), io.BytesIO()
    pixels = torch.randint(256, size, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    Image.fromarray(pixels.numpy()).save(png, "PNG")
    image = {"url": f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"}
    content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": "What is it?"}]
    fields = {"max_tokens": 5, "temperature": 0, "ignore_eos": True, "logprobs": True, "return_token_ids": True}
    reply = post(split, "/v1/chat/completions", messages=[{"role": "user", "content": content}], **fields)
    scores = [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"]]
    assert len(scores) == 5
    assert_scores(split, reply["prompt_token_ids"] + tokens_of(reply), scores, [pixels])


def test_a_split_changes_neither_a_seeds_tokens_nor_the_acceptance_alone_or_in_company(split, drafting, seeded):
    whole = [sample(drafting, prompt) for prompt in PROMPTS]
    assert acceptance(whole) > 0.1
    calls = [partial(sample, split, prompt) for prompt in PROMPTS]
    for replies in ([call() for call in calls], together(*calls)):
        assert list(map(tokens_of, replies)) == seeded
        assert acceptance(replies) == pytest.approx(acceptance(whole), abs=0.02)


def test_a_seed_gives_the_same_tokens_at_any_depth_and_chunk_size_alone_or_in_company(unsplit, seeded):
    calls = [partial(sample, unsplit, prompt) for prompt in PROMPTS]
    for replies in ([call() for call in calls], together(*calls)):
        assert list(map(tokens_of, replies)) == seeded
        assert acceptance(replies) > 0
    assert tokens_of(sample(unsplit, PROMPTS[0], seed=12)) != seeded[0]


def test_a_prompt_as_short_as_a_draft_check_is_still_a_prompt(unsplit):
    def calls(seed):
        return [partial(ask_exactly, unsplit, ids(length, seed + length)) for length in range(1, 2 * DRAFTS + 4)]

    for call in calls(100):
        call()
    together(*calls(200))
    with beside_a_decoder(unsplit):
        together(*calls(300))


@pytest.mark.parametrize("tail", range(1, DRAFTS + 3))
def test_a_last_chunk_or_uncached_tail_as_short_as_a_draft_check(drafting, tail):
    prompt = ids(CHUNK + tail, seed=400 + tail)
    prompt += ask_exactly(drafting, prompt, 6).tokens
    assert ask_exactly(drafting, prompt + ids(tail)).cached >= CHUNK


def test_a_one_token_prompt_inherits_nothing_from_the_slots_last_owner(plain):
    ask_exactly(plain, ids(500))
    ask_exactly(plain, ids(1), 8)


def test_one_request_verifies_drafts_while_another_prefills(unsplit):
    with beside_a_decoder(unsplit):
        ask_exactly(unsplit, ids(3 * CHUNK, seed=500))


def test_an_answer_ends_exactly_at_the_context_limit(unsplit):
    for room in range(2 * DRAFTS + 2, 0, -1):
        # The bias has every draft accepted; without it most are rejected.
        for bias in ({}, {"65": 100}):
            prompt = ids(CONTEXT, seed=600)[:-room]
            [choice] = complete(unsplit, prompt, room, logprobs=0, logit_bias=bias)["choices"]
            assert (len(choice["token_ids"]), choice["finish_reason"]) == (room, "length")
            assert_scores(unsplit, prompt + choice["token_ids"], choice["logprobs"]["token_logprobs"])
    unsplit.assert_nothing_is_held()


def test_a_preempted_request_goes_on_with_the_tokens_that_its_seed_gives_undisturbed(drafting, plain):
    def answer(client, seed):
        return client.stream(ids(110, seed), 60, seed=seed, logprobs=0, **SAMPLED)

    # All four prompts fit in the pool, but only two once they have grown.
    seeds, before = range(700, 704), drafting.stats()["preemptions"]
    replies = together(*(partial(answer, drafting, seed) for seed in seeds))
    assert drafting.stats()["preemptions"] > before
    for seed, reply in zip(seeds, replies, strict=True):
        assert (reply.error, len(reply.tokens), reply.tokens) == (None, 60, answer(plain, seed).tokens)
        assert_scores(drafting, reply.prompt + reply.tokens, reply.logprobs)
    drafting.assert_nothing_is_held()


@pytest.mark.parametrize("kind", ["stop", "stop_token_ids"])
def test_a_stop_inside_accepted_drafts_ends_the_answer_there_and_outranks_the_length_cap(drafting, kind):
    letters = [post(drafting, "/tokenize", prompt=letter)["tokens"][0] for letter in string.ascii_letters]
    # At this temperature the shared noise alone picks among the letters, so the drafts are right.
    fields = {"logit_bias": dict.fromkeys(letters, 100), "top_k": len(letters), "temperature": 100, "seed": 3}
    spell = partial(complete, drafting, ids(6), logprobs=0, **fields)
    whole = spell(13)
    text, tokens = whole["choices"][0]["text"], tokens_of(whole)
    assert (len(text), acceptance([whole])) == (13, 1)

    for end in range(2, 2 * DRAFTS + 2):
        assert tokens.index(tokens[end - 1]) == end - 1
        stop, kept = (text[end - 2 : end], end - 2) if kind == "stop" else (tokens[end - 1], end - 1)
        for max_tokens in (end - 1, end, end + 1, 13):
            reply = spell(max_tokens, **{kind: [stop]})
            [choice], count = reply["choices"], min(end, max_tokens)
            expected = (text[:kept], "stop") if max_tokens >= end else (text[:count], "length")
            assert (choice["text"], choice["finish_reason"]) == expected
            assert choice["token_ids"] == tokens[:count]
            assert reply["usage"]["completion_tokens"] == len(choice["logprobs"]["tokens"]) == count
