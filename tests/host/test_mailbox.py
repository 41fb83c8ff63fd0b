"""The shared-memory protocol, with threads for ranks, and the mapping's life across processes."""

import json
import mmap
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tandem.host.mailbox import LinkError, Mailbox, Pipe, WaitPolicy
from tandem.host.rendezvous import FolderStore, Rendezvous
from tandem.host.shared_memory import SharedMemoryError, share, shared_memory_obstacle

pytestmark = pytest.mark.skipif(bool(shared_memory_obstacle()), reason=str(shared_memory_obstacle()))

PART, PATIENT, HASTY = 4096, WaitPolicy(60), WaitPolicy(0.05)


def mailboxes(ranks, policy=PATIENT, count=0):
    memory = mmap.mmap(-1, Mailbox.size(ranks, 2, PART))
    boxes = [Mailbox(memory, rank, ranks, 2, PART, policy) for rank in range(ranks)]
    for box in boxes:
        box.count = count
        box.counters.set(box.rank, count)
    return boxes


def message(turn, ranks):
    """From one byte to several slots' worth."""
    chance = np.random.default_rng(turn)
    return chance.integers(0, 256, (ranks, chance.choice([1, 7, 640, PART, PART + 1, 3 * PART + 5])), np.uint8)


def exchange(box, ranks, turns, delay=0.0):
    chance = random.Random(box.rank)
    for turn in turns:
        everyones = message(turn, ranks)
        parts = np.zeros_like(everyones)
        parts[box.rank] = everyones[box.rank]
        time.sleep(delay * (chance.random() < 0.1))
        box.all_gather(parts)
        assert np.array_equal(parts, everyones), turn


def side_by_side(work, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(work, items))


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("count", [0, 2**31 - 50, 2**32 - 50], ids=["fresh", "sign", "wrap"])
def test_changing_sizes_arrive_whole_past_slow_peers_and_a_counter_wrap(ranks, count):
    side_by_side(lambda box: exchange(box, ranks, range(150), delay=0.005), mailboxes(ranks, count=count))


@pytest.mark.parametrize("answered", [0, 3], ids=["dead from the start", "frozen"])
def test_a_silent_peer_is_a_timeout_and_never_an_old_slot(answered):
    mine, peer = mailboxes(2)
    side_by_side(lambda box: exchange(box, 2, range(answered)), [mine, peer])
    mine.counters._policy = HASTY
    parts = np.full((2, 8), 7, np.uint8)
    with pytest.raises(LinkError, match=r"did not answer .* within 0\.05 s"):
        mine.all_gather(parts)
    assert (parts == 7).all()


def test_ranks_that_exchange_different_sizes_both_fail():
    def attempt(box):
        with pytest.raises(LinkError, match="bytes where this one has"):
            box.all_gather(np.zeros((2, 10 + box.rank), np.uint8))

    side_by_side(attempt, mailboxes(2))


@pytest.mark.parametrize("count", [0, 2**32 - 5])
def test_a_pipe_keeps_order_and_makes_its_sender_wait_when_full(count):
    memory = mmap.mmap(-1, Pipe.SIZE)
    sender, receiver = Pipe(memory, PATIENT), Pipe(memory, PATIENT)
    sender.count = receiver.count = count
    sender.counters.set(0, count)
    sender.counters.set(1, count)
    sizes = (3, Pipe.SIZE + 9, Pipe.SLOT_BYTES, 1)
    messages = [np.random.default_rng(size).integers(0, 256, size, np.uint8) for size in sizes]
    with ThreadPoolExecutor(1) as pool:
        sent = pool.submit(lambda: [sender.send(one) for one in messages])
        time.sleep(0.1)
        assert not sent.done()
        for one in messages:
            receiver.receive(got := np.zeros_like(one))
            assert np.array_equal(got, one)
    receiver.counters._policy = HASTY
    with pytest.raises(LinkError):
        receiver.receive(np.zeros(1, np.uint8))


PEER = """
import sys, time, pathlib
from tandem.host.rendezvous import FolderStore, Rendezvous
from tandem.host.shared_memory import share
group = Rendezvous(FolderStore(pathlib.Path(sys.argv[1])), sys.argv[2], 0, 2)
memory = share(group, 100 << 20)
print(any(memory[:4]), flush=True)
memory[:4] = memory[-4:] = b"left"
group.all_gather(None)
time.sleep(600)
"""


def test_each_start_gets_fresh_memory_that_takes_nothing_of_dev_shm_and_goes_with_a_crash(tmp_path):
    """The size is more than Docker's /dev/shm holds."""
    folder = tmp_path / "José"
    folder.mkdir()
    for start in ("first", "after a crash"):
        with subprocess.Popen([sys.executable, "-c", PEER, folder, start], stdout=subprocess.PIPE, text=True) as peer:
            try:
                group = Rendezvous(FolderStore(folder), start, 1, 2)
                memory = share(group, 100 << 20)
                group.all_gather(None)
                assert (peer.stdout.readline().strip(), memory[:4], memory[-4:]) == ("False", b"left", b"left")
                if sys.platform == "linux":
                    path = json.loads(FolderStore(folder).get(f"{start} 1 0"))
                    assert (os.stat(path).st_mode & 0o777, os.stat(path).st_nlink) == (0o600, 0)
                    assert os.readlink(path).startswith("/memfd:")
            finally:
                peer.kill()


def test_memory_that_one_rank_cannot_map_is_refused_on_all(tmp_path, monkeypatch):
    def refuse(size):
        raise OSError("Cannot allocate memory")

    def attempt(rank):
        with pytest.raises(SharedMemoryError, match="Cannot allocate memory"):
            share(Rendezvous(FolderStore(tmp_path), "stage", rank, 2), 1)

    monkeypatch.setattr("tandem.host.shared_memory._create", refuse)
    side_by_side(attempt, [0, 1])
