from hypothesis import given
from hypothesis import strategies as st

from tandem.worker.step.microbatch import max_microbatch_rows, split
from tandem.worker.step.spans import pack


def test_the_worked_example():
    found = split(pack([(0, 0, 1000), (1, 7, 100)]))
    assert found == [pack([(0, 0, 576)]), pack([(0, 576, 424), (1, 7, 100)])]


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=5))
def test_microbatches_cover_the_rows_in_order_and_fit_the_links_buffers(lengths):
    found = split(pack((slot, 5, length) for slot, length in enumerate(lengths)))
    rows = [(span.slot, span.start + row) for spans in found for span in spans for row in range(span.length)]
    assert rows == [(slot, 5 + row) for slot, length in enumerate(lengths) for row in range(length)]
    assert all((span.start - 5) % 64 == 0 for spans in found for span in spans)
    largest = max(sum(span.length for span in spans) for spans in found)
    assert len(found) <= 2 and largest <= max_microbatch_rows(sum(lengths))
