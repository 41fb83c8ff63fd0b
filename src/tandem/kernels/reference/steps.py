"""The bookkeeping before and after a decode step's layers."""

import torch
from torch import Tensor

from tandem.kernels.metadata import CHAINED, STOPS, Ledger, Orders, Step


def open_step(ledger: Ledger, orders: Orders, step: Step) -> None:
    """Fill `step` from the orders and, where they are chained, from what the last step left."""
    slot, chained, width = orders.slot, orders.start == CHAINED, orders.tokens.shape[1]
    torch.where(chained, ledger.position[slot], orders.start, out=step.start)
    torch.where(chained[:, None], ledger.next_tokens[slot, :width], orders.tokens, out=step.tokens)
    torch.clamp(ledger.max_len[slot] - 1 - step.start, min=0, out=step.room)
    torch.minimum(orders.length, step.room, out=step.length)
    torch.minimum(orders.known, step.length, out=step.known)
    first = step.start + ledger.rope_shift[slot]
    torch.add(first[:, None], torch.arange(width, device=slot.device), out=step.positions)
    # A span at position 0 owns nothing of what the slot held before.
    ledger.settled.index_copy_(0, slot, torch.minimum(ledger.settled[slot], step.start))


def close_step(ledger: Ledger, slot: Tensor, step: Step, sampled: Tensor, marks: Tensor, report: Tensor) -> None:
    """Accept the drafts that equal what was sampled in their place, up to the first stop token.

    Row i's sample belongs after its token. A row of `report` begins: how many rows were taken, whether any was not
    finite, and the tokens from the span's start on.
    """
    tokens, width = step.tokens, step.tokens.shape[1]
    after, non_finite = torch.arange(1, width + 1, device=slot.device), (sampled < 0).any(1)
    following, open_ended = tokens.roll(-1, 1), after >= step.known[:, None]
    produced = torch.where(open_ended, sampled.clamp(min=0), following)
    places = produced.add(slot[:, None], alpha=marks.shape[1])
    stops = (marks.view(-1)[places] & STOPS).bool() & open_ended
    ends = stops | (produced != following) | (after >= step.length[:, None])
    taken = torch.minimum(ends.to(torch.uint8).argmax(1) + 1, step.length)
    emitted = open_ended & (after <= taken[:, None])
    marks.view(-1).index_add_(0, places.flatten(), emitted.flatten().int())

    report[:, : 3 + width] = torch.cat((taken[:, None], non_finite[:, None], tokens[:, :1], produced), dim=1)
    ledger.position.index_copy_(0, slot, step.start + taken)
    ledger.next_tokens[:, :1].index_copy_(0, slot, report[:, 2:].gather(1, taken[:, None]))
    ledger.max_len.index_copy_(0, slot, ledger.max_len[slot].masked_fill_(non_finite | (stops & emitted).any(1), 0))
