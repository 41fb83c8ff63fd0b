"""Samples with every setting applied to every row, so that nothing is decided on the host."""

import math

import torch
from torch import Tensor

from tandem.kernels import metadata as column
from tandem.kernels.metadata import STOPS, Candidates, RowIndex, SamplingRows, SamplingTables
from tandem.kernels.reference.sampling import gumbel_noise, largest_by_sorting, penalize

_ROWS_AT_ONCE = 8
"""The sort and the noise take about 15 MB for each row of a large vocabulary."""


def sample(logits: Tensor, tables: SamplingTables, rows: SamplingRows) -> Tensor:
    index, row = rows.spans.row_index(logits.shape[1]), torch.arange(logits.shape[1], device=logits.device)
    return torch.cat([_sample(logits[:, some], tables, rows, index, some) for some in row.split(_ROWS_AT_ONCE)])


def top_logprobs(logprobs: Tensor, count: int) -> Candidates:
    """Sort a few rows at a time, to bound the memory."""
    parts = [largest_by_sorting(rows, count) for rows in logprobs.split(_ROWS_AT_ONCE)]
    return Candidates(torch.cat([part.logits for part in parts]), torch.cat([part.tokens for part in parts]))


def _sample(logits: Tensor, tables: SamplingTables, rows: SamplingRows, index: RowIndex, row: Tensor) -> Tensor:
    spans = rows.spans
    span, step = index.span[row], index.step[row, None]
    slot, position = spans.slot[span], spans.start[span, None] + step + 1
    floats, integers = tables.floats[slot].split(1, dim=1), tables.integers[slot].split(1, dim=1)
    columns = torch.arange(tables.token_counts.shape[1], device=row.device) if rows.columns is None else rows.columns
    scores = logits.sum(0, dtype=torch.float32)[:, : len(columns)]
    finite = scores.sum(1).isfinite()

    counts, bias = tables.token_counts[slot[:, None], columns], tables.bias[slot[:, None], columns]
    if rows.tokens is not None:
        earlier = torch.arange(spans.max_query_len, device=row.device)
        drafted = (earlier >= spans.num_known[span, None]) & (earlier <= step)
        span_tokens = rows.tokens[(spans.offset[span, None] + earlier) % len(rows.tokens)]
        counts.scatter_add_(1, span_tokens, drafted.int())
    penalizes = integers[column.HAS_PENALTIES] != 0
    scores = torch.where(penalizes, penalize(scores + bias, counts, floats), scores)
    forbidden = (counts & STOPS != 0) & (penalizes & (position < integers[column.FIRST_STOP]))
    if rows.masks is not None and rows.masked is not None:
        outside = (rows.masks[row[:, None], columns // 32] >> columns % 32) & 1 == 0
        forbidden = torch.where(rows.masked[row, None] != 0, outside, forbidden)
    scores.masked_fill_(forbidden | (columns < 0), -math.inf)

    noisy = floats[column.TEMPERATURE] > 0
    scores /= torch.where(noisy, floats[column.TEMPERATURE], 1.0)
    floor = _floor(scores, integers[column.TOP_K], floats[column.TOP_P], floats[column.MIN_P])
    noise = gumbel_noise(integers[column.SEED_LOW], integers[column.SEED_HIGH], position, columns)
    picked = columns[torch.addcmul(scores, noise, noisy).masked_fill_(scores < floor, -math.inf).argmax(1)]
    return torch.where(finite, picked, -1) * (step[:, 0] < spans.length[span])


def _floor(scores: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    """Return the least score [rows, 1] that top-k, then top-p, then min-p keep."""
    ordered, count = scores.sort(1, descending=True).values, scores.shape[1]
    floor = ordered.gather(1, torch.where(top_k > 0, top_k.clamp(max=count), count) - 1)
    shares = ordered.masked_fill(ordered < floor, -math.inf).softmax(1)
    nucleus = ordered.gather(1, ((shares.cumsum(1) - shares < top_p).sum(1, keepdim=True) - 1).clamp(min=0))
    return torch.where(top_p < 1, floor.maximum(nucleus), floor).maximum(ordered[:, :1] + min_p.log())
