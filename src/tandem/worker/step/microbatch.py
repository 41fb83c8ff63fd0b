"""Cuts a prefill into microbatches, so that one microbatch computes while the other's exchange crosses the link."""

from tandem.contracts.step import GDN_BLOCK, OVERLAP_ROWS
from tandem.kernels.metadata import Span
from tandem.worker.step.spans import pack, total_rows

_COUNT = 2
"""Each microbatch repeats every launch. With three, the host is slower than an H200."""


def max_microbatch_rows(max_chunk_tokens: int) -> int:
    """Return the most rows that `split` gives one microbatch. The link's buffers are sized by this."""
    return min(max_chunk_tokens, max(OVERLAP_ROWS, -(-max_chunk_tokens // _COUNT)) + GDN_BLOCK)


def split(spans: list[Span]) -> list[list[Span]]:
    """Return the microbatches, in the order of the rows. A span is cut only on a multiple of GDN_BLOCK.

    Spans of 1,000 and 100 rows give microbatches of [576] and [424, 100].
    """
    rows = total_rows(spans)
    count = _COUNT if rows >= OVERLAP_ROWS else 1
    target, room = -(-rows // count), 0
    microbatches: list[list[tuple[int, int, int]]] = []
    for span in spans:
        done = 0
        while done < span.length:
            if room <= 0:
                microbatches.append([])
                room = target
            length = min(span.length - done, -(-room // GDN_BLOCK) * GDN_BLOCK)
            microbatches[-1].append((span.slot, span.start + done, length))
            done, room = done + length, room - length
    return [pack(runs) for runs in microbatches]
