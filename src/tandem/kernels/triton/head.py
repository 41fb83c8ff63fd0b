"""Rescores the best screened logits, and reads only those tokens' rows of the output head. See `kernels/head.py`.

A rescored logit is added up in the same order as in `gemm.py`. So the logit has the bits that the whole head would
give, and even a tie between two tokens ends the same way.
"""

import triton
import triton.language as tl
from torch import Tensor

from tandem.kernels.head import EXACT_TOP_K, MARGIN
from tandem.kernels.matrix import Matrix
from tandem.kernels.triton import gemm
from tandem.kernels.triton.common import Pointer, Value, dot, largest, pdl_begin
from tandem.kernels.triton.tuning import Tuning

_MARGIN, _BEST = tl.constexpr(MARGIN), tl.constexpr(EXACT_TOP_K)
_LOWEST = tl.constexpr(float("-inf"))
_GROUPS = tl.constexpr(256)
"""The vocabulary is divided into this many groups of tokens, and one program takes each group."""
_RUN = tl.constexpr(8)
"""Tokens go to the groups in turn, in runs of this many. The likely tokens lie close together at the front of the
vocabulary, so groups of neighbours would leave most of the rescoring to a few programs."""


@triton.jit
def _group_tokens(group: Value, TOKENS: tl.constexpr) -> Value:
    places = tl.arange(0, TOKENS)
    return (places // _RUN * _GROUPS + group) * _RUN + places % _RUN


@triton.jit
def lower_bound_kernel(
    logits: Pointer, hidden: Pointer, errors: Pointer, spreads: Pointer, peaks: Pointer,
    VOCAB: tl.constexpr, HIDDEN: tl.constexpr, HIDDEN_BLOCK: tl.constexpr, TOKENS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Find the highest lower bound among one group's logits in one row.

    A token's margin is its entry in `errors` times the row's spread, which this kernel stores too.
    """
    pdl_begin(PDL)
    group, row, dims = tl.program_id(0), tl.program_id(1), tl.arange(0, HIDDEN_BLOCK)
    x = tl.load(hidden + row * HIDDEN + dims, mask=dims < HIDDEN, other=0.0).to(tl.float32)
    spread = _MARGIN * tl.sqrt(tl.sum(x * x))
    tokens = _group_tokens(group, TOKENS)
    lower = tl.load(logits + row * VOCAB + tokens, mask=tokens < VOCAB, other=_LOWEST)
    lower -= spread * tl.load(errors + tokens, mask=tokens < VOCAB, other=0.0)
    tl.store(peaks + row * _GROUPS + group, tl.max(lower))
    tl.store(spreads + row, spread, mask=group == 0)


@triton.jit
def floor_kernel(peaks: Pointer, floors: Pointer, BLOCK: tl.constexpr, PDL: tl.constexpr) -> None:
    """Find a level that the row's `EXACT_TOP_K` best logits surely reach: that many groups have a token above it."""
    pdl_begin(PDL)
    row = tl.program_id(0)
    best = largest(tl.load(peaks + row * _GROUPS + tl.arange(0, _GROUPS)), _BEST, BLOCK)[0]
    tl.store(floors + row, tl.sum(tl.where(tl.arange(0, BLOCK) == _BEST - 1, best, 0.0)))


@triton.jit
def _exact_logits(
    hidden: Pointer, head: Pointer, tokens: Value, rows: Value, split_inputs: Value,
    VOCAB: tl.constexpr, HIDDEN: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr,
) -> Value:  # fmt: skip
    """Return these tokens' logits as [tokens, BLOCK_M]. Each split of the inputs is summed alone, as in the GEMM."""
    batch = tl.arange(0, BLOCK_M)
    total = tl.zeros((tokens.shape[0], BLOCK_M), tl.float32)
    for split_start in range(0, HIDDEN, split_inputs):
        acc = tl.zeros_like(total)
        for step in range(0, split_inputs, BLOCK_K):
            inputs = tl.multiple_of(split_start + step, BLOCK_K) + tl.arange(0, BLOCK_K)
            weights = head + tokens.to(tl.int64)[:, None] * HIDDEN + inputs[None, :]
            weights = tl.load(weights, mask=(tokens[:, None] < VOCAB) & (inputs[None, :] < HIDDEN), other=0.0)
            x = hidden + batch[None, :] * HIDDEN + inputs[:, None]
            acc = dot(weights, tl.load(x, mask=(batch[None, :] < rows) & (inputs[:, None] < HIDDEN), other=0.0), acc)
        total += acc
    return total


@triton.jit(do_not_specialize=["rows"])
def rescore_kernel(
    logits: Pointer, hidden: Pointer, head: Pointer, errors: Pointer, spreads: Pointer, floors: Pointer,
    rows: Value, split_inputs: Value, VOCAB: tl.constexpr, HIDDEN: tl.constexpr, TOKENS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Rescore the tokens of one group whose upper bound is above the floor in any row, BLOCK_N tokens at a time."""
    pdl_begin(PDL)
    tokens = _group_tokens(tl.program_id(0), TOKENS)
    error = tl.load(errors + tokens, mask=tokens < VOCAB, other=0.0)
    waiting = tl.full((TOKENS,), VOCAB, tl.int32)
    for row in range(rows):
        screened = tl.load(logits + row * VOCAB + tokens, mask=tokens < VOCAB, other=_LOWEST)
        waiting = tl.where(screened + tl.load(spreads + row) * error > tl.load(floors + row), tokens, waiting)

    count, lanes, batch = tl.sum((waiting < VOCAB).to(tl.int32)), tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_M)
    for done in range(0, count, BLOCK_N):
        chosen = tl.full((BLOCK_N,), VOCAB, tl.int32)
        for lane in range(tl.minimum(count - done, BLOCK_N)):
            token = tl.min(waiting)
            chosen, waiting = tl.where(lanes == lane, token, chosen), tl.where(waiting == token, VOCAB, waiting)
        exact = _exact_logits(hidden, head, chosen, rows, split_inputs, VOCAB, HIDDEN, BLOCK_M, BLOCK_K)
        inside = (chosen[:, None] < VOCAB) & (batch[None, :] < rows)
        tl.store(logits + batch[None, :] * VOCAB + chosen[:, None], exact, mask=inside)


def rescore(tuning: Tuning, logits: Tensor, hidden: Tensor, head: Tensor, errors: Tensor) -> None:
    (rows, vocab), width, tile = logits.shape, hidden.shape[1], tuning.rescore
    tokens = max(triton.next_power_of_2(triton.cdiv(vocab, _GROUPS.value)), _RUN.value)
    spreads, floors, peaks = logits.new_empty(rows), logits.new_empty(rows), logits.new_empty((rows, _GROUPS.value))
    lower_bound_kernel[(_GROUPS.value, rows)](
        logits, hidden, errors, spreads, peaks, vocab, width, triton.next_power_of_2(width), tokens,
        **tuning.launch(tuning.score_warps),
    )  # fmt: skip
    floor_kernel[(rows,)](peaks, floors, triton.next_power_of_2(EXACT_TOP_K), **tuning.launch(1))
    split_inputs = triton.cdiv(width, tile.columns) // gemm.split_k(tuning, Matrix("dense", head)) * tile.columns
    rescore_kernel[(_GROUPS.value,)](
        logits, hidden, head, errors, spreads, floors, rows, split_inputs, vocab, width, tokens,
        gemm.row_tile(tuning, rows), tile.rows, tile.columns, **tuning.launch(tile.warps, tile.stages, matrix=True),
    )  # fmt: skip
