"""Captures graphs at start-up, and compares each with an eager run before it may serve.

Drivers have replayed graphs wrongly without any error. So decode steps, prefills and a snapshot's commit all go through
the one routine here.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from tandem.device.accelerator import Accelerator
from tandem.device.parallel import ParallelGroups
from tandem.kernels.selftest.compare import WrongResultError, describe, relative_error


@dataclass(frozen=True)
class GraphCase:
    """Some work that can run eagerly or as a graph, with made-up input to compare the two on."""

    name: str
    run: Callable[[], list[Tensor]]
    """Does the work on the same input each time, and returns its results. It uses the graph once there is one."""
    capture: Callable[[], None]
    """Captures the graph, and puts it in use."""
    discard: Callable[[], None]
    """Takes the graph out of use again, which frees it."""
    tolerance: float


def capture_and_compare(
    case: GraphCase, expected: list[Tensor], accelerator: Accelerator, groups: ParallelGroups
) -> str | None:
    """Capture a case's graph, and compare its results with the `expected` ones of an eager run.

    Returns the error of any rank of the stage, or None. After an error, the caller must take the graph out of use.
    All the stage's ranks call this together.
    """

    def compare() -> None:
        if relative_error(case.run(), expected) > case.tolerance:
            raise WrongResultError(f"the graph {case.name} differs from eager")

    for work in (case.capture, compare):
        error = None
        try:
            work()
        except Exception as raised:
            accelerator.synchronize()
            error = describe(raised)
        # The ranks agree after each part, since a replay would wait for a rank whose capture has failed.
        if groups.all_max([error is not None])[0]:
            return error or "they failed on another rank"
    return None
