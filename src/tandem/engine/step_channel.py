"""Sends plans to a worker group, and matches each output to the plan that it answers."""

import math
import time
from collections import deque
from collections.abc import Callable

from tandem.contracts.step import StepOutput, StepPlan
from tandem.engine.worker_group import WorkerGroup

OnOutput = Callable[[StepOutput, float], None]
"""Takes a step's output and the seconds that the step took."""


class StepChannel:
    """The steps in flight on one worker group. New workers get a new channel, whose steps count from 0.

    Ranks run plans strictly in order. So an output must answer the oldest plan, and only that plan's time is running.
    """

    def __init__(self, group: WorkerGroup, timeout: float) -> None:
        self.group = group
        self.next_step = 0
        """The number that the next plan must carry."""
        self._timeout = timeout
        self._in_flight: deque[OnOutput] = deque()
        self._oldest_began_at = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._in_flight)

    @property
    def deadline(self) -> float:
        """Return the time at which the oldest step in flight counts as hung."""
        return self._oldest_began_at + self._timeout if self._in_flight else math.inf

    def send(self, plan: StepPlan, on_output: OnOutput) -> None:
        if not self._in_flight:
            self._oldest_began_at = time.perf_counter()
        self._in_flight.append(on_output)
        self.next_step += 1
        self.group.send(plan)

    def expects(self, output: StepOutput) -> bool:
        """Return whether the output answers the oldest plan in flight."""
        return self.busy and output.step == self.next_step - len(self._in_flight)

    def receive(self, output: StepOutput) -> None:
        """Pass an expected output to the callback of its plan, and start the next step's clock."""
        on_output = self._in_flight.popleft()
        now = time.perf_counter()
        seconds = now - self._oldest_began_at
        self._oldest_began_at = now
        on_output(output, seconds)
