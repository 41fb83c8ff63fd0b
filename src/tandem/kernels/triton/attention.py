"""Paged attention. A tile's rows are tokens times grouped heads, so they all share each read of the cache.

Short spans split the keys over many programs. Keys go to splits by position alone, and a key that a row cannot see
changes nothing, so a row's result does not depend on the drafts after it or on the other sequences.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.kernels.metadata import AttentionHeads, PagedKV, Spans
from tandem.kernels.triton.common import Pointer, Value, begin, load_span, load_total, multiply, sigmoid
from tandem.kernels.triton.elementwise import split_stride
from tandem.kernels.triton.tuning import Tuning

_NOTHING_YET = tl.constexpr(-1e30)


@triton.jit
def _absorb(
    q: Value, peak: Value, weight: Value, total: Value, head_pages: Pointer, table_row: Pointer,
    first: Value, positions: Value, stop: Value, first_key: Value,
    SCALE: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, KEYS: tl.constexpr,
    EDGE: tl.constexpr,
) -> tuple:  # fmt: skip
    """One step of the online softmax, over keys [first, first + KEYS). Without EDGE every row sees all of them."""
    page = tl.load(table_row + first // PAGE).to(tl.int64)
    lanes = tl.arange(0, KEYS)
    places = head_pages + page * (2 * KV_HEADS * PAGE * DIM) + first % PAGE * DIM
    places += lanes[:, None] * DIM + tl.arange(0, DIM)[None, :]
    if EDGE:
        # Unwritten entries may hold NaN, which a zero weight would not cancel: they are never loaded.
        keys = first + lanes
        written = (keys >= first_key) & (keys < stop)
        k = tl.load(places, mask=written[:, None], other=0.0)
        v = tl.load(places + KV_HEADS * PAGE * DIM, mask=written[:, None], other=0.0)
    else:
        k = tl.load(places)
        v = tl.load(places + KV_HEADS * PAGE * DIM)
    scores = multiply(q, tl.trans(k.to(q.dtype)), tl.zeros((q.shape[0], KEYS), tl.float32)) * SCALE
    if EDGE:
        scores = tl.where(written[None, :] & (keys[None, :] <= positions[:, None]), scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    shares, shrink = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    total = multiply(shares.to(q.dtype), v.to(q.dtype), total * shrink[:, None])
    return new_peak, weight * shrink + tl.sum(shares, 1), total


@triton.jit
def _absorb_transposed(
    q_rows: Pointer, live: Value, peak: Value, weight: Value, total: Value, head_pages: Pointer, table_row: Pointer,
    first: Value, positions: Value, stop: Value, first_key: Value,
    SCALE: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, KEYS: tl.constexpr,
    PIECE: tl.constexpr,
) -> tuple:  # fmt: skip
    """`_absorb` with `total` as [dims, rows], and the queries read PIECE dims at a time.

    Intel's compiler deals only the rows of chained products to its warps, and a whole head does not fit in one
    warp's registers. This way round it deals keys and dims.
    """
    page = tl.load(table_row + first // PAGE).to(tl.int64)
    lanes = tl.arange(0, KEYS)[:, None]
    places = head_pages + page * (2 * KV_HEADS * PAGE * DIM) + first % PAGE * DIM + lanes * DIM
    written = (first + lanes >= first_key) & (first + lanes < stop)
    scores = tl.zeros((KEYS, total.shape[1]), tl.float32)
    for corner in range(0, DIM, PIECE):
        piece = corner + tl.arange(0, PIECE)[None, :]
        q = tl.load(q_rows[:, None] + piece, mask=live[:, None], other=0.0)
        scores = multiply(tl.load(places + piece, mask=written, other=0.0).to(q.dtype), tl.trans(q), scores)
    scores = tl.where(written & (first + lanes <= positions[None, :]), scores * SCALE, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 0))
    shares, shrink = tl.exp2(scores - new_peak[None, :]), tl.exp2(peak - new_peak)
    v = tl.load(places + KV_HEADS * PAGE * DIM + tl.arange(0, DIM)[None, :], mask=written, other=0.0)
    operand: tl.constexpr = q_rows.dtype.element_ty
    total = multiply(tl.trans(v.to(operand)), shares.to(operand), total * shrink[None, :])
    return new_peak, weight * shrink + tl.sum(shares, 0), total


@triton.jit(do_not_specialize=["table_width", "first_key", "row_tiles"])
def short_attention_kernel(
    queries: Pointer, pages: Pointer, table: Pointer, totals: Pointer, log_weights: Pointer,
    slots: Pointer, starts: Pointer, lengths: Pointer, offsets: Pointer,
    table_width: Value, first_key: Value, row_tiles: Value,
    SCALE: tl.constexpr, GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, PIECE: tl.constexpr, PARTS: tl.constexpr, RUN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    slot, start, length, offset = load_span(slots, starts, lengths, offsets, tl.program_id(2))
    begin(OVERLAP)
    kv_head, corner = tl.program_id(1) // row_tiles, tl.program_id(1) % row_tiles * ROWS
    stop = start + length
    if (corner >= length * GROUP) | (tl.program_id(0) * RUN >= stop):
        return
    lanes, dims = corner + tl.arange(0, ROWS), tl.arange(0, DIM)
    tokens = lanes // GROUP
    live = tokens < length
    rows = ((offset + tokens) * KV_HEADS + kv_head) * GROUP + lanes % GROUP
    q = tl.load(queries + rows[:, None] * DIM + dims[None, :], mask=live[:, None], other=0.0)
    for part in range(tl.program_id(0), tl.minimum(PARTS, tl.cdiv(stop, RUN)), tl.num_programs(0)):
        peak = tl.full((ROWS,), _NOTHING_YET, tl.float32)
        weight, total = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, DIM), tl.float32)
        if PIECE > 0:
            total = tl.trans(total)
        rest = tl.minimum(tl.maximum(stop % (PARTS * RUN) - part * RUN, 0), RUN)
        for dealt in range(0, stop // (PARTS * RUN) * RUN + rest, KEYS):
            first = (dealt // RUN * PARTS + part) * RUN + dealt % RUN
            head_pages, table_row = pages + kv_head * PAGE * DIM, table + slot * table_width
            if PIECE > 0:
                peak, weight, total = _absorb_transposed(
                    queries + rows * DIM, live, peak, weight, total, head_pages, table_row,
                    first, start + tokens, stop, first_key, SCALE, KV_HEADS, DIM, PAGE, KEYS, PIECE,
                )  # fmt: skip
            else:
                peak, weight, total = _absorb(
                    q, peak, weight, total, head_pages, table_row,
                    first, start + tokens, stop, first_key, SCALE, KV_HEADS, DIM, PAGE, KEYS, True,
                )  # fmt: skip
        if PIECE > 0:
            total = tl.trans(total)
        weight = tl.where(weight == 0, 1.0, weight)
        places = rows * PARTS + part
        tl.store(log_weights + places, peak + tl.log2(weight), mask=live)
        tl.store(totals + places[:, None] * DIM + dims[None, :], total * (1.0 / weight)[:, None], mask=live[:, None])


@triton.jit
def join_parts_kernel(
    totals: Pointer, log_weights: Pointer, qkv: Pointer, out: Pointer,
    slots: Pointer, starts: Pointer, lengths: Pointer, offsets: Pointer, split_stride: Value,
    HEADS: tl.constexpr, DIM: tl.constexpr, QKV: tl.constexpr, GATED: tl.constexpr, PARTS: tl.constexpr,
    RUN: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    _, start, length, offset = load_span(slots, starts, lengths, offsets, tl.program_id(2))
    begin(OVERLAP)
    token, head = tl.program_id(1), tl.program_id(0) // (DIM // BLOCK)
    if token >= length:
        return
    dims = tl.program_id(0) % (DIM // BLOCK) * BLOCK + tl.arange(0, BLOCK)
    row, parts = (offset + token) * HEADS + head, tl.arange(0, PARTS)
    seen = parts * RUN <= start + token
    logs = tl.load(log_weights + row * PARTS + parts, mask=seen, other=float("-inf"))
    values = tl.load(totals + (row * PARTS + parts)[:, None] * DIM + dims[None, :], mask=seen[:, None], other=0.0)
    shares = tl.exp2(logs - tl.max(logs))
    mixed = tl.sum(values * shares[:, None], 0) / tl.sum(shares)
    if GATED:
        gates = qkv + (offset + token) * QKV + (2 * head + 1) * DIM + dims
        mixed *= sigmoid(load_total(gates, dims < DIM, split_stride, SPLITS))
    tl.store(out + row * DIM + dims, mixed)


@triton.jit(do_not_specialize=["table_width"])
def long_attention_kernel(
    queries: Pointer, pages: Pointer, table: Pointer, qkv: Pointer, out: Pointer,
    slots: Pointer, starts: Pointer, lengths: Pointer, offsets: Pointer, split_stride: Value, table_width: Value,
    SCALE: tl.constexpr, GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    QKV: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, PIECE: tl.constexpr,
    SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    begin(OVERLAP)
    slot, start, length, offset = load_span(slots, starts, lengths, offsets, tl.program_id(1))
    kv_head = tl.program_id(0) % KV_HEADS
    corner = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS * ROWS  # the slowest tiles start first
    if corner >= length * GROUP:
        return
    lanes, dims = corner + tl.arange(0, ROWS), tl.arange(0, DIM)[None, :]
    tokens, heads = lanes // GROUP, kv_head * GROUP + lanes % GROUP
    live = (tokens < length)[:, None]
    places = ((offset + tokens) * KV_HEADS * GROUP + heads)[:, None] * DIM + dims
    q = tl.load(queries + places, mask=live, other=0.0)
    peak = tl.full((ROWS,), _NOTHING_YET, tl.float32)
    weight, total = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, DIM), tl.float32)
    head_pages, table_row = pages + kv_head * PAGE * DIM, table + slot * table_width
    edge = (start + corner // GROUP) // KEYS * KEYS
    stop = start + tl.minimum(length, tl.cdiv(corner + ROWS, GROUP))
    if PIECE > 0:
        q_rows, total = queries + ((offset + tokens) * KV_HEADS * GROUP + heads) * DIM, tl.trans(total)
        for first in range(0, stop, KEYS):
            peak, weight, total = _absorb_transposed(
                q_rows, tokens < length, peak, weight, total, head_pages, table_row, first, start + tokens, stop, 0,
                SCALE, KV_HEADS, DIM, PAGE, KEYS, PIECE,
            )  # fmt: skip
        total = tl.trans(total)
    else:
        for first in range(0, edge, KEYS):
            peak, weight, total = _absorb(
                q, peak, weight, total, head_pages, table_row, first, tokens, stop, 0,
                SCALE, KV_HEADS, DIM, PAGE, KEYS, False,
            )  # fmt: skip
        for first in range(edge, stop, KEYS):
            peak, weight, total = _absorb(
                q, peak, weight, total, head_pages, table_row, first, start + tokens, stop, 0,
                SCALE, KV_HEADS, DIM, PAGE, KEYS, True,
            )  # fmt: skip
    total *= (1.0 / weight)[:, None]
    if GATED:
        gates = qkv + ((offset + tokens) * QKV + (2 * heads + 1) * DIM)[:, None] + dims
        total *= sigmoid(load_total(gates, live, split_stride, SPLITS))
    tl.store(out + places, total, mask=live)


def short_attention(
    tuning: Tuning, queries: Tensor, qkv: Tensor, shape: AttentionHeads, cache: PagedKV, spans: Spans
) -> Tensor:
    _, _, kv_heads, page_tokens, dim = cache.pages.shape
    tile, parts, group = tuning.short_attention, tuning.attention_splits, shape.heads // kv_heads
    tile_rows = 16 if spans.width * group <= 16 and not tuning.attention_piece else tile.rows
    sequences, row_tiles = len(spans.slot), triton.cdiv(spans.width * group, tile_rows)
    totals = queries.new_empty((*queries.shape[:2], parts, dim), dtype=torch.float32)
    log_weights = queries.new_empty(totals.shape[:3], dtype=torch.float32)
    where = (spans.slot, spans.start, spans.length, spans.offset)
    # In a large batch one program takes several parts in turn, rather than launching thousands that find no keys.
    programs = min(parts, triton.cdiv(8 * tuning.processors, sequences * kv_heads * row_tiles))
    short_attention_kernel[(programs, kv_heads * row_tiles, sequences)](
        queries, cache.pages, cache.table, totals, log_weights, *where,
        cache.table.shape[1], cache.first_key, row_tiles,
        _scale(dim), group, kv_heads, dim, page_tokens, tile_rows, tile.columns, min(dim, tuning.attention_piece),
        parts, tuning.attention_run, **tuning.launch(tile.warps, tile.stages, matrix=True),
    )  # fmt: skip
    out, block = torch.empty_like(queries), min(dim, 64)
    join_parts_kernel[(shape.heads * dim // block, spans.width, sequences)](
        totals, log_weights, qkv, out, *where, split_stride(qkv),
        shape.heads, dim, qkv.shape[2], shape.gated, parts, tuning.attention_run, block, qkv.shape[0],
        **tuning.launch(4),
    )  # fmt: skip
    return out.flatten(1)


def long_attention(
    tuning: Tuning, queries: Tensor, qkv: Tensor, shape: AttentionHeads, cache: PagedKV, spans: Spans
) -> Tensor:
    _, _, kv_heads, page_tokens, dim = cache.pages.shape
    tile, group = tuning.long_attention, shape.heads // kv_heads
    out = torch.empty_like(queries)
    long_attention_kernel[(triton.cdiv(spans.width * group, tile.rows) * kv_heads, len(spans.slot))](
        queries, cache.pages, cache.table, qkv, out, spans.slot, spans.start, spans.length, spans.offset,
        split_stride(qkv), cache.table.shape[1],
        _scale(dim), group, kv_heads, dim, page_tokens, qkv.shape[2], shape.gated, tile.rows, tile.columns,
        min(dim, tuning.attention_piece), qkv.shape[0], **tuning.launch(tile.warps, tile.stages, matrix=True),
    )  # fmt: skip
    return out.flatten(1)


def _scale(dim: int) -> float:
    """The kernels work in powers of two."""
    return dim**-0.5 * math.log2(math.e)
