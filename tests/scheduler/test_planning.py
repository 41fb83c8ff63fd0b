import itertools

import pytest

from tandem.contracts.step import CopyKind
from tandem.errors import RequestError
from tandem.scheduler import grammar
from tests.support.simulated.scheduler import EvenAfter, Simulation, produced, request, text


def decode_plans(simulation):
    return [plan for plan in simulation.plans if plan.decodes]


def steps(simulation, count):
    for _ in range(count):
        simulation.step()


def test_a_chat_prompt_is_one_chunk_then_a_save_and_one_decode():
    simulation = Simulation()
    simulation.ask(request(text(105), 1, boundaries=(100,)))
    first, second = simulation.plans[:2]
    assert [len(chunk.tokens) for chunk in first.chunks] == [100]
    assert (second.cache_copies[0].kind, second.cache_copies[0].position) == (CopyKind.SAVE, 100)
    assert [(decode.start, decode.query_len, decode.num_drafts) for decode in second.decodes] == [(100, 5, 0)]


@pytest.mark.parametrize("caching", [True, False])
def test_the_first_decode_is_the_same_alone_cached_and_in_company(caching):
    simulation, asked = Simulation(caching=caching), request(text(107), boundaries=(100,))
    simulation.ask(asked)
    simulation.ask(asked)
    for seed in range(3):
        simulation.submit(request(text(5, seed), 50))
    steps(simulation, 4)
    simulation.ask(asked)
    tails = [decode.tokens for plan in simulation.plans for decode in plan.decodes if decode.start in range(100, 107)]
    assert tails == [asked.prompt[100:]] * 3


def test_one_stage_chains_decodes_two_deep():
    simulation = Simulation()
    simulation.submit(request(text(10), 100))
    steps(simulation, 5)
    simulation.plan()
    assert [[(decode.tokens, decode.num_drafts) for decode in plan.decodes] for plan in simulation.in_flight] == [
        [([], 3)]
    ] * 2


