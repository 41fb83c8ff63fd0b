import pytest
import torch

from tandem.device.accelerator import Accelerator
from tandem.model.weights import RankWeights
from tandem.worker.checksum import WeightChecksum, WeightsChangedError


def swap(tensor, first, second):
    tensor[first], tensor[second] = tensor[second].clone(), tensor[first].clone()


def flip_signs(tensor, *places):
    for place in places:
        tensor[place] *= -1


# 512 x 512 values of 16 bits are 256 x 256 words, so two rows here are one row there.
CHANGES = {
    "neighbouring rows swapped": lambda t: swap(t, 0, 1),
    "rows swapped within their columns of words": lambda t: swap(t, 4, 260),
    "words swapped": lambda t: swap(t, (0, slice(0, 4)), (0, slice(4, 8))),
    "values swapped within a word": lambda t: swap(t, (9, 0), (9, 1)),
    "shifted by a word": lambda t: t.copy_(t.flatten().roll(4).view_as(t)),
    "one top bit": lambda t: flip_signs(t, (0, 3)),
    "two top bits": lambda t: flip_signs(t, (0, 3), (100, 7)),
    "a row zeroed": lambda t: t[-1].zero_(),
    "the last value": lambda t: flip_signs(t, (-1, -1)),
}


@pytest.mark.parametrize("shape", [(512, 512), (301, 131)])
@pytest.mark.parametrize("change", CHANGES)
def test_changed_and_moved_bytes_are_noticed_in_memory_and_between_starts(change, shape):
    torch.manual_seed(0)
    tensor, tiny = torch.randn(shape).bfloat16(), torch.ones(1)
    weights = RankWeights((), None, tiny, None, None, {"w": tensor}, sources=(("b.safetensors", tensor),))
    checksum = WeightChecksum(weights, Accelerator("cpu"))
    checksum.begin()()
    assert WeightChecksum(weights, Accelerator("cpu")).digest == checksum.digest

    CHANGES[change](tensor)
    with pytest.raises(WeightsChangedError, match=r"^1 weight tensor"):
        checksum.begin()()
    changed = set(WeightChecksum(weights, Accelerator("cpu")).digest) - set(checksum.digest)
    assert [file for file, _ in changed] == ["b.safetensors"]
