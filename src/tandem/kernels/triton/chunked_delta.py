"""The delta rule for long spans: convolve, solve each chunk's triangular system, then walk the chunks in order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.kernels.arguments import DeltaRule, Spans
from tandem.kernels.triton.blocks import Pointer, Value, begin, gates_of, load_span, load_total, multiply, silu
from tandem.kernels.triton.elementwise import split_stride
from tandem.kernels.triton.tuning import Tuning

_CONVOLVED_TOKENS = 16


@triton.jit(do_not_specialize=["size"])
def convolve_kernel(
    qkvz: Pointer, conv: Pointer, recent: Pointer, out: Pointer,
    slots: Pointer, starts: Pointer, lengths: Pointer, offsets: Pointer, split_stride: Value, size: Value,
    FIRST: tl.constexpr, DIM: tl.constexpr, UNIT: tl.constexpr, CHANNELS: tl.constexpr, QKVZ: tl.constexpr,
    TAPS: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    begin(OVERLAP)
    slot, start, length, offset = load_span(slots, starts, lengths, offsets, tl.program_id(2))
    corner = tl.program_id(1) * BLOCK
    if corner >= length:
        return
    channels = FIRST + tl.program_id(0) * DIM + tl.arange(0, DIM)[None, :]
    tokens = corner + tl.arange(0, BLOCK)[:, None]
    ring, fresh = recent + slot * size * CHANNELS + channels, qkvz + offset * QKVZ + channels
    mixed = tl.zeros((BLOCK, DIM), tl.float32)
    for tap in tl.static_range(TAPS):
        source = tokens + (tap - TAPS + 1)
        x = load_total(fresh + source.to(tl.int64) * QKVZ, (source >= 0) & (source < length), split_stride, SPLITS)
        mixed += x.to(out.dtype.element_ty).to(tl.float32) * tl.load(conv + tap * CHANNELS + channels)
    if corner == 0:  # only this program reads the ring, so it may also write it
        for tap in tl.static_range(TAPS - 1):
            position = start + tokens + (tap - TAPS + 1)
            held = (position >= 0) & (position < start)
            old = tl.load(ring + (position + size) % size * CHANNELS, mask=held, other=0.0)
            mixed += old.to(tl.float32) * tl.load(conv + tap * CHANNELS + channels)
        tl.debug_barrier()
        last = length - 1 - tokens
        kept = (tokens < TAPS - 1) & (last >= 0)
        x = load_total(fresh + last.to(tl.int64) * QKVZ, kept, split_stride, SPLITS)
        tl.store(ring + (start + last) % size * CHANNELS, x, mask=kept)
    mixed = silu(mixed)
    if UNIT:
        mixed *= tl.rsqrt(tl.sum(mixed * mixed, 1) + 1e-6)[:, None]
    tl.store(out + (offset + tokens) * CHANNELS + channels, mixed, mask=tokens < length)


@triton.jit(do_not_specialize=["gate_stride"])
def solve_chunks_kernel(
    qkv: Pointer, ba: Pointer, decay_rates: Pointer, dt_biases: Pointer,
    solutions: Pointer, overlaps: Pointer, decays: Pointer,
    slots: Pointer, starts: Pointer, lengths: Pointer, offsets: Pointer, gate_stride: Value,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, CHANNELS: tl.constexpr,
    CHUNK: tl.constexpr, LEVELS: tl.constexpr, GATE_SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    begin(OVERLAP)
    _, _, length, offset = load_span(slots, starts, lengths, offsets, tl.program_id(2))
    head, corner, lanes = tl.program_id(0), tl.program_id(1) * CHUNK, tl.arange(0, CHUNK)
    if corner >= length:
        return
    live, rows = corner + lanes < length, offset + corner + lanes
    b = load_total(ba + rows * 2 * HEADS + head, live, gate_stride, GATE_SPLITS)
    a = load_total(ba + rows * 2 * HEADS + HEADS + head, live, gate_stride, GATE_SPLITS)
    beta, log_decay = gates_of(b, a, tl.load(decay_rates + head), tl.load(dt_biases + head))
    elapsed = tl.cumsum(tl.where(live, log_decay, 0.0), 0)
    tl.store(decays + (rows * HEADS + head) * 2, tl.exp(elapsed), mask=live)
    tl.store(decays + (rows * HEADS + head) * 2 + 1, tl.exp(tl.min(elapsed) - elapsed), mask=live)
    places = qkv + rows[:, None] * CHANNELS + head // (HEADS // KEY_HEADS) * KEY_DIM + tl.arange(0, KEY_DIM)[None, :]
    q = tl.load(places, mask=live[:, None], other=0.0)
    k = tl.load(places + KEY_HEADS * KEY_DIM, mask=live[:, None], other=0.0)
    later, earlier, nothing = lanes[:, None], lanes[None, :], tl.zeros((CHUNK, CHUNK), tl.float32)
    between = tl.exp(tl.where(later >= earlier, elapsed[:, None] - elapsed[None, :], float("-inf")))
    square = (rows[:, None] * HEADS + head) * CHUNK + earlier
    tl.store(overlaps + square, multiply(q, tl.trans(k), nothing) * between * KEY_DIM**-0.5, mask=live[:, None])
    coupling = tl.where(later > earlier, multiply(k, tl.trans(k), nothing) * between * beta[:, None], 0.0)

    # Invert I + coupling by doubling the size of the inverted diagonal blocks. Entries stay near 1 or below, so
    # float16 operands lose little; a power series would cancel badly on repeated keys.
    inverse = tl.where(later == earlier, 1.0, tl.where((later ^ earlier) == 1, -coupling, 0.0))
    operand: tl.constexpr = tl.float32 if k.dtype == tl.float32 else tl.float16
    for level in tl.static_range(1, LEVELS):
        bridge = tl.where((later ^ earlier) >> level == 1, -coupling, 0.0).to(operand)
        blocks = inverse.to(operand)
        inverse = multiply(multiply(blocks, bridge, nothing).to(operand), blocks, inverse)
    tl.store(solutions + square, inverse * beta[None, :], mask=live[:, None])


@triton.jit
def _walk_chunk(
    state: Value, qkv: Pointer, solutions: Pointer, overlaps: Pointer, decays: Pointer, out: Pointer, count: Value,
    q_at: Value, v_at: Value, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, CHANNELS: tl.constexpr,
    CHUNK: tl.constexpr, WHOLE: tl.constexpr,
) -> Value:  # fmt: skip
    """Pointers are at the chunk's first row. Tiles are [value, token], so the state is always the left operand."""
    BLOCK: tl.constexpr = state.shape[0]
    KEY_DIM: tl.constexpr = state.shape[1]
    lanes, dims = tl.arange(0, CHUNK), tl.arange(0, BLOCK)[:, None]
    live = tl.full((CHUNK,), 1, tl.int1) if WHOLE else lanes < count
    keys, square = lanes[:, None] * CHANNELS + tl.arange(0, KEY_DIM)[None, :], lanes[:, None] * HEADS * CHUNK + lanes
    q = tl.load(qkv + q_at + keys, mask=live[:, None], other=0.0)
    k = tl.load(qkv + q_at + KEY_HEADS * KEY_DIM + keys, mask=live[:, None], other=0.0)
    v = tl.load(qkv + v_at + (lanes[None, :] * CHANNELS + dims), mask=live[None, :], other=0.0)
    solution = tl.load(solutions + square, mask=live[:, None], other=0.0)
    overlap = tl.load(overlaps + square, mask=live[:, None], other=0.0)
    since_start = tl.load(decays + lanes * 2 * HEADS, mask=live, other=0.0)[None, :]
    until_end = tl.load(decays + 1 + lanes * 2 * HEADS, mask=live, other=0.0)[None, :]
    throughout = tl.load(decays + (count - 1) * 2 * HEADS)
    rounded, nothing = state.to(k.dtype), tl.zeros((BLOCK, CHUNK), tl.float32)
    errors = v.to(tl.float32) - multiply(rounded, tl.trans(k), nothing) * since_start
    recalled = multiply(rounded, tl.trans(q), nothing) * (since_start * KEY_DIM**-0.5)
    updates = multiply(errors.to(k.dtype), tl.trans(solution), nothing)
    mixed = multiply(updates.to(k.dtype), tl.trans(overlap), recalled)
    tl.store(out + (lanes[None, :] * HEADS * DIM + dims), mixed, mask=live[None, :])
    return multiply((updates * until_end).to(k.dtype), k, state * throughout)


