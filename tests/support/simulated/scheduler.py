"""The scheduler wired to a simulated rank, with plans kept in flight as the engine keeps them."""

import itertools
import random
from collections import deque
from concurrent.futures import Future

from tandem.contracts.request import Image, Request, Sampling
from tandem.scheduler.scheduler import Scheduler
from tandem.scheduler.sequence import Sequence
from tests.support.simulated.rank import STOP, VOCAB, SimulatedRank, answer, capacity


def text(length, seed=0):
    generator = random.Random(seed)
    return [generator.randrange(30, 480) for _ in range(length)]


def request(prompt, max_tokens=12, stops=False, seed=0, **fields):
    return Request(prompt, max_tokens, Sampling(seed=seed, logprobs=0, stop_token_ids=(STOP,) * stops), **fields)


def image(start, colour, rows=10, columns=10):
    return Image(start, rows, columns, bytes([colour]), bytes([colour]))


class EvenAfter:
    """A constraint that allows anything for `free` tokens, and then only even ones."""

    def __init__(self, free=0, dictates=False):
        self.free = free
        self.dictates = dictates
        self.last = None
        self.taken = 0

    def advance(self, tokens):
        assert all(token % 2 == 0 for token in tokens[self.free_tokens() :])
        self.taken += len(tokens)
        self.last = tokens[-1]

    def masks(self, drafts):
        masks = []
        for index, draft in enumerate([*drafts, 0]):
            masks.append(None if index < self.free_tokens() else b"\x55" * (VOCAB // 8))
            if masks[-1] and draft % 2:
                break
        return masks

    def forced_tokens(self):
        """With `dictates`, a few of the model's usual next tokens count as forced. The model may differ."""
        if not self.dictates or self.last is None or self.free_tokens():
            return []
        following = [token for token in [*range(self.last + 1, 23), *range(23)] if token % 2 == 0]
        return following[: self.taken % 7]

    def free_tokens(self):
        return max(self.free - self.taken, 0)


class EchoUntil:
    """An echo check for an answer whose first `same` tokens come back unchanged."""

    def __init__(self, same):
        self.left = same

    def still_matches(self, tokens):
        self.left -= len(tokens)
        return self.left >= 0


def produced(updates):
    return [(token, score.chosen) for one in updates for token, score in zip(one.tokens, one.logprobs, strict=True)]


def expected(asked):
    return answer(asked, EvenAfter(asked.constraint.free) if asked.constraint else None)


class Simulation:
    def __init__(self, stages=1, caching=True, **changes):
        self.capacity = capacity(**changes)
        self.rank = SimulatedRank(self.capacity, stages)
        self.scheduler = Scheduler(self.capacity, VOCAB, stages, caching, self._start_job)
        self.plans = []
        self.drafts_by_step = []
        self.in_flight = deque()
        self.jobs = deque()
        self.jobs_lag = False
        self._steps = itertools.count()

    def submit(self, asked):
        """The sequence's `reader` collects its updates."""
        sequence = Sequence(asked, [])
        self.scheduler.add(sequence)
        return sequence

    def ask(self, asked):
        sequence = self.submit(asked)
        self.finish(sequence)
        return sequence

    def plan(self):
        while plan := self.scheduler.next_plan(next(self._steps)):
            self.plans.append(plan)
            self.in_flight.append(plan)
        assert len(self.in_flight) <= self.rank.stages + 1

    def step(self):
        """Returns whether anything is under way."""
        self.plan()
        busy = bool(self.in_flight)
        if busy and not self.in_flight[0].masks_follow:
            self.scheduler.complete(self.rank.run(self.in_flight.popleft()))
        elif busy and (masks := self.scheduler.next_masks()):
            self.scheduler.complete(self.rank.run(self.in_flight.popleft(), masks))
        updates = self.scheduler.take_updates()
        self.drafts_by_step.append([count for _, update in updates for count in update.draft_counts])
        for sequence, update in updates:
            assert not any(earlier.finish_reason for earlier in sequence.reader[-1:])
            sequence.reader.append(update)
        return busy

    def finish_job(self):
        future, job = self.jobs.popleft()
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)

    def restart(self, crash_score=0):
        spoils, self.rank = self.rank.spoils, SimulatedRank(self.capacity, self.rank.stages)
        self.rank.spoils = spoils
        self.in_flight.clear()
        return self.scheduler.restart(crash_score)

    def reset_cache(self):
        self.scheduler.queue.reset_cache()

    def finish(self, *sequences):
        """Run until idle. Nothing may then be held, and `sequences` must have their right answers."""
        while self.step() or self.jobs:
            while self.jobs:
                self.finish_job()
        queue = self.scheduler.queue
        assert (queue.running, queue.waiting, queue.slots_used) == ([], [], 0)
        assert queue.cache.available == queue.cache.total
        for sequence in sequences:
            assert produced(sequence.reader) == expected(sequence.request)
            assert sequence.reader[-1].finish_reason in ("stop", "length")

    def _start_job(self, job):
        future = Future()
        self.jobs.append((future, job))
        if not self.jobs_lag:
            self.finish_job()
        return future
