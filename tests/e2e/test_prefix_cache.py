"""The prefix cache over real ranks, through HTTP, with drafts on."""

import contextlib
import json
import random
import socket
from functools import partial

import pytest

from tests.support.models.checkpoints import oracle, write_checkpoint
from tests.support.served import Client, ids, together
from tests.support.server import serve
from tests.support.shared import MODELS, needs_shared
from tests.support.waiting import until

POOL = 1536
FLAGS = ("--num-speculative-tokens", 3, "--max-num-seqs", 4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module", params=[1, 2], ids=["one stage", "two stages"])
def client(request, folder):
    pools = ("--kv-cache-tokens", POOL, "--prefix-snapshots", 8, "--host-cache-gb", 0.1)
    with serve(folder, "-pp", request.param, *FLAGS, *pools) as server:
        yield Client(server, oracle(folder))


@pytest.fixture(scope="module")
def miniature():
    with serve(MODELS / "mini-bf16", *FLAGS) as server:
        yield Client(server, oracle(MODELS / "mini-bf16"))


def message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def test_cached_answers_equal_uncached_ones(client):
    dice, texts, hits = random.Random(0), [ids(150)], 0
    for turn in range(12):
        parent = dice.choice(texts[-3:])
        prompt = parent[: dice.choice([len(parent), len(parent), 128, 100])] + ids(dice.choice([0, 1, 3, 40]), turn)
        ask = partial(client.stream, prompt, dice.choice([1, 5, 11]), temperature=1, seed=turn, logprobs=0)
        cached, uncached = together(ask, partial(ask, cache_salt=f"fresh {turn}"))
        assert uncached.cached == 0 and cached.tokens == uncached.tokens != []
        assert cached.logprobs == pytest.approx(uncached.logprobs, abs=1e-4)
        texts.append(prompt + cached.tokens)
        hits += cached.cached > 0
    assert hits >= 8


def test_a_long_prompt_evicts_old_conversations_and_the_host_brings_them_back(client):
    old = [ids(300, seed) for seed in range(20, 25)]
    for prompt in old:
        client.ask(prompt, 2)
    assert client.stats()["pages_cached"] > 0.8 * POOL / 64
    client.ask(ids(int(0.95 * POOL), 30))
    assert client.ask(old[0]).cached == 299


def test_a_rubric_shared_inside_one_message_is_computed_about_once(client):
    rubric = "".join(random.Random(1).choices("abcdefg ", k=350))
    calls = [partial(client.ask, [message("user", f"{rubric}{line}")], 1) for line in "ABCDEFGHIJKL"]
    cached = sorted(reply.cached for reply in together(*calls[:6]) + [call() for call in calls[6:]])
    assert cached[2] >= 330


def test_disconnects_at_every_stage_leave_nothing_behind(client):
    host, port = client.server.url.removeprefix("http://").split(":")
    dice, known = random.Random(2), ids(200, 40)
    client.ask(known)
    for _ in range(25):
        with contextlib.ExitStack() as connections:
            for _ in range(8):  # Twice the slots, so that some are still queued.
                prompt = dice.choice([known, known + ids(500, dice.random()), ids(3, dice.random())])
                body = json.dumps(
                    {"prompt": prompt, "max_tokens": 800, "ignore_eos": True, "stream": dice.random() < 0.5}
                )
                head = f"POST /v1/completions HTTP/1.1\r\nHost: {host}\r\nContent-Type: application/json\r\n"
                connection = connections.enter_context(socket.create_connection((host, int(port))))
                connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            steps = sum(count for _, count in client.stats()["step_tokens"]) + dice.randrange(5)
            until(lambda steps=steps: sum(count for _, count in client.stats()["step_tokens"]) >= steps)
    client.assert_nothing_is_held()
    assert client.status()["totals"]["requests"]["abort"] > 150
    client.ask(known)


@pytest.mark.parametrize("preserve_thinking", [True, False])
def test_each_turn_reuses_the_one_before_and_so_do_edits_and_new_chats(client, preserve_thinking):
    ask = partial(client.ask, max_tokens=1, chat_template_kwargs={"preserve_thinking": preserve_thinking})
    system = message("system", f"{preserve_thinking}. " + "Be brief. " * 15)
    messages, replies = [system], []
    for turn in range(10):
        messages += [message("user", f"Question {turn}, at some length?")]
        replies.append(ask(messages))
        messages += [message("assistant", f"Answer {turn}, at some length.", reasoning_content="Hm.")]
        assert turn == 0 or replies[-1].cached >= len(replies[-2].prompt) - 8
    assert ask(messages[:-1]).cached >= len(replies[-1].prompt) - 8
    assert ask([*messages[:-2], message("user", "Something else?")]).cached > len(replies[-2].prompt) + 10
    assert ask([system, message("user", "A new chat?")]).cached > 140


@needs_shared
@pytest.mark.parametrize("echo", [True, False])
def test_ten_turns_on_the_real_template_reuse_all_but_eight_tokens(miniature, echo):
    messages, previous = [], None
    for turn in range(10):
        messages.append(message("user", f"What is {2 + turn}*{3 + echo}?"))
        reply = miniature.stream(messages, 40, ignore_eos=False)
        messages.append(message("assistant", reply.text, **{"reasoning_content": reply.reasoning} if echo else {}))
        if previous:
            assert reply.cached >= len(previous.prompt) - 8
        if previous and echo and turn < 3:  # Later on, the miniature may not close its thinking in the usual form.
            assert reply.cached == len(previous.prompt) + len(previous.tokens) - 1
        previous = reply
    miniature.assert_greedy(reply)


@needs_shared
def test_snapshots_hold_only_accepted_drafts_wherever_an_answer_ends(miniature):
    count = [message("user", "Count from 1 to 60.")]
    prompt = miniature.stream(count, 1, chat_template_kwargs={"enable_thinking": False}).prompt

    def stop_and_go_on(stop_at):
        # Ends on either side of a page boundary, at every place within a step's drafts.
        first = miniature.ask(prompt, stop_at - len(prompt), cache_salt=str(stop_at))
        assert miniature.ask(prompt + first.tokens, 8, cache_salt=str(stop_at)).cached == stop_at - 1

    for ends in (range(61, 65), range(65, 69)):
        together(*[partial(stop_and_go_on, end) for end in ends])
    totals = miniature.status()["totals"]
    assert totals["accepted_tokens"] > totals["draft_tokens"] / 2
