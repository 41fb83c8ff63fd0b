"""Inputs on which a kernel is held to its reference, at one rank's shapes.

They are awkward on purpose: ragged spans, shuffled pages, accepted drafts to replay, and NaN wherever a kernel has
no business reading.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tandem.kernels import metadata as column
from tandem.kernels.metadata import (
    AttentionHeads,
    DeltaRule,
    Ledger,
    Orders,
    PagedKV,
    SamplingRows,
    SamplingTables,
    Spans,
    Step,
)
from tandem.kernels.reference.steps import open_step

_PAGE = 64
_EPS = 1e-6


@dataclass(frozen=True)
class Shapes:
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
    taps: int
    dtype: torch.dtype
    kv_dtype: torch.dtype
    state_dtype: torch.dtype
    context: int = 9000
    """Of the longest attention span; more than one round of the key splits."""
    chunk: int = 1029


@dataclass(frozen=True)
class Trial:
    arguments: tuple
    observe: Callable[[Tensor], list[Tensor]] = lambda out: [out]
    """From the kernel's result: everything that it was meant to define, in place or not."""
    coarse: bool = False
    """Results are rounded to FP8, where a last-bit difference in the input can move a whole step."""
    exact: bool = False


def relative_error(found: list[Tensor], expected: list[Tensor]) -> float:
    """The worst of the tensors' errors in the 2-norm; for tokens, the share that differ. NaN counts as infinite."""
    errors = []
    for mine, right in zip(found, expected, strict=True):
        if mine.shape != right.shape:
            return math.inf
        if right.is_floating_point():
            errors.append(float((mine.float() - right.float()).norm() / right.float().norm().clamp(min=1e-20)))
        else:
            errors.append(float((mine != right).float().mean()))
    return max(math.inf if math.isnan(error) else error for error in errors)


def tolerance(*dtypes: torch.dtype) -> float:
    return max(1e-4, 4 * max(torch.finfo(dtype).eps for dtype in dtypes))


