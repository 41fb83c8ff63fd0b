"""Computes the delta rule token by token, with one read and one write of the state for a whole step.

The first kernel convolves and gates every position that the step touches, all at once. The second walks them in
order and applies the gated norm. Accepted drafts of the last step go through the same code as new tokens, from their
raw inputs, so the state is bit for bit what it would have been without drafts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.kernels.gemm import DECODE_ROWS
from tandem.kernels.metadata import GdnState, Spans
from tandem.kernels.triton.common import (
    Pointer,
    Value,
    gdn_gates,
    load_span,
    load_split_sum,
    pdl_begin,
    silu,
    split_stride,
)
from tandem.kernels.triton.tuning import Tuning


@triton.jit
def _raw(
    ring: Pointer, fresh: Pointer, position: Value, start: Value, size: Value, split_stride: Value,
    RING_PITCH: tl.constexpr, FRESH_PITCH: tl.constexpr, SPLITS: tl.constexpr,
) -> Value:  # fmt: skip
    """Return a position's input, from the ring or from this step's GEMM, rounded as the ring holds it."""
    old = tl.load(ring + (position + size) % size * RING_PITCH, mask=(position >= 0) & (position < start), other=0.0)
    new = load_split_sum(fresh + (position - start) * FRESH_PITCH, position >= start, split_stride, SPLITS)
    return tl.where(position < start, old, new.to(old.dtype)).to(tl.float32)


@triton.jit(do_not_specialize=["size", "gate_stride"])
def prepare_tokens_kernel(
    qkvz: Pointer, ba: Pointer, conv: Pointer, decay_rates: Pointer, dt_biases: Pointer, norm: Pointer,
    input_ring: Pointer, gate_ring: Pointer, state_lens: Pointer, prepared: Pointer,
    slots: Pointer, starts: Pointer, lengths: Pointer, offsets: Pointer,
    split_stride: Value, gate_stride: Value, size: Value,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, DIM: tl.constexpr, CONV: tl.constexpr,
    CONV_BLOCK: tl.constexpr, PITCH: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr,
    GATE_SPLITS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Convolve and gate the step's positions. A row of `prepared` is q | k | v | the output's gate | beta | decay."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * DIM
    QKVZ: tl.constexpr = CHANNELS + HEADS * DIM
    span, head, lanes = tl.program_id(2), tl.program_id(0) - 2 * KEY_HEADS, tl.arange(0, BLOCK)
    is_value = head >= 0
    inside = lanes < tl.where(is_value, DIM, KEY_DIM)
    channels = 2 * KEY_HEADS * KEY_DIM + head * tl.where(is_value, DIM, KEY_DIM)
    channels += lanes if DIM == KEY_DIM else tl.where(inside, lanes, 0)
    slot, start, length, offset = load_span(slots, starts, lengths, offsets, span)
    state_len = tl.load(state_lens + slot).to(tl.int32)
    ring, fresh = input_ring + slot * size * CHANNELS + channels, qkvz + offset * QKVZ + channels
    head = tl.maximum(head, 0)
    gates, fresh_gates = gate_ring + slot * size * 2 * HEADS + head, ba + offset * 2 * HEADS + head
    shifts = tl.arange(0, CONV_BLOCK)[:, None]
    weights = tl.load(conv + shifts * CHANNELS + channels[None, :], mask=shifts < CONV, other=0.0)
    scale = tl.load(norm + lanes, mask=lanes < DIM, other=0.0)
    decay_rate, dt_bias = tl.load(decay_rates + head), tl.load(dt_biases + head)
    pdl_begin(PDL)
    for position in range(state_len + tl.program_id(1), start + length, tl.num_programs(1)):
        # Every load comes first and outside any branch, so that they all wait for memory together.
        is_new, window = position >= start, position + tl.minimum(shifts - CONV + 1, 0)
        x = _raw(ring[None, :], fresh[None, :], window, start, size, split_stride, CHANNELS, QKVZ, SPLITS)
        z = load_split_sum(fresh + (position - start) * QKVZ + HEADS * DIM, is_new & is_value, split_stride, SPLITS)
        b = _raw(gates, fresh_gates, position, start, size, gate_stride, 2 * HEADS, 2 * HEADS, GATE_SPLITS)
        a = _raw(
            gates + HEADS, fresh_gates + HEADS, position, start, size, gate_stride,
            2 * HEADS, 2 * HEADS, GATE_SPLITS,
        )  # fmt: skip
        mixed = tl.where(inside, silu(tl.sum(x * weights, 0)), 0.0)
        unit = tl.rsqrt(tl.sum(mixed * mixed) + 1e-6) * tl.where(tl.program_id(0) < KEY_HEADS, KEY_DIM**-0.5, 1.0)
        beta, log_decay = gdn_gates(b, a, decay_rate, dt_bias)
        row, place = prepared + (span * size + position - state_len).to(tl.int64) * PITCH, position % size
        tl.store(row + channels, mixed * tl.where(is_value, 1.0, unit), mask=inside)
        tl.store(row + HEADS * DIM + channels, silu(z) * scale, mask=lanes < tl.where(is_value, DIM, 0))
        tl.store(row + QKVZ + head, beta, mask=is_value)
        tl.store(row + QKVZ + HEADS + head, tl.exp(log_decay), mask=is_value)
        if is_new:
            tl.store(ring[None, :] + (place + 0 * shifts) * CHANNELS, x, mask=(shifts == CONV - 1) & inside[None, :])
            tl.store(gates + place * 2 * HEADS, b, mask=is_value)
            tl.store(gates + place * 2 * HEADS + HEADS, a, mask=is_value)


@triton.jit
def _quarters(ptrs: Pointer, KEY_DIM: tl.constexpr) -> tuple:
    first, second = tl.load(ptrs).to(tl.float32), tl.load(ptrs + KEY_DIM // 4).to(tl.float32)
    third, fourth = tl.load(ptrs + KEY_DIM // 2).to(tl.float32), tl.load(ptrs + KEY_DIM // 4 * 3).to(tl.float32)
    return first, second, third, fourth


@triton.jit(do_not_specialize=["size"])
def walk_tokens_kernel(
    prepared: Pointer, states: Pointer, state_lens: Pointer, out: Pointer,
    slots: Pointer, starts: Pointer, lengths: Pointer, offsets: Pointer, known_counts: Pointer,
    size: Value, eps: Value,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, DIM: tl.constexpr, PITCH: tl.constexpr,
    TOKENS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Run one head's recurrence over a span of up to TOKENS tokens, and then apply the gated norm to all of them.

    The norm comes after the loop, because its sum would make all warps wait for each other at every token. The state
    is held as four quarters of the key dims, so that few lanes share each sum over them.
    """
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * DIM
    head, span = tl.program_id(0), tl.program_id(1)
    dims, quarter = tl.arange(0, DIM), tl.arange(0, KEY_DIM // 4)[None, :]
    slot, start, length, offset = load_span(slots, starts, lengths, offsets, span)
    state_len = tl.load(state_lens + slot).to(tl.int32)
    known_end = start + tl.load(known_counts + span).to(tl.int32)
    cells = states + ((slot * HEADS + head) * DIM + dims[:, None]) * KEY_DIM + quarter
    s0, s1, s2, s3 = _quarters(cells, KEY_DIM)
    pdl_begin(PDL)
    first_row = prepared + (span * size).to(tl.int64) * PITCH
    tokens, outputs = tl.arange(0, TOKENS)[None, :], tl.zeros((DIM, TOKENS), tl.float32)
    s0, s1 = tl.where(state_len > 0, s0, 0.0), tl.where(state_len > 0, s1, 0.0)
    s2, s3 = tl.where(state_len > 0, s2, 0.0), tl.where(state_len > 0, s3, 0.0)
    for position in range(state_len, start + length):
        row = first_row + (position - state_len) * PITCH
        # The offsets are summed first, in 32 bits. Other forms of these addresses spill registers on Intel's cards.
        query = row + (head // (HEADS // KEY_HEADS) * KEY_DIM + quarter)
        q0, q1, q2, q3 = _quarters(query, KEY_DIM)
        k0, k1, k2, k3 = _quarters(query + KEY_HEADS * KEY_DIM, KEY_DIM)
        v = tl.load(row + (2 * KEY_HEADS * KEY_DIM + head * DIM + dims))
        beta, decay = tl.load(row + CHANNELS + HEADS * DIM + head), tl.load(row + CHANNELS + HEADS * (DIM + 1) + head)
        update = ((v - decay * tl.sum(s0 * k0 + s1 * k1 + s2 * k2 + s3 * k3, 1)) * beta)[:, None]
        s0, s1 = s0 * decay + update * k0, s1 * decay + update * k1
        s2, s3 = s2 * decay + update * k2, s3 * decay + update * k3
        tl.store(cells, s0, mask=position + 1 == known_end)
        tl.store(cells + KEY_DIM // 4, s1, mask=position + 1 == known_end)
        tl.store(cells + KEY_DIM // 2, s2, mask=position + 1 == known_end)
        tl.store(cells + KEY_DIM // 4 * 3, s3, mask=position + 1 == known_end)
        mixed = tl.sum(s0 * q0 + s1 * q1 + s2 * q2 + s3 * q3, 1)
        outputs = tl.where(tokens == position - start, mixed[:, None], outputs)  # A replayed position has no column.
    rows = first_row + (start - state_len + tokens) * PITCH
    gates = tl.load(rows + CHANNELS + head * DIM + dims[:, None], mask=tokens < length, other=0.0)
    normed = gates * outputs * tl.rsqrt(tl.sum(outputs * outputs, 0) / DIM + eps)[None, :]
    tl.store(out + ((offset + tokens) * HEADS + head) * DIM + dims[:, None], normed, mask=tokens < length)


def recurrent_delta(
    tuning: Tuning, qkvz: Tensor, ba: Tensor, gdn: GdnState, spans: Spans, norm: Tensor, eps: float
) -> Tensor:
    (_, heads, dim, key_dim), conv_width = gdn.state.shape, gdn.conv.shape[0]
    (splits, rows, width), sequences, size = qkvz.shape, len(spans.slot), gdn.input_ring.shape[1]
    where, pitch = (spans.slot, spans.start, spans.length, spans.offset), triton.cdiv(width + 2 * heads, 32) * 32
    prepared = qkvz.new_empty((sequences, size, pitch), dtype=torch.float32)
    # There is a program for each position that a span usually has, replayed ones included. Longer spans take turns.
    prepare_tokens_kernel[(2 * gdn.key_heads + heads, 2 * spans.usual_query_len(rows) - 1, sequences)](
        qkvz, ba, gdn.conv, gdn.decay_rate, gdn.dt_bias, norm, gdn.input_ring, gdn.gate_ring, gdn.state_len,
        prepared, *where, split_stride(qkvz), split_stride(ba), size,
        gdn.key_heads, heads, key_dim, dim, conv_width, triton.next_power_of_2(conv_width), pitch, max(dim, key_dim),
        splits, ba.shape[0], **tuning.launch(tuning.token_warps),
    )  # fmt: skip
    out = gdn.input_ring.new_empty((rows, heads * dim))
    # Every small step has the same number of columns, so that the norm adds in the same order.
    tokens = max(DECODE_ROWS, triton.next_power_of_2(spans.max_query_len))
    registers = tuning.walk_registers(heads * sequences, spans.max_query_len)
    walk_tokens_kernel[(heads, sequences)](
        prepared, gdn.state, gdn.state_len, out, *where, spans.num_known, size, eps,
        gdn.key_heads, heads, key_dim, dim, pitch, tokens, **tuning.launch(tuning.head_warps, registers=registers),
    )  # fmt: skip
    return out
