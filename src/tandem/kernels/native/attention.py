"""Writes the paged cache and attends over it, in batched PyTorch."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tandem.kernels.metadata import AttentionHeads, PagedKV, Span, Spans
from tandem.kernels.reference import attention
from tandem.kernels.reference.attention import indexable

_FUSED = [SDPBackend.OVERRIDEABLE, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
"""The first is oneDNN's, on Intel's cards."""
_PREFILL_ROWS = 512
"""Enough to fill a card. Their mask takes 200 MB at 128K."""
_DECODE_PAGES = 256


class _SlotMapping(NamedTuple):
    """[rows] each. A padding row repeats a real one's write, since a graph cannot leave rows out."""

    source: Tensor
    page: Tensor
    place: Tensor
    any_live: Tensor


def rope_and_cache(
    qkv: Tensor, cos_sin: Tensor, shape: AttentionHeads, cache: PagedKV, spans: Spans, dtype: torch.dtype
) -> Tensor:
    queries, entries = attention.rope(qkv, cos_sin, shape, cache, dtype)
    source, page, place, any_live = spans.derive(_slot_mapping, cache, len(queries))
    pages = indexable(cache.pages)
    pages[page, :, :, place] = torch.where(any_live, indexable(entries)[source], pages[page[:1], :, :, place[:1]])
    return queries


def prefill_attention(queries: Tensor, qkv: Tensor, shape: AttentionHeads, cache: PagedKV, spans: Spans) -> Tensor:
    """Raises where the library has no fused kernel for these heads."""
    with sdpa_kernel(_FUSED):
        return attention.attend(queries, qkv, shape, cache, spans, fused_rows=_PREFILL_ROWS)


def decode_attention(queries: Tensor, qkv: Tensor, shape: AttentionHeads, cache: PagedKV, spans: Spans) -> Tensor:
    """Attend with a batch of small GEMMs, one for each page.

    The library's attention would walk the keys with a few threads.
    """
    out = torch.empty_like(queries)
    for span, table, unseen, unwritten in spans.derive(_key_masks, cache):
        kv_heads, dim = cache.pages.shape[2], queries.shape[2]
        # [kv_heads, tokens * group, dim]
        q = (queries[span.rows].float() * dim**-0.5).unflatten(1, (kv_heads, -1)).transpose(0, 1).flatten(1, 2)
        pieces = table.split(_DECODE_PAGES)
        scores = torch.cat([q @ _pages(cache, 0, piece).float().mT for piece in pieces])
        # [kv_heads, tokens, group, keys]
        scores = scores.unflatten(2, (span.length, -1)).permute(1, 2, 3, 0, 4).flatten(3)
        weights = scores.masked_fill_(unseen, -math.inf).softmax(3).to(queries.dtype)
        weights = weights.flatten(1, 2).unflatten(2, (len(table), -1)).permute(2, 0, 1, 3)
        sums = [
            (share @ _pages(cache, 1, piece).to(queries.dtype).masked_fill_(stale, 0)).sum(0, dtype=torch.float32)
            for piece, share, stale in zip(
                pieces, weights.split(_DECODE_PAGES), unwritten.split(_DECODE_PAGES), strict=True
            )
        ]
        mixed = sum(sums[1:], sums[0]).unflatten(1, (span.length, -1))
        out[span.rows].unflatten(1, (kv_heads, -1)).copy_(mixed.transpose(0, 1))
    return attention.gate(out, qkv, shape)


def _pages(cache: PagedKV, keys_or_values: int, pages: Tensor) -> Tensor:
    return indexable(cache.pages)[:, keys_or_values].index_select(0, pages).view(cache.pages.dtype)


def _key_masks(spans: Spans, cache: PagedKV) -> list[tuple[Span, Tensor, Tensor, Tensor]]:
    """Return each span with its pages and two masks.

    The masks mark what each row cannot see [tokens, 1, keys], and what is stale [pages, 1, page, 1].
    """
    page_tokens, device, found = cache.pages.shape[3], cache.pages.device, []
    for span in spans.on_host:
        first, stop = attention.first_visible_key(cache, span), span.start + span.length
        if span.length and first < stop:
            low, high = first // page_tokens, -(-stop // page_tokens)
            keys = torch.arange(low * page_tokens, high * page_tokens, device=device)
            positions = torch.arange(span.start, stop, device=device)[:, None, None]
            unwritten = (keys < first) | (keys >= stop)
            unseen = unwritten | (
                keys <= positions - cache.window if cache.window else keys > positions.clamp(min=first)
            )
            found.append((span, cache.page_table[span.slot, low:high], unseen, unwritten.view(-1, 1, page_tokens, 1)))
    return found


def _slot_mapping(spans: Spans, cache: PagedKV, rows: int) -> _SlotMapping:
    row = torch.arange(rows, device=spans.slot.device)
    inside = ((row[:, None] >= spans.offset) & (row[:, None] < spans.offset + spans.length)).int()  # [rows, spans]
    live = inside.amax(1)
    source = torch.where(live > 0, row, live.argmax())
    span = inside.argmax(1)[source]
    position = (spans.start[span] + source - spans.offset[span]) * live.amax()
    page_tokens = cache.pages.shape[3]
    page = cache.page_table[spans.slot[span], position // page_tokens].long()
    return _SlotMapping(source, page, position % page_tokens, live.any())
