"""A card's streams on the CPU, with copies that happen as late as is legal.

A queued copy runs only when something waits for it. Code that lacks a wait therefore reads old bytes every time, where
a real card would show the fault only by chance.
"""

import contextlib
import time
from collections import deque
from functools import partial
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode

from tandem.device.accelerator import Accelerator


class Stream:
    """A queue of work that runs in order."""

    def __init__(self, card):
        self._card = card
        self._work = deque()
        self.queued = 0

    def enqueue(self, work):
        self._work.append(work)
        self.queued += 1
        if not self._card.late:
            self.run_until(self.queued)

    def run_until(self, count):
        while self.queued - len(self._work) < count:
            self._work.popleft()()

    def wait_stream(self, other):
        self.enqueue(partial(other.run_until, other.queued))


class Event:
    """A point in a stream's queue."""

    def __init__(self, card):
        self._card = card

    def record(self):
        self._reach = partial(self._card.stream.run_until, self._card.stream.queued)

    def wait(self):
        self._card.stream.enqueue(self._reach)

    def synchronize(self):
        if self._card.late:
            time.sleep(0.001)  # The other ranks run as far ahead as they may.
        self._reach()


class QueuedCopies(TorchFunctionMode):
    """Puts this thread's `copy_` and `to` on the card's current stream. Every such copy is taken to touch the card."""

    def __init__(self, card):
        super().__init__()
        self._card = card

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.copy_:
            target, source = args
        elif function is torch.Tensor.to:
            target, source = torch.zeros_like(args[0]), args[0]
        else:
            return function(*args, **kwargs or {})
        # NumPy does the copy, because this mode would catch a `copy_` again.
        arrays = [tensor.view(torch.uint8).numpy() for tensor in (target, source)]
        self._card.stream.enqueue(partial(arrays[0].__setitem__, ..., arrays[1]))
        return target


class SimulatedCard(Accelerator):
    """One rank's accelerator. Unless it is `late`, each copy happens at once, which is the other legal extreme."""

    def __init__(self, late):
        super().__init__("cpu")
        self.late = late
        self.stream = Stream(self)
        self.module = SimpleNamespace(
            Stream=partial(Stream, self),
            Event=partial(Event, self),
            stream=self._use,
            current_stream=lambda: self.stream,
        )

    def synchronize_stream(self):
        self.stream.run_until(self.stream.queued)

    @contextlib.contextmanager
    def _use(self, stream):
        previous, self.stream = self.stream, stream
        yield
        self.stream = previous
