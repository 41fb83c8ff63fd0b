"""Exchanges tensors through shared host memory, with the card polling for the other ranks' parts.

The CPU takes no part in an exchange, so a whole decode step can be one graph.
"""

import math
import mmap
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tandem.device.accelerator import Accelerator
from tandem.device.graphs import GraphCapturer
from tandem.device.links.link import Link
from tandem.host.mailbox import LinkError
from tandem.kernels.triton.all_gather import BLOCK, PROGRAMS, WORD_COUNTS, PollingBuffers, all_gather, buffer_words
from tandem.kernels.triton.tuning import Tuning

PART_BYTES = 4 << 20
"""The largest part that the kernel exchanges. The copy engines move larger parts faster than a kernel does."""
TIMEOUT_SECONDS = 1.0
"""How long a kernel polls. Windows resets a card after 2 s, and an endless wait has hung a B70 until a reboot."""
_CALIBRATION_SECONDS = 1e-3
"""The least polling time from which the time of one poll is worked out."""
_MOST_POLLS = 1 << 16


class PollingTimeoutError(LinkError):
    """A card stopped polling before another rank had answered. The front end knows this error by its name."""


class PollingLink:
    """The link behind the `shm-polling` transport.

    `memory` must have `size(ranks)` bytes, and be registered with the card. `barrier` makes the ranks wait for each
    other on the host. `fallback` carries the tensors that the kernel cannot.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        capturer: GraphCapturer,
        tuning: Tuning,
        memory: mmap.mmap,
        rank: int,
        ranks: int,
        barrier: Callable[[], None],
        fallback: Link,
    ) -> None:
        self._capturer = capturer
        self._tuning = tuning
        self._barrier = barrier
        self._fallback = fallback
        self._ranks = ranks
        sizes = _sizes(ranks)
        shared, *private = torch.frombuffer(memory, dtype=torch.int32, count=sum(sizes)).split(sizes)
        self.buffers = PollingBuffers.over(shared, rank, ranks, accelerator.device)
        self._errors = self.buffers.errors.numpy()
        # The kernel counts polls, not seconds, and the time of a poll varies tenfold between systems. So time some
        # polls, on private buffers where no other rank answers.
        unanswered = PollingBuffers.over(private[rank], rank, ranks, accelerator.device)
        x = torch.zeros(PROGRAMS * BLOCK, dtype=torch.int32, device=accelerator.device)
        # Compiling can take longer than the timeout, so no exchange may be the first to launch a build of the kernel.
        for words in WORD_COUNTS:
            all_gather(tuning, x[:words], unanswered, max_polls=1)

        def time_polls(programs: int, polls: int) -> float:
            def poll_unanswered() -> None:
                unanswered.state.zero_()
                all_gather(tuning, x[: programs * BLOCK], unanswered, polls)

            return accelerator.seconds(poll_unanswered, repeats=3)

        self._poll_seconds = [seconds_per_poll(partial(time_polls, programs)) for programs in (1, PROGRAMS)]

    @staticmethod
    def size(ranks: int) -> int:
        """Return the bytes of shared memory that the link needs."""
        return 4 * sum(_sizes(ranks))

    def all_gather(self, x: Tensor) -> Tensor:
        if x.nbytes > PART_BYTES or x.nbytes % 4:
            return self._fallback.all_gather(x)
        # The kernel times out soon, so it must not start while another rank is still compiling or loading.
        self._capturer.before_replay(self._barrier)
        words = x.view(-1).view(torch.int32)
        out = all_gather(self._tuning, words, self.buffers, max_polls(len(words), *self._poll_seconds))
        return out.view(x.dtype).view(self._ranks, *x.shape)

    all_reduce = all_gather

    def check(self) -> None:
        if self._errors.any():
            raise PollingTimeoutError(f"a card waited over {TIMEOUT_SECONDS:g} s for another on the shared-memory link")


def seconds_per_poll(time_polls: Callable[[int], float]) -> float:
    """Return the time of one poll, given a function that times a launch of so many polls.

    The time of the launch itself is subtracted. Polls are added until they outweigh the launch, so that noise in the
    launch cannot decide the result.
    """
    launch, polls = time_polls(1), 16
    while (polling := time_polls(polls) - launch) < max(launch, _CALIBRATION_SECONDS) and polls < _MOST_POLLS:
        polls *= 4
    return max(polling, _CALIBRATION_SECONDS) / (polls - 1)


def max_polls(words: int, alone: float, all_together: float) -> int:
    """Return the polls that take `TIMEOUT_SECONDS` in an exchange of this size.

    A larger exchange has more programs, which share the bus. `alone` and `all_together` are the seconds of a poll with
    one program and with all `PROGRAMS`.
    """
    programs = min(PROGRAMS, math.ceil(words / BLOCK))
    seconds = alone + (all_together - alone) * (programs - 1) / (PROGRAMS - 1)
    return math.ceil(TIMEOUT_SECONDS / seconds)


def _sizes(ranks: int) -> list[int]:
    """Return sizes in 32-bit words: first of the common buffers, then of each rank's buffers for calibration."""
    return [buffer_words(ranks, PART_BYTES // 4), *[buffer_words(ranks, PROGRAMS * BLOCK)] * ranks]
