import pytest

from tandem.contracts.step import CopyKind
from tests.support.simulated.rank import IMAGE_TOKEN
from tests.support.simulated.scheduler import EchoUntil, Simulation, image, request, text

SUFFIX = [20, 21, 22, 23, 24]
"""Stands for the template's opening of an answer."""


class Chat:
    def __init__(self, simulation, system, seed, echo):
        self.simulation, self.system, self.seed, self.echo = simulation, system, seed, echo
        self.history = list(system)

    def ask(self, user):
        prompt = self.history + user + SUFFIX
        boundaries = tuple(sorted({len(self.system), len(self.history), len(prompt) - len(SUFFIX)} - {0}))
        return self.simulation.ask(request(prompt, 40, boundaries=boundaries))

    def turn(self):
        sequence = self.ask(text(30, f"{self.seed} {len(self.history)}"))
        self.history = list(sequence.tokens) if self.echo else sequence.request.prompt[:-1] + sequence.tokens[-20:]
        self.history += [25, 26]
        return sequence


@pytest.mark.parametrize("echo", [True, False])
@pytest.mark.parametrize("system_tokens", [0, 600])
@pytest.mark.parametrize("chat_count", [1, 3])
def test_every_turn_reuses_the_one_before_with_eight_snapshots(echo, system_tokens, chat_count):
    simulation, system = Simulation(snapshots=8), text(system_tokens)
    chats = [Chat(simulation, system, seed, echo) for seed in range(chat_count)]
    previous = [chat.turn() for chat in chats]
    for _ in range(9):
        for index, chat in enumerate(chats):
            before, now = previous[index], chat.turn()
            if echo and chat_count == 1:
                assert now.cached_tokens == len(before.tokens) - 1
            assert now.cached_tokens >= before.prompt_length - len(SUFFIX)
            previous[index] = now
    assert Chat(simulation, system, "new", echo).turn().cached_tokens == system_tokens


@pytest.mark.parametrize("echo", [True, False])
def test_regenerating_and_editing_the_last_turn_hit(echo):
    chat = Chat(Simulation(), text(600), 0, echo)
    for _ in range(3):
        chat.turn()
    first = chat.ask(text(50, 1))
    assert chat.ask(text(50, 1)).cached_tokens == first.prompt_length - len(SUFFIX)
    assert len(chat.history) - 3 <= chat.ask(text(50, 2)).cached_tokens <= len(chat.history)


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize(("same", "most_lost"), [(60, 40), (500, 135), (1900, 265)])
def test_an_answer_is_reused_up_to_near_where_its_echo_differs(same, most_lost, stages):
    simulation = Simulation(stages=stages, snapshots=3)
    first = simulation.ask(request(text(100), 2000, echo=EchoUntil(same)))
    second = simulation.ask(request(first.tokens[: 100 + same] + text(50, 1)))
    assert 0 <= 100 + same - second.cached_tokens <= most_lost


def test_an_answer_that_is_echoed_exactly_keeps_no_snapshot_inside():
    simulation = Simulation()
    simulation.ask(request(text(100), 200, echo=EchoUntil(200)))
    assert sorted(node.end for node in simulation.scheduler.queue.cache.snapshots.kept) == [99, 299]


def test_an_answer_that_is_open_during_a_reset_leaves_no_snapshot_inside():
    simulation = Simulation()
    sequence = simulation.submit(request(text(100), 200, echo=EchoUntil(150)))
    while len(sequence.tokens) < 150:
        simulation.step()
    simulation.scheduler.queue.reset_cache()
    simulation.finish(sequence)
    assert not simulation.scheduler.queue.cache.snapshots.kept


def test_cached_tokens_are_exactly_those_not_computed():
    simulation = Simulation()
    simulation.ask(request(text(333)))
    before = simulation.rank.chunk_tokens
    again = simulation.ask(request(text(333) + text(100, 1)))
    assert again.reader[0].cached_tokens == again.reader[-1].cached_tokens == 332
    assert simulation.rank.chunk_tokens - before == 100


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize("needs_snapshots", [True, False])
def test_a_rubric_inside_one_message_is_computed_about_once(together, needs_snapshots):
    simulation = Simulation(needs_snapshots=needs_snapshots, snapshots=8 * needs_snapshots)
    prompts = [text(350) + text(20, line) + SUFFIX for line in range(1, 101)]
    send = simulation.submit if together else simulation.ask
    sequences = [send(request(prompt, 3, boundaries=(370,))) for prompt in prompts]
    simulation.finish(*sequences)
    # One after another, it takes a second prompt to show where they part.
    misses = 2 if needs_snapshots and not together else 1
    assert [sequence.cached_tokens >= 336 for sequence in sequences] == [False] * misses + [True] * (100 - misses)


