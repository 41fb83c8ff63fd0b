"""Calls Intel's flash attention from vllm-xpu-kernels, which reads the paged KV cache in place."""

import importlib
from typing import NamedTuple

import torch
from torch import Tensor

from tandem.kernels.metadata import AttentionHeads, PagedKV, Spans
from tandem.kernels.reference.attention import gate


class _Metadata(NamedTuple):
    """The operator's description of a batch, under the operator's own argument names. The tensors are int32."""

    cu_seqlens_q: Tensor
    seqused_k: Tensor
    block_table: Tensor
    max_seqlen_q: int


def load() -> None:
    """Register the operator. Raises if the package is missing, or was built for another PyTorch."""
    importlib.import_module("vllm_xpu_kernels._vllm_fa2_C")


def attend(queries: Tensor, qkv: Tensor, shape: AttentionHeads, cache: PagedKV, spans: Spans) -> Tensor:
    """Compute attention with Intel's operator.

    The operator is called directly, because its Python wrapper silently falls back to PyTorch when a variant is
    missing.
    """
    # The operator masks scores but not values, and zero times a stale NaN is NaN. So clear the unwritten positions.
    last_pages, stale = spans.derive(_unwritten_tails, cache)
    cache.pages[last_pages] = cache.pages[last_pages].masked_fill_(stale, 0)
    cu_seqlens_q, seqused_k, block_table, max_seqlen_q = spans.derive(_metadata, cache, len(queries))
    keys, values = cache.pages.transpose(2, 3).unbind(1)  # [pages, page tokens, kv_heads, dim]
    out = torch.empty_like(queries)
    torch.ops._vllm_fa2_C.varlen_fwd(
        q=queries, k=keys, v=values, out=out, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_q,
        seqused_k=seqused_k, leftpad_k=None, block_table=block_table, alibi_slopes=None,
        max_seqlen_q=max_seqlen_q, max_seqlen_k=block_table.shape[1] * keys.shape[1], p_dropout=0.0,
        k_scale=None, v_scale=None, softmax_scale=queries.shape[2] ** -0.5, softmax_sink=None, zero_tensors=False,
        is_causal=not spans.is_decode, window_size_left=-1, window_size_right=-1, softcap=0.0, return_softmax=False,
        gen=None, num_splits=None, mix_batch=False, splits_per_seq=None, work_list=None,
    )  # fmt: skip
    return gate(out, qkv, shape)


def _metadata(spans: Spans, cache: PagedKV, rows: int) -> _Metadata:
    table = cache.page_table[spans.slot]
    if not spans.is_decode:
        cu_seqlens_q = torch.cat((spans.offset, spans.offset[-1:] + spans.length[-1:]))
        seqused_k = (spans.start + spans.length).clamp(min=1).int()
        return _Metadata(cu_seqlens_q.int(), seqused_k, table, spans.max_query_len)
    # The decode kernel takes one query for each sequence, so each row is passed as a sequence. Padding reads one key.
    span, step = spans.row_index(rows)
    seqused_k = torch.where(step < spans.length[span], spans.start[span] + step + 1, 1).int()
    return _Metadata(torch.arange(rows + 1, dtype=torch.int32, device=table.device), seqused_k, table[span], 1)


def _unwritten_tails(spans: Spans, cache: PagedKV) -> tuple[Tensor, Tensor]:
    """Return each span's last page, and a mask of the positions in that page that lie beyond the span.

    An empty span has no last page. It repeats the longest span's page and mask, which is harmless.
    """
    page_tokens, index = cache.pages.shape[3], torch.arange(len(spans.slot), device=spans.slot.device)
    span = torch.where(spans.length > 0, index, spans.length.argmax())
    live = spans.length[span] > 0
    last = (spans.start + spans.length - 1)[span] * live
    stale = (torch.arange(page_tokens, device=index.device) > last[:, None] % page_tokens) & live[:, None]
    return cache.page_table[spans.slot[span], last // page_tokens].long(), stale[:, None, None, :, None]
