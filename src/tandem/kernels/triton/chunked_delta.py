"""Computes a prefill's delta rule: convolves, solves each chunk's triangular system, and walks the chunks in order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.kernels.metadata import GdnState, Spans
from tandem.kernels.triton.common import (
    Pointer,
    Value,
    dot,
    gdn_gates,
    global_memory_barrier,
    load_span,
    load_split_sum,
    pdl_begin,
    silu,
    split_stride,
)
from tandem.kernels.triton.tuning import Tuning

_CONVOLVED_TOKENS, _CONVOLVING_WARPS = 32, 8
"""With more threads than a head has channels, the convolution's weights are loaded in the tile's own layout."""


@triton.jit(do_not_specialize=["size"])
def convolve_kernel(
    qkvz: Pointer, conv: Pointer, input_ring: Pointer, out: Pointer,
    slots: Pointer, starts: Pointer, lengths: Pointer, offsets: Pointer, split_stride: Value, size: Value,
    FIRST: tl.constexpr, DIM: tl.constexpr, UNIT: tl.constexpr, CHANNELS: tl.constexpr, QKVZ: tl.constexpr,
    CONV: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr, ISA: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_begin(PDL)
    slot, start, length, offset = load_span(slots, starts, lengths, offsets, tl.program_id(2))
    block_start = tl.program_id(1) * BLOCK
    if block_start >= length:
        return
    channels = FIRST + tl.program_id(0) * DIM + tl.arange(0, DIM)[None, :]
    tokens = block_start + tl.arange(0, BLOCK)[:, None]
    ring, fresh = input_ring + slot * size * CHANNELS + channels, qkvz + offset * QKVZ + channels
    mixed = tl.zeros((BLOCK, DIM), tl.float32)
    for shift in tl.static_range(CONV):
        source = tokens + (shift - CONV + 1)
        x = load_split_sum(fresh + source.to(tl.int64) * QKVZ, (source >= 0) & (source < length), split_stride, SPLITS)
        mixed += x.to(out.dtype.element_ty).to(tl.float32) * tl.load(conv + shift * CHANNELS + channels)
    if block_start == 0:  # only this program reads the ring, so it may also write it
        for shift in tl.static_range(CONV - 1):
            position = start + tokens + (shift - CONV + 1)
            held = (position >= 0) & (position < start)
            old = tl.load(ring + (position + size) % size * CHANNELS, mask=held, other=0.0)
            mixed += old.to(tl.float32) * tl.load(conv + shift * CHANNELS + channels)
        global_memory_barrier(ISA)
        last = length - 1 - tokens
        kept = (tokens < CONV - 1) & (last >= 0)
        x = load_split_sum(fresh + last.to(tl.int64) * QKVZ, kept, split_stride, SPLITS)
        tl.store(ring + (start + last) % size * CHANNELS, x, mask=kept)
    mixed = silu(mixed)
    if UNIT:
        mixed *= tl.rsqrt(tl.sum(mixed * mixed, 1) + 1e-6)[:, None]
    tl.store(out + (offset + tokens) * CHANNELS + channels, mixed, mask=tokens < length)


@triton.jit
def _first_chunk(offset: Value, CHUNK: tl.constexpr) -> Value:
    """Return the index at which a span's chunks are stored. Each earlier span may have ended in a part of a chunk."""
    return offset // CHUNK + tl.program_id(2)


