"""The polling kernel in Triton's interpreter, which runs one rank at a time: the test plays the others."""

import pytest
import torch

pytest.importorskip("triton", reason="Triton is not installed")

from tandem.kernels.triton.all_gather import BLOCK, PROGRAMS, PollingBuffers, all_gather, buffer_words
from tandem.kernels.triton.tuning import Tuning

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")

RANKS, RANK, PART = 3, 1, BLOCK * (PROGRAMS + 2)
PEERS = [0, 2]


def buffers_at(count):
    words = torch.zeros(buffer_words(RANKS, PART), dtype=torch.int32)
    buffers = PollingBuffers.over(words, RANK, RANKS, torch.device("cpu"))
    buffers.state[0] = buffers.flags[:] = count
    return buffers


def peers_publish(buffers, parts, peers=PEERS):
    for block, first in enumerate(range(0, parts.shape[1], BLOCK)):
        count, piece = buffers.state[0, block % PROGRAMS] + 1, parts[peers, first : first + BLOCK]
        buffers.slots[count & 1, peers, first : first + piece.shape[1]] = piece
        buffers.flags[peers, block % PROGRAMS] = count


@pytest.mark.parametrize("count", [0, 2**31 - 3, -3], ids=["fresh", "sign", "wrap"])
def test_changing_sizes_arrive_whole(count):
    buffers = buffers_at(count)
    for words in (5, 3 * BLOCK + 1, BLOCK, PART - 3, 2 * BLOCK):
        parts = torch.randint(-(2**31), 2**31, (RANKS, words), dtype=torch.int32)
        peers_publish(buffers, parts)
        assert torch.equal(all_gather(Tuning(1), parts[RANK], buffers, max_polls=2), parts)
        assert torch.equal(buffers.flags[RANK], buffers.flags[0])
        assert torch.equal(buffers.slots[buffers.state[0, 0] & 1, RANK, : min(words, BLOCK)], parts[RANK, :BLOCK])
    assert not buffers.errors.any()


@pytest.mark.parametrize("count", [0, 2**31 - 1])
def test_one_late_peer_gives_nan_and_an_error_for_good_and_nothing_more_is_written(count):
    buffers, parts = buffers_at(count), torch.ones((RANKS, 20), dtype=torch.int32)
    peers_publish(buffers, parts, peers=[0])
    out = all_gather(Tuning(1), parts[RANK], buffers, max_polls=5)
    assert all(out.view(dtype).isnan().all() for dtype in (torch.float32, torch.float16, torch.bfloat16))
    assert buffers.errors.any(1).tolist() == [False, True, False]

    peers_publish(buffers, parts)
    slots, flags = buffers.slots.clone(), buffers.flags.clone()
    assert all_gather(Tuning(1), 2 * parts[RANK], buffers, max_polls=5).view(torch.float32).isnan().all()
    assert torch.equal(slots, buffers.slots) and torch.equal(flags, buffers.flags)
