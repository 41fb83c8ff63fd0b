"""Passes bytes between ranks through shared memory, with the CPU doing the waiting.

Each rank has a counter that only it writes. It raises the counter after writing its data, and x86 makes stores visible
in that order. Counters are 32 bits wide and wrap.
"""

import mmap
import os
import time
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

LINE_BYTES = 128
"""Each counter has a line to itself: processors fetch two 64-byte lines at a time."""
_MASK, _HALF = 2**32 - 1, 2**31
_yield = getattr(os, "sched_yield", lambda: time.sleep(0))


class LinkError(RuntimeError):
    """An exchange between ranks has failed or timed out."""


@dataclass(frozen=True)
class WaitPolicy:
    """How a rank waits for its peer: how long it spins before it polls, and when it gives up."""

    timeout: float
    spin_seconds: float = 0.002
    """After this long a wait sleeps between looks, for a twentieth of the time that it has taken."""


class Counters:
    """Counters in shared memory, by which ranks tell each other how far they are."""

    def __init__(self, memory: mmap.mmap, count: int, policy: WaitPolicy) -> None:
        self._words = memoryview(memory)[: count * LINE_BYTES].cast("I")[:: LINE_BYTES // 4]
        self._policy = policy

    def set(self, index: int, value: int) -> None:
        self._words[index] = value & _MASK

    def wait(self, index: int, value: int) -> None:
        """Until the counter has reached `value`. After a wrap, 1 is two past 2^32 - 1."""
        words, policy, began = self._words, self._policy, time.perf_counter()
        while (words[index] - value) & _MASK >= _HALF:
            waited = time.perf_counter() - began
            if waited < policy.spin_seconds:
                _yield()  # also lets go of the interpreter lock
            elif waited < policy.timeout:
                time.sleep(min(waited / 20, 0.001))
            else:
                raise LinkError(f"another rank did not answer on the shared-memory link within {policy.timeout:g} s")


class Mailbox:
    """A ring of slots, each with a part for every rank. Exchange n uses slot n % slots.

    Two slots are enough when a rank reads exchange n before it publishes n + 1: nobody gets to write n + 2 until all
    have published n + 1.
    """

    def __init__(
        self, memory: mmap.mmap, rank: int, ranks: int, slots: int, part_bytes: int, policy: WaitPolicy
    ) -> None:
        self.rank, self.part_bytes = rank, part_bytes
        self._peers = [peer for peer in range(ranks) if peer != rank]
        self.counters = Counters(memory, ranks, policy)
        # [slots, ranks]: how many bytes each part holds, so that ranks which have parted ways are noticed.
        self._sizes = np.frombuffer(memory, np.int64, slots * ranks, ranks * LINE_BYTES).reshape(slots, ranks)
        data = np.frombuffer(memory, np.uint8, slots * ranks * part_bytes, _header_bytes(ranks, slots))
        self.parts: Bytes = data.reshape(slots, ranks, part_bytes)
        self.count = 0

    @staticmethod
    def size(ranks: int, slots: int, part_bytes: int) -> int:
        return _header_bytes(ranks, slots) + slots * ranks * part_bytes

    def publish_and_wait(self, nbytes: int) -> None:
        """Announce that this rank has written its part of the next slot, and wait until all ranks have."""
        self.count += 1
        sizes = self._sizes[self.count % len(self._sizes)]
        sizes[self.rank] = nbytes
        self.counters.set(self.rank, self.count)
        for peer in self._peers:
            self.counters.wait(peer, self.count)
            if sizes[peer] != nbytes:
                raise LinkError(f"rank {peer} exchanged {sizes[peer]} bytes where this one has {nbytes}")

    def barrier(self) -> None:
        self.publish_and_wait(0)

    def all_gather(self, parts: Bytes) -> None:
        """Fill in the other ranks' rows of `parts` [ranks, bytes], and send this rank's row.

        The rows may have any size.
        """
        for start in range(0, parts.shape[1], self.part_bytes):
            piece = parts[:, start : start + self.part_bytes]
            slot = self.parts[(self.count + 1) % len(self.parts), :, : piece.shape[1]]
            slot[self.rank] = piece[self.rank]
            self.publish_and_wait(piece.shape[1])
            for peer in self._peers:
                piece[peer] = slot[peer]


class Pipe:
    """From one rank to another. The sender runs ahead by as much as the ring holds."""

    SLOTS, SLOT_BYTES = 8, 2 << 20
    SIZE = 2 * LINE_BYTES + SLOTS * SLOT_BYTES
    _SENT, _RECEIVED = 0, 1

    def __init__(self, memory: mmap.mmap, policy: WaitPolicy) -> None:
        self.counters = Counters(memory, 2, policy)
        self._ring = np.frombuffer(memory, np.uint8, self.SLOTS * self.SLOT_BYTES, 2 * LINE_BYTES).reshape(
            self.SLOTS, -1
        )
        self.count = 0

    def send(self, data: Bytes) -> None:
        for start in range(0, len(data), self.SLOT_BYTES):
            piece = data[start : start + self.SLOT_BYTES]
            self.count += 1
            self.counters.wait(self._RECEIVED, self.count - self.SLOTS)
            self._ring[self.count % self.SLOTS, : len(piece)] = piece
            self.counters.set(self._SENT, self.count)

    def receive(self, out: Bytes) -> None:
        for start in range(0, len(out), self.SLOT_BYTES):
            piece = out[start : start + self.SLOT_BYTES]
            self.count += 1
            self.counters.wait(self._SENT, self.count)
            piece[:] = self._ring[self.count % self.SLOTS, : len(piece)]
            self.counters.set(self._RECEIVED, self.count)


def _header_bytes(ranks: int, slots: int) -> int:
    return -(-(ranks * LINE_BYTES + 8 * slots * ranks) // mmap.PAGESIZE) * mmap.PAGESIZE
