"""The delta rule token by token, with its convolution: one read and one write of the state for a whole step.

Accepted drafts of the last step are replayed from their raw inputs by the same loop that runs new tokens, so the
state is bit for bit what it would have been without drafts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.kernels.arguments import DeltaRule, Spans
from tandem.kernels.triton.blocks import Pointer, Value, await_predecessor, gates_of, load_span, load_total, silu
from tandem.kernels.triton.blocks import release_successor as release
from tandem.kernels.triton.elementwise import split_stride
from tandem.kernels.triton.tuning import Tuning

TAPS = 4


@triton.jit
def _raw(
    kept: Pointer, fresh: Pointer, position: Value, start: Value, stop: Value, split_stride: Value,
    SPLITS: tl.constexpr,
) -> Value:  # fmt: skip
    """One position's input, from the ring or from this step's product, rounded as the ring holds it."""
    old = tl.load(kept, mask=position < start, other=0.0)
    new = load_total(fresh, (position >= start) & (position < stop), split_stride, SPLITS)
    return tl.where(position < start, old, new.to(old.dtype))


@triton.jit
def _taps(weights: Pointer, CHANNELS: tl.constexpr) -> tuple:
    first, second = tl.load(weights), tl.load(weights + CHANNELS)
    return first, second, tl.load(weights + 2 * CHANNELS), tl.load(weights + 3 * CHANNELS)


@triton.jit
def _earlier(ring: Pointer, position: Value, size: Value, CHANNELS: tl.constexpr) -> Value:
    return tl.load(ring + (position + size) % size * CHANNELS, mask=position >= 0, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["size", "gate_stride"])
def recurrent_delta_kernel(
    qkvz: Pointer, ba: Pointer, conv: Pointer, decay_rates: Pointer, dt_biases: Pointer,
    states: Pointer, recent: Pointer, recent_gates: Pointer, settled_by_slot: Pointer, out: Pointer,
    slots: Pointer, starts: Pointer, lengths: Pointer, offsets: Pointer, knowns: Pointer,
    split_stride: Value, gate_stride: Value, size: Value,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
    SPLITS: tl.constexpr, GATE_SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * DIM
    QKVZ: tl.constexpr = CHANNELS + HEADS * DIM
    release(OVERLAP)
    block, head, span = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    key_dims, dims = tl.arange(0, KEY_DIM), block * BLOCK + tl.arange(0, BLOCK)
    q_at = head // (HEADS // KEY_HEADS) * KEY_DIM + key_dims
    k_at, v_at = q_at + KEY_HEADS * KEY_DIM, 2 * KEY_HEADS * KEY_DIM + head * DIM + dims
    qw3, qw2, qw1, qw0 = _taps(conv + q_at, CHANNELS)
    kw3, kw2, kw1, kw0 = _taps(conv + k_at, CHANNELS)
    vw3, vw2, vw1, vw0 = _taps(conv + v_at, CHANNELS)
    decay_rate, dt_bias = tl.load(decay_rates + head), tl.load(dt_biases + head)
    # Spans, state and ring were last written before this layer's products began, so they need no wait.
    slot, start, length, offset = load_span(slots, starts, lengths, offsets, span)
    settled, stop = tl.load(settled_by_slot + slot).to(tl.int32), start + length
    certain = start + tl.load(knowns + span).to(tl.int32)
    cells = states + ((slot * HEADS + head) * DIM + dims[:, None]) * KEY_DIM + key_dims[None, :]
    state = tl.load(cells, mask=settled > 0, other=0.0).to(tl.float32)
    ring, gate_ring = recent + slot * size * CHANNELS, recent_gates + slot * size * 2 * HEADS + head
    q3, q2 = _earlier(ring + q_at, settled - 3, size, CHANNELS), _earlier(ring + q_at, settled - 2, size, CHANNELS)
    k3, k2 = _earlier(ring + k_at, settled - 3, size, CHANNELS), _earlier(ring + k_at, settled - 2, size, CHANNELS)
    v3, v2 = _earlier(ring + v_at, settled - 3, size, CHANNELS), _earlier(ring + v_at, settled - 2, size, CHANNELS)
    q1, k1 = _earlier(ring + q_at, settled - 1, size, CHANNELS), _earlier(ring + k_at, settled - 1, size, CHANNELS)
    v1 = _earlier(ring + v_at, settled - 1, size, CHANNELS)
    await_predecessor(OVERLAP)

    # Each turn loads the inputs of the position after the one that it computes, to hide their latency.
    q0, k0, v0, b, a = tl.zeros_like(q1), tl.zeros_like(k1), tl.zeros_like(v1), decay_rate, decay_rate
    for position in range(settled - 1, stop):
        ahead = position + 1
        kept, fresh = ring + ahead % size * CHANNELS, qkvz + (offset + ahead - start) * QKVZ
        next_q = _raw(kept + q_at, fresh + q_at, ahead, start, stop, split_stride, SPLITS)
        next_k = _raw(kept + k_at, fresh + k_at, ahead, start, stop, split_stride, SPLITS)
        next_v = _raw(kept + v_at, fresh + v_at, ahead, start, stop, split_stride, SPLITS)
        kept_gates, fresh_gates = gate_ring + ahead % size * 2 * HEADS, ba + (offset + ahead - start) * 2 * HEADS + head
        next_b = _raw(kept_gates, fresh_gates, ahead, start, stop, gate_stride, GATE_SPLITS)
        next_a = _raw(kept_gates + HEADS, fresh_gates + HEADS, ahead, start, stop, gate_stride, GATE_SPLITS)
        if position >= settled:
            q = silu(q3 * qw3 + q2 * qw2 + q1 * qw1 + q0 * qw0)
            k = silu(k3 * kw3 + k2 * kw2 + k1 * kw1 + k0 * kw0)
            v = silu(v3 * vw3 + v2 * vw2 + v1 * vw1 + v0 * vw0)
            k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
            beta, log_decay = gates_of(b, a, decay_rate, dt_bias)
            state *= tl.exp(log_decay)
            state += ((v - tl.sum(state * k[None, :], 1)) * beta)[:, None] * k[None, :]
            if position + 1 == certain:
                tl.store(cells, state)
            if position >= start:
                mixed = tl.sum(state * q[None, :], 1) * (tl.rsqrt(tl.sum(q * q) + 1e-6) * KEY_DIM**-0.5)
                tl.store(out + ((offset + position - start) * HEADS + head) * DIM + dims, mixed)
                place = position % size
                tl.store(ring + place * CHANNELS + v_at, v0)
                if block == 0:
                    tl.store(gate_ring + place * 2 * HEADS, b)
                    tl.store(gate_ring + place * 2 * HEADS + HEADS, a)
                    if head % (HEADS // KEY_HEADS) == 0:
                        tl.store(ring + place * CHANNELS + q_at, q0)
                        tl.store(ring + place * CHANNELS + k_at, k0)
            q3, q2, q1, k3, k2, k1, v3, v2, v1 = q2, q1, q0, k2, k1, k0, v2, v1, v0
        q0, k0, v0, b, a = next_q.to(tl.float32), next_k.to(tl.float32), next_v.to(tl.float32), next_b, next_a


def recurrent_delta(tuning: Tuning, qkvz: Tensor, ba: Tensor, rule: DeltaRule, spans: Spans) -> Tensor:
    _, heads, dim, key_dim = rule.state.shape
    if rule.conv.shape[0] != TAPS:
        raise NotImplementedError(f"the kernel has {TAPS} convolution taps, the model {rule.conv.shape[0]}")
    out = qkvz.new_empty((qkvz.shape[1], heads, dim), dtype=torch.float32)
    block = min(dim, tuning.recurrent.rows)
    recurrent_delta_kernel[(dim // block, heads, len(spans.slot))](
        qkvz, ba, rule.conv, rule.decay_rate, rule.dt_bias, rule.state, rule.recent, rule.recent_gates, rule.settled,
        out, spans.slot, spans.start, spans.length, spans.offset, spans.known,
        split_stride(qkvz), split_stride(ba), rule.recent.shape[1],
        rule.key_heads, heads, key_dim, dim, block, qkvz.shape[0], ba.shape[0],
        **tuning.launch(tuning.recurrent.warps),
    )  # fmt: skip
    return out
