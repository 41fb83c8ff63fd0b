"""Masks are made while the model runs, and a grammar's forced tokens are drafts."""

import pytest

from tandem.scheduler import grammar, mask_waits
from tests.support.simulated.scheduler import EvenAfter, Simulation, expected, request, text


@pytest.fixture(autouse=True)
def every_grammar_is_quick(monkeypatch):
    monkeypatch.setattr(grammar, "QUICK_SECONDS", 1000)


def test_only_a_constrained_streams_first_decode_waits_for_the_host():
    simulation = Simulation()
    streams = [request(text(9), 80, constraint=EvenAfter()), request(text(9, 1), 80)]
    simulation.finish(*map(simulation.submit, streams))
    assert sum(bool(one.tokens) for plan in simulation.plans for one in plan.decodes) == len(streams)
    assert sum(plan.masks_follow for plan in simulation.plans) > 10


def test_masks_that_never_come_cost_their_request_a_preemption_and_the_others_nothing(monkeypatch):
    monkeypatch.setattr(mask_waits, "STEP_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(mask_waits, "PLAN_TIMEOUT_SECONDS", 0)
    simulation = Simulation()
    stuck, other = (
        simulation.submit(request(text(9), 60, constraint=EvenAfter())),
        simulation.submit(request(text(9, 1), 60)),
    )
    while len(stuck.reader) < 3:
        simulation.step()
    simulation.jobs_lag = True
    while not other.finished:
        simulation.step()
    assert not stuck.finished
    seen, simulation.jobs_lag = len(simulation.plans), False
    simulation.finish(stuck, other)
    assert not any(plan.masks_follow for plan in simulation.plans[seen:])


def test_forced_tokens_are_verified_as_drafts():
    answer = [token for token, _ in expected(request(text(9), 64, constraint=EvenAfter()))]

    class Dictating(EvenAfter):
        def forced_tokens(self):
            return answer[self.taken :]

    steps = []
    for constraint in (EvenAfter(), Dictating()):
        simulation = Simulation(depths=(0,), max_copy_tokens=7, max_num_seqs=4)
        steps.append(len(simulation.ask(request(text(9), 64, constraint=constraint)).reader))
    assert steps[0] > 40 and steps[1] <= 10
