"""Computes DFlash2's dynamic convolution, finds each row's best tokens, and selects the drafts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.contracts.pools import SAMPLING_COLUMNS
from tandem.kernels.metadata import TEMPERATURE, Candidates, SamplingTables, Spans
from tandem.kernels.triton.common import Pointer, Value, largest, load_split_sum, pdl_begin, split_stride
from tandem.kernels.triton.sampling import gumbel_noise, noise_keys
from tandem.kernels.triton.tuning import Tuning

_GROUP, _GROUPS_AT_ONCE = tl.constexpr(128), tl.constexpr(16)
_LOWEST = tl.constexpr(float("-inf"))
_COLUMNS, _TEMPERATURE = tl.constexpr(SAMPLING_COLUMNS), tl.constexpr(TEMPERATURE)


@triton.jit
def dynamic_conv_kernel(
    x: Pointer, kernels: Pointer, base: Pointer, out: Pointer, split_stride: Value, kernel_stride: Value,
    WIDTH: tl.constexpr, GROUPS: tl.constexpr, CONV: tl.constexpr, SIDE: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr, SPLITS: tl.constexpr, KERNEL_SPLITS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_begin(PDL)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, mixed = columns < WIDTH, tl.zeros((BLOCK,), tl.float32)
    for shift in tl.static_range(CONV):
        own = kernels + ((row * 2 + SIDE) * CONV + shift) * GROUPS + columns // (WIDTH // GROUPS)
        weights = tl.load(base + (SIDE * CONV + shift) * WIDTH + columns, mask=inside, other=0.0)
        weights += load_split_sum(own, inside, kernel_stride, KERNEL_SPLITS)
        earlier = x + (row - shift) * WIDTH + columns
        mixed += weights * load_split_sum(earlier, inside & (row % ROWS >= shift), split_stride, SPLITS)
    tl.store(out + row * WIDTH + columns, mixed, mask=inside)


def dynamic_conv(
    tuning: Tuning, x: Tensor, kernels: Tensor, base: Tensor, side: int, block: int, dtype: torch.dtype
) -> Tensor:
    (splits, rows, width), conv_width = x.shape, base.shape[1]
    out = x.new_empty((rows, width), dtype=dtype)
    dynamic_conv_kernel[(rows, triton.cdiv(width, 256))](
        x, kernels, base, out, split_stride(x), split_stride(kernels),
        width, kernels.shape[2] // (2 * conv_width), conv_width, side, block, 256, splits, len(kernels),
        **tuning.launch(4),
    )  # fmt: skip
    return out


@triton.jit
def _load_groups(
    logits: Pointer, groups: Value, split_stride: Value, VOCAB: tl.constexpr, SPLITS: tl.constexpr
) -> Value:
    columns = groups[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
    return tl.where(columns < VOCAB, load_split_sum(logits + columns, columns < VOCAB, split_stride, SPLITS), _LOWEST)


@triton.jit
def group_max_kernel(
    logits: Pointer, peaks: Pointer, split_stride: Value,
    VOCAB: tl.constexpr, GROUPS: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_begin(PDL)
    row, groups = tl.program_id(1).to(tl.int64), tl.program_id(0) * _GROUPS_AT_ONCE + tl.arange(0, _GROUPS_AT_ONCE)
    scores = _load_groups(logits + row * VOCAB, groups, split_stride, VOCAB, SPLITS)
    tl.store(peaks + row * GROUPS + groups, tl.max(scores, 1))


@triton.jit
def top_k_kernel(
    logits: Pointer, peaks: Pointer, values: Pointer, tokens: Pointer, split_stride: Value,
    VOCAB: tl.constexpr, GROUPS: tl.constexpr, GROUP_BLOCK: tl.constexpr, COUNT: tl.constexpr,
    BEST_GROUPS: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Find a row's COUNT best tokens.

    Those lie in the COUNT groups with the highest peaks, so only these groups are read.
    """
    pdl_begin(PDL)
    row, groups, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, GROUP_BLOCK), tl.arange(0, BLOCK)
    peak = tl.load(peaks + row * GROUPS + groups, mask=groups < GROUPS, other=_LOWEST)
    best_groups = largest(peak, BEST_GROUPS, BLOCK)[1]
    scores = _load_groups(logits + row * VOCAB, best_groups, split_stride, VOCAB, SPLITS)
    best, places = largest(scores.reshape(BLOCK * _GROUP), COUNT, BLOCK)
    group = tl.sum(tl.where(places[:, None] // _GROUP == lanes[None, :], best_groups[None, :], 0), 1)
    tl.store(values + row * COUNT + lanes, best, mask=lanes < COUNT)
    # A padding row's logits are NaN, and even its tokens must be in the vocabulary.
    tl.store(tokens + row * COUNT + lanes, tl.minimum(group * _GROUP + places % _GROUP, VOCAB - 1), mask=lanes < COUNT)


def top_k(tuning: Tuning, logits: Tensor, count: int) -> Candidates:
    splits, rows, vocab = logits.shape
    used = triton.cdiv(vocab, _GROUP.value)
    groups = triton.cdiv(used, _GROUPS_AT_ONCE.value) * _GROUPS_AT_ONCE.value
    peaks, values = (logits.new_empty((rows, width), dtype=torch.float32) for width in (groups, count))
    tokens = torch.empty_like(values, dtype=torch.int64)
    group_max_kernel[(groups // _GROUPS_AT_ONCE.value, rows)](
        logits, peaks, split_stride(logits), vocab, groups, splits, **tuning.launch(tuning.score_warps)
    )
    top_k_kernel[(rows,)](
        logits, peaks, values, tokens, split_stride(logits), vocab, groups, triton.next_power_of_2(groups), count,
        min(count, used), triton.next_power_of_2(count), splits, **tuning.launch(tuning.score_warps),
    )  # fmt: skip
    return Candidates(values, tokens)


def top_logprobs(tuning: Tuning, logprobs: Tensor, count: int) -> Candidates:
    return top_k(tuning, logprobs[None], count)


@triton.jit(do_not_specialize=["depth"])
def select_drafts_kernel(
    logits: Pointer, tokens: Pointer, projected: Pointer, predecessors: Pointer, successors: Pointer,
    anchors: Pointer, floats: Pointer, integers: Pointer, slots: Pointer, starts: Pointer, out: Pointer,
    split_stride: Value, depth: Value,
    ROWS: tl.constexpr, COUNT: tl.constexpr, BLOCK: tl.constexpr, RANK: tl.constexpr, RANK_BLOCK: tl.constexpr,
    SPLITS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_begin(PDL)
    span, lanes, ranks = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, RANK_BLOCK)[None, :]
    slot, start, previous = tl.load(slots + span), tl.load(starts + span), tl.load(anchors + span)
    temperature = tl.load(floats + slot * _COLUMNS + _TEMPERATURE)
    for step in range(1, depth + 1):
        row = span * ROWS + step
        token = tl.load(tokens + row * COUNT + lanes, mask=lanes < COUNT, other=0)
        score = tl.load(logits + row * COUNT + lanes, mask=lanes < COUNT, other=_LOWEST)
        edge = load_split_sum(projected + row * RANK + ranks, ranks < RANK, split_stride, SPLITS)
        edge *= tl.load(predecessors + previous * RANK + ranks, mask=ranks < RANK, other=0.0)
        score += tl.sum(edge * tl.load(successors + token[:, None] * RANK + ranks, mask=ranks < RANK, other=0.0), 1)
        first, second = noise_keys(integers + slot * _COLUMNS, start + step)
        best = tl.argmax(score + temperature * gumbel_noise(token, first, second), 0)
        previous = tl.sum(tl.where(lanes == best, token, 0))
        tl.store(out + span * depth + step - 1, previous)


def select_drafts(
    tuning: Tuning,
    candidates: Candidates,
    projected: Tensor,
    predecessors: Tensor,
    successors: Tensor,
    anchors: Tensor,
    tables: SamplingTables,
    spans: Spans,
    depth: int,
) -> Tensor:
    count, rank, out = candidates.tokens.shape[1], projected.shape[2], anchors.new_empty((len(anchors), depth))
    select_drafts_kernel[(len(anchors),)](
        *candidates, projected, predecessors, successors, anchors, tables.floats, tables.integers,
        spans.slot, spans.start, out, split_stride(projected), depth,
        spans.max_query_len, count, triton.next_power_of_2(count), rank, triton.next_power_of_2(rank), len(projected),
        **tuning.launch(tuning.row_warps),
    )  # fmt: skip
    return out
