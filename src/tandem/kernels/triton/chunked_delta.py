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


@triton.jit(do_not_specialize=["gate_stride", "row_count"])
def solve_chunks_kernel(
    qkv: Pointer, ba: Pointer, decay_rates: Pointer, dt_biases: Pointer,
    solutions: Pointer, overlaps: Pointer, elapsed_out: Pointer,
    slots: Pointer, starts: Pointer, lengths: Pointer, offsets: Pointer, gate_stride: Value, row_count: Value,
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
    tl.store(elapsed_out + head * row_count + rows, elapsed, mask=live)
    places = qkv + rows[:, None] * CHANNELS + head // (HEADS // KEY_HEADS) * KEY_DIM + tl.arange(0, KEY_DIM)[None, :]
    q = tl.load(places, mask=live[:, None], other=0.0)
    k = tl.load(places + KEY_HEADS * KEY_DIM, mask=live[:, None], other=0.0)
    later, earlier, nothing = lanes[:, None], lanes[None, :], tl.zeros((CHUNK, CHUNK), tl.float32)
    between = tl.exp(tl.where(later >= earlier, elapsed[:, None] - elapsed[None, :], float("-inf")))
    square = (rows[:, None] * HEADS + head) * CHUNK + earlier
    tl.store(overlaps + square, multiply(q, tl.trans(k), nothing) * between, mask=live[:, None])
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


@triton.jit(do_not_specialize=["row_count"])
def walk_chunks_kernel(
    qkv: Pointer, solutions: Pointer, overlaps: Pointer, elapsed_in: Pointer, states: Pointer, out: Pointer,
    slots: Pointer, starts: Pointer, lengths: Pointer, offsets: Pointer, row_count: Value,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, DIM: tl.constexpr, CHANNELS: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Tiles are [value, token], so the state and all that follows from it is the left operand."""
    begin(OVERLAP)
    slot, start, length, offset = load_span(slots, starts, lengths, offsets, tl.program_id(2))
    head, lanes, key_dims = tl.program_id(1), tl.arange(0, CHUNK), tl.arange(0, KEY_DIM)[None, :]
    dims = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    cells = states + ((slot * HEADS + head) * DIM + dims) * KEY_DIM + key_dims
    state = tl.load(cells, mask=start > 0, other=0.0).to(tl.float32)
    nothing = tl.zeros((BLOCK, CHUNK), tl.float32)
    for corner in range(0, length, CHUNK):
        live, rows = corner + lanes < length, offset + corner + lanes
        places = qkv + rows[:, None] * CHANNELS + head // (HEADS // KEY_HEADS) * KEY_DIM + key_dims
        q = tl.load(places, mask=live[:, None], other=0.0)
        k = tl.load(places + KEY_HEADS * KEY_DIM, mask=live[:, None], other=0.0)
        values = qkv + rows[None, :] * CHANNELS + 2 * KEY_HEADS * KEY_DIM + head * DIM + dims
        v = tl.load(values, mask=live[None, :], other=0.0)
        square = (rows[:, None] * HEADS + head) * CHUNK + lanes[None, :]
        solution = tl.load(solutions + square, mask=live[:, None], other=0.0)
        overlap = tl.load(overlaps + square, mask=live[:, None], other=0.0)
        elapsed = tl.load(elapsed_in + head * row_count + rows, mask=live, other=0.0)[None, :]
        whole = tl.load(elapsed_in + head * row_count + offset + tl.minimum(corner + CHUNK, length) - 1)
        rounded, decay = state.to(k.dtype), tl.exp(elapsed)
        errors = v.to(tl.float32) - multiply(rounded, tl.trans(k), nothing) * decay
        recalled = multiply(rounded, tl.trans(q), nothing) * decay
        updates = multiply(errors.to(k.dtype), tl.trans(solution), nothing)
        mixed = multiply(updates.to(k.dtype), tl.trans(overlap), recalled)
        tl.store(out + (rows[None, :] * HEADS + head) * DIM + dims, mixed * KEY_DIM**-0.5, mask=live[None, :])
        state = multiply((updates * tl.exp(whole - elapsed)).to(k.dtype), k, state * tl.exp(whole))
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
    elapsed = qkv.new_empty((heads, rows), dtype=torch.float32)
    solve_chunks_kernel[(heads, triton.cdiv(spans.width, chunk), sequences)](
        qkv, ba, rule.decay_rate, rule.dt_bias, solutions, overlaps, elapsed, *where, split_stride(ba), rows,
        key_heads, heads, key_dim, channels, chunk, chunk.bit_length() - 1, ba.shape[0],
        **tuning.launch(tile.warps, matrix=True),
    )  # fmt: skip
    out = qkv.new_empty((rows, heads, dim), dtype=torch.float32)
    walk_chunks_kernel[(dim // block, heads, sequences)](
        qkv, solutions, overlaps, elapsed, rule.state, out, *where, rows,
        key_heads, heads, key_dim, dim, channels, chunk, block, **tuning.launch(tile.warps, tile.stages, matrix=True),
    )  # fmt: skip
    return out
