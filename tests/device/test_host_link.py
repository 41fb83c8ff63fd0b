"""The host link's copies, overlap and graph breaks, with threads for ranks."""

import mmap
import random
import time
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tandem.device.accelerator import Accelerator
from tandem.device.graphs import GraphCapturer
from tandem.device.links.host import DMA_SLOTS, HostLink
from tandem.host.mailbox import Mailbox, WaitPolicy
from tests.support.simulated.streams import QueuedCopies, SimulatedCard

PART = 8192


def links(ranks, dma, accelerators=None):
    memories = [mmap.mmap(-1, Mailbox.size(ranks, slots, PART)) for slots in (2, DMA_SLOTS)]
    for rank in range(ranks):
        staged, direct = (
            Mailbox(m, rank, ranks, n, PART, WaitPolicy(60)) for m, n in zip(memories, (2, DMA_SLOTS), strict=True)
        )
        cpu = accelerators[rank] if accelerators else Accelerator("cpu")
        yield HostLink(cpu, GraphCapturer(cpu), staged, ranks, direct if dma else None)


@pytest.mark.parametrize("dma", [True, False])
@pytest.mark.parametrize(("ranks", "in_flight"), [(2, 4), (3, 2)])
def test_overlapped_and_plain_exchanges_mix_at_any_size(monkeypatch, dma, ranks, in_flight):
    monkeypatch.setattr("tandem.device.links.host._SLICE_BYTES", 3000)
    sizes = random.Random(0).choices([1, 64, PART // 2, PART, 150_000], k=60)
    values = [torch.randn(ranks, 1, size).bfloat16() for size in sizes]

    def run(link):
        chance, pending, found = random.Random(link._rank), deque(), []
        for turn, everyones in enumerate(values):
            time.sleep(0.003 * (chance.random() < 0.2))
            while len(pending) >= (in_flight if turn % 10 else 1):
                found.append(pending.popleft()())
            if turn % 10:
                pending.append(link.start_all_reduce(everyones[link._rank]))
            else:
                found.append(link.all_reduce(everyones[link._rank]))
        return found + [result() for result in pending]

    with ThreadPoolExecutor(ranks) as pool:
        for found in pool.map(run, links(ranks, dma)):
            assert all(torch.equal(got, right) for got, right in zip(found, values, strict=True))


@pytest.mark.parametrize("dma", [True, False])
@pytest.mark.parametrize("late", [(True, True), (False, True), (True, False, True)], ids=str)
def test_exchanges_are_right_however_late_the_cards_copy(monkeypatch, dma, late):
    monkeypatch.setattr("tandem.device.links.host._SLICE_BYTES", 3000)
    monkeypatch.setattr("tandem.device.links.host._ONE_COPY_BYTES", 1000)
    monkeypatch.setattr("tandem.device.links.host._DMA_BYTES", PART)
    dice = random.Random(0)
    # Each exchange has a size, and the most earlier exchanges whose results are not taken yet. -1 is a plain exchange.
    script = [(dice.choice([64, PART // 4, PART // 2]), most) for most in (-1, 0, 1, 3) for _ in range(10)]
    script += [(dice.choice([64, PART // 2, PART]), dice.choice([-1, 1, 1, 3])) for _ in range(30)]
    values = [torch.randn(len(late), 1, size).bfloat16() for size, _ in script]

    def run(link):
        pending, found = deque(), []

        def use(result):
            found.append(result.to("cpu"))  # Like a kernel that reads the result, this is queued on the card.

        with QueuedCopies(link._accelerator):
            for everyones, (_, most) in zip(values, script, strict=True):
                while len(pending) > max(most, 0):
                    use(pending.popleft()())
                x = everyones[link._rank].to("cpu")
                if most < 0:
                    use(link.all_reduce(x))
                else:
                    pending.append(link.start_all_reduce(x))
            for result in pending:
                use(result())
        link._accelerator.synchronize_stream()
        return found

    with ThreadPoolExecutor(len(late)) as pool:
        for found in pool.map(run, links(len(late), dma, [SimulatedCard(one) for one in late])):
            assert [turn for turn, right in enumerate(values) if not torch.equal(found[turn], right)] == []


def test_graph_breaks_keep_no_exchanged_tensor_alive_and_share_one_buffer():
    link, breaks = next(links(2, dma=True)), []
    link._capturer.graph_break = breaks.append
    tensors = [torch.ones(4, 64) for _ in range(8)]
    references = [weakref.ref(one) for x in tensors for one in (x, link.all_reduce(x))]
    del tensors
    assert not any(reference() is not None for reference in references)
    assert (len(breaks), len(set(breaks))) == (8, 1)
