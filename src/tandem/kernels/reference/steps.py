"""Defines the bookkeeping before and after a decode step's layers. Neither function waits for the device."""

import torch
from torch import Tensor

from tandem.kernels.metadata import DEVICE_FED, STOPS, DecodeInput, DecodeMetadata, DecodeOutput, SlotState


def prepare_decode(slot_state: SlotState, inputs: DecodeInput, step: DecodeMetadata) -> None:
    """Fill `step` from the inputs and, for device-fed spans, from what the slot's last step left."""
    slot, device_fed = inputs.slot, inputs.start == DEVICE_FED
    torch.where(device_fed, slot_state.position[slot], inputs.start, out=step.start)
    torch.clamp(slot_state.max_len[slot] - 1 - step.start, min=0, out=step.room)
    torch.minimum(inputs.length, step.room, out=step.length)
    torch.minimum(inputs.num_known, step.length, out=step.num_known)
    # A span at position 0 owns nothing of what the slot held before.
    slot_state.state_len.index_copy_(0, slot, torch.minimum(slot_state.state_len[slot], step.start))

    row = torch.arange(len(inputs.tokens), device=slot.device)
    span = (row[:, None] >= inputs.offset[1:]).sum(1)
    index = row - inputs.offset[span]
    is_real = index < inputs.length[span]
    from_device = slot_state.next_tokens[slot[span], index * is_real]
    torch.where(is_real, torch.where(device_fed[span], from_device, inputs.tokens), step.tokens, out=step.tokens)
    torch.where(is_real, (step.start + slot_state.rope_shift[slot])[span] + index, step.positions, out=step.positions)


def accept_drafts(
    slot_state: SlotState,
    inputs: DecodeInput,
    step: DecodeMetadata,
    sampled: Tensor,
    token_counts: Tensor,
    output: DecodeOutput,
) -> None:
    """Accept the drafts that equal the token that was sampled in their place, up to the first stop token.

    `sampled` [rows] has the token that follows each row, or -1 for a row that was not finite. Say a span's tokens are
    [a, b, c, d], of which only a is known, and its samples are [b, c, x, y]. Then b and c were right and d was not.
    Three rows are accepted, the final tokens are [a, b, c, x], and the slot's next step starts from x.
    """
    slot, rows = inputs.slot, len(sampled)
    # From here on the tensors are [sequences, longest span]. `after` counts a span's rows up to and including each.
    after = torch.arange(1, slot_state.next_tokens.shape[1] + 1, device=slot.device)
    row, is_real = (inputs.offset[:, None] + after - 1) % rows, after <= step.length[:, None]
    tokens, sampled = step.tokens[row], sampled[row] * is_real
    following, is_sampled = tokens.roll(-1, 1), is_real & (after >= step.num_known[:, None])
    produced = torch.where(is_sampled, sampled.clamp(min=0), following)
    counters = produced.add(slot[:, None], alpha=token_counts.shape[1])
    stops = (token_counts.view(-1)[counters] & STOPS).bool() & is_sampled
    ends = stops | (produced != following) | (after >= step.length[:, None])
    num_accepted = torch.minimum(ends.to(torch.uint8).argmax(1) + 1, step.length, out=output.num_accepted)
    emitted = is_sampled & (after <= num_accepted[:, None])
    token_counts.view(-1).index_add_(0, counters.flatten(), emitted.flatten().int())

    # A graph cannot leave writes out, so the entries past a span's end repeat the write of its first token.
    first_entry = inputs.offset + torch.arange(len(slot), device=slot.device)
    first_token = tokens[:, :1] * is_real[:, :1]
    output.tokens.index_copy_(0, first_entry, first_token[:, 0])
    output.tokens[first_entry[:, None] + after * is_real] = torch.where(is_real, produced, first_token)
    non_finite = (sampled < 0).any(1)
    output.non_finite.copy_(non_finite)

    slot_state.position.index_copy_(0, slot, step.start + num_accepted)
    slot_state.next_tokens[:, 0].index_copy_(0, slot, output.tokens[first_entry + num_accepted])
    has_ended = non_finite | (stops & emitted).any(1)
    slot_state.max_len.index_copy_(0, slot, slot_state.max_len[slot].masked_fill_(has_ended, 0))
