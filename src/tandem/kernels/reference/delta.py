"""Defines the gated delta rule with its convolution: token by token for decode, and in chunks for prefill."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tandem.contracts.step import GDN_BLOCK
from tandem.kernels.metadata import GdnState, Span, Spans
from tandem.kernels.reference.elementwise import gated_norm, sum_splits


def recurrent_delta(qkvz: Tensor, ba: Tensor, gdn: GdnState, spans: Spans, norm: Tensor, eps: float) -> Tensor:
    """Run the delta rule for a decode, and return its output after `gated_norm`.

    The drafts that were accepted since the last step are replayed first.
    """
    inputs, gates, out = _unpack(qkvz, ba, gdn)
    ring, conv_width = gdn.input_ring.shape[1], gdn.conv.shape[0]
    state_lens = gdn.state_len.tolist()
    for span in spans.on_host:
        state_len, stop = state_lens[span.slot], span.start + span.length
        if state_len >= stop:
            continue
        indices = torch.arange(span.start, stop, device=out.device) % ring
        gdn.input_ring[span.slot, indices] = inputs[span.rows]
        gdn.gate_ring[span.slot, indices] = gates[span.rows]
        window = _read_ring(gdn, span.slot, state_len - conv_width + 1, stop)
        replayed = gdn.gate_ring[span.slot, torch.arange(state_len, stop, device=out.device) % ring]
        q, k, v, beta, log_decay = prepare_tokens(window, replayed, gdn)
        state, decay = _initial_state(gdn, span.slot, state_len), log_decay.exp()
        for index, position in enumerate(range(state_len, stop)):
            key = k[index, :, :, None]
            state = state * decay[index, :, None, None]
            error = (v[index, :, :, None] - state @ key) * beta[index, :, None, None]
            state.addcmul_(error, key.mT)
            if position >= span.start:
                out[span.offset + position - span.start] = (state @ q[index, :, :, None])[..., 0]
            if position + 1 == span.start + span.num_known:
                gdn.state[span.slot] = state
    return gated_norm(out, qkvz, norm, eps, gdn.input_ring.dtype)


def chunked_delta(qkvz: Tensor, ba: Tensor, gdn: GdnState, spans: Spans) -> Tensor:
    """Run the delta rule for a prefill, and return float32 [rows, value_heads, value_dim].

    The spans have no drafts, and their slots hold the state up to their start.
    """
    inputs, gates, out = _unpack(qkvz, ba, gdn)
    history = gdn.conv.shape[0] - 1
    for span in spans.on_host:
        if not span.length:
            continue
        window = torch.cat((_read_ring(gdn, span.slot, span.start - history, span.start), inputs[span.rows]))
        prepared = [x.transpose(0, 1) for x in prepare_tokens(window, gates[span.rows], gdn)]
        state = _initial_state(gdn, span.slot, span.start)
        for low in range(0, span.length, GDN_BLOCK):
            mixed, state = _chunk(state, *(x[:, low : low + GDN_BLOCK] for x in prepared))
            out[span.rows][low : low + GDN_BLOCK] = mixed.transpose(0, 1)
        gdn.state[span.slot] = state
        _keep_history(gdn, span, window[-history:])
    return out


def _chunk(state: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor) -> tuple[Tensor, Tensor]:
    """Return one chunk's outputs and the state after the chunk.

    The inputs are [heads, tokens, ...]. Every token's update depends on the earlier updates through a triangular
    system.
    """
    elapsed = log_decay.cumsum(-1)[..., None]
    between = (elapsed - elapsed.mT).tril().exp().tril()
    errors = beta[..., None] * (v - elapsed.exp() * (k @ state.mT))
    coupling = (beta[..., None] * (k @ k.mT) * between).tril(-1)
    updates = torch.linalg.solve_triangular(coupling, errors, upper=False, unitriangular=True)
    mixed = elapsed.exp() * (q @ state.mT) + (q @ k.mT * between) @ updates
    whole = elapsed[:, -1:]
    return mixed, state * whole.exp() + (updates * (whole - elapsed).exp()).mT @ k


def _unpack(qkvz: Tensor, ba: Tensor, gdn: GdnState) -> tuple[Tensor, Tensor, Tensor]:
    # Inputs are rounded as the ring will hold them, so a token gives the same result now and when it is replayed.
    inputs = sum_splits(qkvz[..., : gdn.conv.shape[1]]).to(gdn.input_ring.dtype)
    return inputs, sum_splits(ba), inputs.new_zeros((inputs.shape[0], *gdn.state.shape[1:3]), dtype=torch.float32)


def prepare_tokens(window: Tensor, gates: Tensor, gdn: GdnState) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return q, k and v [..., tokens, value_heads, dim], then beta and the log decay [..., tokens, value_heads]."""
    _, value_heads, value_dim, key_dim = gdn.state.shape
    tokens, key_heads = gates.shape[-2], gdn.key_heads
    mixed = window[..., :tokens, :] * gdn.conv[0]
    for shift in range(1, gdn.conv.shape[0]):
        mixed.addcmul_(window[..., shift : shift + tokens, :], gdn.conv[shift])
    qk, v = F.silu(mixed).split([2 * key_heads * key_dim, value_heads * value_dim], dim=-1)
    qk = qk.unflatten(-1, (2, key_heads, key_dim))
    qk = qk * (qk.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    q, k = qk.repeat_interleave(value_heads // key_heads, dim=-2).unbind(-3)
    b, a = gates.chunk(2, dim=-1)
    log_decay = -gdn.decay_rate * F.softplus(a + gdn.dt_bias)
    return q * key_dim**-0.5, k, v.unflatten(-1, (value_heads, value_dim)), b.sigmoid(), log_decay


def _read_ring(gdn: GdnState, slot: int, start: int, stop: int) -> Tensor:
    indices = torch.arange(max(start, 0), stop, device=gdn.input_ring.device) % gdn.input_ring.shape[1]
    kept = gdn.input_ring[slot, indices]
    return F.pad(kept, (0, 0, -start, 0)) if start < 0 else kept


def _keep_history(gdn: GdnState, span: Span, last_inputs: Tensor) -> None:
    stop = span.start + span.length
    indices = torch.arange(stop - last_inputs.shape[0], stop, device=last_inputs.device) % gdn.input_ring.shape[1]
    gdn.input_ring[span.slot, indices] = last_inputs


def _initial_state(gdn: GdnState, slot: int, position: int) -> Tensor:
    return gdn.state[slot].float() if position else torch.zeros_like(gdn.state[slot], dtype=torch.float32)
