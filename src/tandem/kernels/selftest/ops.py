"""Builds the inputs on which a kernel is compared with its reference at start-up, at one rank's shapes.

The inputs are difficult on purpose. They have ragged spans, shuffled pages, accepted drafts to replay, and NaN wherever
a kernel must not read.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tandem.contracts.model_config import DFlashConfig, MoeConfig
from tandem.contracts.pools import SAMPLING_COLUMNS, gdn_ring_size
from tandem.contracts.request import MAX_LOGPROBS
from tandem.contracts.step import PAGE_TOKENS
from tandem.kernels import metadata as column
from tandem.kernels.gemm import DECODE_ROWS
from tandem.kernels.metadata import (
    AttentionHeads,
    Candidates,
    DecodeInput,
    DecodeMetadata,
    DecodeOutput,
    GdnState,
    PagedKV,
    SamplingRows,
    SamplingTables,
    SlotState,
    Spans,
)
from tandem.kernels.ops import LONG_DECODE_ATTENTION
from tandem.kernels.reference.steps import prepare_decode

_EPS = 1e-6
REFERENCE_ON_CPU = frozenset(
    {"route", "sample", "top_logprobs", "prepare_decode", "accept_drafts", "top_k", "select_drafts"}
)
"""The operations whose references run on the CPU. They are small, and they use sorting and indexing, which some drivers
get wrong."""
_PADDING_ROWS = 2
"""How many rows of padding follow a decode's last span."""
_TIMED_QUERY_LEN = 8
_TIMED_CONTEXT_FACTOR = 6
"""Attention is timed at this many times `Shapes.context`, which makes about an agent's usual context."""


@dataclass(frozen=True)
class Shapes:
    """The sizes and types with which one rank calls its kernels."""

    hidden: int
    mlp: int
    vocab: int
    heads: int
    kv_heads: int
    head_dim: int
    rotating_pairs: int
    gated: bool
    normed: bool
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    dtype: torch.dtype
    kv_dtype: torch.dtype
    state_dtype: torch.dtype
    query_lens: tuple[int, ...]
    """The longest and the mean span of every decode shape, ascending. A kernel may choose its tiles by these."""
    context: int = 9000
    """The context of the longest attention span. It takes more than one round of the key splits."""
    chunk: int = 1029
    dflash: DFlashConfig | None = field(default=None, repr=False)
    moe: MoeConfig | None = field(default=None, repr=False)


@dataclass(frozen=True)
class OpTestCase:
    """The arguments for one call of a kernel, and how to read what the call has computed."""

    arguments: tuple
    observe: Callable[[Any], list[Tensor]] = lambda out: [out]
    """Takes the kernel's result, and returns everything that the kernel must define, whether in place or not."""
    coarse: bool = False
    """Results are rounded to FP8, where a last-bit difference in the input can move a whole step."""
    exact: bool = False