@triton.jit
def walk_chunks_kernel(
    qkv: Pointer, solutions: Pointer, overlaps: Pointer, decays: Pointer, states: Pointer, out: Pointer,
    slots: Pointer, starts: Pointer, lengths: Pointer, offsets: Pointer,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, DIM: tl.constexpr, CHANNELS: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    begin(OVERLAP)
    slot, start, length, offset = load_span(slots, starts, lengths, offsets, tl.program_id(2))
    head, corner = tl.program_id(1), tl.program_id(0) * BLOCK
    dims = corner + tl.arange(0, BLOCK)[:, None]
    cells = states + ((slot * HEADS + head) * DIM + dims) * KEY_DIM + tl.arange(0, KEY_DIM)[None, :]
    state = tl.load(cells, mask=start > 0, other=0.0).to(tl.float32)
    q_at, v_at = head // (HEADS // KEY_HEADS) * KEY_DIM, 2 * KEY_HEADS * KEY_DIM + head * DIM + corner
    # Few programs share the card and each is a long chain, so only the last chunk pays for masks.
    last = (length - 1) // CHUNK * CHUNK
    for first in range(0, last, CHUNK):
        row = (offset + first) * HEADS + head
        state = _walk_chunk(
            state, qkv + (offset + first) * CHANNELS, solutions + row * CHUNK, overlaps + row * CHUNK, decays + row * 2,
            out + row * DIM + corner, CHUNK, q_at, v_at, KEY_HEADS, HEADS, DIM, CHANNELS, CHUNK, True,
        )  # fmt: skip
    row = (offset + last) * HEADS + head
    state = _walk_chunk(
        state, qkv + (offset + last) * CHANNELS, solutions + row * CHUNK, overlaps + row * CHUNK, decays + row * 2,
        out + row * DIM + corner, length - last, q_at, v_at, KEY_HEADS, HEADS, DIM, CHANNELS, CHUNK, False,
    )  # fmt: skip
    tl.store(cells, state)


def chunked_delta(tuning: Tuning, qkvz: Tensor, ba: Tensor, rule: DeltaRule, spans: Spans) -> Tensor:
    _, heads, dim, key_dim = rule.state.shape
    (taps, channels), (splits, rows, width) = rule.conv.shape, qkvz.shape
    key_heads, sequences, tile = rule.key_heads, len(spans.slot), tuning.chunked
    where = (spans.slot, spans.start, spans.length, spans.offset)
    qkv = rule.recent.new_empty((rows, channels))
    for first, count, size, unit in ((0, 2 * key_heads, key_dim, True), (channels - heads * dim, heads, dim, False)):
        convolve_kernel[(count, triton.cdiv(spans.width, _CONVOLVED_TOKENS), sequences)](
            qkvz, rule.conv, rule.recent, qkv, *where, split_stride(qkvz), rule.recent.shape[1],
            first, size, unit, channels, width, taps, _CONVOLVED_TOKENS, splits, **tuning.launch(4),
        )  # fmt: skip
    chunk, block = tile.columns, min(dim, tile.rows)
    solutions, overlaps = qkv.new_empty((rows, heads, chunk)), qkv.new_empty((rows, heads, chunk))
    decays = qkv.new_empty((rows, heads, 2), dtype=torch.float32)  # since the chunk's start, and until its end
    solve_chunks_kernel[(heads, triton.cdiv(spans.width, chunk), sequences)](
        qkv, ba, rule.decay_rate, rule.dt_bias, solutions, overlaps, decays, *where, split_stride(ba),
        key_heads, heads, key_dim, channels, chunk, chunk.bit_length() - 1, ba.shape[0],
        **tuning.launch(tile.warps, matrix=True),
    )  # fmt: skip
    out = qkv.new_empty((rows, heads, dim), dtype=torch.float32)
    walk_chunks_kernel[(dim // block, heads, sequences)](
        qkv, solutions, overlaps, decays, rule.state, out, *where,
        key_heads, heads, key_dim, dim, channels, chunk, block, **tuning.launch(tile.warps, tile.stages, matrix=True),
    )  # fmt: skip
    return out
