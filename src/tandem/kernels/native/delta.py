"""Computes a decode step's delta rule as one small chunk for each sequence."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tandem.kernels.metadata import GdnState, Spans
from tandem.kernels.reference.delta import prepare_tokens
from tandem.kernels.reference.elementwise import gated_norm, sum_splits


class _Layout(NamedTuple):
    """Index tensors that all layers share. A sequence's tokens are the last step's accepted drafts, then its span."""

    row_span: Tensor
    """[rows], like the next three."""
    row_slot: Tensor
    row_token: Tensor
    """The row's index among its sequence's tokens."""
    written: Tensor
    """Where in the rings the row goes. Padding goes to the unused entry after the span."""
    is_real: Tensor
    """[rows, 1]: the row is not padding."""
    slot: Tensor
    """[sequences, 1]."""
    read: Tensor
    """[sequences, conv_width - 1 + tokens]: where in the rings the convolution's history and the tokens lie."""
    absent: Tensor
    """Which entries of `read` lie before the sequence's start or after its span."""
    tentative: Tensor
    """[sequences, 1, tokens, 1]: the tokens that must not reach the stored state."""
    fresh: Tensor
    """[sequences, 1, 1, 1]: the sequence has no state yet."""
    later: Tensor
    """[tokens, tokens]: the column comes after the row."""


def recurrent_delta(qkvz: Tensor, ba: Tensor, gdn: GdnState, spans: Spans, norm: Tensor, eps: float) -> Tensor:
    at, history = spans.derive(_layout, gdn, qkvz.shape[1]), gdn.conv.shape[0] - 1
    entries = at.row_slot, at.written
    gdn.input_ring[entries] = sum_splits(qkvz[..., : gdn.conv.shape[1]], gdn.input_ring.dtype)
    gdn.gate_ring[entries] = torch.where(at.is_real, sum_splits(ba), gdn.gate_ring[entries])
    window = gdn.input_ring[at.slot, at.read].masked_fill_(at.absent, 0)
    gates = gdn.gate_ring[at.slot, at.read[:, history:]].masked_fill_(at.absent[:, history:], 0)
    # [sequences, heads, tokens, ...]. Padding comes last, so no real token depends on it.
    q, k, v, beta, log_decay = (x.transpose(1, 2) for x in prepare_tokens(window, gates, gdn))
    state = gdn.state[spans.slot].float().masked_fill_(at.fresh, 0)

    tokens, both = q.shape[2], torch.cat((q, k), dim=2)
    elapsed = log_decay.cumsum(2)[..., None]
    between = (elapsed - elapsed.mT).masked_fill_(at.later, -math.inf).exp_()
    recalled, predicted = (both @ state.mT).unflatten(2, (2, tokens)).mul_(elapsed.exp()[:, :, None]).unbind(2)
    overlap, coupling = (both @ k.mT).unflatten(2, (2, tokens)).mul_(between[:, :, None]).unbind(2)
    updates, coupling = (v - predicted).mul_(beta[..., None]), coupling * beta[..., None]
    for done in range(1, tokens):  # forward substitution
        updates[:, :, done:].addcmul_(coupling[:, :, done:, done - 1 : done], updates[:, :, done - 1 : done], value=-1)
    mixed = (overlap @ updates).add_(recalled)

    whole = elapsed.masked_fill(at.tentative, 0).amin(2, keepdim=True)
    kept = updates * (whole - elapsed).masked_fill_(at.tentative, -math.inf).exp_()
    gdn.state[spans.slot] = (kept.mT @ k).addcmul_(state, whole.exp()).to(gdn.state.dtype)
    return gated_norm(mixed[at.row_span, :, at.row_token], qkvz, norm, eps, gdn.input_ring.dtype)


def _layout(spans: Spans, gdn: GdnState, rows: int) -> _Layout:
    ring, history, device = gdn.input_ring.shape[1], gdn.conv.shape[0] - 1, spans.slot.device
    tokens = (ring - history) // 2 - 1 + spans.max_query_len  # The last step may have had the longest possible span.
    start, state_len = spans.start[:, None], gdn.state_len[spans.slot, None]
    steps = torch.arange(-history, tokens, device=device)
    positions = state_len + steps
    span, step = spans.row_index(rows)
    row_position = spans.start[span] + step.minimum(spans.length[span])
    return _Layout(
        row_span=span,
        row_slot=spans.slot[span],
        row_token=(row_position - state_len[span, 0]).clamp(0, tokens - 1),
        written=row_position % ring,
        is_real=(step < spans.length[span])[:, None],
        slot=spans.slot[:, None],
        read=positions % ring,
        absent=((positions < 0) | (positions >= start + spans.length[:, None]))[..., None],
        tentative=(positions[:, history:] >= start + spans.num_known[:, None])[:, None, :, None],
        fresh=(state_len == 0)[..., None, None],
        later=steps[history:] > steps[history:, None],
    )
