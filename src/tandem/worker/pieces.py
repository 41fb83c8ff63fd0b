"""A prefill's rows, as the host knows them."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from tandem.device.accelerator import Accelerator
from tandem.kernels.metadata import Spans


class Piece(NamedTuple):
    """Consecutive tokens of one chunk."""

    slot: int
    start: int
    length: int


def positions_of(pieces: list[Piece], padded_rows: int) -> np.ndarray:
    positions = np.concatenate([np.arange(piece.start, piece.start + piece.length) for piece in pieces])
    return np.pad(positions, (0, max(padded_rows - len(positions), 0)))


def pad_rows(x: Tensor, padded_rows: int) -> Tensor:
    """[..., rows, columns] with rows of zeros after it, if it has fewer."""
    return F.pad(x, (0, 0, 0, padded_rows - x.shape[-2])) if x.shape[-2] < padded_rows else x


def upload_fields(pieces: list[Piece], accelerator: Accelerator) -> Tensor:
    """[slot | start | length | offset, pieces], for rows that follow one another."""
    slots, starts, lengths = map(list, zip(*pieces, strict=True))
    fields = [slots, starts, lengths, [0, *accumulate(lengths)][:-1]]
    # An even width keeps each field aligned; a kernel would compile again for one that is not.
    return accelerator.upload([field + [0] * (len(pieces) % 2) for field in fields])[:, : len(pieces)]


def prefill_spans(fields: Tensor, width: int) -> Spans:
    slot, start, length, offset = fields
    return Spans(slot, start, length, offset, length, width, is_decode=False)


def upload_spans(pieces: list[Piece], accelerator: Accelerator) -> Spans:
    return prefill_spans(upload_fields(pieces, accelerator), max(piece.length for piece in pieces))
