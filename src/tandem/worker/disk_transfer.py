"""Copies pages and snapshots between the card and their files in the disk cache. A write may also take host memory.

The copies use their own threads and device streams, so no step waits for the disk. The bytes pass through a few pinned
buffers of fixed size. On Windows those threads only read, write and wait, and the main thread submits the copies.
"""

import os
import queue
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from tandem.contracts.disk_cache import CHECKSUM_BYTES, HEADER, DiskJob, DiskResult, entry_file
from tandem.device.accelerator import Accelerator
from tandem.worker.main_thread import Inbox

_READERS = 8
"""Reads use several threads, because a request waits for them. Writes use one, to slow running requests less."""
_BUFFER_BYTES = 8 << 20


class Pools(NamedTuple):
    """A rank's pools in one kind of memory. Each tensor's first index is the page or the snapshot."""

    pages: list[Tensor]
    snapshots: list[Tensor]


class DiskTransfer:
    """Runs one rank's part of each `DiskJob`."""

    def __init__(
        self, on_card: Pools, on_host: Pools, rank: int, accelerator: Accelerator, main_thread: Inbox | None = None
    ) -> None:
        """With `main_thread`, every copy is submitted to the card from that thread."""
        self._main_thread = main_thread
        self._pages, self._snapshots = map(_as_bytes, on_card)
        self._host_pages, self._host_snapshots = map(_as_bytes, on_host)
        self._rank = rank
        self._accelerator = accelerator
        self._readers = ThreadPoolExecutor(_READERS, "disk")
        self._buffers: queue.SimpleQueue[Tensor] = queue.SimpleQueue()
        for _ in range(_READERS + 1):
            self._buffers.put(accelerator.pinned_empty((_BUFFER_BYTES,), torch.uint8))
        self._streams = {write: accelerator.module.Stream() for write in (False, True)}

    def begin(self, job: DiskJob) -> Callable[[], DiskResult]:
        """Order a job after the steps queued so far, and return a function that runs the job.

        Call `begin` on the thread that queues steps. The returned function blocks, so call it on another thread.
        """
        wait_for_earlier_steps = self._accelerator.record_event()
        entries = [(name, self._snapshots, index) for name, index in job.snapshots]
        entries += [(name, self._pages, index) for name, index in job.pages]
        entries += [(name, self._host_snapshots, index) for name, index in job.host_snapshots]
        entries += [(name, self._host_pages, index) for name, index in job.host_pages]

        def copy(entry: tuple[str, list[Tensor], int]) -> str | None:
            """Read or write one entry. Returns the reason if that failed."""
            name, pools, index = entry
            buffer = self._buffers.get()
            try:
                with torch.inference_mode():
                    batches = _batches([pool[index] for pool in pools], buffer)
                    if job.write:
                        self._write(job.folder, name, batches)
                    else:
                        self._read(job.folder, name, batches)
            except OSError as error:
                return error.strerror or str(error)
            finally:
                self._buffers.put(buffer)
            return None

        def run() -> DiskResult:
            wait_for_earlier_steps()
            errors = map(copy, entries) if job.write else self._readers.map(copy, entries)
            failed = {name: error for (name, _, _), error in zip(entries, errors, strict=True) if error}
            return DiskResult(job.write, failed)

        return run

    def _write(self, folder: str, name: str, batches: Iterator[tuple[Tensor, list[Tensor]]]) -> None:
        checksum = _initial_checksum(entry_file(folder, name, self._rank))
        with open(entry_file(folder, name, self._rank, temporary=True), "wb", opener=_open_private) as file:
            file.write(HEADER)
            for host, slices in batches:
                self._copy(_split_like(host, slices), slices, write=True)
                checksum = zlib.crc32(host.numpy().data, checksum)
                file.write(host.numpy().data)
            file.write(checksum.to_bytes(CHECKSUM_BYTES, "little"))

    def _read(self, folder: str, name: str, batches: Iterator[tuple[Tensor, list[Tensor]]]) -> None:
        """Read an entry onto the card. Raises OSError if the file is missing or damaged.

        The page or snapshot may then hold anything. The front end frees it without using it.
        """
        path = entry_file(folder, name, self._rank)
        checksum = _initial_checksum(path)
        with path.open("rb") as file:
            if file.read(len(HEADER)) != HEADER:
                raise OSError("not in this version's format")
            for host, slices in batches:
                if file.readinto(host.numpy().data) != len(host):
                    raise OSError("cut off")
                checksum = zlib.crc32(host.numpy().data, checksum)
                self._copy(slices, _split_like(host, slices), write=False)
            if file.read(CHECKSUM_BYTES + 1) != checksum.to_bytes(CHECKSUM_BYTES, "little"):
                raise OSError("wrong checksum")

    def _copy(self, targets: list[Tensor], sources: list[Tensor], write: bool) -> None:
        def submit() -> Callable[[], None]:
            with self._accelerator.module.stream(self._streams[write]):
                # One call for all layers. A call for each would make the readers queue for the GIL far more often.
                torch._foreach_copy_(targets, sources, non_blocking=True)
                return self._accelerator.record_event()

        # A read is urgent, because a request waits for it.
        wait_for_copies = self._main_thread.call(submit, urgent=not write) if self._main_thread else submit()
        wait_for_copies()


def _as_bytes(pools: list[Tensor]) -> list[Tensor]:
    """View each pool as uint8 [entries, bytes]."""
    return [pool.view(torch.uint8).flatten(1) for pool in pools]


def _batches(tensors: list[Tensor], buffer: Tensor) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Group the tensors' bytes into batches that fit the buffer.

    Yields the part of the buffer that a batch fills, and the slices of the tensors that make up the batch.
    """
    slices: list[Tensor] = []
    size = 0
    for tensor in tensors:
        parts = tensor.split(len(buffer)) if len(tensor) > len(buffer) else [tensor]
        for part in parts:
            if size + len(part) > len(buffer):
                yield buffer[:size], slices
                slices, size = [], 0
            slices.append(part)
            size += len(part)
    if size:
        yield buffer[:size], slices


def _split_like(host: Tensor, slices: list[Tensor]) -> list[Tensor]:
    return list(host.split([len(part) for part in slices]))


def _initial_checksum(path: Path) -> int:
    """Return the checksum of the file's name. A file that was given another entry's name then fails its check."""
    return zlib.crc32(path.name.encode())


def _open_private(path: str, flags: int) -> int:
    """Open a file that only this user can read, because cached state reveals the prompts."""
    return os.open(path, flags, 0o600)
