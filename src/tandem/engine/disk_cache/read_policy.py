"""Decides whether reading a prefix from disk is faster than computing it again, from the measured speeds of both."""

from dataclasses import dataclass

from tandem.contracts.step import PAGE_TOKENS, Chunk
from tandem.scheduler.prefill import ATTENTION_PARITY

_MIN_TIMED_PAGES = 16
"""Shorter reads are not timed, because they measure latency rather than the disk's speed."""
_DECAY = 0.9


@dataclass
class _Speed:
    """A moving average of speed. Recent work counts more than old work, and large work more than small work."""

    amount: float = 0.0
    seconds: float = 0.0

    def observe(self, amount: float, seconds: float) -> None:
        self.amount = self.amount * _DECAY + amount
        self.seconds = self.seconds * _DECAY + seconds

    def seconds_for(self, amount: float) -> float:
        return amount * self.seconds / self.amount


class ReadPolicy:
    """The measured speeds of the disk and of prefill. They are kept when the workers restart."""

    def __init__(self) -> None:
        self._disk = _Speed()
        self._prefill = _Speed()

    def observe_read(self, pages: int, nbytes: int, seconds: float) -> None:
        if pages >= _MIN_TIMED_PAGES:
            self._disk.observe(nbytes, seconds)

    def observe_prefill(self, chunks: list[Chunk], seconds: float) -> None:
        work = sum(_prefill_work(chunk.start, chunk.start + len(chunk.tokens)) for chunk in chunks)
        if work >= PAGE_TOKENS:
            self._prefill.observe(work, seconds)

    def should_read(self, nbytes: int, start: int, end: int) -> bool:
        """Return whether to read `nbytes` from disk, rather than prefill the tokens from `start` to `end`.

        The answer is True until both speeds are known, because only a read can measure the disk.
        """
        if not self._disk.amount or not self._prefill.amount:
            return True
        if self._disk.seconds_for(nbytes) < self._prefill.seconds_for(_prefill_work(start, end)):
            return True
        # Each refusal raises the disk's estimated speed. A disk that was slow for a while is then measured again.
        self._disk.seconds *= _DECAY
        return False


def _prefill_work(start: int, end: int) -> float:
    """Return the cost of a prefill from `start` to `end`. The unit is the cost of one token that has no context."""
    mean_context = (start + end) / 2
    return (end - start) * (1 + mean_context / ATTENTION_PARITY)
