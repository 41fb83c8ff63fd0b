"""Seeded random traffic over pools small enough that everything happens."""

import itertools
import random
from collections import Counter
from functools import partial

import pytest

from tandem.contracts.step import CopyKind
from tandem.engine.disk_cache import writer
from tandem.scheduler.cache.radix_tree import common_length
from tandem.scheduler.cache.snapshot_pool import Retention
from tests.support.simulated.disk import DiskSimulation
from tests.support.simulated.rank import IMAGE_TOKEN
from tests.support.simulated.scheduler import EchoUntil, EvenAfter, Simulation, expected, image, produced, request, text

LENGTH = 640


def random_request(dice, earlier):
    prompt, images = text(dice.choice([1, 2, 5, 63, 64, 65, 130, 300]), dice.randrange(3)), ()
    if earlier and dice.random() < 0.7:
        parent = dice.choice(earlier[-6:])
        images = parent.request.images
        floor = max([one.stop + 1 for one in images], default=1)
        keep = dice.choice([len(parent.tokens), parent.prompt_length, dice.randint(floor, parent.prompt_length)])
        prompt = parent.tokens[:keep] + text(dice.choice([0, 1, 7, 70]), dice.random())
        if len(prompt) > LENGTH - 10:
            prompt, images = prompt[:1], ()
        if images and dice.random() < 0.3:
            images = (image(images[0].start, dice.randrange(3)),)
        elif dice.random() < 0.2:  # The prompts differ early and agree later, as when they begin with the date.
            prompt[0] = dice.randrange(1, 4)
    elif dice.random() < 0.3:
        images = (image(len(prompt), dice.randrange(3)),)
        prompt = prompt + [IMAGE_TOKEN] * 100 + text(3)
    prompt = [1 if token == IMAGE_TOKEN and not images else token for token in prompt]
    boundaries = {dice.randint(1, len(prompt)), max(len(prompt) - dice.randrange(10), 1)}
    return request(
        prompt,
        min(dice.choice([1, 2, 9, 40, 200, LENGTH]), LENGTH - len(prompt)),
        stops=dice.random() < 0.7,
        seed=dice.randrange(3),
        images=images,
        boundaries=tuple(sorted(boundaries)) if dice.random() < 0.7 else (),
        cache_salt=dice.choice(["", "", "", "other"]),
        prompt_logprobs=0 if dice.random() < 0.1 else None,
        constraint=EvenAfter(dice.choice([0, 5, 30]), dictates=dice.random() < 0.7) if dice.random() < 0.25 else None,
        echo=EchoUntil(dice.choice([0, 50, LENGTH])) if dice.random() < 0.5 else None,
        priority=dice.choice([0, 0, 0, -1, 1]),
    )


def play(seed, folder=None):
    dice = random.Random(seed)
    needs_snapshots, host = dice.random() < 0.75, dice.choice([0, 0, 3, 30])
    simulation = (partial(DiskSimulation, folder, dice) if folder else Simulation)(
        stages=dice.choice([1, 1, 2, 3]),
        caching=dice.random() < 0.9 or bool(folder),
        max_model_len=LENGTH,
        max_num_seqs=dice.choice([1, 3, 6]),
        max_chunk_tokens=dice.choice([17, 64, 300]),
        pages=dice.choice([11, 14, 40]),
        snapshots=dice.choice([1, 3, 8]) * needs_snapshots,
        host_pages=host,
        host_snapshots=host // 3 * needs_snapshots,
        needs_snapshots=needs_snapshots,
        depths=dice.choice([(0,), (3,), (0, 1, 3, 5)]) if needs_snapshots else (0,),
        max_copy_tokens=dice.choice([0, 7, 15]),
    )
    simulation.jobs_lag = True
    if spoiling := dice.random() < 0.3:
        simulation.rank.spoils = lambda admission, position: dice.random() < 0.001
    sequences, resets = [], [0]
    while len(sequences) < 30:
        roll = dice.random()
        if roll < 0.06:
            for _ in range(dice.choice([1, 1, 3])):
                sequences.append(simulation.submit(random_request(dice, sequences)))
        elif roll < 0.08 and sequences:
            simulation.scheduler.end(dice.choice(sequences[-8:]), "abort")
        elif roll < 0.082:
            simulation.restart()
        elif roll < 0.083:
            simulation.reset_cache()
            resets.append(len(sequences))
        elif roll < 0.4 and simulation.jobs:
            simulation.finish_job()
        elif roll < 0.5:
            simulation.plan()
        else:
            simulation.step()
    simulation.finish()

    for first, end in itertools.pairwise([*resets, len(sequences)]):
        for sequence in sequences[first:end]:
            shared = [common_length(sequence.keys, other.keys) for other in sequences[first:] if other is not sequence]
            assert sequence.cached_tokens <= max(shared, default=0), "a hit outlasted a reset"
    for sequence in sequences:
        got, right, last = produced(sequence.reader), expected(sequence.request), sequence.reader[-1]
        assert got == (right if last.finish_reason in ("stop", "length") else right[: len(got)])
        assert last.finish_reason and (last.finish_reason != "error" or (spoiling and "non-finite" in last.error))
        if got and sequence.request.prompt_logprobs is not None:
            assert [score.chosen for score in sequence.reader[0].prompt_logprobs] == sequence.request.prompt[1:]
    return simulation, sequences


def assert_pools_are_whole(simulation):
    cache, capacity = simulation.scheduler.queue.cache, simulation.capacity
    pages = [cache.take() for _ in range(cache.total)]
    assert sorted(pages) == list(range(capacity.pages - 1))
    snapshots = [cache.snapshots.reserve(Retention.LATEST).index for _ in range(capacity.snapshots)]
    assert sorted(snapshots) == list(range(capacity.snapshots))
    assert len(cache._free_on_host) + len(cache._on_host) == capacity.host_pages
    assert len(cache.snapshots._free_on_host) + len(cache.snapshots.kept) == capacity.host_snapshots


@pytest.mark.parametrize("first_seed", [0, 30])
def test_random_traffic_gets_right_answers_and_leaks_nothing(first_seed):
    seen = Counter()
    for seed in range(first_seed, first_seed + 30):
        print("seed", seed)
        simulation, sequences = play(seed)
        seen.update(copy.kind for plan in simulation.plans for copy in plan.cache_copies)
        seen.update(sequence.reader[-1].finish_reason for sequence in sequences)
        seen["preemption"] += simulation.scheduler.queue.preemptions
        seen["copy"] += sum(decode.num_drafts > 5 for plan in simulation.plans for decode in plan.decodes)
        for counts in simulation.drafts_by_step:
            seen["three sources in a step"] += len({count.source for count in counts}) == 3
            seen["three lengths in a step"] += len({count.drafted for count in counts}) >= 3
        assert_pools_are_whole(simulation)
    events = [*CopyKind, "stop", "length", "abort", "error", "preemption", "copy"]
    assert all(seen[event] for event in [*events, "three sources in a step", "three lengths in a step"]), seen


def test_random_traffic_over_a_slow_disk_cache_gets_right_answers_and_leaks_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_WRITE_DELAY_SECONDS", 0)
    seen = Counter()
    for seed in range(100, 124):
        print("seed", seed)
        simulation, _ = play(seed, tmp_path / str(seed))
        assert_pools_are_whole(simulation)
        simulation.assert_index_matches_folder()
        seen += simulation.seen
    events = ["read", "write", "write from the host", "corrupted write", "new server", "restored tokens"]
    assert all(seen[event] for event in events), seen
