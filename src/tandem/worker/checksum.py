"""A checksum of a rank's weights. The canary's probes touch only some rows; this covers every byte, and its place."""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from tandem.device.accelerator import Accelerator
from tandem.model.weights import RankWeights


class WeightsChangedError(RuntimeError):
    pass


class WeightChecksum:
    def __init__(self, weights: RankWeights, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._tensors = list({id(tensor): tensor for tensor in tensors_in(weights)}.values())
        self.weight_bytes = sum(tensor.nbytes for tensor in self._tensors)
        odd = np.random.PCG64(0).random_raw(max(len(_fold(tensor)) for tensor in self._tensors)) | np.uint64(1)
        self._multipliers = torch.from_numpy(odd.view(np.int64)).to(accelerator.device)
        self._expected = self._checksums().cpu()
        files = {id(tensor): file for file, weight in weights.sources for tensor in tensors_in(weight)}
        self.digest = list(zip([files.get(id(t), "") for t in self._tensors], self._expected.tolist(), strict=True))
        """As `Ready.weights`."""

    def begin(self) -> Callable[[], None]:
        """Call the result once the device has caught up; it raises if a weight has changed."""
        found = self._accelerator.download(self._checksums())

        def check() -> None:
            if changed := int((found != self._expected).sum()):
                raise WeightsChangedError(f"{changed} weight tensor(s) changed in memory since they were loaded")

        return check

    def _checksums(self) -> Tensor:
        return torch.stack([(terms * self._multipliers[: len(terms)]).sum() for terms in map(_fold, self._tensors)])


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif dataclasses.is_dataclass(value):
        yield from tensors_in([getattr(value, field.name) for field in dataclasses.fields(value)])
    elif isinstance(value, dict | tuple | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(part)


def _fold(tensor: Tensor) -> Tensor:
    """Lays the 64-bit words out in a square, and gives the sums of its columns and rows, then the bytes left over.

    A word that moves leaves its row or its column. This takes two reads of the tensor and no copy of it.
    The result is int32: a change in the top bit of a 64-bit sum would survive any odd multiplier, and two would cancel.
    """
    raw = tensor.reshape(-1).view(torch.uint8)
    if raw.storage_offset() % 8:
        raw = raw.clone()
    columns = 1 << (len(raw) // 8).bit_length() // 2
    whole = len(raw) - len(raw) % (8 * columns)
    if not whole:
        return raw.int()
    square = raw[:whole].view(torch.int64).view(-1, columns)
    sums = torch.cat((square.sum(0), square.sum(1))).view(torch.int32)
    return sums if whole == len(raw) else torch.cat((sums, raw[whole:]))