@triton.jit(do_not_specialize=["gate_stride"])
def solve_chunks_kernel(
    qkv: Pointer, ba: Pointer, decay_rates: Pointer, dt_biases: Pointer, squares: Pointer, decays: Pointer,
    slots: Pointer, starts: Pointer, lengths: Pointer, offsets: Pointer, gate_stride: Value,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, CHANNELS: tl.constexpr,
    CHUNK: tl.constexpr, LEVELS: tl.constexpr, GATE_SPLITS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_begin(PDL)
    _, _, length, offset = load_span(slots, starts, lengths, offsets, tl.program_id(2))
    head, block_start, lanes = tl.program_id(0), tl.program_id(1) * CHUNK, tl.arange(0, CHUNK)
    if block_start >= length:
        return
    live, rows = block_start + lanes < length, offset + block_start + lanes
    b = load_split_sum(ba + rows * 2 * HEADS + head, live, gate_stride, GATE_SPLITS)
    a = load_split_sum(ba + rows * 2 * HEADS + HEADS + head, live, gate_stride, GATE_SPLITS)
    beta, log_decay = gdn_gates(b, a, tl.load(decay_rates + head), tl.load(dt_biases + head))
    elapsed = tl.cumsum(tl.where(live, log_decay, 0.0), 0)
    chunk_index = (_first_chunk(offset, CHUNK) + tl.program_id(1)) * HEADS + head
    tl.store(decays + chunk_index * 2 * CHUNK + lanes, tl.exp(elapsed))
    tl.store(decays + (chunk_index * 2 + 1) * CHUNK + lanes, tl.exp(tl.min(elapsed) - elapsed))
    ptrs = qkv + rows[:, None] * CHANNELS + head // (HEADS // KEY_HEADS) * KEY_DIM + tl.arange(0, KEY_DIM)[None, :]
    q = tl.load(ptrs, mask=live[:, None], other=0.0)
    k = tl.load(ptrs + KEY_HEADS * KEY_DIM, mask=live[:, None], other=0.0)
    later, earlier, nothing = lanes[:, None], lanes[None, :], tl.zeros((CHUNK, CHUNK), tl.float32)
    between = tl.exp(tl.where(later >= earlier, elapsed[:, None] - elapsed[None, :], float("-inf")))
    square = squares + chunk_index * 2 * CHUNK * CHUNK + (later * CHUNK + earlier)
    tl.store(square + CHUNK * CHUNK, dot(q, tl.trans(k), nothing) * between)
    coupling = tl.where(later > earlier, dot(k, tl.trans(k), nothing) * between * beta[:, None], 0.0)

    # Invert I + coupling by doubling the size of the inverted diagonal blocks. Entries stay near 1 or below, so
    # float16 operands lose little; a power series would cancel badly on repeated keys.
    inverse = tl.where(later == earlier, 1.0, tl.where((later ^ earlier) == 1, -coupling, 0.0))
    operand: tl.constexpr = tl.float32 if k.dtype == tl.float32 else tl.float16
    for level in tl.static_range(1, LEVELS):
        bridge = tl.where((later ^ earlier) >> level == 1, -coupling, 0.0).to(operand)
        blocks = inverse.to(operand)
        inverse = dot(dot(blocks, bridge, nothing).to(operand), blocks, inverse)
    tl.store(square, inverse * beta[None, :])


@triton.jit
def _tile(
    block_start: Pointer, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PITCH: tl.constexpr, WIDE: tl.constexpr
) -> Pointer:
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    return block_start + columns + rows.to(tl.int64) * PITCH if WIDE else block_start + (columns + rows * PITCH)


@triton.jit
def _walk_chunk(
    state: Value, q_at: Pointer, v_at: Pointer, squares: Pointer, decays: Pointer, out: Pointer, count: Value,
    throughout: Value, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, CHANNELS: tl.constexpr,
    CHUNK: tl.constexpr, STAGED: tl.constexpr, WHOLE: tl.constexpr,
) -> Value:  # fmt: skip
    """Pointers are at the chunk's first row. Tiles are [value, token], so the state is always the left operand.

    Registers are short. Where tiles are STAGED in shared memory, it does not spill with 64-bit offsets and a GEMM of
    their own for the values; on Intel it does not spill without them.
    """
    BLOCK: tl.constexpr = state.shape[0]
    KEY_DIM: tl.constexpr = state.shape[1]
    lanes = tl.arange(0, CHUNK)
    live = tl.full((CHUNK,), 1, tl.int1) if WHOLE else lanes < count
    keys, square = _tile(q_at, CHUNK, KEY_DIM, CHANNELS, STAGED), _tile(squares, CHUNK, CHUNK, CHUNK, STAGED)
    q = tl.load(keys, mask=live[:, None], other=0.0)
    k = tl.load(keys + KEY_HEADS * KEY_DIM, mask=live[:, None], other=0.0)
    v = tl.load(_tile(v_at, CHUNK, BLOCK, CHANNELS, STAGED), mask=live[:, None], other=0.0)
    solution, overlap = tl.load(square), tl.load(square + CHUNK * CHUNK)
    since_start = tl.load(decays + lanes, mask=live, other=0.0)[None, :]
    until_end = tl.load(decays + CHUNK + lanes, mask=live, other=0.0)[None, :]
    rounded, nothing = state.to(k.dtype), tl.zeros((BLOCK, CHUNK), tl.float32)
    if STAGED:
        errors = dot(rounded, tl.trans(k), nothing) * -since_start
    else:
        errors = tl.trans(v).to(tl.float32) - dot(rounded, tl.trans(k), nothing) * since_start
    errors = errors.to(k.dtype)
    recalled = dot(rounded, tl.trans(q), nothing) * since_start
    updates = dot(tl.trans(v), tl.trans(solution), nothing) if STAGED else nothing
    updates = dot(errors, tl.trans(solution), updates)
    mixed = dot(updates.to(k.dtype), tl.trans(overlap), recalled) * KEY_DIM**-0.5
    tl.store(_tile(out, CHUNK, BLOCK, HEADS * DIM, STAGED), tl.trans(mixed), mask=live[:, None])
    return dot((updates * until_end).to(k.dtype), k, state * throughout)


@triton.jit
def walk_chunks_kernel(
    qkv: Pointer, squares: Pointer, decays: Pointer, states: Pointer, out: Pointer,
    slots: Pointer, starts: Pointer, lengths: Pointer, offsets: Pointer,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, DIM: tl.constexpr, CHANNELS: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK: tl.constexpr, STAGED: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_begin(PDL)
    slot, start, length, offset = load_span(slots, starts, lengths, offsets, tl.program_id(2))
    if length == 0:
        return
    head, block_start = tl.program_id(1), tl.program_id(0) * BLOCK
    dims = block_start + tl.arange(0, BLOCK)[:, None]
    cells = states + ((slot * HEADS + head) * DIM + dims) * KEY_DIM + tl.arange(0, KEY_DIM)[None, :]
    state = tl.load(cells, mask=start > 0, other=0.0).to(tl.float32)
    q_at = qkv + offset * CHANNELS + head // (HEADS // KEY_HEADS) * KEY_DIM
    v_at = qkv + offset * CHANNELS + 2 * KEY_HEADS * KEY_DIM + head * DIM + block_start
    chunk_index = _first_chunk(offset, CHUNK) * HEADS + head
    squares, decays = squares + chunk_index * 2 * CHUNK * CHUNK, decays + chunk_index * 2 * CHUNK
    out += (offset * HEADS + head) * DIM + block_start
    # Few programs share the card and each is a long chain, so only the last chunk pays for masks. The compiler fetches
    # tiles ahead, but not a single number: that is a turn ahead by hand.
    last, throughout = (length - 1) // CHUNK * CHUNK, tl.load(decays + CHUNK - 1)
    for first in range(0, last, CHUNK):
        row = tl.cast(first, tl.int64)
        following = tl.load(decays + (row + CHUNK) * HEADS * 2 + CHUNK - 1)
        state = _walk_chunk(
            state, q_at + row * CHANNELS, v_at + row * CHANNELS, squares + row * HEADS * 2 * CHUNK,
            decays + row * HEADS * 2, out + row * HEADS * DIM, CHUNK, throughout,
            KEY_HEADS, HEADS, DIM, CHANNELS, CHUNK, STAGED, True,
        )  # fmt: skip
        throughout = following
    row = last.to(tl.int64)
    state = _walk_chunk(
        state, q_at + row * CHANNELS, v_at + row * CHANNELS, squares + row * HEADS * 2 * CHUNK,
        decays + row * HEADS * 2, out + row * HEADS * DIM, length - last, throughout,
        KEY_HEADS, HEADS, DIM, CHANNELS, CHUNK, STAGED, False,
    )  # fmt: skip
    tl.store(cells, state)


def chunked_delta(tuning: Tuning, qkvz: Tensor, ba: Tensor, gdn: GdnState, spans: Spans) -> Tensor:
    _, heads, dim, key_dim = gdn.state.shape
    (conv_width, channels), (splits, rows, width) = gdn.conv.shape, qkvz.shape
    key_heads, sequences, tile = gdn.key_heads, len(spans.slot), tuning.chunked
    where = (spans.slot, spans.start, spans.length, spans.offset)
    qkv = gdn.input_ring.new_empty((rows, channels))
    for first, count, size, unit in ((0, 2 * key_heads, key_dim, True), (channels - heads * dim, heads, dim, False)):
        convolve_kernel[(count, triton.cdiv(spans.max_query_len, _CONVOLVED_TOKENS), sequences)](
            qkvz, gdn.conv, gdn.input_ring, qkv, *where, split_stride(qkvz), gdn.input_ring.shape[1],
            first, size, unit, channels, width, conv_width, _CONVOLVED_TOKENS, splits, tuning.isa,
            **tuning.launch(_CONVOLVING_WARPS),
        )  # fmt: skip
    chunk, block = tile.columns, min(dim, tile.rows)
    # For each chunk and head: the solution and the overlap; the decays since the chunk's start and until its end.
    squares = qkv.new_empty((rows // chunk + sequences, heads, 2, chunk, chunk))
    decays = qkv.new_empty(squares.shape[:4], dtype=torch.float32)
    solve_chunks_kernel[(heads, triton.cdiv(spans.max_query_len, chunk), sequences)](
        qkv, ba, gdn.decay_rate, gdn.dt_bias, squares, decays, *where, split_stride(ba),
        key_heads, heads, key_dim, channels, chunk, chunk.bit_length() - 1, ba.shape[0],
        **tuning.launch(tile.warps, matrix=True, registers=tuning.solve_registers),
    )  # fmt: skip
    out = qkv.new_empty((rows, heads, dim), dtype=torch.float32)
    walk_chunks_kernel[(dim // block, heads, sequences)](
        qkv, squares, decays, gdn.state, out, *where,
        key_heads, heads, key_dim, dim, channels, chunk, block, tile.stages > 1,
        **tuning.launch(tile.warps, tile.stages, matrix=True),
    )  # fmt: skip
    return out
