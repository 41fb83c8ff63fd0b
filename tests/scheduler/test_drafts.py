"""Which drafts each sequence verifies: their source, their number, and how they are counted."""

from array import array
from collections import Counter

import pytest

from tandem.contracts.step import StepTime
from tandem.scheduler import grammar
from tandem.scheduler.spec.acceptance import DrafterAcceptance
from tandem.scheduler.spec.budget import Offer, RowBudget
from tandem.scheduler.spec.policy import DraftPolicy
from tandem.scheduler.spec.proposal import NO_DRAFTS
from tests.support.simulated.rank import capacity
from tests.support.simulated.scheduler import EvenAfter, Simulation, expected, request, text

MTP = {"depths": (0, 1, 3), "max_copy_tokens": 7}
NGRAM = {"depths": (0,), "max_copy_tokens": 7}


def repeating(seed, max_tokens=120):
    """The simulated model counts round a cycle of 23, which this prompt has already done."""
    return request(text(20, seed) + list(range(23)) * 2, max_tokens, seed=seed)


def decode_plans(simulation):
    return [plan for plan in simulation.plans if plan.decodes]


def totals(sequence):
    drafted, accepted = Counter(), Counter()
    for update in sequence.reader:
        for count in update.draft_counts:
            drafted[count.source] += count.drafted
            accepted[count.source] += count.accepted
    return drafted, accepted


def timed(sizes, seconds):
    """`seconds` is given a shape and a depth."""
    return [[StepTime(shape, depth, seconds(shape, depth)) for shape in sizes.decode_shapes for depth in sizes.depths]]


@pytest.mark.parametrize("drafts", [MTP, NGRAM], ids=["with a drafter", "ngram alone"])
@pytest.mark.parametrize("streams", [1, 5, 8, 32])
def test_long_copies_are_verified_at_any_number_of_streams(streams, drafts):
    simulation = Simulation(max_num_seqs=32, max_chunk_tokens=4096, **drafts)
    simulation.finish(*[simulation.submit(repeating(seed)) for seed in range(streams)])
    full = [plan for plan in decode_plans(simulation) if len(plan.decodes) == streams]
    assert sum(decode.num_drafts > 3 for plan in full for decode in plan.decodes) >= 5 * streams


def test_a_copying_stream_adds_only_its_own_rows():
    simulation = Simulation(max_num_seqs=8, depths=(3,), max_copy_tokens=7)
    others = [simulation.submit(request(text(9, seed), 200)) for seed in range(7)]
    for sequence in others:
        sequence.draft_policy._ngram.propose = lambda keys, count: []
    simulation.finish(simulation.submit(repeating(0)), *others)
    steps = [[decode.query_len for decode in plan.decodes] for plan in decode_plans(simulation)]
    copying = [lengths for lengths in steps if len(lengths) == 8 and lengths[-1] == 8]
    assert len(copying) > 5 and all(lengths == [4] * 7 + [8] for lengths in copying)
    assert simulation.capacity.shape_for(copying[0]).rows == 48


@pytest.mark.parametrize("stages", [1, 2])
def test_copied_drafts_shorten_an_answer_that_repeats_itself(stages):
    def step_count(max_copy_tokens):
        simulation = Simulation(stages, depths=(0,), max_copy_tokens=max_copy_tokens)
        simulation.ask(repeating(0, 400))
        return len(decode_plans(simulation))

    assert step_count(0) == 400 and step_count(15) < 200


@pytest.mark.parametrize("depths", [(0,), (0, 1, 3)], ids=["ngram alone", "with a drafter"])
def test_a_copy_grows_to_15_tokens_while_it_is_accepted(depths):
    simulation = Simulation(depths=depths, max_copy_tokens=15)
    simulation.ask(repeating(0, 300))
    copies = [plan.decodes[0].num_drafts for plan in decode_plans(simulation) if plan.decodes[0].num_drafts > 3]
    assert copies[0] == 7 and max(copies) == 15


def test_a_wrong_draft_takes_a_copy_back_to_its_usual_length():
    policy, server, keys = DraftPolicy(400), DrafterAcceptance(), array("q", list(range(50)) * 2)
    lengths = []
    for last_is_right in (True, True, True, True, False, True, True):
        drafts = policy.propose(NO_DRAFTS, keys, 15, server).tokens
        lengths.append(len(drafts))
        policy.observe(drafts if last_is_right else [*drafts[:-1], 499], [], [], server)
        keys.extend(drafts)
    assert lengths == [7, 7, 14, 15, 15, 7, 7]


def test_a_copy_that_keeps_failing_is_dropped_for_its_own_sequence_only():
    simulation = Simulation(**NGRAM)
    wrong, right = simulation.submit(repeating(0, 300)), simulation.submit(repeating(1, 300))
    wrong.draft_policy._ngram.propose = lambda keys, count: [499] * count
    simulation.finish(wrong, right)
    assert not any(update.drafted for update in wrong.reader[-100:])
    assert totals(right)[1]["copy"] > 150


