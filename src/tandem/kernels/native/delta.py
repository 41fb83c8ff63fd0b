"""A decode step's delta rule, as one small chunk for each sequence."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tandem.kernels.metadata import GdnState, Spans
from tandem.kernels.reference.delta import prepare_tokens
from tandem.kernels.reference.elementwise import gated_norm, sum_splits


class _Layout(NamedTuple):
    """A sequence's tokens are the last step's accepted drafts, then its span, then padding."""

    slot: Tensor
    """[sequences, 1]."""
    written: Tensor
    """[sequences, width]: where in the rings the span's rows go."""
    live_rows: Tensor
    read: Tensor
    """[sequences, taps - 1 + tokens]: where the convolution's history and the tokens lie."""
    absent: Tensor
    """Likewise: before the sequence's start, or padding."""
    tentative: Tensor
    """[sequences, 1, tokens, 1]: tokens that must not reach the stored state."""
    fresh: Tensor
    """[sequences, 1, 1, 1]: there is no state yet."""
    sequence: Tensor
    token: Tensor
    """[sequences, width]: each row's."""
    later: Tensor
    """[tokens, tokens]: the column comes after the row."""


def recurrent_delta(qkvz: Tensor, ba: Tensor, gdn: GdnState, spans: Spans, norm: Tensor, eps: float) -> Tensor:
    at, history = spans.derive(_layout, gdn), gdn.conv.shape[0] - 1
    inputs = sum_splits(qkvz[..., : gdn.conv.shape[1]], gdn.input_ring.dtype)
    gdn.input_ring[at.slot, at.written] = inputs.unflatten(0, at.written.shape)
    gates = sum_splits(ba).unflatten(0, at.written.shape)
    gdn.gate_ring[at.slot, at.written] = torch.where(at.live_rows, gates, gdn.gate_ring[at.slot, at.written])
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
    return gated_norm(mixed[at.sequence, :, at.token].flatten(0, 1), qkvz, norm, eps, gdn.input_ring.dtype)


def _layout(spans: Spans, gdn: GdnState) -> _Layout:
    ring, history, device = gdn.input_ring.shape[1], gdn.conv.shape[0] - 1, spans.slot.device
    tokens = (ring - history) // 2 - 1 + spans.width  # the last step may have been of the widest shape
    start, state_len = spans.start[:, None], gdn.state_len[spans.slot, None]
    rows, steps = torch.arange(spans.width, device=device), torch.arange(-history, tokens, device=device)
    positions = state_len + steps
    return _Layout(
        slot=spans.slot[:, None],
        written=(start + rows) % ring,
        live_rows=(rows < spans.length[:, None])[..., None],
        read=positions % ring,
        absent=((positions < 0) | (positions >= start + spans.length[:, None]))[..., None],
        tentative=(positions[:, history:] >= start + spans.num_verified[:, None])[:, None, :, None],
        fresh=(state_len == 0)[..., None, None],
        sequence=torch.arange(len(start), device=device)[:, None],
        token=(start - state_len + rows).clamp(0, tokens - 1),
        later=steps[history:] > steps[history:, None],
    )
