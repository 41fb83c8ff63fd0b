"""Samples with exact top-k, top-p and min-p in two launches, with no sort.

The first adjusts the logits and notes the largest of each group of 128. The best k tokens lie in the best k groups,
so the second nearly always looks at those alone; otherwise it bisects for the cut-off over the whole row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.contracts.pools import SAMPLING_COLUMNS
from tandem.kernels import metadata
from tandem.kernels.metadata import SamplingRows, SamplingTables
from tandem.kernels.reference.sampling import LARGEST_SCORE
from tandem.kernels.triton.common import Pointer, Value, global_memory_barrier, load_split_sum, pdl_begin, split_stride
from tandem.kernels.triton.tuning import Tuning

_USUAL_SPANS = 64
"""One build of the kernels serves up to this many sequences."""
_GROUP = tl.constexpr(128)
_BEST_GROUPS = tl.constexpr(64)
_FINALISTS = tl.constexpr(128)
_INFINITY = tl.constexpr(float("inf"))
_LARGEST = tl.constexpr(LARGEST_SCORE)
_COLUMNS = tl.constexpr(SAMPLING_COLUMNS)
_TEMPERATURE, _TOP_P = tl.constexpr(metadata.TEMPERATURE), tl.constexpr(metadata.TOP_P)
_MIN_P, _PRESENCE = tl.constexpr(metadata.MIN_P), tl.constexpr(metadata.PRESENCE)
_FREQUENCY, _REPETITION = tl.constexpr(metadata.FREQUENCY), tl.constexpr(metadata.REPETITION)
_TOP_K, _HAS_PENALTIES = tl.constexpr(metadata.TOP_K), tl.constexpr(metadata.HAS_PENALTIES)
_SEED_LOW, _SEED_HIGH = tl.constexpr(metadata.SEED_LOW), tl.constexpr(metadata.SEED_HIGH)
_FIRST_STOP = tl.constexpr(metadata.FIRST_STOP)
_IN_PROMPT, _STOPS = tl.constexpr(metadata.IN_PROMPT), tl.constexpr(metadata.STOPS)


@triton.jit
def _find_span(offsets: Pointer, sequences: Value, row: Value, SPANS: tl.constexpr) -> tuple:
    """Return a row's span and its index in that span, as `Spans.row_index` does. SPANS is at least `sequences`."""
    spans = tl.arange(0, SPANS)
    span = tl.sum((tl.load(offsets + spans, mask=spans < sequences, other=row + 1) <= row).to(tl.int32)) - 1
    return span, row - tl.load(offsets + span)


