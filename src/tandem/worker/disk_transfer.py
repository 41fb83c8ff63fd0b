"""Copies pages and snapshots between the card and their files, on threads and streams that no step waits for."""

import os
import queue
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from tandem.contracts.disk_cache import CHECKSUM_BYTES, HEADER, DiskJob, DiskResult, entry_file
from tandem.device.accelerator import Accelerator

_READERS = 8
"""A request waits for reads. Writes have one thread, so that they take little from the streams that run meanwhile."""
_BUFFER_BYTES = 8 << 20


class DiskTransfer:
    def __init__(
        self, pages: dict[str, Tensor], snapshots: dict[str, Tensor], rank: int, accelerator: Accelerator
    ) -> None:
        self._pages = [pool.view(torch.uint8).flatten(1) for pool in pages.values()]
        self._snapshots = [pool.view(torch.uint8).flatten(1) for pool in snapshots.values()]
        self._rank = rank
        self._accelerator = accelerator
        self._readers = ThreadPoolExecutor(_READERS, "disk")
        self._buffers: queue.SimpleQueue[Tensor] = queue.SimpleQueue()
        for _ in range(_READERS + 1):
            self._buffers.put(accelerator.pinned_empty((_BUFFER_BYTES,), torch.uint8))
        self._streams = {write: accelerator.module.Stream() for write in (False, True)}

    def begin(self, job: DiskJob) -> Callable[[], DiskResult]:
        """Call on the thread that queues steps, and the result on another."""
        wait = self._accelerator.record_event()
        entries = [(name, self._snapshots, index) for name, index in job.snapshots]
        entries += [(name, self._pages, index) for name, index in job.pages]

        def copy(entry: tuple[str, list[Tensor], int]) -> str | None:
            name, pools, index = entry
            buffer = self._buffers.get()
            try:
                with torch.inference_mode(), self._accelerator.module.stream(self._streams[job.write]):
                    batches = _batches([pool[index] for pool in pools], buffer)
                    (self._write if job.write else self._read)(job.folder, name, batches)
            except OSError as error:
                return error.strerror or str(error)
            finally:
                self._buffers.put(buffer)
            return None

        def run() -> DiskResult:
            wait()
            errors = map(copy, entries) if job.write else self._readers.map(copy, entries)
            return DiskResult(job.write, {one[0]: error for one, error in zip(entries, errors, strict=True) if error})

        return run

    def _write(self, folder: str, name: str, batches: Iterator[tuple[Tensor, list[Tensor]]]) -> None:
        checksum = _seed(entry_file(folder, name, self._rank))
        with open(entry_file(folder, name, self._rank, draft=True), "wb", opener=_private) as file:
            file.write(HEADER)
            for host, pieces in batches:
                self._copy(_cut_like(host, pieces), pieces)
                checksum = zlib.crc32(host.numpy().data, checksum)
                file.write(host.numpy().data)
            file.write(checksum.to_bytes(CHECKSUM_BYTES, "little"))

    def _read(self, folder: str, name: str, batches: Iterator[tuple[Tensor, list[Tensor]]]) -> None:
        """A bad file may leave anything in its page or snapshot, which is then never used."""
        path = entry_file(folder, name, self._rank)
        checksum = _seed(path)
        with path.open("rb") as file:
            if file.read(len(HEADER)) != HEADER:
                raise OSError("not in this version's format")
            for host, pieces in batches:
                if file.readinto(host.numpy().data) != len(host):
                    raise OSError("cut off")
                checksum = zlib.crc32(host.numpy().data, checksum)
                self._copy(pieces, _cut_like(host, pieces))
            if file.read(CHECKSUM_BYTES + 1) != checksum.to_bytes(CHECKSUM_BYTES, "little"):
                raise OSError("wrong checksum")

    def _copy(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source, non_blocking=True)
        self._accelerator.record_event()()


def _batches(tensors: list[Tensor], buffer: Tensor) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Runs of the tensors' bytes that fit the buffer, each with the part of it that they fill."""
    pieces: list[Tensor] = []
    size = 0
    for tensor in tensors:
        for piece in tensor.split(len(buffer)) if len(tensor) > len(buffer) else [tensor]:
            if size + len(piece) > len(buffer):
                yield buffer[:size], pieces
                pieces, size = [], 0
            pieces.append(piece)
            size += len(piece)
    if size:
        yield buffer[:size], pieces


def _cut_like(host: Tensor, pieces: list[Tensor]) -> list[Tensor]:
    return list(host.split([len(piece) for piece in pieces]))


def _seed(path: Path) -> int:
    return zlib.crc32(path.name.encode())


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
