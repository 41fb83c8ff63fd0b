"""Running a forward pass, alone or interleaved with others so that their all-reduces hide behind its compute."""

from collections import deque
from collections.abc import Callable, Generator, Sequence

from torch import Tensor

from tandem.model.context import LayerContext

ForwardPass = Generator[Tensor, Tensor, Tensor]
"""Yields each row-parallel GEMM's partials, is sent their all-reduce, and returns its result."""


def run(context: LayerContext, forward: ForwardPass) -> Tensor:
    try:
        partials = next(forward)
        while True:
            partials = forward.send(context.all_reduce(partials))
    except StopIteration as end:
        return end.value


def interleave(context: LayerContext, microbatches: Sequence[ForwardPass]) -> list[Tensor]:
    """Each runs one block in turn. So in every layer a microbatch finds the state that the earlier ones left."""
    results = []
    waiting: deque[tuple[ForwardPass, Callable[[], Tensor] | None]] = deque((one, None) for one in microbatches)
    while waiting:
        forward, reduced = waiting.popleft()
        try:
            partials = forward.send(reduced()) if reduced else next(forward)
        except StopIteration as end:
            results.append(end.value)
        else:
            waiting.append((forward, context.start_all_reduce(partials)))
    return results
