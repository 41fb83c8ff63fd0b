"""Faults planted in real ranks, met through HTTP with drafts and the cache on."""

import itertools
from functools import partial

import psutil
import pytest

from tests.support.models.checkpoints import oracle, write_checkpoint
from tests.support.sabotage import Saboteur
from tests.support.served import Client, ids, together
from tests.support.server import serve
from tests.support.waiting import until

FLAGS = ("--num-speculative-tokens", 3, "--max-num-batched-tokens", 64, "--max-num-seqs", 4, "--max-model-len", 1024)
SEEDS = itertools.count()
"""Every prompt is new, so that none is answered from pages that an earlier test has overwritten."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def saboteur(tmp_path_factory):
    return Saboteur(tmp_path_factory.mktemp("orders"))


@pytest.fixture(scope="module", params=["-tp", "-pp"])
def client(request, folder, saboteur):
    timing = ("--step-timeout", 5, "--canary-interval", 1)
    with serve(folder, request.param, 2, *FLAGS, *timing, env=saboteur.environment) as server:
        yield Client(server, oracle(folder))


@pytest.fixture(autouse=True)
def leaves_a_clean_server(client, saboteur):
    earlier = len(client.server.log())
    yield
    print(client.server.log()[earlier:])
    assert not saboteur.pending
    client.assert_nothing_is_held()


def fresh(length):
    return ids(length, next(SEEDS))


def stats_with_the_canary_due(client):
    """It then runs before the next request."""
    until(lambda: client.status()["canary"]["due"])
    return client.stats()


def test_pages_and_slots_full_of_nan_do_not_reach_their_next_owners(client, saboteur):
    before = stats_with_the_canary_due(client)
    # The next admission is the canary's, and at that moment every page and slot is free.
    for rank in (0, 1):
        saboteur.order(rank, "fill", when="admission")
    together(*[partial(client.ask, fresh(length), 9) for length in (1, 63, 64, 65)])
    after = client.stats()
    assert (after["corrupted_requests"], after["restarts"]) == (before["corrupted_requests"], before["restarts"])


@pytest.mark.parametrize(("rank", "when"), [(0, "later chunk"), (1, "decode")])
def test_a_nan_in_a_live_slot_is_recomputed_unseen_and_never_cached(client, saboteur, rank, when):
    before, prompt = client.stats(), fresh(150)
    saboteur.order(rank, "nan", when, seed=13)
    together(partial(client.ask, prompt, 12, seed=13), partial(client.ask, fresh(20), 16))
    after = client.stats()
    assert (after["corrupted_requests"], after["restarts"]) == (before["corrupted_requests"] + 1, before["restarts"])
    assert client.ask(prompt).cached == 0


def test_a_request_that_meets_nan_twice_fails_alone(client, saboteur):
    saboteur.order(0, "nan", "decode", seed=13, always=True)
    non_finite, _ = together(partial(client.stream, fresh(40), 12, seed=13), partial(client.ask, fresh(20), 16))
    saboteur.cancel()
    assert non_finite.tokens == [] and "non-finite" in non_finite.error


def test_silently_changed_weights_are_caught_by_the_next_canary(client, saboteur):
    before = stats_with_the_canary_due(client)
    saboteur.order(1, "change weights")
    at_first_token = []
    client.ask(fresh(30), on_tokens=lambda got: got and not at_first_token and at_first_token.append(client.stats()))
    assert at_first_token[0]["canary_failures"] == before["canary_failures"] + 1
    assert at_first_token[0]["restarts"] == before["restarts"] + 1


@pytest.mark.parametrize(("action", "rank"), [("kill", 0), ("freeze", 1)])
def test_streams_outlive_a_fault_that_finds_one_mid_prefill_and_one_mid_answer(client, saboteur, action, rank):
    status, progress, at_fault = client.status(), [0], []
    workers = [psutil.Process(rank["pid"]) for rank in status["ranks"]]

    def prefill():
        until(lambda: progress[0] > 3)
        saboteur.order(rank, action, "later chunk")
        client.ask(fresh(130))

    def watch():
        health = until(lambda: (response := client.http.get("/health")).status_code == 503 and response)
        at_fault.append(progress[0])
        assert "restarting" in health.text.lower() and client.http.get("/ping").status_code == 200
        client.ask(fresh(10))  # A new request waits for the new workers.

    together(partial(client.ask, fresh(20), 60, on_tokens=lambda got: progress.insert(0, len(got))), prefill, watch)
    assert 3 < at_fault[0] < 60
    assert client.stats()["restarts"] == status["restarts"] + 1
    assert not any(worker.is_running() for worker in workers)
