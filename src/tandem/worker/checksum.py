"""A checksum of a rank's weights. The canary's probes touch only some rows; this covers every byte."""

import dataclasses
from collections.abc import Callable, Iterator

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
        self._expected = self._checksums().cpu()

    def begin(self) -> Callable[[], None]:
        """Call the result once the device has caught up; it raises if a weight has changed."""
        found = self._accelerator.download(self._checksums())

        def check() -> None:
            if changed := int((found != self._expected).sum()):
                raise WeightsChangedError(f"{changed} weight tensor(s) changed in memory since they were loaded")

        return check

    def _checksums(self) -> Tensor:
        return torch.stack([_words(tensor).sum() for tensor in self._tensors])


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif dataclasses.is_dataclass(value):
        yield from tensors_in([getattr(value, field.name) for field in dataclasses.fields(value)])
    elif isinstance(value, dict | tuple | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(part)


def _words(tensor: Tensor) -> Tensor:
    raw = tensor.reshape(-1).view(torch.uint8)
    return raw.view(torch.int64) if raw.numel() % 8 == 0 and raw.storage_offset() % 8 == 0 else raw
