"""Defines Gumbel-max sampling, whose noise depends on the seed, the position and the token alone."""

import math
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from tandem.kernels import metadata as column
from tandem.kernels.metadata import IN_PROMPT, STOPS, Candidates, SamplingRows, SamplingTables

LARGEST_SCORE = 1e30
"""Extreme penalties saturate here, so that only a fault can make a score infinite."""
_WORD = 0xFFFFFFFF
_Words = TypeVar("_Words", int, Tensor)


def sample(logits: Tensor, tables: SamplingTables, rows: SamplingRows) -> Tensor:
    """Sample a token for each row of the partials `logits`.

    Returns int64 [rows], with -1 where the logits are not finite and 0 for padding.
    """
    scores = logits.sum(0, dtype=torch.float32)
    picked = torch.zeros(scores.shape[0], dtype=torch.int64, device=scores.device)
    columns = torch.arange(tables.token_counts.shape[1], device=scores.device) if rows.columns is None else rows.columns
    scores = scores[:, : len(columns)]
    finite = scores.sum(1).isfinite()
    if rows.columns is not None:
        scores = scores.masked_fill(columns < 0, -math.inf)
    masked = [0] * len(picked) if rows.masked is None else rows.masked.tolist()
    for span in rows.spans.on_host:
        floats, integers = tables.floats[span.slot].tolist(), tables.integers[span.slot].tolist()
        for step in range(span.length):
            row, position = span.offset + step, span.start + step + 1
            score = scores[row]
            if integers[column.HAS_PENALTIES]:
                token_counts = tables.token_counts[span.slot].clone()
                if rows.tokens is not None:
                    drafts = rows.tokens[span.offset + span.num_known : row + 1]
                    token_counts.index_add_(0, drafts, torch.ones_like(drafts, dtype=token_counts.dtype))
                score = penalize(score + tables.bias[span.slot, columns], token_counts[columns], floats)
                # A grammar outranks min_tokens: it may allow nothing but a stop token.
                if position < integers[column.FIRST_STOP] and not masked[row]:
                    score = score.masked_fill(token_counts[columns] & STOPS != 0, -math.inf)
            if masked[row] and rows.masks is not None:
                score = score.masked_fill((rows.masks[row, columns // 32] >> columns % 32) & 1 == 0, -math.inf)
            picked[row] = torch.where(finite[row], _pick(score, columns, position, floats, integers), -1)
    return picked


def top_logprobs(logprobs: Tensor, count: int) -> Candidates:
    """Return the `count` best tokens of each row of float32 [rows, vocab].

    The work is done on the CPU. A reference takes no self-test, and the canary must not rest on an untested kernel.
    """
    values, tokens = logprobs.cpu().topk(count)
    return Candidates(values.to(logprobs.device), tokens.to(logprobs.device))


def largest(scores: Tensor, count: int) -> Candidates:
    """Return the `count` largest scores along the last dimension, best first, with their indices.

    A card sorts, because the XPU `topk` of PyTorch 2.13 can give wrong values or raise (intel/torch-xpu-ops#4312).
    """
    if scores.device.type == "cpu":
        return Candidates(*scores.topk(count))
    return largest_by_sorting(scores, count)


def largest_by_sorting(scores: Tensor, count: int) -> Candidates:
    values, indices = scores.sort(dim=-1, descending=True, stable=True)
    return Candidates(values[..., :count].contiguous(), indices[..., :count].contiguous())


def gumbel_noise(seed_low: _Words, seed_high: _Words, position: _Words, tokens: Tensor) -> Tensor:
    first = _mix(seed_low ^ _mix(position + 1))
    second = _mix(seed_high ^ _mix(first + 1 & _WORD))
    bits = _mix(_mix(tokens & _WORD ^ first) + second & _WORD)
    uniform = ((bits >> 9).float() + 0.5) * 2.0**-23
    return -(-uniform.log()).log()


def _mix(word: _Words) -> _Words:
    """Scramble a 32-bit word, one to one. Both factors are below 2^31, so int64 tensors cannot overflow."""
    word = (word ^ word >> 16) * 0x21F0AAAD & _WORD
    word = (word ^ word >> 15) * 0x735A2D97 & _WORD
    return word ^ word >> 15


def penalize(score: Tensor, token_counts: Tensor, floats: Sequence[float] | Sequence[Tensor]) -> Tensor:
    uses = token_counts & (STOPS - 1)
    repeated = torch.where(score > 0, score / floats[column.REPETITION], score * floats[column.REPETITION])
    penalized = torch.where((uses > 0) | (token_counts & IN_PROMPT != 0), repeated, score)
    penalized = penalized - floats[column.FREQUENCY] * uses - floats[column.PRESENCE] * (uses > 0)
    return torch.where(score == -math.inf, score, penalized.clamp(-LARGEST_SCORE, LARGEST_SCORE))


def _pick(score: Tensor, columns: Tensor, position: int, floats: list[float], integers: list[int]) -> Tensor:
    """Top-k, then top-p over what is left, then min-p. Equal scores stay or go together."""
    if not floats[column.TEMPERATURE]:
        return columns[score.argmax()]
    score = score / floats[column.TEMPERATURE]
    top_k, top_p, min_p = integers[column.TOP_K], floats[column.TOP_P], floats[column.MIN_P]
    if 0 < top_k < len(score):
        score = score.masked_fill(score < largest(score, top_k).logits[-1], -math.inf)
    floor = score.max() + (math.log(min_p) if min_p else -math.inf)
    if top_p < 1:
        ordered = largest(score, int((score > -math.inf).sum().clamp(min=1))).logits
        shares = ordered.softmax(0)
        floor = floor.maximum(ordered[((shares.cumsum(0) - shares < top_p).sum() - 1).clamp(min=0)])
    noise = gumbel_noise(integers[column.SEED_LOW], integers[column.SEED_HIGH], position, columns)
    return columns[(score + noise).masked_fill(score < floor, -math.inf).argmax()]
