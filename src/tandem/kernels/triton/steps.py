"""Does a decode step's bookkeeping in one launch before the layers and one after. PyTorch takes about fifty."""

import triton
import triton.language as tl
from torch import Tensor

from tandem.kernels import metadata
from tandem.kernels.metadata import DecodeInput, DecodeMetadata, DecodeOutput, SlotState
from tandem.kernels.triton.common import Pointer, Value, pdl_wait
from tandem.kernels.triton.tuning import Tuning

_DEVICE_FED, _STOPS = tl.constexpr(metadata.DEVICE_FED), tl.constexpr(metadata.STOPS)


@triton.jit(do_not_specialize=["next_pitch"])
def prepare_decode_kernel(
    state_len: Pointer, position: Pointer, max_len: Pointer, rope_shift: Pointer, next_tokens: Pointer,
    slots: Pointer, host_starts: Pointer, host_lengths: Pointer, offsets: Pointer, host_known: Pointer,
    host_tokens: Pointer,
    starts: Pointer, rooms: Pointer, lengths: Pointer, known_counts: Pointer, tokens: Pointer, positions: Pointer,
    next_pitch: Value, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    span, index = tl.program_id(0), tl.arange(0, BLOCK)
    slot, start, host_length = tl.load(slots + span), tl.load(host_starts + span), tl.load(host_lengths + span)
    rows, is_real = tl.load(offsets + span) + index, index < host_length
    device_fed = tl.load(next_tokens + slot * next_pitch + index, mask=is_real)
    host_fed = tl.load(host_tokens + rows, mask=is_real)
    tl.store(tokens + rows, tl.where(start == _DEVICE_FED, device_fed, host_fed), mask=is_real)
    start = tl.where(start == _DEVICE_FED, tl.load(position + slot), start)
    room = tl.maximum(tl.load(max_len + slot) - 1 - start, 0)
    length = tl.minimum(host_length, room)
    tl.store(starts + span, start)
    tl.store(rooms + span, room)
    tl.store(lengths + span, length)
    tl.store(known_counts + span, tl.minimum(tl.load(host_known + span), length))
    tl.store(positions + rows, start + tl.load(rope_shift + slot) + index, mask=is_real)
    tl.store(state_len + slot, tl.minimum(tl.load(state_len + slot), start))


def prepare_decode(tuning: Tuning, slot_state: SlotState, inputs: DecodeInput, step: DecodeMetadata) -> None:
    prepare_decode_kernel[(len(inputs.slot),)](
        *slot_state, *inputs, *step, slot_state.next_tokens.stride(0), _block(slot_state), **tuning.launch(1)
    )


@triton.jit(do_not_specialize=["next_pitch"])
def accept_drafts_kernel(
    position: Pointer, max_len: Pointer, next_tokens: Pointer, slots: Pointer, offsets: Pointer,
    starts: Pointer, lengths: Pointer, known_counts: Pointer, tokens: Pointer, sampled: Pointer, token_counts: Pointer,
    accepted_counts: Pointer, non_finite_flags: Pointer, final_tokens: Pointer, next_pitch: Value,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_wait(PDL)
    span, index = tl.program_id(0), tl.arange(0, BLOCK)
    slot, offset, length = tl.load(slots + span), tl.load(offsets + span), tl.load(lengths + span)
    after, is_real = index + 1, index < length
    first = tl.load(tokens + offset, mask=length > 0, other=0)
    following = tl.load(tokens + offset + after, mask=after < length, other=0)
    picked = tl.load(sampled + offset + index, mask=is_real, other=0)
    is_sampled = is_real & (after >= tl.load(known_counts + span))
    produced = tl.where(is_sampled, tl.maximum(picked, 0), following)
    counters = token_counts + slot * VOCAB + produced
    stops = tl.load(counters, mask=is_sampled, other=0) & _STOPS != 0
    num_accepted = tl.minimum(tl.min(tl.where(stops | (produced != following), after, BLOCK)), length)
    emitted = is_sampled & (after <= num_accepted)
    tl.atomic_add(counters, 1, mask=emitted, sem="relaxed")

    non_finite, stopped = tl.min(picked) < 0, tl.max((stops & emitted).to(tl.int32)) > 0
    tl.store(accepted_counts + span, num_accepted)
    tl.store(non_finite_flags + span, non_finite.to(tl.int64))
    tl.store(final_tokens + offset + span, first)
    tl.store(final_tokens + offset + span + after, produced, mask=is_real)
    tl.store(position + slot, tl.load(starts + span) + num_accepted)
    tl.store(next_tokens + slot * next_pitch, tl.sum(tl.where(after == num_accepted, produced, 0)))
    tl.store(max_len + slot, 0, mask=non_finite | stopped)


def accept_drafts(
    tuning: Tuning,
    slot_state: SlotState,
    inputs: DecodeInput,
    step: DecodeMetadata,
    sampled: Tensor,
    token_counts: Tensor,
    output: DecodeOutput,
) -> None:
    accept_drafts_kernel[(len(inputs.slot),)](
        slot_state.position, slot_state.max_len, slot_state.next_tokens, inputs.slot, inputs.offset,
        step.start, step.length, step.num_known, step.tokens, sampled, token_counts, *output,
        slot_state.next_tokens.stride(0), token_counts.shape[1], _block(slot_state), **tuning.launch(1),
    )  # fmt: skip


def _block(slot_state: SlotState) -> int:
    """Return a block that holds the longest span. One build then serves every usual length."""
    return max(32, triton.next_power_of_2(slot_state.next_tokens.shape[1]))
