"""Chooses each row's experts from the router's logits, in one launch. `reference/moe.py` defines the operation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.kernels.metadata import Spans
from tandem.kernels.moe import NO_EXPERT, Routing
from tandem.kernels.triton.common import Pointer, Value, load_split_sum, pdl_begin, sigmoid, split_stride
from tandem.kernels.triton.tuning import Tuning

_NO_EXPERT = tl.constexpr(NO_EXPERT)
_SPANS_AT_ONCE = 64


@triton.jit(do_not_specialize=["spans", "split_stride"])
def route_kernel(
    logits: Pointer, lengths: Pointer, offsets: Pointer, ids: Pointer, weights: Pointer, spans: Value,
    split_stride: Value, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SPLITS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_SPANS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_begin(PDL)
    row = tl.program_id(0).to(tl.int64)
    owners = tl.zeros((BLOCK_SPANS,), tl.int32)
    first = 0
    while first < spans:
        span = first + tl.arange(0, BLOCK_SPANS)
        step = row - tl.load(offsets + span, mask=span < spans, other=0)
        owners += ((step >= 0) & (step < tl.load(lengths + span, mask=span < spans, other=0))).to(tl.int32)
        first += BLOCK_SPANS
    is_real = tl.sum(owners) > 0

    expert, place = tl.arange(0, BLOCK_EXPERTS), tl.arange(0, BLOCK_K)
    own = logits + row * (EXPERTS + 1)
    values = load_split_sum(own + expert, expert < EXPERTS, split_stride, SPLITS)
    shared_gate = load_split_sum(own + EXPERTS + place * 0, place == TOP_K, split_stride, SPLITS)
    # NaN counts as a finite low value, so that even such a row chooses experts that exist and that differ.
    remaining = tl.where(expert < EXPERTS, tl.where(values > -1e38, values, -1e38), -float("inf"))
    chosen = tl.full((BLOCK_K,), EXPERTS, tl.int32)
    scores = tl.full((BLOCK_K,), -float("inf"), tl.float32)
    for rank in tl.static_range(TOP_K):
        score = tl.max(remaining)
        best = tl.min(tl.where(remaining == score, expert, BLOCK_EXPERTS))
        chosen, scores = tl.where(place == rank, best, chosen), tl.where(place == rank, score, scores)
        remaining = tl.where(expert == best, -float("inf"), remaining)
    shares = tl.exp(scores - tl.max(scores))
    shares = tl.where(place == TOP_K, sigmoid(shared_gate), shares / tl.sum(shares))
    entries = row * (TOP_K + 1) + place
    tl.store(ids + entries, tl.where(is_real, chosen, _NO_EXPERT), mask=place <= TOP_K)
    tl.store(weights + entries, tl.where(is_real, shares, 0.0), mask=place <= TOP_K)


def route(tuning: Tuning, logits: Tensor, experts_per_token: int, spans: Spans) -> Routing:
    splits, rows, columns = logits.shape
    ids = logits.new_empty((rows, experts_per_token + 1), dtype=torch.int32)
    weights = torch.empty_like(ids, dtype=torch.float32)
    route_kernel[(rows,)](
        logits, spans.length, spans.offset, ids, weights, len(spans.length), split_stride(logits),
        columns - 1, experts_per_token, splits, triton.next_power_of_2(columns - 1),
        triton.next_power_of_2(experts_per_token + 1), _SPANS_AT_ONCE, **tuning.launch(1),
    )  # fmt: skip
    return Routing(ids, weights)
