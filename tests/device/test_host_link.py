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

PART = 8192


def links(ranks, dma):
    memories = [mmap.mmap(-1, Mailbox.size(ranks, slots, PART)) for slots in (2, DMA_SLOTS)]
    for rank in range(ranks):
        staged, direct = (
            Mailbox(m, rank, ranks, n, PART, WaitPolicy(60)) for m, n in zip(memories, (2, DMA_SLOTS), strict=True)
        )
        cpu = Accelerator("cpu")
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


def test_graph_breaks_keep_no_exchanged_tensor_alive_and_share_one_buffer():
    link, breaks = next(links(2, dma=True)), []
    link._capturer.graph_break = breaks.append
    tensors = [torch.ones(4, 64) for _ in range(8)]
    references = [weakref.ref(one) for x in tensors for one in (x, link.all_reduce(x))]
    del tensors
    assert not any(reference() is not None for reference in references)
    assert (len(breaks), len(set(breaks))) == (8, 1)
