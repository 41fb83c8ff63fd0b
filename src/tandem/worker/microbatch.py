"""Cuts a prefill into microbatches, so that one's exchange crosses the link while the other computes."""

from tandem.contracts.step import Chunk
from tandem.worker.pieces import Piece

MIN_ROWS = 512
"""With fewer, GEMMs are no longer bound by arithmetic, and reading the weights again would cost more than it hides."""
_MAX_COUNT = 2
"""Each repeats every launch, and with three the host is slower than an H200."""
_ALIGNMENT = 64
"""The chunked delta rule's block. Cuts on its multiples leave a prompt's arithmetic as it would be uncut."""


def max_microbatch_rows(max_chunk_tokens: int) -> int:
    return min(max_chunk_tokens, max(2 * MIN_ROWS, -(-max_chunk_tokens // _MAX_COUNT)) + _ALIGNMENT)


def split(chunks: list[Chunk], overlap: bool) -> list[list[Piece]]:
    """In the order of the batch's rows. Chunks of 1,000 and 100 tokens give [576] and [424, 100]."""
    rows = sum(len(chunk.tokens) for chunk in chunks)
    count = max(1, min(rows // MIN_ROWS, _MAX_COUNT)) if overlap else 1
    target, room = -(-rows // count), 0
    microbatches: list[list[Piece]] = []
    for chunk in chunks:
        done = 0
        while done < len(chunk.tokens):
            if room <= 0:
                microbatches.append([])
                room = target
            length = min(len(chunk.tokens) - done, -(-room // _ALIGNMENT) * _ALIGNMENT)
            microbatches[-1].append(Piece(chunk.slot, chunk.start + done, length))
            done, room = done + length, room - length
    return microbatches
