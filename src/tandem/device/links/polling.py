"""Exchanging through shared host memory, with the card doing the waiting, so that a whole step is one graph."""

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
"""Anything larger goes through the copy engines, which move it faster than a kernel does."""
TIMEOUT_SECONDS = 1.0
"""Windows resets a card whose kernel runs for 2 s, and an endless wait has wedged a B70 until a reboot."""
_CALIBRATION_POLLS = 256


class PollingLink:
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
        """`memory` has `size(ranks)` bytes, and is registered with the card. `barrier` meets the ranks on the host."""
        self._capturer = capturer
        self._tuning = tuning
        self._barrier = barrier
        self._fallback = fallback
        self._ranks = ranks
        sizes = _sizes(ranks)
        shared, *private = torch.frombuffer(memory, dtype=torch.int32, count=sum(sizes)).split(sizes)
        self.buffers = PollingBuffers.over(shared, rank, ranks, accelerator.device)
        self._errors = self.buffers.errors.numpy()
        # How long a look at host memory takes varies tenfold between systems. Time some, where no peer will answer.
        unanswered = PollingBuffers.over(private[rank], rank, ranks, accelerator.device)
        x = torch.zeros(16, dtype=torch.int32, device=accelerator.device)

        def poll_in_vain() -> None:
            unanswered.state.zero_()
            all_gather(tuning, x, unanswered, _CALIBRATION_POLLS)

        self.max_polls = int(_CALIBRATION_POLLS * TIMEOUT_SECONDS / accelerator.seconds(poll_in_vain, repeats=3))

    @staticmethod
    def size(ranks: int) -> int:
        return 4 * sum(_sizes(ranks))

    def all_gather(self, x: Tensor) -> Tensor:
        if x.nbytes > PART_BYTES or x.nbytes % 4:
            return self._fallback.all_gather(x)
        # The kernel's wait is short, so it must not begin while a peer is still compiling or loading.
        self._capturer.before_replay(self._barrier)
        out = all_gather(self._tuning, x.view(-1).view(torch.int32), self.buffers, self.max_polls)
        return out.view(x.dtype).view(self._ranks, *x.shape)

    all_reduce = all_gather

    def check(self) -> None:
        if self._errors.any():
            raise LinkError(f"a card waited over {TIMEOUT_SECONDS:g} s for another on the shared-memory link")


def _sizes(ranks: int) -> list[int]:
    """In words: the ranks' common buffers, then a small set for each rank's calibration."""
    return [buffer_words(ranks, PART_BYTES // 4), *[buffer_words(ranks, BLOCK)] * ranks]
