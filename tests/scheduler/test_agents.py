"""Agents with long histories, on a clock that charges each step about what two B70s would take."""

import random
from dataclasses import dataclass, field

import pytest

from tandem.contracts.request import Request
from tandem.contracts.step import PAGE_TOKENS, SeqOutput, StepOutput
from tandem.scheduler.scheduler import Scheduler
from tandem.scheduler.sequence import Sequence
from tests.support.simulated.rank import VOCAB, capacity

POOL_TOKENS = 316_000
PREFILL_SECONDS_PER_TOKEN = 1 / 2500
SECONDS_PER_TOKEN = 0.02
TOKENS_PER_STEP = 3


class TimedServer:
    """The scheduler over a rank that keeps no state, which is quick enough for real lengths.

    To save time, while no prompt is being read, a decode gives `stride` tokens and takes as long as they would.
    """

    def __init__(self, stride=60, overlaps=False, **changes):
        fields = {"max_model_len": 262_144, "max_num_seqs": 10, "max_chunk_tokens": 2048, "snapshots": 20}
        sizes = capacity(**fields | {"pages": POOL_TOKENS // PAGE_TOKENS, "depths": (stride - 1,)} | changes)
        self.now, self.stride, self.in_flight, self.history = 1.0, stride, [], []
        self.scheduler = Scheduler(sizes, VOCAB, 1, True, None, overlaps, lambda: self.now)

    def step(self, wake_at):
        """Runs one step. With nothing to run, waits until `wake_at` or the scheduler's own deadline."""
        while plan := self.scheduler.next_plan(0):
            self.in_flight.append(plan)
        if not self.in_flight:
            self.now = min(wake_at, self.scheduler.plan_deadline)
            assert self.now < float("inf"), "nothing would ever wake the scheduler"
            return []
        plan = self.in_flight.pop(0)
        seconds = sum(len(chunk.tokens) for chunk in plan.chunks) * PREFILL_SECONDS_PER_TOKEN
        reading = any(running.prefilling for running in self.scheduler.queue.running)
        tokens = min(self.stride, TOKENS_PER_STEP) if reading else self.stride
        seconds += tokens * SECONDS_PER_TOKEN * bool(plan.decodes)
        self.now += seconds
        self.history.append((plan, seconds))
        outputs = [SeqOutput(True) for _ in plan.chunks]
        for scheduled in self.scheduler._in_flight[0].decodes:
            sequence = scheduled.running.sequence
            count = min(scheduled.decode.num_drafts + 1, tokens, sequence.max_len - len(sequence.tokens))
            outputs.append(SeqOutput(True, [7] * count, [7] * plan.depth))
        self.scheduler.complete(StepOutput(0, outputs))
        return self.scheduler.take_updates()


@dataclass
class Agent:
    dice: random.Random
    tokens: list
    turns: int = 0
    due: float = 0.0
    sent_at: float = 0.0
    known: int = 0
    waits: list = field(default_factory=list)


def run_agents(server, count=8, turns=5, start=40_000, tool_seconds=1.0, output=(700, 2100)):
    """Returns the share of earlier turns' tokens that was computed again, and the longest wait for a first token."""
    agents = [Agent(dice := random.Random(seed), dice.choices(range(30, 480), k=start)) for seed in range(count)]
    history = missed = 0
    while any(agent.turns < turns for agent in agents):
        for agent in agents:
            if agent.due <= server.now:
                agent.tokens = agent.tokens + agent.dice.choices(range(30, 480), k=2000)
                agent.due, agent.sent_at = float("inf"), server.now
                server.scheduler.add(Sequence(Request(agent.tokens, agent.dice.randrange(*output)), agent))
        for sequence, update in server.step(min(agent.due for agent in agents)):
            agent = sequence.reader
            if len(agent.waits) == agent.turns:
                agent.waits.append(server.now - agent.sent_at)
                history, missed = history + agent.known, missed + max(agent.known - update.cached_tokens, 0)
            if update.finish_reason:
                agent.tokens, agent.known, agent.turns = sequence.tokens, len(sequence.tokens) - 1, agent.turns + 1
                if agent.turns < turns:
                    agent.due = server.now + agent.dice.uniform(0, 2 * tool_seconds)
    return missed / max(history, 1), max(wait for agent in agents for wait in agent.waits)


def test_agents_that_fit_compute_nothing_twice():
    server = TimedServer()
    assert run_agents(server, count=4)[0] == 0 == server.scheduler.recomputed_tokens


@pytest.mark.parametrize("turns", [5, 10])
def test_agents_that_outgrow_the_pool_do_not_all_miss_in_turn_and_none_starves(turns):
    """Admitted strictly in order, they would miss on every turn, and one would wait for up to 310 s."""
    server = TimedServer()
    missed, longest_wait = run_agents(server, turns=turns)
    assert 0 < missed <= 0.3 and server.scheduler.recomputed_tokens > 40_000
    assert longest_wait < 400


def test_agents_whose_tools_take_a_quarter_of_a_minute_keep_their_histories_too():
    assert run_agents(TimedServer(), tool_seconds=15)[0] <= 0.3


def test_an_agent_whose_history_was_evicted_does_not_evict_the_next_agents_history():
    """These short turns outgrow the pool by a sixth. If each evicted agent came first, all would miss in turn."""
    server = TimedServer(pages=195_000 // PAGE_TOKENS, max_num_seqs=7, snapshots=13)
    assert run_agents(server, start=18_000, tool_seconds=0, output=(150, 151))[0] < 0.07


def test_with_a_host_cache_the_same_agents_hit_on_every_turn():
    """The pools are those of --host-cache-gb 16."""
    assert run_agents(TimedServer(host_pages=2900, host_snapshots=27))[0] == 0


def test_a_reservation_ends_when_its_agent_does_not_come_back():
    server = TimedServer(pages=1000)
    run_agents(server, count=1, turns=2)
    answered_at, other = server.now, Sequence(Request([31] * 50_000, 1))
    server.scheduler.add(other)
    while not server.history[-1][0].chunks:
        server.step(float("inf"))
    assert 5 < server.now - answered_at < 11


@pytest.mark.parametrize(("turns", "priority"), [(1, 0), (2, -1)], ids=["a single request", "an urgent request"])
def test_an_idle_card_does_not_wait_for_a_conversation_that_never_continued_or_matters_less(turns, priority):
    server = TimedServer(pages=1000)
    run_agents(server, count=1, turns=turns)
    answered_at = server.now
    server.scheduler.add(Sequence(Request([31] * 50_000, 1, priority=priority)))
    while not server.history[-1][0].chunks:
        server.step(float("inf"))
    assert server.now - answered_at < 2


@pytest.mark.parametrize(("largest", "used"), [(1024, 1024), (2048, 2048), (4096, 2048)])
def test_under_tensor_parallel_chunks_stay_large_and_streams_keep_a_quarter_of_the_time(largest, used):
    server = TimedServer(stride=1, overlaps=True, max_chunk_tokens=largest)
    for seed in range(3):
        server.scheduler.add(Sequence(Request([seed] * 10, 5000)))
    for _ in range(5):
        server.step(0)
    server.history.clear()
    server.scheduler.add(long := Sequence(Request([31] * 32_769, 1)))
    while not long.finished:
        server.step(0)
    assert {len(chunk.tokens) for plan, _ in server.history for chunk in plan.chunks} == {used}
    decoding = sum(seconds for plan, seconds in server.history if plan.decodes)
    assert 0.25 <= decoding / sum(seconds for _, seconds in server.history) < 0.3
