"""Computes paged attention. A tile's rows are tokens times grouped heads, so they all share each read of the cache.

Decode splits the keys over many programs (flash-decoding). Keys go to splits by position alone, and a key that a row
cannot see changes nothing, so a row's result does not depend on the drafts after it or on the other sequences.
"""

import math
from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.kernels.metadata import AttentionHeads, PagedKV, Spans
from tandem.kernels.triton.common import (
    Pointer,
    Value,
    dot,
    load_span,
    load_split_sum,
    pdl_begin,
    sigmoid,
    split_stride,
)
from tandem.kernels.triton.tuning import Tuning

_INITIAL_MAX = tl.constexpr(-1e30)
_FEW_SPANS = 2
"""Up to this many spans, one tile holds the longest span, so that each span reads its keys once. With more, the tile
fits the usual span, and the rare long span takes several tiles."""
_PREFILL_SPLITS = 16
"""Fewer than a decode has, since every row keeps a float32 result for each."""


@triton.jit
def _sees(positions: Value, keys: Value, WINDOW: tl.constexpr) -> Value:
    if WINDOW > 0:
        return keys > positions - WINDOW
    else:
        return keys <= positions


@triton.jit
def _first_run(start: Value, WINDOW: tl.constexpr, RUN: tl.constexpr) -> Value:
    """Return the position from which a span's keys are dealt to the splits."""
    if WINDOW > 0:
        return tl.maximum(start - WINDOW + 1, 0) // RUN * RUN
    else:
        return 0


@triton.jit
def _load_tile(pointers: Pointer, written: Value, MASKED: tl.constexpr) -> Value:
    """Intel's compiler gives only unmasked tiles its 2D block loads."""
    if MASKED:
        return tl.load(pointers, mask=written, other=0.0)
    else:
        return tl.load(pointers)


