"""Defines rotary positions, the paged cache and attention."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from tandem.kernels.matrix import FP8_MAX
from tandem.kernels.metadata import AttentionHeads, PagedKV, Span, Spans
from tandem.kernels.reference.elementwise import rms_norm, sum_splits

_MOST_SCORES = 1 << 26
"""Queries go a few at a time, so that even an unfused attention keeps no more scores than this."""


def rope_and_cache(
    qkv: Tensor, cos_sin: Tensor, shape: AttentionHeads, cache: PagedKV, spans: Spans, dtype: torch.dtype
) -> Tensor:
    """Put keys and values in the cache; return the queries, [rows, heads, dim]. `cos_sin`: [rows, pairs, cos|sin]."""
    queries, entries = rope(qkv, cos_sin, shape, cache, dtype)
    page_tokens = cache.pages.shape[3]
    for span in spans.on_host:
        if span.length:
            positions = torch.arange(span.start, span.start + span.length, device=qkv.device)
            pages = cache.page_table[span.slot][positions // page_tokens]
            indexable(cache.pages)[pages, :, :, positions % page_tokens] = indexable(entries[span.rows])
    return queries


def rope(
    qkv: Tensor, cos_sin: Tensor, shape: AttentionHeads, cache: PagedKV, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return the queries, and the cache's entries [rows, 2, kv_heads, dim]."""
    _, _, kv_heads, _, dim = cache.pages.shape
    by_head = sum_splits(qkv).unflatten(1, (-1, dim))
    queries = by_head[:, : -2 * kv_heads : 2 if shape.gated else 1]
    keys, values = by_head[:, -2 * kv_heads : -kv_heads], by_head[:, -kv_heads:]
    if shape.q_norm is not None and shape.k_norm is not None:
        queries, keys = rms_norm(queries, shape.q_norm, shape.eps), rms_norm(keys, shape.k_norm, shape.eps)
    together = torch.cat((queries, keys, values), dim=1)
    _rotate(together[:, :-kv_heads], cos_sin)
    entries = together[:, shape.heads :].unflatten(1, (2, kv_heads))
    if cache.pages.dtype == torch.float8_e4m3fn:
        entries = entries.clamp(-FP8_MAX, FP8_MAX)
    return together[:, : shape.heads].to(dtype).contiguous(), entries.to(cache.pages.dtype)


def attend(
    queries: Tensor, qkv: Tensor, shape: AttentionHeads, cache: PagedKV, spans: Spans, fused_rows: int = 0
) -> Tensor:
    """Return attention's result [rows, heads * dim], times the sigmoid of each head's gate in `qkv` where the model has
    one.

    `fused_rows`: the caller has made sure that the library keeps no scores, so this many queries go at a time.
    """
    group, out = shape.heads // cache.pages.shape[2], torch.zeros_like(queries)
    for span in spans.on_host:
        first, stop = max(span.start, cache.first_key), span.start + span.length
        if first >= stop:
            continue
        for head, entries in _gather(cache, span, queries.dtype, one_head=fused_rows > 0):
            heads = slice(head * group, (head + entries.shape[1]) * group)
            tile = fused_rows or max(1, _MOST_SCORES // (stop * group * entries.shape[1]))
            for low in range(first, stop, tile):
                high = min(low + tile, stop)
                rows = slice(span.offset + low - span.start, span.offset + high - span.start)
                if cache.window:
                    keys = torch.arange(stop - entries.shape[2], stop, device=out.device)
                    visible = keys > torch.arange(low, high, device=out.device)[:, None] - cache.window
                    out[rows, heads] = _sdpa(queries[rows, heads], entries, visible)
                else:
                    out[rows, heads] = _causal(queries[rows, heads], entries[:, :, : high - cache.first_key])
    return gate(out, qkv, shape)


def gate(mixed: Tensor, qkv: Tensor, shape: AttentionHeads) -> Tensor:
    """Apply the gates, if the model has them, to `mixed` [rows, heads, dim]. Returns [rows, heads * dim]."""
    if shape.gated:
        gates = sum_splits(qkv[..., : 2 * mixed[0].numel()]).unflatten(1, (shape.heads, 2, -1))[:, :, 1]
        mixed = torch.mul(mixed, gates.sigmoid(), out=torch.empty_like(mixed))
    return mixed.flatten(1)


def first_visible_key(cache: PagedKV, span: Span) -> int:
    return max(cache.first_key, span.start - cache.window + 1) if cache.window else cache.first_key


def indexable(x: Tensor) -> Tensor:
    """View an FP8 tensor as bytes, since not every device can index FP8 tensors."""
    return x.view(torch.uint8) if x.element_size() == 1 else x


def _gather(cache: PagedKV, span: Span, dtype: torch.dtype, one_head: bool) -> Iterator[tuple[int, Tensor]]:
    """Yield a span's keys and values as (first KV head, [2, heads, keys, dim]).

    A long context goes one head at a time, to bound the copy.
    """
    _, _, kv_heads, page_tokens, dim = cache.pages.shape
    first, stop = first_visible_key(cache, span), span.start + span.length
    pages = cache.page_table[span.slot, first // page_tokens : -(-stop // page_tokens)]
    together = 1 if one_head or (stop - first) * kv_heads * dim >= _MOST_SCORES // 8 else kv_heads
    for head in range(0, kv_heads, together):
        gathered = indexable(cache.pages)[:, :, head : head + together].permute(1, 2, 0, 3, 4)[:, :, pages]
        yield (
            head,
            gathered.view(cache.pages.dtype).flatten(2, 3).narrow(2, first % page_tokens, stop - first).to(dtype),
        )


def _causal(queries: Tensor, entries: Tensor) -> Tensor:
    """Attend causally.

    `queries` [rows, heads, dim] belong to the last positions of `entries` [2, kv_heads, keys, dim].
    """
    rows, keys = queries.shape[0], entries.shape[2]
    visible = None
    if 1 < rows < keys:
        visible = torch.ones(rows, keys, dtype=torch.bool, device=queries.device).tril_(keys - rows)
    return _sdpa(queries, entries, visible, is_causal=rows == keys)


def _sdpa(queries: Tensor, entries: Tensor, visible: Tensor | None, is_causal: bool = False) -> Tensor:
    grouped = entries.shape[1] > 1
    if not grouped:  # more of the fused kernels take a repeated head than take groups
        entries = entries.expand(-1, queries.shape[1], -1, -1)
    mixed = F.scaled_dot_product_attention(
        queries.transpose(0, 1)[None], entries[:1], entries[1:], visible, is_causal=is_causal, enable_gqa=grouped
    )
    return mixed[0].transpose(0, 1)


def _rotate(x: Tensor, cos_sin: Tensor) -> None:
    pairs = cos_sin.shape[1]
    first, second = x[..., :pairs], x[..., pairs : 2 * pairs]
    cos, sin = cos_sin[:, None].unbind(-1)
    first_sin = first * sin
    first.mul_(cos).addcmul_(second, sin, value=-1)
    second.mul_(cos).add_(first_sin)