@pytest.mark.parametrize("stages", [2, 3])
def test_streams_are_grouped_so_that_every_stage_is_busy(stages):
    simulation = Simulation(stages, max_num_seqs=6)
    for seed in range(6):
        simulation.submit(request(text(10, seed), 200))
        simulation.step()
    steps(simulation, 20)
    simulation.plan()
    assert [len(plan.decodes) for plan in simulation.in_flight] == [6 // stages] * stages


def test_one_prompts_chunks_overlap_across_stages():
    simulation = Simulation(2, max_chunk_tokens=8192)
    sequence = simulation.submit(request(text(2000)))
    simulation.plan()
    assert [len(plan.chunks) for plan in simulation.in_flight] == [1, 1, 1]
    simulation.finish(sequence)
    assert sum(bool(plan.chunks) for plan in simulation.plans) == 8


def test_short_prompts_share_a_plan_and_overtake_a_long_one():
    simulation = Simulation()
    long = simulation.submit(request(text(5000)))
    steps(simulation, 1)
    short = [simulation.submit(request(text(60, seed), 2)) for seed in (1, 2)]
    steps(simulation, 7)
    assert all(sequence.finished for sequence in short) and not long.has_output
    assert max(len(plan.chunks) for plan in simulation.plans) == 3


def test_a_long_prefill_takes_turns_with_decoding_in_small_chunks():
    simulation = Simulation()
    talker = simulation.submit(request(text(5), 300))
    steps(simulation, 3)
    simulation.plans.clear()
    simulation.finish(talker, simulation.submit(request(text(2000, 1))))
    assert max(len(chunk.tokens) for plan in simulation.plans for chunk in plan.chunks) == 128
    assert not any(one.chunks and other.chunks for one, other in itertools.pairwise(simulation.plans))


@pytest.mark.parametrize("stages", [1, 2])
def test_preempted_requests_resume_without_repeating_a_token(stages):
    simulation = Simulation(stages, pages=21)
    simulation.finish(*[simulation.submit(request(text(250, seed), 350)) for seed in range(4)])
    assert simulation.scheduler.queue.preemptions > 0


@pytest.mark.parametrize("stages", [1, 2])
def test_the_last_request_waits_for_a_page_instead_of_recomputing_itself(stages):
    simulation = Simulation(stages, pages=3)
    simulation.finish(simulation.submit(request(text(5), 55)), simulation.submit(request(text(60, 1), 20)))
    assert (simulation.scheduler.queue.preemptions, simulation.rank.chunk_tokens) == (0, 4 + 59)


def test_lower_priority_values_go_first():
    simulation = Simulation(max_num_seqs=1)
    sequences = [simulation.submit(request(text(9, rank), priority=rank)) for rank in (2, 0, 1)]
    while not any(sequence.finished for sequence in sequences):
        simulation.step()
    assert [sequence.finished for sequence in sequences] == [False, True, False]


@pytest.mark.parametrize("remaining", range(1, 9))
def test_nothing_is_written_or_produced_past_the_context_limit(remaining):
    simulation = Simulation(max_model_len=128, pages=3)
    assert len(produced(simulation.ask(request(text(128 - remaining), remaining)).reader)) == remaining


def test_constrained_and_free_streams_stay_in_one_batch(monkeypatch):
    monkeypatch.setattr(grammar, "QUICK_SECONDS", 1000)
    for timeout in ("PLAN_TIMEOUT_SECONDS", "STEP_TIMEOUT_SECONDS"):
        monkeypatch.setattr(f"tandem.scheduler.mask_waits.{timeout}", 1000)
    simulation = Simulation()
    simulation.jobs_lag = True
    constrained = simulation.submit(request(text(9), 30, constraint=EvenAfter()))
    simulation.finish(constrained, simulation.submit(request(text(9, 1), 300)))
    masked = [plan for plan in decode_plans(simulation) if plan.decodes[0].masks or plan.masks_follow]
    assert len(masked) > 7 and all(len(plan.decodes) == 2 for plan in masked)


def test_a_constraint_costs_no_lockstep_while_it_allows_everything():
    simulation = Simulation()
    simulation.ask(request(text(9), 100, constraint=EvenAfter(free=1000)))
    assert not any(plan.decodes[0].tokens for plan in decode_plans(simulation)[1:])


def test_a_constraint_that_cannot_go_on_fails_only_its_request():
    class Stuck(EvenAfter):
        def advance(self, tokens):
            raise RequestError("The grammar is too complex.")

    simulation = Simulation()
    stuck = simulation.submit(request(text(9), constraint=Stuck()))
    simulation.finish(simulation.submit(request(text(9, 1))))
    assert (stuck.reader[-1].finish_reason, stuck.reader[-1].error) == ("error", "The grammar is too complex.")


def test_the_draft_vocabulary_learns_tokens_and_replaces_the_oldest():
    simulation = Simulation()
    initial = set(simulation.rank.draft_vocab.values())
    for prompt in (range(100, 120), range(200, 220), range(300, 312)):
        simulation.ask(request(list(prompt), 1))
    added = set(simulation.rank.draft_vocab.values()) - initial
    assert added == {*range(200, 220), *range(300, 312)} and len(simulation.rank.draft_vocab) == 128
    simulation.restart()
    simulation.ask(request([200], 1))
    assert set(simulation.rank.draft_vocab.values()) - initial == {200}


def test_the_ranks_learn_how_much_of_a_prompt_is_the_answer_so_far():
    simulation = Simulation()
    simulation.ask(request(text(20), continued_tokens=7))
    assert [admission.continued_tokens for plan in simulation.plans for admission in plan.admissions] == [7]


def test_a_stream_of_short_prompts_does_not_starve_a_long_one():
    simulation = Simulation(max_chunk_tokens=64, max_num_seqs=8)
    long = simulation.submit(request(text(1000), 1))
    seeds = itertools.count(1)
    for _ in range(300):
        while len(simulation.scheduler.sequences) < 8:
            simulation.submit(request(text(65, next(seeds)), 1))
        simulation.step()
    assert long.finished
    simulation.finish(long)
