"""Applies the query and key norms and the rotation, and writes the cache, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.kernels.matrix import FP8_MAX
from tandem.kernels.metadata import AttentionHeads, PagedKV, Spans
from tandem.kernels.triton.common import Pointer, Value, load_span, load_split_sum, pdl_begin, split_stride
from tandem.kernels.triton.tuning import Tuning


@triton.jit(do_not_specialize=["table_width"])
def rope_and_cache_kernel(
    qkv: Pointer, cos_sin: Pointer, q_norm: Pointer, k_norm: Pointer, queries: Pointer, pages: Pointer,
    page_table: Pointer, slots: Pointer, starts: Pointer, lengths: Pointer, offsets: Pointer,
    split_stride: Value, table_width: Value, eps: Value,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr, PAGE: tl.constexpr,
    PER_QUERY: tl.constexpr, NORMED: tl.constexpr, LARGEST: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    slot, start, length, offset = load_span(slots, starts, lengths, offsets, tl.program_id(2))
    pdl_begin(PDL)
    if tl.program_id(0) * BLOCK >= length:
        return
    head = tl.program_id(1)  # queries, then keys, then values
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    live, rows, dims = tokens < length, offset + tokens, tl.arange(0, DIM)[None, :]
    column = tl.where(head < HEADS, head * PER_QUERY, head + HEADS * (PER_QUERY - 1))
    source = qkv + (rows * (HEADS * PER_QUERY + 2 * KV_HEADS) + column) * DIM
    x = load_split_sum(source + dims, live, split_stride, SPLITS)
    if head < HEADS + KV_HEADS:
        rotates = live & (dims < 2 * PAIRS)
        partner_dims = (dims + PAIRS) % (2 * PAIRS)
        partner = load_split_sum(source + partner_dims, rotates, split_stride, SPLITS)
        angle = cos_sin + (rows * PAIRS + dims % PAIRS) * 2
        cos, sin = tl.load(angle, mask=rotates, other=1.0), tl.load(angle + 1, mask=rotates, other=0.0)
        if NORMED:
            norm = q_norm if head < HEADS else k_norm
            inverse = tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None]
            x *= inverse * tl.load(norm + dims)
            partner *= inverse * tl.load(norm + partner_dims)
        x = x * cos + tl.where(dims < PAIRS, -partner, partner) * sin
    if head < HEADS:
        tl.store(queries + (rows * HEADS + head) * DIM + dims, x, mask=live)
    else:
        positions = start + tokens
        page = tl.load(page_table + slot * table_width + positions // PAGE, mask=live, other=0).to(tl.int64)
        if LARGEST > 0:
            x = tl.where(x > LARGEST, LARGEST, tl.where(x < -LARGEST, -LARGEST, x))
        tl.store(pages + ((page * 2 * KV_HEADS + head - HEADS) * PAGE + positions % PAGE) * DIM + dims, x, mask=live)


def rope_and_cache(
    tuning: Tuning,
    qkv: Tensor,
    cos_sin: Tensor,
    shape: AttentionHeads,
    cache: PagedKV,
    spans: Spans,
    dtype: torch.dtype,
) -> Tensor:
    _, _, kv_heads, page_tokens, dim = cache.pages.shape
    queries = qkv.new_empty((qkv.shape[1], shape.heads, dim), dtype=dtype)
    block = 1 if spans.is_decode else 8
    norms = [cos_sin if norm is None else norm for norm in (shape.q_norm, shape.k_norm)]
    largest = FP8_MAX if cache.pages.dtype == torch.float8_e4m3fn else 0.0
    rope_and_cache_kernel[(triton.cdiv(spans.max_query_len, block), shape.heads + 2 * kv_heads, len(spans.slot))](
        qkv, cos_sin, *norms, queries, cache.pages, cache.page_table,
        spans.slot, spans.start, spans.length, spans.offset,
        split_stride(qkv), cache.page_table.shape[1], shape.eps,
        shape.heads, kv_heads, dim, cos_sin.shape[1], page_tokens, 1 + shape.gated, shape.q_norm is not None, largest,
        block, qkv.shape[0], **tuning.launch(2 if spans.is_decode else 4),
    )  # fmt: skip
    return queries
