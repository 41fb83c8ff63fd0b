from hypothesis import given
from hypothesis import strategies as st

from tandem.contracts.step import Chunk
from tandem.worker.microbatch import max_microbatch_rows, split


def test_the_worked_example():
    found = split([Chunk(0, 0, [0] * 1000), Chunk(1, 7, [0] * 100)], overlap=True)
    assert found == [[(0, 0, 576)], [(0, 576, 424), (1, 7, 100)]]


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=5), st.booleans())
def test_microbatches_cover_the_rows_in_order_and_fit_the_links_buffers(lengths, overlap):
    chunks = [Chunk(slot, 5, [0] * length) for slot, length in enumerate(lengths)]
    found = split(chunks, overlap)
    rows = [(piece.slot, piece.start + row) for pieces in found for piece in pieces for row in range(piece.length)]
    assert rows == [(chunk.slot, 5 + row) for chunk in chunks for row in range(len(chunk.tokens))]
    assert all((piece.start - 5) % 64 == 0 for pieces in found for piece in pieces)
    largest = max(sum(piece.length for piece in pieces) for pieces in found)
    assert (len(found) <= 2 and largest <= max_microbatch_rows(sum(lengths))) if overlap else len(found) == 1
