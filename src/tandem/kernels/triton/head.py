"""Rescores the best screened logits, and reads only those tokens' rows of the output head. See `kernels/head.py`."""

import triton
import triton.language as tl
from torch import Tensor

from tandem.kernels.head import EXACT_TOP_K, MARGIN
from tandem.kernels.triton.common import Pointer, Value, pdl_begin
from tandem.kernels.triton.dflash import top_k
from tandem.kernels.triton.tuning import Tuning

_MARGIN = tl.constexpr(MARGIN)
_INFINITY = tl.constexpr(float("inf"))
_TOKENS = tl.constexpr(512)
"""How many tokens one program looks at."""
_RUN = tl.constexpr(8)
"""Tokens go to the programs in turn, in runs of this many. The likely tokens lie close together at the front of the
vocabulary, so a program with 512 neighbours would have to rescore most of them alone."""


@triton.jit
def _floor(
    best_logits: Pointer, best_tokens: Pointer, errors: Pointer, spread: Value, COUNT: tl.constexpr, BLOCK: tl.constexpr
) -> Value:
    """Return the lowest lower bound among a row's best screened tokens."""
    lanes = tl.arange(0, BLOCK)
    tokens = tl.load(best_tokens + lanes, mask=lanes < COUNT, other=0)
    logits = tl.load(best_logits + lanes, mask=lanes < COUNT, other=_INFINITY)
    return tl.min(logits - spread * tl.load(errors + tokens))


@triton.jit
def rescore_kernel(
    logits: Pointer, hidden: Pointer, head: Pointer, errors: Pointer, best_logits: Pointer, best_tokens: Pointer,
    VOCAB: tl.constexpr, HIDDEN: tl.constexpr, HIDDEN_BLOCK: tl.constexpr, COUNT: tl.constexpr,
    COUNT_BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_begin(PDL)
    row, dims = tl.program_id(1).to(tl.int64), tl.arange(0, HIDDEN_BLOCK)
    x = tl.load(hidden + row * HIDDEN + dims, mask=dims < HIDDEN, other=0.0).to(tl.float32)
    spread = _MARGIN * tl.sqrt(tl.sum(x * x))
    floor = _floor(best_logits + row * COUNT, best_tokens + row * COUNT, errors, spread, COUNT, COUNT_BLOCK)

    places = tl.arange(0, _TOKENS)
    tokens = (places // _RUN * tl.num_programs(0) + tl.program_id(0)) * _RUN + places % _RUN
    upper = tl.load(logits + row * VOCAB + tokens, mask=tokens < VOCAB, other=-_INFINITY)
    upper += spread * tl.load(errors + tokens, mask=tokens < VOCAB, other=0.0)
    waiting = tl.where(upper > floor, tokens, VOCAB)
    token = tl.min(waiting)
    while token < VOCAB:
        weights = tl.load(head + token.to(tl.int64) * HIDDEN + dims, mask=dims < HIDDEN, other=0.0)
        tl.store(logits + row * VOCAB + token, tl.sum(x * weights.to(tl.float32)))
        waiting = tl.where(waiting == token, VOCAB, waiting)
        token = tl.min(waiting)


def rescore(tuning: Tuning, logits: Tensor, hidden: Tensor, head: Tensor, errors: Tensor) -> None:
    (rows, vocab), width = logits.shape, hidden.shape[1]
    count = min(EXACT_TOP_K, vocab)
    best = top_k(tuning, logits[None], count)
    rescore_kernel[(triton.cdiv(vocab, _TOKENS.value), rows)](
        logits, hidden, head, errors, best.logits, best.tokens,
        vocab, width, triton.next_power_of_2(width), count, triton.next_power_of_2(count),
        **tuning.launch(tuning.row_warps),
    )  # fmt: skip
