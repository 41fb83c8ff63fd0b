"""Chooses the sizes of decode step for which ranks keep buffers and graphs.

A step is padded to the smallest shape that holds its sequences and its total rows. More shapes would mean less
padding, but each costs time at start-up and memory in the driver (see `graph_segments.py`).
"""

from collections.abc import Iterable

from tandem.contracts.step import MAX_TAIL_TOKENS, USUAL_COPY_TOKENS, DecodeShape

_SEQUENCE_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128)
_MAX_DRAFTING_SEQUENCES = 64
"""A step of more sequences keeps the card busy without drafts, so it gets no rows for optional ones."""
_MAX_DRAFTER_ROWS = 128
"""The most rows in a shape that is made for the drafter's drafts. Further rows cost more than such drafts save."""
_FREE_ROWS = 16
"""Up to this many rows, a step takes about as long as a step of one row. That does not hold for a mixture of experts,
where each row reads experts of its own."""
_LONG_PROPOSAL_ROWS = (8, 16, 32, 48, 64, 128, 256)
"""The sizes of the shapes for long proposals and for prompts' tails."""
_TAILS_AT_ONCE = 4
_COARSE_SEQUENCES = (1, 4, 8, 16, 32)
"""The sequences of the coarse shapes, where the number of drafts is fixed."""
_COARSE_SIZES = ((1, 1), (4, 4), (8, 8), (8, 16), (16, 32), (32, 64))
"""The (sequences, rows) of the coarse shapes, where drafts are optional. Each serves two kinds of step with no padding
rows: (4, 4) runs four sequences without drafts, or one sequence with three. A padding sequence costs much less than a
padding row, because every row crosses the link."""
_COARSE_WIDEST_ROWS = 64


def decode_shapes(
    max_num_seqs: int, depths: tuple[int, ...], max_copy_tokens: int, has_experts: bool = False
) -> tuple[DecodeShape, ...]:
    """Return the shapes in the order that `Capacity.decode_shapes` needs.

    For 8 sequences, depths (0, 1, 3) and copied drafts, the (sequences, rows) are (1, 1), (2, 2), (4, 4) and
    (8, 8) without drafts; (1, 4), (2, 8), (4, 16), (8, 16) and (8, 32) for the drafter; and (8, 48) and (8, 64) for
    copies. Any shape with spare rows takes long proposals too: one sequence with 7 drafts runs in (2, 8).
    """
    steps = (*_SEQUENCE_BUCKETS, *range(_SEQUENCE_BUCKETS[-1] + 64, max_num_seqs, 64))
    buckets = [*(size for size in steps if size < max_num_seqs), max_num_seqs]
    drafting = [size for size in buckets if size <= _MAX_DRAFTING_SEQUENCES]
    longest = max(MAX_TAIL_TOKENS, max_copy_tokens + 1, depths[-1] + 1)

    sizes = {(sequences, sequences * (depths[0] + 1)) for sequences in buckets}
    sizes |= _drafter_sizes(drafting, depths, max_copy_tokens, free_rows=1 if has_experts else _FREE_ROWS)
    sizes |= _long_proposal_sizes(drafting, longest, max_copy_tokens)
    shapes = [
        DecodeShape(sequences, rows, max_query_len=1 if rows == sequences else min(longest, rows))
        for sequences, rows in sizes
    ]
    return _in_order(shapes)


def reduced_shapes(
    max_num_seqs: int, depths: tuple[int, ...], max_copy_tokens: int, most: int
) -> tuple[DecodeShape, ...]:
    """Return at most `most` shapes, but at least one, for a link on which each shape takes many graph segments.

    The widest shape comes first: it holds all sequences, with a long proposal among them. The coarse shapes follow, and
    then as many of `decode_shapes` as there is room for. For 64 sequences with optional drafts, seven shapes are
    (1, 1), (4, 4), (8, 8), (8, 16), (16, 32), (32, 64) and (64, 128).
    """
    full = decode_shapes(max_num_seqs, depths, max_copy_tokens)
    if len(full) <= most:
        return full
    longest = max(shape.max_query_len for shape in full)
    required_rows = max_num_seqs * (depths[0] + 1)
    widest_rows = max(required_rows + max_copy_tokens, longest, min(full[-1].rows, _COARSE_WIDEST_ROWS))
    if len(depths) > 1 or (max_copy_tokens and depths[0] == 0):
        widest_rows = max(widest_rows, 2 * max_num_seqs)
        coarse_sizes = list(_COARSE_SIZES)
    else:
        coarse_sizes = [(sequences, sequences * (depths[0] + 1)) for sequences in _COARSE_SEQUENCES]

    chosen = {(max_num_seqs, widest_rows): DecodeShape(max_num_seqs, widest_rows, longest)}
    candidates = [
        DecodeShape(min(sequences, max_num_seqs), rows, min(rows, depths[-1] + 1 if rows == sequences else longest))
        for sequences, rows in coarse_sizes
    ]
    candidates += sorted(full, key=lambda shape: (shape.sequences, shape.rows))
    for shape in candidates:
        if len(chosen) < most and shape.rows < widest_rows:
            chosen.setdefault((shape.sequences, shape.rows), shape)
    return _in_order(chosen.values())


def _in_order(shapes: Iterable[DecodeShape]) -> tuple[DecodeShape, ...]:
    return tuple(sorted(shapes, key=lambda shape: (shape.rows, shape.sequences)))


def _drafter_sizes(
    buckets: list[int], depths: tuple[int, ...], max_copy_tokens: int, free_rows: int
) -> set[tuple[int, int]]:
    """Return the (sequences, rows) in which every sequence verifies as many drafts as one of the optional depths."""
    optional_depths = set(depths[1:])
    if max_copy_tokens and depths[0] == 0:
        optional_depths.add(1)  # Two rows for each sequence also hold a few copies beside many plain decodes.
    sizes = set()
    for depth in optional_depths:
        for sequences in buckets:
            rows = sequences * (depth + 1)
            if rows <= _MAX_DRAFTER_ROWS and (rows >= free_rows or depth == depths[-1]):
                sizes.add((sequences, rows))
    return sizes


def _long_proposal_sizes(buckets: list[int], longest: int, max_copy_tokens: int) -> set[tuple[int, int]]:
    """Return (sequences, rows) with about four rows for each sequence, up to the rows that all could use at once.

    Few copies have grown at the same time. So the largest size holds a usual copy for each sequence, or one grown copy.
    """
    copying_rows = buckets[-1] + max(buckets[-1] * min(max_copy_tokens, USUAL_COPY_TOKENS), max_copy_tokens)
    useful_rows = max(longest, min(buckets[-1], _TAILS_AT_ONCE) * MAX_TAIL_TOKENS, copying_rows)
    sizes = set()
    for size in _LONG_PROPOSAL_ROWS:
        rows = min(size, useful_rows)
        sequences = next((bucket for bucket in buckets if 4 * bucket >= rows), buckets[-1])
        if sequences < rows:
            sizes.add((sequences, rows))
        if rows == useful_rows:
            break
    return sizes