class Trials:
    """Each method is named after an operation, and gives the same fresh inputs every time."""

    def __init__(self, shapes: Shapes, device: torch.device) -> None:
        self._shapes = shapes
        self._device = device
        self._generator = torch.Generator(device)

    def make(self, operation: str) -> Trial:
        self._generator.manual_seed(1)
        return getattr(self, operation)()

    def total(self) -> Trial:
        return Trial((self._random(3, 5, self._shapes.hidden),))

    def add_norm(self) -> Trial:
        width = self._shapes.hidden
        residual = self._random(5, width)
        arguments = (residual, self._random(2, 5, width), self._random(width), _EPS, self._shapes.dtype)
        return Trial(arguments, lambda out: [out, residual])

    def swiglu(self) -> Trial:
        return Trial((self._random(2, 5, 2 * self._shapes.mlp), self._shapes.dtype))

    def gated_norm(self) -> Trial:
        s = self._shapes
        mixed = self._random(5, s.value_heads, s.value_dim) * 1e5  # beyond float16 until it is normalised
        return Trial((mixed, self._random(2, 5, self._qkvz_width), self._random(s.value_dim), _EPS, s.dtype))

    def rotate_and_store(self) -> Trial:
        spans, rows = self._spans([0, 62, 5], [1, 4, 0], short=True)
        cache, s = self._cache(spans, written=False), self._shapes
        turns = torch.view_as_real(torch.polar(self._ones(1), self._random(12, s.rotating_pairs) * 3))
        arguments = (self._random(2, 12, self._qkv_width), turns, self._heads(), cache, spans, s.dtype)
        coarse = s.kv_dtype.itemsize == 1
        return Trial(arguments, lambda out: [out[rows], cache.pages.float().nan_to_num(0.0)], coarse)

    def short_attention(self) -> Trial:
        return self._attention(*self._spans([1, 62, 9, self._shapes.context], [1, 4, 0, 8], short=True), first_key=1)

    def long_attention(self) -> Trial:
        s = self._shapes
        return self._attention(*self._spans([0, 63, s.context // 2], [69, 1, s.chunk], short=False), first_key=0)

    def recurrent_delta(self) -> Trial:
        spans, rows = self._spans([0, 2, 40, 9], [3, 1, 4, 0], short=True)
        spans = replace(spans, known=self._integers([2, 1, 1, 0]))
        return self._delta(spans, rows, settled=[0, 2, 37, 7])

    def chunked_delta(self) -> Trial:
        return self._delta(*self._spans([0, 1, 77], [69, 2, self._shapes.chunk], short=False), settled=[0, 1, 77])

    def sample(self) -> Trial:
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
        spans, rows = self._spans(list(range(count)), [3] * count, short=True)
        spans = replace(spans, slot=self._integers(list(range(count))), known=self._integers([1] * count))
        floats, integers = torch.zeros(count, column.SETTING_COLUMNS), torch.zeros(count, column.SETTING_COLUMNS).long()
        for slot, (temperature, top_k, top_p, min_p) in enumerate(settings):
            floats[slot, : column.REPETITION + 1] = torch.tensor([temperature, top_p, min_p, 0.5, 1.5, 1.3])
            integers[slot, : column.ADJUSTS + 1] = torch.tensor([top_k, 0xF0000000 + slot, slot, 3, 1 - slot % 2])
        logits = self._random(2, 3 * count, vocab) * 3
        flags = self._integers([0, 2, column.IN_PROMPT, column.STOPS]).int()
        marks = flags[(self._random(count, vocab).abs() * 2).long() % 4]
        tables = SamplingTables(floats.to(self._device), integers.to(self._device), marks, self._random(count, vocab))
        drafts = logits.sum(0).argmax(1).view(count, 3)
        masks = self._random(3 * count, -(-vocab // 32)).view(torch.int32)
        masked = self._integers([row % 4 == 1 for row in range(3 * count)])
        logits[0, -1, vocab // 2] = math.nan
        return Trial((logits, tables, SamplingRows(spans, drafts, masks, masked)), lambda out: [out[rows]])

    def open_step(self) -> Trial:
        ledger, orders, step = self._step()
        return Trial((ledger, orders, step), lambda _: [*ledger, *step], exact=True)

    def close_step(self) -> Trial:
        ledger, orders, step = self._step()
        open_step(ledger, orders, step)
        # Few tokens, so that drafts are often right, tokens repeat within a span, and some of them stop it.
        sampled = torch.where(self._below(5, *step.tokens.shape) > 0, step.tokens.roll(-1, 1), step.tokens)
        sampled[::11, 1] = -1
        marks = self._below(3, len(ledger.max_len), self._shapes.vocab).int()
        marks[::2, 0] |= column.STOPS
        report = self._below(9, len(sampled), 12)
        return Trial(
            (ledger, orders.slot, step, sampled, marks, report), lambda _: [*ledger, marks, report], exact=True
        )

    def _step(self) -> tuple[Ledger, Orders, Step]:
        """Chained and given spans of every length, some at or past their limit."""
        count, width, below = 64, 5, self._below
        ledger = Ledger(below(9, count), below(9, count), below(30, count), -below(9, count), below(4, count, 8))
        slots, length = torch.arange(count, device=self._device).flip(0), below(width + 1, count)
        start = torch.where(below(2, count) > 0, column.CHAINED, below(9, count))
        orders = Orders(slots, start, length, length.minimum(1 + below(2, count)), below(4, count, width))
        return ledger, orders, Step(*below(9, 4, count), *below(9, 2, count, width))

    def _attention(self, spans: Spans, rows: Tensor, first_key: int) -> Trial:
        s = self._shapes
        count = len(spans.slot) * spans.width if spans.short else len(rows)
        queries = (self._random(count, s.heads, s.head_dim) * 2).to(s.dtype)
        qkv = self._random(1, count, self._qkv_width).to(torch.float32 if spans.short else s.dtype)
        cache = self._cache(spans, written=True, first_key=first_key)
        return Trial((queries, qkv, self._heads(), cache, spans), lambda out: [out[rows]])

    def _delta(self, spans: Spans, rows: Tensor, settled: list[int]) -> Trial:
        s, slots, ring = self._shapes, len(settled), 19
        count = slots * spans.width if spans.short else len(rows)
        channels = self._qkvz_width - s.value_heads * s.value_dim
        rule = DeltaRule(
            conv=self._random(s.taps, channels) * 0.5,
            decay_rate=(self._random(s.value_heads) * 2 - 2).exp(),
            dt_bias=self._random(s.value_heads),
            state=(self._random(slots, s.value_heads, s.value_dim, s.key_dim) * 0.3).to(s.state_dtype),
            recent=self._random(slots, ring, channels).to(s.dtype),
            recent_gates=self._random(slots, ring, 2 * s.value_heads),
            settled=self._integers(settled[::-1]),
        )
        for memory in (rule.state, rule.recent, rule.recent_gates):
            memory[-1] = math.nan  # the slot of the span at position 0
        splits, dtype = (2, torch.float32) if spans.short else (1, s.dtype)
        qkvz, ba = (self._random(splits, count, width).to(dtype) for width in (self._qkvz_width, 2 * s.value_heads))
        stops = spans.start + spans.length
        history = (stops[:, None] - 1 - torch.arange(s.taps - 1, device=self._device)) % ring

        def observe(out: Tensor) -> list[Tensor]:
            kept = [rule.recent[spans.slot[:, None], history], rule.recent_gates.nan_to_num(0.0)]
            return [out[rows], rule.state, *kept]

        norm = (self._random(s.value_dim), _EPS) if spans.short else ()
        return Trial((qkvz, ba, rule, spans, *norm), observe)

    def _spans(self, starts: list[int], lengths: list[int], short: bool) -> tuple[Spans, Tensor]:
        """With the rows that are not padding. Slots run backwards."""
        width, count = max(lengths), len(starts)
        offsets = [index * width if short else sum(lengths[:index]) for index in range(count)]
        fields = [self._integers(values) for values in (list(range(count))[::-1], starts, lengths, offsets, lengths)]
        rows = [row for offset, length in zip(offsets, lengths, strict=True) for row in range(offset, offset + length)]
        return Spans(fields[0], fields[1], fields[2], fields[3], fields[4], width, short), self._integers(rows)

    def _cache(self, spans: Spans, written: bool, first_key: int = 0) -> PagedKV:
        s = self._shapes
        needed = [-(-(span.start + span.length) // _PAGE) for span in spans.on_host]
        pages = self._random(sum(needed), 2, s.kv_heads, _PAGE, s.head_dim)
        table = torch.zeros((len(needed), max(needed)), dtype=torch.int32, device=self._device)
        shuffled = torch.randperm(sum(needed), generator=self._generator, device=self._device).split(needed)
        for span, own in zip(spans.on_host, shuffled, strict=True):
            table[span.slot, : len(own)] = own
            pages[own[-1], :, :, (span.start + span.length - 1) % _PAGE + 1 :] = math.nan
            pages[own[0], :, :, :first_key] = math.nan
        return PagedKV((pages if written else pages.fill_(math.nan)).to(s.kv_dtype), table, first_key)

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
        return torch.randn(shape, generator=self._generator, device=self._device)

    def _below(self, bound: int, *shape: int) -> Tensor:
        return torch.randint(bound, shape, generator=self._generator, device=self._device)

    def _ones(self, *shape: int) -> Tensor:
        return torch.ones(shape, device=self._device)

    def _integers(self, values: list) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._device)
