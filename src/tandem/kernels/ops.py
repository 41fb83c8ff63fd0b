"""Lists the operations that a rank computes with. Each default is the reference, which defines the operation."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tandem.kernels.metadata import (
    AttentionHeads,
    Candidates,
    DecodeInput,
    DecodeMetadata,
    DecodeOutput,
    GdnState,
    PagedKV,
    SamplingRows,
    SamplingTables,
    SlotState,
    Spans,
)
from tandem.kernels.moe import Routing
from tandem.kernels.reference import attention, delta, dflash, elementwise, moe, sampling, steps

LONG_DECODE_ATTENTION = frozenset({"decode_attention", "mtp_attention"})
"""The decode attention that reads the whole context."""
DECODE_ATTENTION = LONG_DECODE_ATTENTION | {"window_attention"}
"""One computation. They are chosen apart, since a library's kernel may serve only the first."""
PREFILL_ATTENTION = frozenset({"prefill_attention", "split_prefill_attention"})
SPLIT_PREFILL_ROWS = 256
"""Up to here a prefill has too few tiles of queries to fill a card, so its attention is split along the keys."""

AttentionOp = Callable[[Tensor, Tensor, AttentionHeads, PagedKV, Spans], Tensor]


@dataclass(frozen=True)
class Ops:
    """The kernel that serves each operation on one rank. Start-up replaces the defaults with faster kernels."""

    sum_splits: Callable[[Tensor, torch.dtype], Tensor] = elementwise.sum_splits
    fused_add_rms_norm: Callable[[Tensor, Tensor | None, Tensor, float, torch.dtype], Tensor] = (
        elementwise.fused_add_rms_norm
    )
    swiglu: Callable[[Tensor, torch.dtype], Tensor] = elementwise.swiglu
    gated_norm: Callable[[Tensor, Tensor, Tensor, float, torch.dtype], Tensor] = elementwise.gated_norm
    rope_and_cache: Callable[[Tensor, Tensor, AttentionHeads, PagedKV, Spans, torch.dtype], Tensor] = (
        attention.rope_and_cache
    )
    decode_attention: AttentionOp = attention.attend
    mtp_attention: AttentionOp = attention.attend
    """For a cache with a `first_key`."""
    window_attention: AttentionOp = attention.attend
    """For a cache with a `window`."""
    prefill_attention: AttentionOp = attention.attend
    split_prefill_attention: AttentionOp = attention.attend
    """For up to SPLIT_PREFILL_ROWS rows."""
    recurrent_delta: Callable[[Tensor, Tensor, GdnState, Spans, Tensor, float], Tensor] = delta.recurrent_delta
    chunked_delta: Callable[[Tensor, Tensor, GdnState, Spans], Tensor] = delta.chunked_delta
    route: Callable[[Tensor, int, Spans], Routing] = moe.route
    sample: Callable[[Tensor, SamplingTables, SamplingRows], Tensor] = sampling.sample
    top_logprobs: Callable[[Tensor, int], Candidates] = sampling.top_logprobs
    """Never captured in a graph."""
    prepare_decode: Callable[[SlotState, DecodeInput, DecodeMetadata], None] = steps.prepare_decode
    accept_drafts: Callable[[SlotState, DecodeInput, DecodeMetadata, Tensor, Tensor, DecodeOutput], None] = (
        steps.accept_drafts
    )
    dynamic_conv: Callable[[Tensor, Tensor, Tensor, int, int, torch.dtype], Tensor] = dflash.dynamic_conv
    top_k: Callable[[Tensor, int], Candidates] = dflash.top_k
    select_drafts: Callable[[Candidates, Tensor, Tensor, Tensor, Tensor, SamplingTables, Spans, int], Tensor] = (
        dflash.select_drafts
    )