@triton.jit
def _pairwise_sum(x: Value) -> Value:
    """Sum each row in a fixed order.

    `tl.sum` adds in an order that depends on the tile's layout, and so on its number of rows.
    """
    for _ in tl.static_range(8):  # enough for 256 columns; Intel's Triton allows no recursion
        if x.shape[1] > 1:
            x = tl.sum(x.reshape(x.shape[0], x.shape[1] // 2, 2), 2)
    return x.reshape(x.shape[0])


@triton.jit
def _attend_block(
    q: Value, m_i: Value, l_i: Value, acc: Value, kv_base: Pointer, table_row: Pointer,
    first: Value, positions: Value, stop: Value, first_key: Value,
    SCALE: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, KEYS: tl.constexpr,
    MASKED: tl.constexpr, WINDOW: tl.constexpr,
) -> tuple:  # fmt: skip
    """Do one step of the online softmax, over keys [first, first + KEYS).

    Unless MASKED, every row sees all of those keys.

    `l_i` is [rows], or [rows, KEYS] if the caller sums it at the end.
    """
    page = tl.load(table_row + first // PAGE).to(tl.int64)
    lanes = tl.arange(0, KEYS)
    ptrs = kv_base + page * (2 * KV_HEADS * PAGE * DIM) + first % PAGE * DIM
    ptrs += lanes[:, None] * DIM + tl.arange(0, DIM)[None, :]
    if MASKED:
        # Unwritten entries may hold NaN, which a zero weight would not cancel: they are never loaded.
        keys = first + lanes
        written = (keys >= first_key) & (keys < stop)
        k = tl.load(ptrs, mask=written[:, None], other=0.0)
        v = tl.load(ptrs + KV_HEADS * PAGE * DIM, mask=written[:, None], other=0.0)
    else:
        k = tl.load(ptrs)
        v = tl.load(ptrs + KV_HEADS * PAGE * DIM)
    scores = dot(q, tl.trans(k.to(q.dtype)), tl.zeros((q.shape[0], KEYS), tl.float32)) * SCALE
    if MASKED:
        scores = tl.where(written[None, :] & _sees(positions[:, None], keys[None, :], WINDOW), scores, float("-inf"))
    m_new = tl.maximum(m_i, tl.max(scores, 1))
    p, alpha = tl.exp2(scores - m_new[:, None]), tl.exp2(m_i - m_new)
    acc = dot(p.to(q.dtype), v.to(q.dtype), acc * alpha[:, None])
    return m_new, tl.fma(l_i, alpha[:, None], p) if len(l_i.shape) == 2 else l_i * alpha + tl.sum(p, 1), acc


@triton.jit
def _attend_block_transposed(
    q_rows: Pointer, m_i: Value, l_i: Value, acc: Value, kv_base: Pointer, table_row: Pointer,
    first: Value, positions: Value, stop: Value, first_key: Value,
    SCALE: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, KEYS: tl.constexpr,
    PIECE: tl.constexpr, MASKED: tl.constexpr, WINDOW: tl.constexpr,
) -> tuple:  # fmt: skip
    """Do the same as `_attend_block`, with `acc` as [dims, rows] and the queries read PIECE dims at a time.

    Intel's compiler deals only the rows of chained GEMMs to its warps, and a whole head does not fit in one
    warp's registers. This way round it deals keys and dims. Padding rows of `q_rows` point at a real row.
    """
    page = tl.load(table_row + first // PAGE).to(tl.int64)
    lanes = tl.arange(0, KEYS)[:, None]
    ptrs = kv_base + page * (2 * KV_HEADS * PAGE * DIM) + first % PAGE * DIM + lanes * DIM
    written = (first + lanes >= first_key) & (first + lanes < stop)
    scores = tl.zeros((KEYS, acc.shape[1]), tl.float32)
    for first_dim in range(0, DIM, PIECE):
        piece = first_dim + tl.arange(0, PIECE)[None, :]
        q = tl.load(q_rows[:, None] + piece)
        scores = dot(_load_tile(ptrs + piece, written, MASKED).to(q.dtype), tl.trans(q), scores)
    scores *= SCALE
    if MASKED:
        scores = tl.where(written & _sees(positions[None, :], first + lanes, WINDOW), scores, float("-inf"))
    m_new = tl.maximum(m_i, tl.max(scores, 0))
    p, alpha = tl.exp2(scores - m_new[None, :]), tl.exp2(m_i - m_new)
    v = _load_tile(ptrs + KV_HEADS * PAGE * DIM + tl.arange(0, DIM)[None, :], written, MASKED)
    operand: tl.constexpr = q_rows.dtype.element_ty
    acc = dot(tl.trans(v.to(operand)), p.to(operand), acc * alpha[None, :])
    return m_new, l_i * alpha + tl.sum(p, 0), acc


@triton.jit(do_not_specialize=["table_width", "first_key", "row_tiles"])
def decode_attention_kernel(
    queries: Pointer, pages: Pointer, page_table: Pointer, split_out: Pointer, split_lse: Pointer,
    slots: Pointer, starts: Pointer, lengths: Pointer, offsets: Pointer,
    table_width: Value, first_key: Value, row_tiles: Value,
    SCALE: tl.constexpr, GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, PIECE: tl.constexpr, KV_SPLITS: tl.constexpr, RUN: tl.constexpr,
    WINDOW: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    slot, start, length, offset = load_span(slots, starts, lengths, offsets, tl.program_id(2))
    pdl_begin(PDL)
    kv_head, first_row = tl.program_id(1) // row_tiles, tl.program_id(1) % row_tiles * ROWS
    stop, origin = start + length, _first_run(start, WINDOW, RUN)
    count = stop - origin
    if (first_row >= length * GROUP) | (tl.program_id(0) * RUN >= count):
        return
    if WINDOW > 0:
        first_key = tl.maximum(first_key, start - WINDOW + 1)
    lanes, dims = first_row + tl.arange(0, ROWS), tl.arange(0, DIM)
    tokens = lanes // GROUP
    live = tokens < length
    rows = ((offset + tokens) * KV_HEADS + kv_head) * GROUP + lanes % GROUP
    q = tl.load(queries + rows[:, None] * DIM + dims[None, :], mask=live[:, None], other=0.0)
    for split in range(tl.program_id(0), tl.minimum(KV_SPLITS, tl.cdiv(count, RUN)), tl.num_programs(0)):
        m_i = tl.full((ROWS,), _INITIAL_MAX, tl.float32)
        if PIECE > 0:
            l_i, acc = tl.zeros((ROWS,), tl.float32), tl.zeros((DIM, ROWS), tl.float32)
        else:
            l_i, acc = tl.zeros((ROWS, KEYS), tl.float32), tl.zeros((ROWS, DIM), tl.float32)
        rest = tl.minimum(tl.maximum(count % (KV_SPLITS * RUN) - split * RUN, 0), RUN)
        for dealt in range(0, count // (KV_SPLITS * RUN) * RUN + rest, KEYS):
            first = origin + (dealt // RUN * KV_SPLITS + split) * RUN + dealt % RUN
            kv_base, table_row = pages + kv_head * PAGE * DIM, page_table + slot * table_width
            if PIECE > 0:
                q_rows = queries + tl.where(live, rows, offset * KV_HEADS * GROUP) * DIM
                if (WINDOW == 0) & (first >= first_key) & (first + KEYS <= start):
                    m_i, l_i, acc = _attend_block_transposed(
                        q_rows, m_i, l_i, acc, kv_base, table_row, first, tokens, stop, first_key,
                        SCALE, KV_HEADS, DIM, PAGE, KEYS, PIECE, False, WINDOW,
                    )  # fmt: skip
                else:
                    m_i, l_i, acc = _attend_block_transposed(
                        q_rows, m_i, l_i, acc, kv_base, table_row, first, start + tokens, stop, first_key,
                        SCALE, KV_HEADS, DIM, PAGE, KEYS, PIECE, True, WINDOW,
                    )  # fmt: skip
            else:
                m_i, l_i, acc = _attend_block(
                    q, m_i, l_i, acc, kv_base, table_row,
                    first, start + tokens, stop, first_key, SCALE, KV_HEADS, DIM, PAGE, KEYS, True, WINDOW,
                )  # fmt: skip
        if PIECE > 0:
            acc = tl.trans(acc)
        else:
            l_i = _pairwise_sum(l_i)
        l_i = tl.where(l_i == 0, 1.0, l_i)
        ptrs = rows * KV_SPLITS + split
        tl.store(split_lse + ptrs, m_i + tl.log2(l_i), mask=live)
        tl.store(split_out + ptrs[:, None] * DIM + dims[None, :], acc * (1.0 / l_i)[:, None], mask=live[:, None])


@triton.jit
def merge_splits_kernel(
    split_out: Pointer, split_lse: Pointer, qkv: Pointer, out: Pointer,
    slots: Pointer, starts: Pointer, lengths: Pointer, offsets: Pointer, split_stride: Value,
    HEADS: tl.constexpr, DIM: tl.constexpr, QKV: tl.constexpr, GATED: tl.constexpr, KV_SPLITS: tl.constexpr,
    RUN: tl.constexpr, WINDOW: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    _, start, length, offset = load_span(slots, starts, lengths, offsets, tl.program_id(2))
    pdl_begin(PDL)
    token, head = tl.program_id(1), tl.program_id(0) // (DIM // BLOCK)
    if token >= length:
        return
    dims = tl.program_id(0) % (DIM // BLOCK) * BLOCK + tl.arange(0, BLOCK)
    row, splits = (offset + token) * HEADS + head, tl.arange(0, KV_SPLITS)
    seen = splits * RUN <= start + (length - 1 if WINDOW > 0 else token) - _first_run(start, WINDOW, RUN)
    logs = tl.load(split_lse + row * KV_SPLITS + splits, mask=seen, other=float("-inf"))
    values = tl.load(
        split_out + (row * KV_SPLITS + splits)[:, None] * DIM + dims[None, :], mask=seen[:, None], other=0.0
    )
    p = tl.exp2(logs - tl.max(logs))
    mixed = tl.sum(values * p[:, None], 0) / tl.sum(p)
    if GATED:
        gates = qkv + (offset + token) * QKV + (2 * head + 1) * DIM + dims
        mixed *= sigmoid(load_split_sum(gates, dims < DIM, split_stride, SPLITS))
    tl.store(out + row * DIM + dims, mixed)


@triton.jit(do_not_specialize=["table_width"])
def prefill_attention_kernel(
    queries: Pointer, pages: Pointer, page_table: Pointer, qkv: Pointer, out: Pointer,
    slots: Pointer, starts: Pointer, lengths: Pointer, offsets: Pointer, split_stride: Value, table_width: Value,
    SCALE: tl.constexpr, GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    QKV: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, PIECE: tl.constexpr,
    SPLITS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_begin(PDL)
    slot, start, length, offset = load_span(slots, starts, lengths, offsets, tl.program_id(1))
    kv_head = tl.program_id(0) % KV_HEADS
    first_row = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS * ROWS  # the slowest tiles start first
    if first_row >= length * GROUP:
        return
    lanes, dims = first_row + tl.arange(0, ROWS), tl.arange(0, DIM)[None, :]
    tokens, heads = lanes // GROUP, kv_head * GROUP + lanes % GROUP
    live = (tokens < length)[:, None]
    ptrs = ((offset + tokens) * KV_HEADS * GROUP + heads)[:, None] * DIM + dims
    q = tl.load(queries + ptrs, mask=live, other=0.0)
    m_i = tl.full((ROWS,), _INITIAL_MAX, tl.float32)
    l_i, acc = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, DIM), tl.float32)
    kv_base, table_row = pages + kv_head * PAGE * DIM, page_table + slot * table_width
    diagonal = (start + first_row // GROUP) // KEYS * KEYS
    stop = start + tl.minimum(length, tl.cdiv(first_row + ROWS, GROUP))
    if PIECE > 0:
        q_rows = queries + ((offset + tl.minimum(tokens, length - 1)) * KV_HEADS * GROUP + heads) * DIM
        acc = tl.trans(acc)
        for first in range(0, diagonal, KEYS):
            m_i, l_i, acc = _attend_block_transposed(
                q_rows, m_i, l_i, acc, kv_base, table_row, first, tokens, stop, 0,
                SCALE, KV_HEADS, DIM, PAGE, KEYS, PIECE, False, 0,
            )  # fmt: skip
        for first in range(diagonal, stop, KEYS):
            m_i, l_i, acc = _attend_block_transposed(
                q_rows, m_i, l_i, acc, kv_base, table_row, first, start + tokens, stop, 0,
                SCALE, KV_HEADS, DIM, PAGE, KEYS, PIECE, True, 0,
            )  # fmt: skip
        acc = tl.trans(acc)
    else:
        for first in range(0, diagonal, KEYS):
            m_i, l_i, acc = _attend_block(
                q, m_i, l_i, acc, kv_base, table_row, first, tokens, stop, 0,
                SCALE, KV_HEADS, DIM, PAGE, KEYS, False, 0,
            )  # fmt: skip
        for first in range(diagonal, stop, KEYS):
            m_i, l_i, acc = _attend_block(
                q, m_i, l_i, acc, kv_base, table_row, first, start + tokens, stop, 0,
                SCALE, KV_HEADS, DIM, PAGE, KEYS, True, 0,
            )  # fmt: skip
    acc *= (1.0 / l_i)[:, None]
    if GATED:
        gates = qkv + ((offset + tokens) * QKV + (2 * heads + 1) * DIM)[:, None] + dims
        acc *= sigmoid(load_split_sum(gates, live, split_stride, SPLITS))
    tl.store(out + ptrs, acc, mask=live)


def decode_attention(
    tuning: Tuning, queries: Tensor, qkv: Tensor, shape: AttentionHeads, cache: PagedKV, spans: Spans
) -> Tensor:
    _, _, kv_heads, page_tokens, dim = cache.pages.shape
    splits, group = tuning.attention_splits, shape.heads // kv_heads
    usual_len = spans.usual_query_len(len(queries))
    tile_len = spans.max_query_len if len(spans.slot) <= _FEW_SPANS else usual_len
    tile = next((one for one in tuning.decode_attention if one.rows >= tile_len * group), tuning.decode_attention[-1])
    sequences, row_tiles = len(spans.slot), triton.cdiv(spans.max_query_len * group, tile.rows)
    split_out = queries.new_empty((*queries.shape[:2], splits, dim), dtype=torch.float32)
    split_lse = queries.new_empty(split_out.shape[:3], dtype=torch.float32)
    where = (spans.slot, spans.start, spans.length, spans.offset)
    # In a large batch one program takes several parts in turn, rather than launching thousands that find no keys.
    usual_tiles = triton.cdiv(usual_len * group, tile.rows)
    programs = min(splits, triton.cdiv(8 * tuning.num_sms, sequences * kv_heads * usual_tiles))
    decode_attention_kernel[(programs, kv_heads * row_tiles, sequences)](
        queries, cache.pages, cache.page_table, split_out, split_lse, *where,
        cache.page_table.shape[1], cache.first_key, row_tiles,
        _scale(dim), group, kv_heads, dim, page_tokens, tile.rows, tile.columns, min(dim, tuning.attention_piece),
        splits, tuning.attention_run, cache.window, **tuning.launch(tile.warps, tile.stages, matrix=True),
    )  # fmt: skip
    out, block = torch.empty_like(queries), min(dim, tuning.attention_piece or dim)
    merge_splits_kernel[(shape.heads * dim // block, spans.max_query_len, sequences)](
        split_out, split_lse, qkv, out, *where, split_stride(qkv),
        shape.heads, dim, qkv.shape[2], shape.gated, splits, tuning.attention_run, cache.window, block, qkv.shape[0],
        **tuning.launch(4),
    )  # fmt: skip
    return out.flatten(1)


def split_prefill_attention(tuning: Tuning, *arguments: Any) -> Tensor:
    return decode_attention(replace(tuning, attention_splits=min(tuning.attention_splits, _PREFILL_SPLITS)), *arguments)


def prefill_attention(
    tuning: Tuning, queries: Tensor, qkv: Tensor, shape: AttentionHeads, cache: PagedKV, spans: Spans
) -> Tensor:
    _, _, kv_heads, page_tokens, dim = cache.pages.shape
    tile, group = tuning.prefill_attention, shape.heads // kv_heads
    out = torch.empty_like(queries)
    prefill_attention_kernel[(triton.cdiv(spans.max_query_len * group, tile.rows) * kv_heads, len(spans.slot))](
        queries, cache.pages, cache.page_table, qkv, out, spans.slot, spans.start, spans.length, spans.offset,
        split_stride(qkv), cache.page_table.shape[1],
        _scale(dim), group, kv_heads, dim, page_tokens, qkv.shape[2], shape.gated, tile.rows, tile.columns,
        min(dim, tuning.attention_piece), qkv.shape[0], **tuning.launch(tile.warps, tile.stages, matrix=True),
    )  # fmt: skip
    return out.flatten(1)


def _scale(dim: int) -> float:
    """Return the factor on the scores. The factor includes log2(e), since the kernels work in powers of two."""
    return dim**-0.5 * math.log2(math.e)
