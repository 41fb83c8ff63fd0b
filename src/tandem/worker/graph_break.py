"""Keeps a step's graph when one of its operations has to read spans on the host."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tandem.device.graphs import GraphCapturer
from tandem.kernels.metadata import SamplingRows, Spans

_ALIGNMENT = 256


class GraphBreak:
    """Runs an operation eagerly between two segments of a graph. The operation must not change its tensor arguments.

    Arguments and result pass through one buffer. Holding on to the tensors themselves would keep every layer's
    activations out of the graphs' pool permanently.
    """

    def __init__(self, capturer: GraphCapturer, op: Callable[..., Tensor]) -> None:
        self._capturer = capturer
        self._op = op
        self._buffer = torch.empty(0, dtype=torch.uint8)
        self._results: dict[tuple[torch.Size, ...], Tensor] = {}
        """By the arguments' shapes: the result's shape and type, as a meta tensor."""

    def __call__(self, *arguments: Any) -> Tensor:
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        shapes = tuple(tensor.shape for tensor in tensors)
        if not self._capturer.capturing:
            result = self._op(*arguments)
            if len(self._results) >= 256:  # prefills come in any length, and a capture follows its own eager run
                del self._results[next(iter(self._results))]
            self._results[shapes] = torch.empty_like(result, device="meta")
            return result
        out, *staged = self._views([self._results[shapes], *tensors], tensors[0].device)
        copies = (view.copy_(tensor) for view, tensor in zip(staged, tensors, strict=True))
        fixed, op = [next(copies) if isinstance(argument, Tensor) else argument for argument in arguments], self._op
        for argument in arguments:
            if isinstance(spans := argument.spans if isinstance(argument, SamplingRows) else argument, Spans):
                self._capturer.before_replay(spans.forget)
        self._capturer.graph_break(lambda: out.copy_(op(*fixed)))
        return out.clone()

    def _views(self, likes: list[Tensor], device: torch.device) -> list[Tensor]:
        sizes = [-(-like.nbytes // _ALIGNMENT) * _ALIGNMENT for like in likes]
        if len(self._buffer) < sum(sizes):
            self._buffer = torch.empty(1 << (sum(sizes) - 1).bit_length(), dtype=torch.uint8, device=device)
        pieces = self._buffer[: sum(sizes)].split(sizes)
        return [
            piece[: like.nbytes].view(like.dtype).view(like.shape) for piece, like in zip(pieces, likes, strict=True)
        ]