class OpTestCases:
    """Builds the test case of each operation, in a method of the same name. Each call gives equal but new tensors."""

    def __init__(self, shapes: Shapes, device: torch.device, portable: bool = False) -> None:
        """`portable` draws the inputs on the CPU, so that they are the same on any device."""
        self._shapes = shapes
        self._device = device
        self._generator = torch.Generator("cpu" if portable else device)
        self._query_len = shapes.query_lens[-1]

    def query_lens(self, operation: str) -> tuple[int, ...]:
        """Return the longest spans at which to test an operation, so that the test meets every tile in use."""
        served = self._shapes.query_lens
        if operation == "mtp_attention":  # Its first pass has one more row than the step, and its later passes one row.
            return (1, *(query_len + 1 for query_len in served))
        if operation == "fused_add_rms_norm":  # A small step's norm has more warps.
            return (DECODE_ROWS, DECODE_ROWS + 1)
        return served if operation in ("decode_attention", "recurrent_delta") else served[-1:]

    def make(self, operation: str, query_len: int | None = None) -> OpTestCase:
        """Return an operation's test case. Its longest decode span has `query_len` rows, by default the most."""
        self._generator.manual_seed(1)
        self._query_len = query_len or self.query_lens(operation)[-1]
        return getattr(self, operation)()

    def make_all(self, operation: str) -> Iterator[OpTestCase]:
        """Yield the cases of an operation's self-test."""
        for query_len in self.query_lens(operation):
            yield self.make(operation, query_len)
        if operation == "recurrent_delta":  # One stream's drafts get another build of the kernel than a batch does.
            longest = self._shapes.query_lens[-1]
            spans, rows = self._spans([40], [longest], is_decode=True)
            yield self._delta(replace(spans, num_known=self._integers([1])), rows, state_len=[41 - longest])

    def make_timed(self, operation: str) -> OpTestCase:
        """Return the case on which an operation's candidates race.

        Decode attention races as it serves an agent: one sequence verifies drafts at a long context. At the context of
        its self-test, the keys would fit the card's L2 cache, and the race would say nothing about memory.
        """
        if operation not in LONG_DECODE_ATTENTION:
            return self.make(operation)
        self._generator.manual_seed(1)
        rows = min(_TIMED_QUERY_LEN, self._shapes.query_lens[-1])
        spans = self._spans([_TIMED_CONTEXT_FACTOR * self._shapes.context], [rows], is_decode=True)
        return self._attention(*spans, first_key=1 if operation == "mtp_attention" else 0)

    def sum_splits(self) -> OpTestCase:
        return OpTestCase((self._random(3, 5, self._shapes.hidden), self._shapes.dtype))

    def fused_add_rms_norm(self) -> OpTestCase:
        rows, width = self._query_len, self._shapes.hidden
        residual = self._random(rows, width)
        arguments = (residual, self._random(2, rows, width), self._random(width), _EPS, self._shapes.dtype)
        return OpTestCase(arguments, lambda out: [out, residual])

    def swiglu(self) -> OpTestCase:
        return OpTestCase((self._random(2, 5, 2 * self._shapes.mlp), self._shapes.dtype))

    def gated_norm(self) -> OpTestCase:
        s = self._shapes
        mixed = self._random(5, s.value_heads, s.value_dim) * 1e5  # beyond float16 until it is normalised
        return OpTestCase((mixed, self._random(2, 5, self._qkvz_width), self._random(s.value_dim), _EPS, s.dtype))

    def rope_and_cache(self) -> OpTestCase:
        spans, rows = self._spans([0, 62, 5], [1, self._query_len, 0], is_decode=True)
        cache, s, count = self._cache(spans, written=False), self._shapes, _batch_rows(spans)
        cos_sin = torch.view_as_real(torch.polar(self._ones(1), self._random(count, s.rotating_pairs) * 3))
        arguments = (self._random(2, count, self._qkv_width), cos_sin, self._heads(), cache, spans, s.dtype)
        coarse = s.kv_dtype.itemsize == 1
        return OpTestCase(arguments, lambda out: [out[rows], cache.pages.float().nan_to_num(0.0)], coarse)

    def decode_attention(self) -> OpTestCase:
        return self._attention(*self._ragged_decodes())

    def mtp_attention(self) -> OpTestCase:
        return self._attention(*self._ragged_decodes(), first_key=1)

    def window_attention(self) -> OpTestCase:
        window, block = self._dflash.window, self._dflash.block_size
        spans, rows = self._spans([1, 126, 9, 3 * window + 5], [block, block, 0, block], is_decode=True)
        return self._attention(spans, rows, window=window)

    def prefill_attention(self) -> OpTestCase:
        s = self._shapes
        return self._attention(*self._spans([0, 63, s.context // 2, 0], [69, 1, s.chunk, 0], is_decode=False))

    def split_prefill_attention(self) -> OpTestCase:
        return self._attention(*self._spans([0, 63, self._shapes.context, 0], [69, 1, 43, 0], is_decode=False))

    def recurrent_delta(self) -> OpTestCase:
        """Return a case whose last span is the longest and replays the most drafts, so that it uses the whole ring."""
        first_length, most_replayed = min(self._query_len, 3), self._shapes.query_lens[-1] - 1
        spans, rows = self._spans([0, 2, 9, 40], [first_length, 1, 0, self._query_len], is_decode=True)
        spans = replace(spans, num_known=self._integers([min(first_length, 2), 1, 0, 1]))
        return self._delta(spans, rows, state_len=[0, 2, 7, 40 - most_replayed])

    def chunked_delta(self) -> OpTestCase:
        spans, rows = self._spans([0, 1, 77, 5], [69, 2, self._shapes.chunk, 0], is_decode=False)
        return self._delta(spans, rows, state_len=[0, 1, 77, 5])

    def route(self) -> OpTestCase:
        moe = self._shapes.moe
        assert moe is not None
        spans, rows = self._ragged_decodes()
        count = _batch_rows(spans)
        # A row's logits are a shuffle of evenly spaced values, so that rounding cannot change which experts win.
        spaced = self._random(count, moe.experts + 1).cpu().argsort(1).to(self._device) * (8 / moe.experts) - 4
        noise = self._random(count, moe.experts + 1)
        logits = torch.full((2, *noise.shape), math.nan, device=self._device)
        logits[:, rows] = torch.stack((spaced - noise, noise))[:, rows]
        return OpTestCase((logits, moe.experts_per_token, spans), list)

    def sample(self) -> OpTestCase:
        # (temperature, top_k, top_p, min_p), on both sides of every shortcut.
        settings = [
            (0, 0, 1, 0),
            (1, 20, 0.95, 0),
            (0.7, 0, 0.8, 0),
            (1.5, 0, 1, 0.02),
            (2, 300, 0.9, 0),
            (4, 0, 0.7, 0),
        ]
        count, vocab = len(settings), self._shapes.vocab
        spans, real_rows = self._spans(list(range(count)), [2, 1, self._query_len, 3, 3, 2], is_decode=True)
        spans = replace(spans, slot=self._integers(list(range(count))), num_known=self._integers([1] * count))
        rows = _batch_rows(spans)
        floats, integers = torch.zeros(count, SAMPLING_COLUMNS), torch.zeros(count, SAMPLING_COLUMNS).long()
        for slot, (temperature, top_k, top_p, min_p) in enumerate(settings):
            floats[slot, : column.REPETITION + 1] = torch.tensor([temperature, top_p, min_p, 0.5, 1.5, 1.3])
            integers[slot, : column.HAS_PENALTIES + 1] = torch.tensor([top_k, 0xF0000000 + slot, slot, 3, 1 - slot % 2])
        logits = self._random(2, rows, vocab) * 3
        flags = self._integers([0, 2, column.IN_PROMPT, column.STOPS]).int()
        token_counts = flags[(self._random(count, vocab).abs() * 2).long() % 4]
        tables = SamplingTables(
            floats.to(self._device), integers.to(self._device), token_counts, self._random(count, vocab)
        )
        drafts = logits.sum(0).argmax(1)
        masks = self._random(rows, -(-vocab // 32)).view(torch.int32)
        masked = self._integers([row % 4 == 1 for row in range(rows)])
        logits[0, real_rows[-1], vocab // 2] = logits[0, 2, 0] = math.nan  # The second is in a padding row.
        return OpTestCase((logits, tables, SamplingRows(spans, drafts, masks, masked)))

    def prepare_decode(self) -> OpTestCase:
        slot_state, inputs, step = self._step()
        return OpTestCase((slot_state, inputs, step), lambda _: [*slot_state, *step], exact=True)

    def accept_drafts(self) -> OpTestCase:
        slot_state, inputs, step = self._step()
        prepare_decode(slot_state, inputs, step)
        # Few tokens, so that drafts are often right, tokens repeat within a span, and some of them stop it.
        sampled = torch.where(self._below(7, len(step.tokens)) > 0, step.tokens.roll(-1), step.tokens)
        sampled[::41] = -1
        token_counts = self._below(3, len(slot_state.max_len), self._shapes.vocab).int()
        token_counts[::2, 0] |= column.STOPS
        count = len(inputs.slot)
        output = DecodeOutput(self._below(9, count), self._below(9, count), self._below(9, len(sampled) + count))
        return OpTestCase(
            (slot_state, inputs, step, sampled, token_counts, output),
            lambda _: [*slot_state, token_counts, *output],
            exact=True,
        )

    def dynamic_conv(self) -> OpTestCase:
        s, block, width = self._shapes, self._dflash.block_size, self._dflash.conv_taps
        x = self._random(2, 2 * block, s.hidden) * 1e5  # as large as a real sublayer's output
        kernels = self._random(2, 2 * block, 2 * width * s.hidden // self._dflash.conv_group_size)
        return OpTestCase((x, kernels, self._random(2, width, s.hidden), 1, block, torch.float32))

    def top_k(self) -> OpTestCase:
        logits = self._random(2, 5, self._shapes.vocab)
        logits[0, 0, -9:] += 9  # many of the best in one group, which is the last
        return OpTestCase((logits, self._dflash.selector_top_k), list)

    def top_logprobs(self) -> OpTestCase:
        # The values are scattered modulo a prime below 2^24, so no two are equal and only one order is right.
        vocab = self._shapes.vocab
        scattered = torch.arange(3 * vocab) * 10_368_889 % 16_777_213
        logprobs = scattered.view(3, vocab) * -(2.0**-20)
        logprobs[0, -9:] += 32  # many of the best in one group, which is the last
        return OpTestCase((logprobs.to(self._device), min(MAX_LOGPROBS, vocab)), list, exact=True)

    def select_drafts(self) -> OpTestCase:
        block, rank, count, vocab = (
            self._dflash.block_size,
            self._dflash.selector_rank,
            self._dflash.selector_top_k,
            999,
        )
        spans, rows = self._spans([1, 70, 5000], [block] * 3, is_decode=True, gap=0)
        floats = self._integers([0, 1, 2])[:, None] * self._ones(SAMPLING_COLUMNS)
        tables = SamplingTables(floats, self._below(2**32, 3, SAMPLING_COLUMNS), floats, floats)
        candidates = Candidates(self._random(len(rows), count), self._below(vocab, len(rows), count))
        codebooks = (self._random(2, vocab, rank) * rank**-0.25).to(self._shapes.dtype)
        arguments = (candidates, self._random(2, len(rows), rank), *codebooks, self._below(vocab, 3), tables, spans)
        return OpTestCase((*arguments, block - 1))

    @property
    def _dflash(self) -> DFlashConfig:
        assert self._shapes.dflash is not None
        return self._shapes.dflash

    def _step(self) -> tuple[SlotState, DecodeInput, DecodeMetadata]:
        """Return a step with host-fed and device-fed spans of every length. Some are at or past their length limit."""
        count, longest, below = 64, self._query_len, self._below
        slot_state = SlotState(
            state_len=below(9, count),
            position=below(9, count),
            max_len=below(20 + 2 * longest, count),
            rope_shift=-below(9, count),
            next_tokens=below(4, count, longest),
        )
        length = below(longest + 1, count)
        rows = int(length.sum()) + _PADDING_ROWS
        inputs = DecodeInput(
            slot=torch.arange(count, device=self._device).flip(0),
            start=torch.where(below(2, count) > 0, column.DEVICE_FED, below(9, count)),
            length=length,
            offset=length.cumsum(0) - length,
            num_known=length.minimum(1 + below(2, count)),
            tokens=below(4, rows),
        )
        return slot_state, inputs, DecodeMetadata._make((*below(9, 4, count), below(9, rows), below(9, rows)))

    def _ragged_decodes(self) -> tuple[Spans, Tensor]:
        lengths = [1, min(self._query_len, 4), 0, self._query_len]
        return self._spans([1, 62, 9, self._shapes.context], lengths, is_decode=True)

    def _attention(self, spans: Spans, rows: Tensor, first_key: int = 0, window: int = 0) -> OpTestCase:
        s = self._shapes
        count = _batch_rows(spans)
        queries = (self._random(count, s.heads, s.head_dim) * 2).to(s.dtype)
        qkv = self._random(1, count, self._qkv_width).to(torch.float32 if spans.is_decode else s.dtype)
        cache = replace(self._cache(spans, written=True, first_key=first_key), window=window)
        return OpTestCase((queries, qkv, self._heads(), cache, spans), lambda out: [out[rows]])

    def _delta(self, spans: Spans, rows: Tensor, state_len: list[int]) -> OpTestCase:
        s, slots, count = self._shapes, len(state_len), _batch_rows(spans)
        ring = gdn_ring_size(s.conv_width, s.query_lens[-1])
        channels = self._qkvz_width - s.value_heads * s.value_dim
        gdn = GdnState(
            conv=self._random(s.conv_width, channels) * 0.5,
            decay_rate=(self._random(s.value_heads) * 2 - 2).exp(),
            dt_bias=self._random(s.value_heads),
            state=(self._random(slots, s.value_heads, s.value_dim, s.key_dim) * 0.3).to(s.state_dtype),
            input_ring=self._random(slots, ring, channels).to(s.dtype),
            gate_ring=self._random(slots, ring, 2 * s.value_heads),
            state_len=self._integers(state_len[::-1]),
        )
        for memory in (gdn.state, gdn.input_ring, gdn.gate_ring):
            memory[gdn.state_len == 0] = math.nan  # A new sequence must not read what its slot held before.
        splits, dtype = (2, torch.float32) if spans.is_decode else (1, s.dtype)
        qkvz, ba = (self._random(splits, count, width).to(dtype) for width in (self._qkvz_width, 2 * s.value_heads))
        stops = spans.start + spans.length
        history = (stops[:, None] - 1 - torch.arange(s.conv_width - 1, device=self._device)) % ring

        def observe(out: Tensor) -> list[Tensor]:
            rings = [gdn.input_ring[spans.slot[:, None], history], gdn.gate_ring]
            return [out[rows], gdn.state, *(ring.nan_to_num(0.0) for ring in rings)]

        norm = (self._random(s.value_dim), _EPS) if spans.is_decode else ()
        return OpTestCase((qkvz, ba, gdn, spans, *norm), observe)

    def _spans(self, starts: list[int], lengths: list[int], is_decode: bool, gap: int = 1) -> tuple[Spans, Tensor]:
        """Return packed spans, and the rows that are not padding. The slots run backwards.

        In a decode, `gap` rows of padding follow the first span, as they do when the device has shortened that span.
        """
        offsets = list(accumulate(lengths[:-1], initial=0))
        if is_decode:
            offsets[1:] = [offset + gap for offset in offsets[1:]]
        rows = [row for offset, length in zip(offsets, lengths, strict=True) for row in range(offset, offset + length)]
        spans = Spans(
            slot=self._integers(list(reversed(range(len(starts))))),
            start=self._integers(starts),
            length=self._integers(lengths),
            offset=self._integers(offsets),
            num_known=self._integers(lengths),
            max_query_len=max(lengths),
            is_decode=is_decode,
        )
        return spans, self._integers(rows)

    def _cache(self, spans: Spans, written: bool, first_key: int = 0) -> PagedKV:
        s = self._shapes
        needed = [-(-(span.start + span.length) // PAGE_TOKENS) for span in spans.on_host]
        pages = self._random(sum(needed), 2, s.kv_heads, PAGE_TOKENS, s.head_dim)
        page_table = torch.zeros((len(needed), max(needed)), dtype=torch.int32, device=self._device)
        shuffled = (
            torch.randperm(sum(needed), generator=self._generator, device=self._generator.device)
            .to(self._device)
            .split(needed)
        )
        for span, own in zip(spans.on_host, shuffled, strict=True):
            if not len(own):
                continue
            page_table[span.slot, : len(own)] = own
            pages[own[-1], :, :, (span.start + span.length - 1) % PAGE_TOKENS + 1 :] = math.nan
            pages[own[0], :, :, :first_key] = math.nan
        return PagedKV((pages if written else pages.fill_(math.nan)).to(s.kv_dtype), page_table, first_key)

    def _heads(self) -> AttentionHeads:
        s = self._shapes
        q_norm, k_norm = self._random(2, s.head_dim) if s.normed else (None, None)
        return AttentionHeads(s.heads, s.gated, q_norm, k_norm, _EPS)

    @property
    def _qkv_width(self) -> int:
        s = self._shapes
        return (s.heads * (1 + s.gated) + 2 * s.kv_heads) * s.head_dim

    @property
    def _qkvz_width(self) -> int:
        s = self._shapes
        return 2 * (s.key_heads * s.key_dim + s.value_heads * s.value_dim)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._generator.device).to(self._device)

    def _below(self, bound: int, *shape: int) -> Tensor:
        return torch.randint(bound, shape, generator=self._generator, device=self._generator.device).to(self._device)

    def _ones(self, *shape: int) -> Tensor:
        return torch.ones(shape, device=self._device)

    def _integers(self, values: list) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._device)


def _batch_rows(spans: Spans) -> int:
    """Return how many rows a test's batch has, with its padding."""
    used = int(spans.offset[-1] + spans.length[-1])
    return used + _PADDING_ROWS if spans.is_decode else used
