"""Builds a prefill's spans on the host, and uploads them."""

from collections.abc import Iterable

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from tandem.contracts.step import Chunk
from tandem.device.accelerator import Accelerator
from tandem.kernels.metadata import Span, Spans


def pack(runs: Iterable[tuple[int, int, int]]) -> list[Span]:
    """Return spans whose rows follow one another, from the (slot, start, length) of each."""
    spans, offset = [], 0
    for slot, start, length in runs:
        spans.append(Span(slot, start, length, offset, num_known=length))
        offset += length
    return spans


def chunk_spans(chunks: list[Chunk]) -> list[Span]:
    return pack((chunk.slot, chunk.start, len(chunk.tokens)) for chunk in chunks)


def total_rows(spans: list[Span]) -> int:
    return sum(span.length for span in spans)


def positions_of(spans: list[Span], padded_rows: int) -> np.ndarray:
    """Return each row's position, followed by zeros up to `padded_rows`."""
    positions = np.concatenate([np.arange(span.start, span.start + span.length) for span in spans])
    return np.pad(positions, (0, max(padded_rows - len(positions), 0)))


def pad_rows(x: Tensor, padded_rows: int) -> Tensor:
    """Add rows of zeros to `x` [..., rows, columns], if it has fewer than `padded_rows`."""
    if x.shape[-2] >= padded_rows:
        return x
    return F.pad(x, (0, 0, 0, padded_rows - x.shape[-2]))


def upload_fields(spans: list[Span], accelerator: Accelerator) -> Tensor:
    """Return the spans as one tensor [slot | start | length | offset, spans]."""
    fields = [(span.slot, span.start, span.length, span.offset) for span in spans]
    if len(fields) % 2:  # An even count aligns each field to 16 bytes. Triton compiles again for other pointers.
        fields.append((0, 0, 0, 0))
    return accelerator.upload(list(zip(*fields, strict=True)))[:, : len(spans)]


def prefill_spans(fields: Tensor, max_query_len: int) -> Spans:
    """Return `Spans` that view the tensor from `upload_fields`."""
    slot, start, length, offset = fields
    return Spans.without_drafts(
        slot=slot, start=start, length=length, offset=offset, max_query_len=max_query_len, is_decode=False
    )


def upload_spans(spans: list[Span], accelerator: Accelerator) -> Spans:
    return prefill_spans(upload_fields(spans, accelerator), max(span.length for span in spans))
