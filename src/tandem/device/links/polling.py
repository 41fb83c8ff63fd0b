"""Exchanges tensors through shared host memory, with the card polling for the other ranks' parts.

The CPU takes no part in an exchange, so a whole decode step can be one graph.
"""

import mmap
from collections.abc import Callable

import torch
from torch import Tensor

from tandem.device.accelerator import Accelerator
from tandem.device.graphs import GraphCapturer
from tandem.device.links.link import Link
from tandem.host.mailbox import LinkError
from tandem.kernels.triton.all_gather import BLOCK, PollingBuffers, all_gather, buffer_words
from tandem.kernels.triton.tuning import Tuning

PART_BYTES = 4 << 20
"""The largest part that the kernel exchanges. The copy engines move larger parts faster than a kernel does."""
TIMEOUT_SECONDS = 1.0
"""How long a kernel polls. Windows resets a card after 2 s, and an endless wait has hung a B70 until a reboot."""
_CALIBRATION_POLLS = 256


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
        x = torch.zeros(16, dtype=torch.int32, device=accelerator.device)

        def poll_unanswered() -> None:
            unanswered.state.zero_()
            all_gather(tuning, x, unanswered, _CALIBRATION_POLLS)

        self.max_polls = int(_CALIBRATION_POLLS * TIMEOUT_SECONDS / accelerator.seconds(poll_unanswered, repeats=3))

    @staticmethod
    def size(ranks: int) -> int:
        """Return the bytes of shared memory that the link needs."""
        return 4 * sum(_sizes(ranks))

    def all_gather(self, x: Tensor) -> Tensor:
        if x.nbytes > PART_BYTES or x.nbytes % 4:
            return self._fallback.all_gather(x)
        # The kernel times out soon, so it must not start while another rank is still compiling or loading.
        self._capturer.before_replay(self._barrier)
        out = all_gather(self._tuning, x.view(-1).view(torch.int32), self.buffers, self.max_polls)
        return out.view(x.dtype).view(self._ranks, *x.shape)

    all_reduce = all_gather

    def check(self) -> None:
        if self._errors.any():
            raise LinkError(f"a card waited over {TIMEOUT_SECONDS:g} s for another on the shared-memory link")


def _sizes(ranks: int) -> list[int]:
    """Return sizes in 32-bit words: first of the common buffers, then of each rank's buffers for calibration."""
    return [buffer_words(ranks, PART_BYTES // 4), *[buffer_words(ranks, BLOCK)] * ranks]