@triton.jit(do_not_specialize=["sequences"])
def score_kernel(
    logits: Pointer, floats: Pointer, integers: Pointer, token_counts: Pointer, bias: Pointer,
    inputs: Pointer, masks: Pointer, masked_rows: Pointer, draft_vocab: Pointer,
    scores: Pointer, peaks: Pointer, masses: Pointer,
    slots: Pointer, starts: Pointer, lengths: Pointer, offsets: Pointer, known_counts: Pointer,
    split_stride: Value, sequences: Value, SPANS: tl.constexpr,
    LOGITS: tl.constexpr, COUNT: tl.constexpr, VOCAB: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr,
    DRAFT_VOCAB: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_begin(PDL)
    row = tl.program_id(1).to(tl.int64)
    span, step = _find_span(offsets, sequences, row, SPANS)
    if step >= tl.load(lengths + span):
        return
    slot = tl.load(slots + span)
    floats, integers = floats + slot * _COLUMNS, integers + slot * _COLUMNS
    groups = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    columns = groups[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
    allowed = columns < COUNT
    score = load_split_sum(logits + row * LOGITS + columns, allowed, split_stride, SPLITS)
    finite = tl.abs(score) < _INFINITY
    if DRAFT_VOCAB:
        tokens, masked = tl.load(draft_vocab + columns, mask=allowed, other=-1).to(tl.int32), 0
        allowed = tokens >= 0
    else:
        tokens, masked = columns, tl.load(masked_rows + row)
        if masked != 0:
            words = tl.load(masks + row * ((VOCAB + 31) // 32) + tokens // 32, mask=allowed, other=0)
            allowed = (words >> (tokens % 32)) & 1 != 0
            allowed &= columns < COUNT
    if tl.load(integers + _HAS_PENALTIES) != 0:
        counts = tl.load(token_counts + slot * VOCAB + tokens, mask=allowed, other=0)
        score += tl.load(bias + slot * VOCAB + tokens, mask=allowed, other=0.0)
        uses = counts & (_STOPS - 1)
        if not DRAFT_VOCAB:
            for draft in range(tl.load(known_counts + span), step + 1):
                uses += (tokens == tl.load(inputs + row - step + draft)).to(tl.int32)
        repetition = tl.load(floats + _REPETITION)
        repeated = tl.where(score > 0, score / repetition, score * repetition)
        score = tl.where((uses > 0) | (counts & _IN_PROMPT != 0), repeated, score)
        score -= tl.load(floats + _FREQUENCY) * uses + tl.where(uses > 0, tl.load(floats + _PRESENCE), 0.0)
        score = tl.minimum(tl.maximum(score, -_LARGEST), _LARGEST)
        if (tl.load(starts + span) + step + 1 < tl.load(integers + _FIRST_STOP)) & (masked == 0):
            allowed &= counts & _STOPS == 0
    temperature = tl.load(floats + _TEMPERATURE)
    score = tl.where(allowed, score / tl.where(temperature > 0, temperature, 1.0), -_INFINITY)
    score = tl.where(finite, score, _INFINITY)  # a fault outscores everything, which is how the next kernel sees it
    peak = tl.max(score, 1)
    mass = tl.sum(tl.where(allowed & finite, tl.exp(score - peak[:, None]), 0.0), 1)
    tl.store(scores + row * GROUPS * _GROUP + columns, score)
    tl.store(peaks + row * GROUPS + groups, peak)
    tl.store(masses + row * GROUPS + groups, mass)


@triton.jit
def _mix(word: Value) -> Value:
    word = (word ^ (word >> 16)) * 0x21F0AAAD
    word = (word ^ (word >> 15)) * 0x735A2D97
    return word ^ (word >> 15)


@triton.jit
def noise_keys(integers: Pointer, position: Value) -> tuple:
    """Derive the two keys of the noise at `position` from a slot's seed."""
    first = _mix(tl.load(integers + _SEED_LOW).to(tl.uint32) ^ _mix(position.to(tl.uint32) + 1))
    return first, _mix(tl.load(integers + _SEED_HIGH).to(tl.uint32) ^ _mix(first + 1))


@triton.jit
def gumbel_noise(tokens: Value, first: Value, second: Value) -> Value:
    bits = _mix(_mix(tokens.to(tl.uint32) ^ first) + second)
    return -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) * (1.0 / 8388608.0)))


@triton.jit
def _best(
    score: Value, kept: Value, columns: Value, draft_vocab: Pointer, first: Value, second: Value, noisy: Value,
    DRAFT_VOCAB: tl.constexpr,
) -> tuple:  # fmt: skip
    """Return the largest score plus noise among those kept, and its token."""
    tokens = tl.load(draft_vocab + columns, mask=kept, other=0).to(tl.int32) if DRAFT_VOCAB else columns
    score = tl.where(kept, score + tl.where(noisy, gumbel_noise(tokens, first, second), 0.0), -_INFINITY)
    best = tl.max(score)
    return best, tl.min(tl.where(score == best, tokens, 0x7FFFFFFF))


@triton.jit
def _rank_bits(score: Value) -> Value:
    """Integers in [0, 2^32) in the order of the floats."""
    bits = score.to(tl.int32, bitcast=True)
    return (bits ^ ((bits >> 31) | -0x80000000)).to(tl.uint32, bitcast=True)


@triton.jit
def _reaching(
    scores: Pointer, level: Value, top: Value, SIZE: tl.constexpr, BLOCK: tl.constexpr, MASS: tl.constexpr
) -> Value:
    """Return how many scores, or how much of their mass, reach `level`."""
    acc = tl.zeros((BLOCK,), tl.float32)
    for block_start in range(0, SIZE, BLOCK):
        columns = block_start + tl.arange(0, BLOCK)
        score = tl.load(scores + columns, mask=columns < SIZE, other=-_INFINITY)
        acc += tl.where(_rank_bits(score) >= level, tl.exp(score - top) if MASS else 1.0, 0.0)
    return tl.sum(acc)


@triton.jit
def _highest_level(
    scores: Pointer, wanted: Value, top: Value, SIZE: tl.constexpr, BLOCK: tl.constexpr, MASS: tl.constexpr
) -> Value:
    level, bit = tl.zeros((), tl.uint32), tl.full((), 0x80000000, tl.uint32)
    for _ in range(32):
        attempt, bit = level | bit, bit >> 1
        level = tl.where(_reaching(scores, attempt, top, SIZE, BLOCK, MASS) >= wanted, attempt, level)
    return level


@triton.jit(do_not_specialize=["sequences"])
def pick_kernel(
    scores: Pointer, peaks: Pointer, masses: Pointer, floats: Pointer, integers: Pointer, draft_vocab: Pointer,
    lists: Pointer, out: Pointer, slots: Pointer, starts: Pointer, lengths: Pointer, offsets: Pointer,
    sequences: Value, SPANS: tl.constexpr,
    GROUPS: tl.constexpr, GROUP_BLOCK: tl.constexpr, BLOCK: tl.constexpr, DRAFT_VOCAB: tl.constexpr,
    SHORTCUT: tl.constexpr, ISA: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_begin(PDL)
    row = tl.program_id(0).to(tl.int64)
    span, step = _find_span(offsets, sequences, row, SPANS)
    if step >= tl.load(lengths + span):
        tl.store(out + row, 0)
        return
    slot = tl.load(slots + span)
    floats, integers = floats + slot * _COLUMNS, integers + slot * _COLUMNS
    scores, lists = scores + row * GROUPS * _GROUP, lists + row * (_BEST_GROUPS + _FINALISTS)
    groups = tl.arange(0, GROUP_BLOCK)
    peak = tl.load(peaks + row * GROUPS + groups, mask=groups < GROUPS, other=-_INFINITY)
    mass = tl.load(masses + row * GROUPS + groups, mask=groups < GROUPS, other=0.0)
    top = tl.max(peak)
    if tl.abs(top) == _INFINITY:
        tl.store(out + row, tl.where(top > 0, -1, 0))
        return
    noisy = tl.load(floats + _TEMPERATURE) > 0
    top_k, top_p = tl.where(noisy, tl.load(integers + _TOP_K), 1).to(tl.int32), tl.load(floats + _TOP_P)
    floor = top + tl.log(tl.load(floats + _MIN_P))
    first, second = noise_keys(integers, tl.load(starts + span) + step + 1)
    whole_mass = tl.sum(mass * tl.exp(peak - top))

    token = tl.full((), -1, tl.int32)
    if SHORTCUT and (top_k <= _BEST_GROUPS) & ((top_k > 0) | (top_p < 1)):
        # Any level that `wanted` groups reach will do, so the search ends as soon as few enough do.
        wanted = tl.where(top_k > 0, top_k, _BEST_GROUPS // 2)
        peak_bits, level = _rank_bits(peak), _rank_bits(tl.full((), -3e38, tl.float32))
        ceiling, count = _rank_bits(top) + 1, tl.sum((peak_bits >= level).to(tl.int32))
        while (count > tl.minimum(wanted + 8, _BEST_GROUPS)) & (ceiling - level > 1):
            attempt = level + ((ceiling - level) >> 1)
            reached = tl.sum((peak_bits >= attempt).to(tl.int32))
            level, ceiling = tl.where(reached >= wanted, attempt, level), tl.where(reached >= wanted, ceiling, attempt)
            count = tl.where(reached >= wanted, reached, count)
        if count <= _BEST_GROUPS:
            chosen = peak_bits >= level
            tl.store(lists + tl.cumsum(chosen.to(tl.int32), 0) - 1, groups, mask=chosen)
            global_memory_barrier(ISA)
            listed = tl.arange(0, _BEST_GROUPS)[:, None]
            columns = tl.load(lists + listed, mask=listed < count, other=0) * _GROUP + tl.arange(0, _GROUP)[None, :]
            passes = (_rank_bits(tl.load(scores + columns)) >= level) & (listed < count)
            by_group = tl.sum(passes.to(tl.int32), 1)
            finalists = tl.sum(by_group)
            if finalists <= _FINALISTS:
                indices = (tl.cumsum(by_group, 0) - by_group)[:, None] + tl.cumsum(passes.to(tl.int32), 1) - 1
                tl.store(lists + _BEST_GROUPS + indices, columns, mask=passes)
                global_memory_barrier(ISA)
                lanes = tl.arange(0, _FINALISTS)
                final = tl.load(lists + _BEST_GROUPS + lanes, mask=lanes < finalists, other=0)
                score = tl.load(scores + final, mask=lanes < finalists, other=-_INFINITY)
                share, beaten = tl.exp(score - top), score[None, :] > score[:, None]
                kept = (lanes < finalists) & (tl.sum(beaten.to(tl.int32), 1) < tl.where(top_k > 0, top_k, _FINALISTS))
                kept_mass = tl.sum(tl.where(kept, share, 0.0))
                needed = top_p * tl.where(top_k > 0, kept_mass, whole_mass)
                if kept_mass >= needed:
                    above = tl.sum(tl.where(beaten, share[None, :], 0.0), 1)
                    kept &= ((above < tl.where(top_p < 1, needed, _INFINITY)) | (score == top)) & (score >= floor)
                    token = _best(score, kept, final, draft_vocab, first, second, noisy, DRAFT_VOCAB)[1]
    if token < 0:
        cut = tl.zeros((), tl.uint32)
        if (top_k > 0) & noisy:  # greedy picking needs no cut
            cut = _highest_level(scores, top_k, top, GROUPS * _GROUP, BLOCK, False)
            whole_mass = _reaching(scores, cut, top, GROUPS * _GROUP, BLOCK, True)
        if (top_p < 1) & noisy:
            nucleus = _highest_level(scores, top_p * whole_mass, top, GROUPS * _GROUP, BLOCK, True)
            cut = tl.minimum(tl.maximum(cut, nucleus), _rank_bits(top))
        best_score = tl.full((), -_INFINITY, tl.float32)
        for block_start in range(0, GROUPS * _GROUP, BLOCK):
            block = block_start + tl.arange(0, BLOCK)
            values = tl.load(scores + block, mask=block < GROUPS * _GROUP, other=-_INFINITY)
            alive = (_rank_bits(values) >= cut) & (values >= floor) & (values > -_INFINITY)
            best, best_token = _best(values, alive, block, draft_vocab, first, second, noisy, DRAFT_VOCAB)
            token, best_score = tl.where(best > best_score, best_token, token), tl.maximum(best, best_score)
    tl.store(out + row, token)


def sample(tuning: Tuning, logits: Tensor, tables: SamplingTables, rows: SamplingRows) -> Tensor:
    splits, count, width = logits.shape
    spans, vocab, block = rows.spans, tables.token_counts.shape[1], 16
    columns = vocab if rows.columns is None else len(rows.columns)
    span_count = len(spans.slot), max(_USUAL_SPANS, triton.next_power_of_2(len(spans.slot)))
    groups = triton.cdiv(columns, _GROUP.value * block) * block
    scores = logits.new_empty((count, groups * _GROUP.value), dtype=torch.float32)
    peaks, masses = scores.new_empty((count, groups)), scores.new_empty((count, groups))
    optional = [scores if part is None else part for part in (rows.tokens, rows.masks, rows.masked, rows.columns)]
    score_kernel[(groups // block, count)](
        logits, tables.floats, tables.integers, tables.token_counts, tables.bias, *optional, scores, peaks, masses,
        spans.slot, spans.start, spans.length, spans.offset, spans.num_known, split_stride(logits), *span_count,
        width, columns, vocab, groups, block, rows.columns is not None, splits, **tuning.launch(tuning.score_warps),
    )  # fmt: skip
    lists = scores.new_empty((count, _BEST_GROUPS.value + _FINALISTS.value), dtype=torch.int32)
    out = scores.new_empty(count, dtype=torch.int64)
    pick_kernel[(count,)](
        scores, peaks, masses, tables.floats, tables.integers, optional[-1], lists, out,
        spans.slot, spans.start, spans.length, spans.offset, *span_count,
        groups, triton.next_power_of_2(groups), 4096, rows.columns is not None, not tuning.plain, tuning.isa,
        **tuning.launch(2 * tuning.row_warps),
    )  # fmt: skip
    return out