@pytest.mark.parametrize("stages", [1, 2])
def test_choices_of_one_prompt_compute_it_once(stages):
    simulation = Simulation(stages)
    simulation.finish(*[simulation.submit(request(text(1000), seed=seed)) for seed in range(6)])
    assert simulation.rank.chunk_tokens == 999


def test_followers_carry_on_when_their_leader_is_aborted():
    simulation = Simulation()
    producer, *followers = [simulation.submit(request(text(3000), seed=seed)) for seed in range(3)]
    simulation.step()
    simulation.scheduler.end(producer, "abort")
    simulation.finish(*followers)
    assert simulation.rank.chunk_tokens == 2999


def test_without_recurrent_state_any_common_prefix_hits():
    simulation = Simulation(needs_snapshots=False, snapshots=0, depths=(0,))
    simulation.ask(request(text(300)))
    for shared in (1, 63, 64, 65, 299):
        assert simulation.ask(request([*text(300)[:shared], 1, 2])).cached_tokens == shared


def test_salts_and_pixels_keep_entries_apart():
    simulation, prompt = Simulation(), text(10) + [IMAGE_TOKEN] * 100 + text(10)

    def cached(colour, salt):
        return simulation.ask(request(prompt, images=(image(10, colour),), cache_salt=salt)).cached_tokens

    assert [cached(1, ""), cached(2, ""), cached(1, "tenant"), cached(1, ""), cached(1, "tenant")] == [
        0,
        0,
        0,
        119,
        119,
    ]


def test_scoring_a_prompt_bypasses_the_cache():
    simulation = Simulation()
    simulation.ask(request(text(700)))
    scored = simulation.ask(request(text(700), prompt_logprobs=0))
    assert (scored.cached_tokens, len(scored.reader[0].prompt_logprobs)) == (0, 699)


def test_turning_the_cache_off_saves_nothing():
    simulation = Simulation(caching=False)
    assert [simulation.ask(request(text(300))).cached_tokens for _ in range(2)] == [0, 0]
    assert not any(plan.cache_copies for plan in simulation.plans)


def test_a_full_cache_yields_to_a_prompt_that_needs_the_whole_pool():
    simulation = Simulation(pages=17, max_model_len=1024)
    for seed in range(12):
        simulation.ask(request(text(200, seed)))
    for _ in range(2):
        simulation.ask(request(text(1020, 99), 4))
    assert simulation.scheduler.queue.preemptions == 0


@pytest.mark.parametrize("host", [True, False])
def test_the_host_tier_brings_back_an_evicted_conversation(host):
    simulation = Simulation(pages=12, snapshots=2, host_pages=40 * host, host_snapshots=8 * host)
    for seed in range(4):
        simulation.ask(request(text(500, seed)))
    assert simulation.ask(request(text(500, 0))).cached_tokens == (499 if host else 0)
    moves = {copy.kind for plan in simulation.plans for copy in plan.cache_copies}
    assert ({CopyKind.PAGE_FROM_HOST, CopyKind.SNAPSHOT_FROM_HOST} <= moves) == host


@pytest.mark.parametrize("position", [100, 299, 305])
def test_a_non_finite_step_is_recomputed_once_and_nothing_of_it_is_cached(position):
    simulation, faults = Simulation(), [True]
    simulation.rank.spoils = lambda admission, at: (
        admission.sampling.seed == 1 and at == position and faults and faults.pop()
    )
    victim, neighbour = (
        simulation.submit(request(text(300), seed=1)),
        simulation.submit(request(text(3) + text(197, 2), 50)),
    )
    simulation.finish(victim, neighbour)
    assert simulation.scheduler.corrupted_requests == 1
    assert simulation.ask(request(victim.tokens + text(5))).cached_tokens == 0
    assert simulation.ask(neighbour.request).cached_tokens == 199


def test_a_request_is_told_where_it_parted_from_the_cache_and_how_far_its_prefill_is():
    simulation, first = Simulation(), text(900)
    answered = simulation.ask(request(first))
    for prompt, diverges_at in [([*answered.tokens, *text(99, 1)], None), (first, None), ([29, *first], 0)]:
        assert simulation.ask(request(prompt)).request.progress.diverges_at == diverges_at
    assert answered.request.progress.diverges_at is None
    changed = simulation.submit(request([*first[:333], 29, *first[334:]]))
    progress, positions = changed.request.progress, set()
    while simulation.step():
        positions.add(progress.position)
    assert (progress.diverges_at, progress.cached_tokens) == (333, changed.cached_tokens)
    assert len(positions) > 2 and max(positions) == 899 and progress.updated_at >= progress.scheduled_at > 0
