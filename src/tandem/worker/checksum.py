"""Detects weights that change in a card's memory while the server runs.

The canary's requests read only some rows of the weights. This checksum covers every byte, and also changes when bytes
swap positions.
"""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from tandem.device.accelerator import Accelerator
from tandem.model.weights import RankWeights


class WeightsChangedError(RuntimeError):
    """A weight in memory no longer has the checksum that it had when it was loaded."""

    pass


class WeightChecksum:
    """The checksums of a rank's weight tensors, taken at load time and compared on request."""

    def __init__(self, weights: RankWeights, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._tensors = list({id(tensor): tensor for tensor in tensors_in(weights)}.values())
        self.weight_bytes = sum(tensor.nbytes for tensor in self._tensors)
        odd = np.random.PCG64(0).random_raw(max(len(_fold(tensor)) for tensor in self._tensors)) | np.uint64(1)
        self._multipliers = torch.from_numpy(odd.view(np.int64)).to(accelerator.device)
        self._expected = self._checksums().cpu()
        files = {id(tensor): file for file, weight in weights.sources for tensor in tensors_in(weight)}
        self.digest = list(zip([files.get(id(t), "") for t in self._tensors], self._expected.tolist(), strict=True))
        """Each tensor's file and checksum, for `Ready.weights`."""

    def begin(self) -> Callable[[], None]:
        """Start computing the checksums on the device, without waiting.

        Returns a function that raises `WeightsChangedError` if a weight has changed. Call that function after the
        device has finished the step.
        """
        found = self._accelerator.download(self._checksums())

        def check() -> None:
            if changed := int((found != self._expected).sum()):
                raise WeightsChangedError(f"{changed} weight tensor(s) changed in memory since they were loaded")

        return check

    def _checksums(self) -> Tensor:
        """Return one int64 for each tensor: its folded sums, each times a fixed random odd number, added up."""
        return torch.stack([(terms * self._multipliers[: len(terms)]).sum() for terms in map(_fold, self._tensors)])


def tensors_in(value: object) -> Iterator[Tensor]:
    """Yield every tensor inside nested dataclasses, dicts, tuples and lists."""
    if isinstance(value, Tensor):
        yield value
    elif dataclasses.is_dataclass(value):
        yield from tensors_in([getattr(value, field.name) for field in dataclasses.fields(value)])
    elif isinstance(value, dict):
        yield from tensors_in(list(value.values()))
    elif isinstance(value, tuple | list):
        for part in value:
            yield from tensors_in(part)


def _fold(tensor: Tensor) -> Tensor:
    """Reduce a tensor's bytes to a short vector, with two reads and no copy of an aligned tensor.

    The 64-bit words are laid out in a square. The result holds the sums of the columns, the sums of the rows, and the
    bytes that are left over. A word that moves must change its row or its column, so some sum changes.

    The sums are returned as int32 halves. As int64, a flipped top bit would stay the top bit under any odd multiplier,
    so two such flips would cancel.
    """
    raw = tensor.reshape(-1).view(torch.uint8)
    if raw.storage_offset() % 8:
        raw = raw.clone()
    columns = 1 << ((len(raw) // 8).bit_length() // 2)  # A power of two near the square root of the word count.
    whole = len(raw) - len(raw) % (8 * columns)
    if not whole:
        return raw.int()
    square = raw[:whole].view(torch.int64).view(-1, columns)
    sums = torch.cat((square.sum(0), square.sum(1))).view(torch.int32)
    return sums if whole == len(raw) else torch.cat((sums, raw[whole:]))
