"""Rotary positions, the paged cache and causal attention."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tandem.kernels.matrix import FP8_MAX
from tandem.kernels.metadata import AttentionHeads, PagedKV, Spans
from tandem.kernels.reference.elementwise import rms_norm, sum_splits

_MOST_SCORES = 1 << 26
"""Queries go a few at a time, so that even an unfused attention keeps no more scores than this."""


def rope_and_cache(
    qkv: Tensor, cos_sin: Tensor, shape: AttentionHeads, cache: PagedKV, spans: Spans, dtype: torch.dtype
) -> Tensor:
    """Put keys and values in the cache; return the queries, [rows, heads, dim]. `cos_sin`: [rows, pairs, cos|sin]."""
    _, _, kv_heads, page_tokens, dim = cache.pages.shape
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
    entries = entries.to(cache.pages.dtype)
    for span in spans.on_host:
        if span.length:
            positions = torch.arange(span.start, span.start + span.length, device=qkv.device)
            pages = cache.page_table[span.slot][positions // page_tokens]
            _indexable(cache.pages)[pages, :, :, positions % page_tokens] = _indexable(entries[span.rows])
    return together[:, : shape.heads].to(dtype).contiguous()


def attend(queries: Tensor, qkv: Tensor, shape: AttentionHeads, cache: PagedKV, spans: Spans) -> Tensor:
    """[rows, heads * dim], times the sigmoid of each head's gate in `qkv` where the model has one."""
    _, _, kv_heads, page_tokens, dim = cache.pages.shape
    out = torch.zeros_like(queries)
    for span in spans.on_host:
        stop = span.start + span.length
        first = max(span.start, cache.first_key)
        if first >= stop:
            continue
        pages = cache.page_table[span.slot, : -(-stop // page_tokens)]
        # A long context is gathered one KV head at a time, to bound the copy.
        together = kv_heads if stop * kv_heads * dim < _MOST_SCORES // 8 else 1
        group = shape.heads // kv_heads
        tile = max(1, _MOST_SCORES // (stop * group * together))
        for head in range(0, kv_heads, together):
            gathered = _indexable(cache.pages)[:, :, head : head + together].permute(1, 2, 0, 3, 4)[:, :, pages]
            entries = gathered.view(cache.pages.dtype).flatten(2, 3)[:, :, cache.first_key : stop].to(queries.dtype)
            heads = slice(head * group, (head + together) * group)
            for low in range(first, stop, tile):
                high = min(low + tile, stop)
                rows = slice(span.offset + low - span.start, span.offset + high - span.start)
                out[rows, heads] = _causal(queries[rows, heads], entries[:, :, : high - cache.first_key])
    if shape.gated:
        gates = sum_splits(qkv[..., : shape.heads * 2 * dim]).unflatten(1, (shape.heads, 2, dim))[:, :, 1]
        out = (out * gates.sigmoid()).to(queries.dtype)
    return out.flatten(1)


def _causal(queries: Tensor, entries: Tensor) -> Tensor:
    """`queries` [rows, heads, dim] belong to the last positions of `entries` [2, kv_heads, keys, dim]."""
    rows, keys = queries.shape[0], entries.shape[2]
    visible = None
    if 1 < rows < keys:
        visible = torch.ones(rows, keys, dtype=torch.bool, device=queries.device).tril_(keys - rows)
    by_head = queries.transpose(0, 1)[None]
    mixed = F.scaled_dot_product_attention(
        by_head, entries[:1], entries[1:], visible, is_causal=rows == keys, enable_gqa=True
    )
    return mixed[0].transpose(0, 1)


def _rotate(x: Tensor, cos_sin: Tensor) -> None:
    pairs = cos_sin.shape[1]
    first, second = x[..., :pairs], x[..., pairs : 2 * pairs]
    cos, sin = cos_sin[:, None].unbind(-1)
    first_sin = first * sin
    first.mul_(cos).addcmul_(second, sin, value=-1)
    second.mul_(cos).add_(first_sin)


def _indexable(x: Tensor) -> Tensor:
    """Not every device can index FP8 tensors."""
    return x.view(torch.uint8) if x.element_size() == 1 else x
