"""A decode step's bookkeeping in one launch before the layers and one after, where PyTorch takes about fifty."""

import triton
import triton.language as tl
from torch import Tensor

from tandem.kernels import metadata
from tandem.kernels.metadata import DecodeInput, DecodeMetadata, SlotState
from tandem.kernels.triton.common import Pointer, Value, pdl_wait
from tandem.kernels.triton.tuning import Tuning

_DEVICE_FED, _STOPS = tl.constexpr(metadata.DEVICE_FED), tl.constexpr(metadata.STOPS)


@triton.jit(do_not_specialize=["width", "next_pitch"])
def prepare_decode_kernel(
    state_len: Pointer, position: Pointer, max_len: Pointer, rope_shift: Pointer, next_tokens: Pointer,
    slots: Pointer, host_starts: Pointer, host_lengths: Pointer, host_verified: Pointer, host_tokens: Pointer,
    starts: Pointer, rooms: Pointer, lengths: Pointer, verified_counts: Pointer, tokens: Pointer, positions: Pointer,
    width: Value, next_pitch: Value, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    span, rows = tl.program_id(0), tl.arange(0, BLOCK)
    slot, start, inside = tl.load(slots + span), tl.load(host_starts + span), rows < width
    device_fed = tl.load(next_tokens + slot * next_pitch + rows, mask=inside)
    host_fed = tl.load(host_tokens + span * width + rows, mask=inside)
    tl.store(tokens + span * width + rows, tl.where(start == _DEVICE_FED, device_fed, host_fed), mask=inside)
    start = tl.where(start == _DEVICE_FED, tl.load(position + slot), start)
    room = tl.maximum(tl.load(max_len + slot) - 1 - start, 0)
    length = tl.minimum(tl.load(host_lengths + span), room)
    tl.store(starts + span, start)
    tl.store(rooms + span, room)
    tl.store(lengths + span, length)
    tl.store(verified_counts + span, tl.minimum(tl.load(host_verified + span), length))
    tl.store(positions + span * width + rows, start + tl.load(rope_shift + slot) + rows, mask=inside)
    tl.store(state_len + slot, tl.minimum(tl.load(state_len + slot), start))


def prepare_decode(tuning: Tuning, slot_state: SlotState, inputs: DecodeInput, step: DecodeMetadata) -> None:
    sequences, width = step.tokens.shape
    prepare_decode_kernel[(sequences,)](
        *slot_state, *inputs, *step, width, slot_state.next_tokens.stride(0), _block(width), **tuning.launch(1)
    )


@triton.jit(do_not_specialize=["width", "next_pitch", "result_pitch"])
def accept_drafts_kernel(
    position: Pointer, max_len: Pointer, next_tokens: Pointer, slots: Pointer,
    starts: Pointer, lengths: Pointer, verified_counts: Pointer, tokens: Pointer, sampled: Pointer,
    token_counts: Pointer, result: Pointer, width: Value, next_pitch: Value, result_pitch: Value,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    span, rows = tl.program_id(0), tl.arange(0, BLOCK)
    slot, length, inside, after = tl.load(slots + span), tl.load(lengths + span), rows < width, rows + 1
    first, following = tl.load(tokens + span * width), tl.load(tokens + span * width + after % width)
    picked = tl.load(sampled + span * width + rows, mask=inside, other=0)
    is_sampled = inside & (after >= tl.load(verified_counts + span))
    produced = tl.where(is_sampled, tl.maximum(picked, 0), following)
    ptrs = token_counts + slot * VOCAB + produced
    stops = tl.load(ptrs, mask=is_sampled, other=0) & _STOPS != 0
    num_accepted = tl.minimum(tl.min(tl.where(stops | (produced != following), after, BLOCK)), length)
    emitted = is_sampled & (after <= num_accepted)
    tl.atomic_add(ptrs, 1, mask=emitted, sem="relaxed")

    non_finite, stopped = tl.min(picked) < 0, tl.max((stops & emitted).to(tl.int32)) > 0
    result += span * result_pitch
    tl.store(result, num_accepted)
    tl.store(result + 1, non_finite.to(tl.int64))
    tl.store(result + 2, first)
    tl.store(result + 3 + rows, produced, mask=inside)
    tl.store(position + slot, tl.load(starts + span) + num_accepted)
    tl.store(
        next_tokens + slot * next_pitch,
        tl.where(num_accepted > 0, tl.sum(tl.where(after == num_accepted, produced, 0)), first),
    )
    tl.store(max_len + slot, 0, mask=non_finite | stopped)


def accept_drafts(
    tuning: Tuning,
    slot_state: SlotState,
    slot: Tensor,
    step: DecodeMetadata,
    sampled: Tensor,
    token_counts: Tensor,
    result: Tensor,
) -> None:
    sequences, width = step.tokens.shape
    accept_drafts_kernel[(sequences,)](
        slot_state.position, slot_state.max_len, slot_state.next_tokens, slot,
        step.start, step.length, step.num_verified, step.tokens, sampled, token_counts, result,
        width, slot_state.next_tokens.stride(0), result.stride(0),
        token_counts.shape[1], _block(width), **tuning.launch(1),
    )  # fmt: skip


def _block(width: int) -> int:
    """One build serves every usual width."""
    return max(32, triton.next_power_of_2(width))
