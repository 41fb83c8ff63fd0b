"""Measures in an isolated process how fast a card reads its memory, and how fast the host reaches that memory."""

import torch

from tandem.device.accelerator import Accelerator
from tandem.host.isolated import Report, job_main

_ROW = 8192
_PIECE_BYTES = 128 << 20


def read_bandwidth(accelerator: Accelerator) -> float:
    """Measure how many bytes the card reads in a second.

    The test is a GEMV, which reads memory as a decode step does.
    """
    dtype, size = (torch.float16, 8 * _PIECE_BYTES) if accelerator.is_card else (torch.float32, 2 * _PIECE_BYTES)
    # Random values, since a card may compress memory that holds a pattern.
    weights = torch.rand((size // dtype.itemsize // _ROW, _ROW), dtype=dtype, device=accelerator.device)
    vector = weights[:1] / _ROW

    def read() -> None:
        for _ in range(4):
            torch.nn.functional.linear(vector, weights)

    return 4 * size / accelerator.seconds(read)


def measure(kind: str, report: Report) -> None:
    """Reports GB/s."""
    accelerator = Accelerator(kind)
    figures = {"memory": read_bandwidth(accelerator)}
    if accelerator.is_card:
        piece = torch.randint(256, (_PIECE_BYTES,), dtype=torch.uint8, device=accelerator.device)
        host = accelerator.pinned_empty(piece.shape, piece.dtype)
        figures["to_host"] = _PIECE_BYTES / accelerator.seconds(lambda: host.copy_(piece, non_blocking=True))
        figures["from_host"] = _PIECE_BYTES / accelerator.seconds(lambda: piece.copy_(host, non_blocking=True))
    report({name: round(rate / 1e9, 1) for name, rate in figures.items()})


if __name__ == "__main__":
    job_main(measure)
