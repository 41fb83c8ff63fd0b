"""A decode step's bookkeeping in one launch before the layers and one after, where PyTorch takes about fifty."""

import triton
import triton.language as tl
from torch import Tensor

from tandem.kernels import metadata
from tandem.kernels.metadata import Ledger, Orders, Step
from tandem.kernels.triton.common import Pointer, Value, await_predecessor
from tandem.kernels.triton.tuning import Tuning

_CHAINED, _STOPS = tl.constexpr(metadata.CHAINED), tl.constexpr(metadata.STOPS)


@triton.jit(do_not_specialize=["width", "next_pitch"])
def open_step_kernel(
    settled: Pointer, position: Pointer, max_len: Pointer, rope_shift: Pointer, next_tokens: Pointer,
    slots: Pointer, given_starts: Pointer, given_lengths: Pointer, given_knowns: Pointer, given_tokens: Pointer,
    starts: Pointer, rooms: Pointer, lengths: Pointer, knowns: Pointer, tokens: Pointer, positions: Pointer,
    width: Value, next_pitch: Value, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_predecessor(OVERLAP)
    span, rows = tl.program_id(0), tl.arange(0, BLOCK)
    slot, start, inside = tl.load(slots + span), tl.load(given_starts + span), rows < width
    chained = tl.load(next_tokens + slot * next_pitch + rows, mask=inside)
    given = tl.load(given_tokens + span * width + rows, mask=inside)
    tl.store(tokens + span * width + rows, tl.where(start == _CHAINED, chained, given), mask=inside)
    start = tl.where(start == _CHAINED, tl.load(position + slot), start)
    room = tl.maximum(tl.load(max_len + slot) - 1 - start, 0)
    length = tl.minimum(tl.load(given_lengths + span), room)
    tl.store(starts + span, start)
    tl.store(rooms + span, room)
    tl.store(lengths + span, length)
    tl.store(knowns + span, tl.minimum(tl.load(given_knowns + span), length))
    tl.store(positions + span * width + rows, start + tl.load(rope_shift + slot) + rows, mask=inside)
    tl.store(settled + slot, tl.minimum(tl.load(settled + slot), start))


def open_step(tuning: Tuning, ledger: Ledger, orders: Orders, step: Step) -> None:
    sequences, width = step.tokens.shape
    open_step_kernel[(sequences,)](
        *ledger, *orders, *step, width, ledger.next_tokens.stride(0), _block(width), **tuning.launch(1)
    )


@triton.jit(do_not_specialize=["width", "next_pitch", "report_pitch"])
def close_step_kernel(
    position: Pointer, max_len: Pointer, next_tokens: Pointer, slots: Pointer,
    starts: Pointer, lengths: Pointer, knowns: Pointer, tokens: Pointer, sampled: Pointer,
    marks: Pointer, report: Pointer, width: Value, next_pitch: Value, report_pitch: Value,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_predecessor(OVERLAP)
    span, rows = tl.program_id(0), tl.arange(0, BLOCK)
    slot, length, inside, after = tl.load(slots + span), tl.load(lengths + span), rows < width, rows + 1
    first, following = tl.load(tokens + span * width), tl.load(tokens + span * width + after % width)
    picked = tl.load(sampled + span * width + rows, mask=inside, other=0)
    open_ended = inside & (after >= tl.load(knowns + span))
    produced = tl.where(open_ended, tl.maximum(picked, 0), following)
    places = marks + slot * VOCAB + produced
    stops = tl.load(places, mask=open_ended, other=0) & _STOPS != 0
    taken = tl.minimum(tl.min(tl.where(stops | (produced != following), after, BLOCK)), length)
    emitted = open_ended & (after <= taken)
    tl.atomic_add(places, 1, mask=emitted, sem="relaxed")

    non_finite, stopped = tl.min(picked) < 0, tl.max((stops & emitted).to(tl.int32)) > 0
    report += span * report_pitch
    tl.store(report, taken)
    tl.store(report + 1, non_finite.to(tl.int64))
    tl.store(report + 2, first)
    tl.store(report + 3 + rows, produced, mask=inside)
    tl.store(position + slot, tl.load(starts + span) + taken)
    tl.store(next_tokens + slot * next_pitch, tl.where(taken > 0, tl.sum(tl.where(after == taken, produced, 0)), first))
    tl.store(max_len + slot, 0, mask=non_finite | stopped)


def close_step(
    tuning: Tuning, ledger: Ledger, slot: Tensor, step: Step, sampled: Tensor, marks: Tensor, report: Tensor
) -> None:
    sequences, width = step.tokens.shape
    close_step_kernel[(sequences,)](
        ledger.position, ledger.max_len, ledger.next_tokens, slot, step.start, step.length, step.known, step.tokens,
        sampled, marks, report, width, ledger.next_tokens.stride(0), report.stride(0),
        marks.shape[1], _block(width), **tuning.launch(1),
    )  # fmt: skip


def _block(width: int) -> int:
    """One build serves every usual width."""
    return max(32, triton.next_power_of_2(width))