def test_streams_do_not_wait_for_the_host_when_a_copy_would_gain_less_than_the_wait_costs():
    def host_fed_steps(step_seconds):
        simulation = Simulation(**NGRAM)
        simulation.scheduler.set_step_times(timed(simulation.capacity, lambda shape, depth: step_seconds))
        simulation.ask(repeating(0))
        return sum(bool(plan.decodes[0].tokens) for plan in decode_plans(simulation))

    assert host_fed_steps(0.01) > 10 and host_fed_steps(0.0001) == 1


def test_spare_rows_go_to_the_likeliest_drafts_and_the_measured_times_choose_the_shape():
    sizes = capacity(max_num_seqs=2, **MTP)
    offers = [Offer(1, [0.9, 0.8, 0.7, 0.6, 0.5]), Offer(1, [0.55, 0.3, 0.15])]

    def lengths(seconds_by_rows):
        budget = RowBudget(sizes)
        budget.set_step_times(timed(sizes, lambda shape, depth: seconds_by_rows.get(shape.rows, 1.0)))
        return budget.allocate(offers, 3).lengths

    assert lengths({16: 1.08}) == [5, 1]
    assert lengths({16: 1.06}) == [5, 3]
    assert lengths({8: 4.0, 16: 4.0}) == [0, 0]


def test_a_timing_that_other_programs_slowed_does_not_keep_drafts_off():
    sizes = capacity(max_num_seqs=8, **MTP)
    budget = RowBudget(sizes)
    disturbed = lambda shape, depth: 9.0 if 1 < shape.rows <= 16 else 1 + shape.rows / 64  # noqa: E731
    budget.set_step_times(timed(sizes, disturbed))
    allocation = budget.allocate([Offer(1, [0.9, 0.8, 0.7])], 3)
    assert (allocation.lengths, allocation.seconds) == ([3], 1.5)


def test_each_sequence_verifies_as_many_of_the_drafters_drafts_as_suit_it():
    simulation = Simulation(depths=(0, 1, 3))
    simulation.rank.acceptance_by_seed = {0: 0.95, 1: 0.0}
    good, bad = (simulation.submit(request(text(9, seed), 400, seed=seed)) for seed in (0, 1))
    simulation.finish(good, bad)
    late = [[decode.num_drafts for decode in plan.decodes] for plan in decode_plans(simulation)[70:100]]
    assert late == [[3, 0]] * 30


def test_the_depth_follows_acceptance_down_and_up_and_a_collapse_is_reported(caplog):
    simulation = Simulation(depths=(0, 1, 3, 5))

    def usual_depth(acceptance):
        simulation.rank.acceptance = acceptance
        simulation.ask(request(text(9), 2500))
        depths = [plan.depth for plan in decode_plans(simulation)[-40:]]
        return max(set(depths), key=depths.count)

    assert usual_depth(0.95) == 5 and "collapsed" not in caplog.text
    assert usual_depth(0) == 0
    assert usual_depth(0.95) == 5
    assert simulation.scheduler.acceptance_collapses == caplog.text.count("collapsed") == 1


def test_the_depth_falls_when_rows_become_expensive():
    simulation = Simulation(depths=(0, 1, 3), max_num_seqs=8)
    times = timed(simulation.capacity, lambda shape, depth: max(shape.rows, 8) + 0.1 * depth)
    simulation.scheduler.set_step_times(times)
    simulation.finish(*[simulation.submit(request(text(9, seed), 60 * seed)) for seed in range(1, 9)])
    usual = Counter((len(plan.decodes), plan.depth) for plan in decode_plans(simulation))
    assert usual[8, 0] > 5 * (usual[8, 1] + usual[8, 3]) and usual[1, 3] > usual[1, 0] + usual[1, 1]


def test_accepted_drafts_are_counted_up_to_the_end_token():
    simulation = Simulation()
    simulation.rank.acceptance = 1
    for seed in range(8):
        first, *rest = simulation.ask(request(text(9), 2000, stops=True, seed=seed)).reader
        assert (first.drafted, first.accepted) == (0, 0)
        assert all(update.drafted == 3 and update.accepted == min(len(update.tokens), 3) for update in rest)


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("forced", [2, 100], ids=["a few at a time", "the whole answer"])
def test_forced_tokens_count_for_the_grammar_and_say_nothing_of_the_drafter(monkeypatch, stages, forced):
    monkeypatch.setattr(grammar, "QUICK_SECONDS", 1000)
    answer = [token for token, _ in expected(request(text(9), 100, constraint=EvenAfter()))]

    class Dictating(EvenAfter):
        def forced_tokens(self):
            return answer[self.taken :][:forced]

    simulation = Simulation(stages, depths=(2,))
    simulation.rank.drafts_follow = answer
    drafted, accepted = totals(simulation.ask(request(text(9), 100, constraint=Dictating())))
    assert accepted["grammar"] == drafted["grammar"] > 60 and not drafted["drafter"]
    assert simulation.scheduler._decodes.acceptance.recent == 0.75
