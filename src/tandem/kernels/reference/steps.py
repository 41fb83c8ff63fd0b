"""The bookkeeping before and after a decode step's layers."""

import torch
from torch import Tensor

from tandem.kernels.metadata import DEVICE_FED, STOPS, DecodeInput, DecodeMetadata, SlotState


def prepare_decode(slot_state: SlotState, inputs: DecodeInput, step: DecodeMetadata) -> None:
    """Fill `step` from the inputs and, where they are device-fed, from what the last step left."""
    slot, device_fed, width = inputs.slot, inputs.start == DEVICE_FED, inputs.tokens.shape[1]
    torch.where(device_fed, slot_state.position[slot], inputs.start, out=step.start)
    torch.where(device_fed[:, None], slot_state.next_tokens[slot, :width], inputs.tokens, out=step.tokens)
    torch.clamp(slot_state.max_len[slot] - 1 - step.start, min=0, out=step.room)
    torch.minimum(inputs.length, step.room, out=step.length)
    torch.minimum(inputs.num_verified, step.length, out=step.num_verified)
    first = step.start + slot_state.rope_shift[slot]
    torch.add(first[:, None], torch.arange(width, device=slot.device), out=step.positions)
    # A span at position 0 owns nothing of what the slot held before.
    slot_state.state_len.index_copy_(0, slot, torch.minimum(slot_state.state_len[slot], step.start))


def accept_drafts(
    slot_state: SlotState, slot: Tensor, step: DecodeMetadata, sampled: Tensor, token_counts: Tensor, result: Tensor
) -> None:
    """Accept the drafts that equal what was sampled in their place, up to the first stop token.

    Row i's sample belongs after its token. A row of `result` begins: how many rows were taken, whether any was not
    finite, and the tokens from the span's start on.

    With tokens [a, b, c, d], of which only a is verified, and samples [b, c, x, y]: b and c were right and d was not.
    Three rows are accepted, the tokens become [a, b, c, x], and the next step starts from x.
    """
    tokens, width = step.tokens, step.tokens.shape[1]
    after, non_finite = torch.arange(1, width + 1, device=slot.device), (sampled < 0).any(1)
    following, is_sampled = tokens.roll(-1, 1), after >= step.num_verified[:, None]
    produced = torch.where(is_sampled, sampled.clamp(min=0), following)
    indices = produced.add(slot[:, None], alpha=token_counts.shape[1])
    stops = (token_counts.view(-1)[indices] & STOPS).bool() & is_sampled
    ends = stops | (produced != following) | (after >= step.length[:, None])
    num_accepted = torch.minimum(ends.to(torch.uint8).argmax(1) + 1, step.length)
    emitted = is_sampled & (after <= num_accepted[:, None])
    token_counts.view(-1).index_add_(0, indices.flatten(), emitted.flatten().int())

    result[:, : 3 + width] = torch.cat((num_accepted[:, None], non_finite[:, None], tokens[:, :1], produced), dim=1)
    slot_state.position.index_copy_(0, slot, step.start + num_accepted)
    slot_state.next_tokens[:, :1].index_copy_(0, slot, result[:, 2:].gather(1, num_accepted[:, None]))
    slot_state.max_len.index_copy_(
        0, slot, slot_state.max_len[slot].masked_fill_(non_finite | (stops & emitted).any(1), 0)
    )
