"""Runs forward passes, alone or interleaved.

A forward pass is a generator that stops at each all-reduce. The caller decides how the all-reduce is done. `run` waits
for each one. `interleave` computes another microbatch meanwhile, which hides the time of a slow link.
"""

from collections import deque
from collections.abc import Callable, Generator, Sequence

from torch import Tensor

from tandem.model.context import LayerContext

ForwardPass = Generator[Tensor, Tensor, Tensor]
"""A generator that yields each row-parallel GEMM's partials, receives their all-reduce, and returns the output."""


def run(context: LayerContext, forward: ForwardPass) -> Tensor:
    """Run one forward pass to its end, and return its result."""
    try:
        partials = next(forward)
        while True:
            partials = forward.send(context.all_reduce(partials))
    except StopIteration as end:
        return end.value


def interleave(context: LayerContext, microbatches: Sequence[ForwardPass]) -> list[Tensor]:
    """Run the microbatches in turn, one block at a time, and return their results in order.

    While one microbatch computes, the others' all-reduces are under way. The order never changes, so in every layer a
    microbatch sees the KV cache and the recurrent state that the earlier microbatches wrote.
    """
    results = []
    waiting: deque[tuple[ForwardPass, Callable[[], Tensor] | None]] = deque((one, None) for one in microbatches)
    while waiting:
        forward, wait_for_sum = waiting.popleft()
        try:
            partials = next(forward) if wait_for_sum is None else forward.send(wait_for_sum())
        except StopIteration as end:
            results.append(end.value)
        else:
            waiting.append((forward, context.start_all_reduce(partials)))
    return results
