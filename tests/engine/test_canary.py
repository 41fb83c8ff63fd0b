"""The canary's verdicts, with the result of each run scripted."""

import math

import pytest

from tandem.contracts.request import Logprobs
from tandem.contracts.step import SeqOutput, StepPlan
from tandem.engine.canary import Canary
from tests.support.simulated.engine import deployment

RIGHT, WRONG, OTHER = -1.0, -2.0, -3.0


def check(canary, *best_logprobs):
    """Run one check whose runs find these values with top-k, and return its verdict. Every run must be used."""
    runs, step = list(best_logprobs), canary.start()
    while isinstance(step, StepPlan):
        if step.admissions:
            best = runs.pop(0)
        step = canary.advance([SeqOutput(finite=True, tokens=[1], logprobs=[Logprobs(-1.0, ((1, best),))])])
    assert not runs
    return "failed" if step.problem else "unconfirmed" if step.unconfirmed else "clean"


@pytest.fixture
def canary():
    return Canary(deployment(stages=1, canary_interval=60))


@pytest.mark.parametrize(
    ("runs", "verdict"),
    [
        ((RIGHT,), "clean"),
        ((WRONG, RIGHT, RIGHT), "unconfirmed"),
        ((WRONG, WRONG), "failed"),
        ((WRONG, OTHER), "failed"),
        ((WRONG, RIGHT, WRONG), "failed"),
        ((math.nan,), "failed"),
    ],
)
def test_only_a_mismatch_that_comes_again_fails(canary, runs, verdict):
    assert check(canary, RIGHT, RIGHT) == "clean"
    assert check(canary, *runs) == verdict
    assert (canary.runs, canary.failures) == (2, 1 if verdict == "failed" else 0)


@pytest.mark.parametrize("runs", [(WRONG, RIGHT, RIGHT, RIGHT), (RIGHT, WRONG, RIGHT, RIGHT)])
def test_a_run_that_is_wrong_once_does_not_become_the_baseline(canary, runs):
    assert check(canary, *runs) == "unconfirmed"
    assert check(canary, RIGHT) == "clean"


def test_workers_that_never_agree_with_themselves_leave_no_baseline(canary):
    assert check(canary, WRONG, OTHER, RIGHT) == "failed"
    assert check(canary, RIGHT, RIGHT) == "clean"


def test_mismatches_in_two_checks_in_a_row_fail(canary):
    check(canary, RIGHT, RIGHT)
    check(canary, WRONG, RIGHT, RIGHT)
    assert check(canary, WRONG) == "failed"
