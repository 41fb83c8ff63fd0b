"""Defines the groups of tensors that kernels take as arguments.

A GEMM's result is its split-K *partials*: [splits, rows, outputs], still to be summed over its first dimension. The
kernel that reads it adds the parts in a fixed order, which saves a launch and keeps the sum independent of timing.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class Span(NamedTuple):
    """One entry of `Spans`, on the host."""

    slot: int
    start: int
    length: int
    offset: int
    num_known: int

    @property
    def rows(self) -> slice:
        return slice(self.offset, self.offset + self.length)


class RowIndex(NamedTuple):
    """Where each row of a batch belongs; int64 [rows] each. A padding row belongs to the span before it."""

    span: Tensor
    step: Tensor
    """The row's index within its span. A padding row's is at least the span's length."""


@dataclass(frozen=True, kw_only=True)
class Spans:
    """The layout of a batch's rows. A span is one sequence's run of consecutive positions; int64 [sequences] each.

    Rows outside every span are padding. Kernels write no state for them, and leave their output undefined.
    """

    slot: Tensor
    start: Tensor
    """The position of the span's first row."""
    length: Tensor
    offset: Tensor
    """The index of the span's first row in the batch. Offsets never fall, and the first is 0."""
    num_known: Tensor
    """How many of the first rows hold known tokens. The rest are drafts, which must not reach the recurrent state."""
    max_query_len: int
    """No span is longer than this."""
    is_decode: bool
    """This flag, and never a shape, selects the recurrent delta rule, split attention and the decode GEMMs."""
    _derived: dict[Callable[..., Any], Any] = field(default_factory=dict, init=False, compare=False, repr=False)

    @classmethod
    def without_drafts(
        cls, *, slot: Tensor, start: Tensor, length: Tensor, offset: Tensor, max_query_len: int, is_decode: bool
    ) -> "Spans":
        return cls(
            slot=slot,
            start=start,
            length=length,
            offset=offset,
            num_known=length,
            max_query_len=max_query_len,
            is_decode=is_decode,
        )

    def derive(self, compute: Callable[..., T], *arguments: object) -> T:
        """Return `compute(self, *arguments)`. The first layer that asks computes it, and the other layers share it."""
        if compute not in self._derived:
            self._derived[compute] = compute(self, *arguments)
        return self._derived[compute]

    def forget(self) -> None:
        """Drop what was derived. Call this when the tensors' contents have changed."""
        self._derived.clear()

    def usual_query_len(self, rows: int) -> int:
        """Return the length that most spans are likely to have in a batch of this many rows, to size a launch by."""
        if not self.is_decode:
            return self.max_query_len  # One prompt usually fills a prefill.
        return min(-(-rows // len(self.slot)), self.max_query_len)

    def row_index(self, rows: int) -> RowIndex:
        """Return the span of each of the batch's rows. This does not wait for the device."""
        return self.derive(_row_index, rows)

    @property
    def on_host(self) -> list[Span]:
        """Return the spans as Python numbers.

        Reading them waits for the device, so it cannot be captured in a graph.
        """
        return self.derive(_download)


def _row_index(spans: Spans, rows: int) -> RowIndex:
    row = torch.arange(rows, device=spans.offset.device)
    span = (row[:, None] >= spans.offset[1:]).sum(1)
    return RowIndex(span, row - spans.offset[span])


def _download(spans: Spans) -> list[Span]:
    columns = torch.stack((spans.slot, spans.start, spans.length, spans.offset, spans.num_known), dim=1)
    return [Span(*row) for row in columns.tolist()]


@dataclass(frozen=True)
class PagedKV:
    """One attention layer's KV cache."""

    pages: Tensor
    """[pages, 2, kv_heads, page tokens, head_dim]: keys, then values."""
    page_table: Tensor
    """int32 [slots, most pages]."""
    first_key: int = 0
    """The first position that has an entry. It is 1 for the MTP head, and otherwise 0."""
    window: int = 0
    """Above 0, attention is not causal: a row sees its whole span, and the keys fewer than this many positions back."""


@dataclass(frozen=True)
class AttentionHeads:
    """One attention layer's query heads on this rank, with the weights of the query and key norms."""

    heads: int
    gated: bool
    q_norm: Tensor | None
    k_norm: Tensor | None
    eps: float


@dataclass(frozen=True)
class GdnState:
    """One DeltaNet layer's small weights and its recurrent state."""

    conv: Tensor
    """float32 [conv_width, channels]."""
    decay_rate: Tensor
    dt_bias: Tensor
    state: Tensor
    """[slots, value_heads, value_dim, key_dim], after `state_len` tokens."""
    input_ring: Tensor
    """[slots, ring, channels]: the raw q | k | v of position p at p % ring. It is the convolution's history, and
    holds drafts until the next step replays the accepted ones. So a rejection needs no undo."""
    gate_ring: Tensor
    """float32 [slots, ring, 2 * value_heads]: b | a, likewise."""
    state_len: Tensor
    """int64 [slots], shared by all layers; the step advances it after the last. At 0 the state is never read."""

    @property
    def key_heads(self) -> int:
        _, value_heads, value_dim, key_dim = self.state.shape
        return (self.conv.shape[1] - value_heads * value_dim) // (2 * key_dim)


# Columns of SamplingTables.floats and .integers.
TEMPERATURE, TOP_P, MIN_P, PRESENCE, FREQUENCY, REPETITION = range(6)
TOP_K, SEED_LOW, SEED_HIGH, FIRST_STOP, HAS_PENALTIES = range(5)
# Bits of SamplingTables.token_counts; the bits below count the token's uses in the output.
IN_PROMPT = 1 << 30
STOPS = 1 << 29


@dataclass(frozen=True)
class SamplingTables:
    """Each slot's sampling settings, with a row for each slot."""

    floats: Tensor
    integers: Tensor
    """FIRST_STOP is the first position that may hold a stop token. HAS_PENALTIES is 0 when no logit needs changing."""
    token_counts: Tensor
    """int32 [slots, vocab]."""
    bias: Tensor
    """float32 [slots, vocab]."""


@dataclass(frozen=True)
class SamplingRows:
    """The rows to sample. Row i of a span picks the token for position start + i + 1."""

    spans: Spans
    tokens: Tensor | None = None
    """int64 [rows]: the rows' input tokens. The drafts among them count toward the penalties of later rows."""
    masks: Tensor | None = None
    """int32 [rows, ceil(vocab / 32)]."""
    masked: Tensor | None = None
    """int64 [rows]: which rows have a mask."""
    columns: Tensor | None = None
    """int64 [logits' width]: the token of each column, or -1, when the logits cover only a draft vocabulary."""


class Candidates(NamedTuple):
    """The likeliest tokens of each row, best first; [rows, count] each."""

    logits: Tensor
    tokens: Tensor


class SlotState(NamedTuple):
    """Where each slot's sequence stands; int64 [slots] each."""

    state_len: Tensor
    """As in `GdnState`."""
    position: Tensor
    max_len: Tensor
    """The most tokens that the sequence may reach. It drops to 0 at a stop token."""
    rope_shift: Tensor
    """What to add to a position for the rotary embedding. Images make it negative."""
    next_tokens: Tensor
    """[slots, max_query_len]: the token at `position`, then the drafts."""


DEVICE_FED = -1


class DecodeInput(NamedTuple):
    """What the host asks of a decode step. `worker/step/decode_batch.py` has a worked example."""

    slot: Tensor
    """int64 [sequences], like the next four, with the meanings that they have in `Spans`."""
    start: Tensor
    """DEVICE_FED takes the position and the tokens from the slot state, which the host has not seen yet."""
    length: Tensor
    offset: Tensor
    num_known: Tensor
    tokens: Tensor
    """int64 [rows]. The rows of a device-fed span are ignored."""


class DecodeMetadata(NamedTuple):
    """A decode step's inputs, completed from the slot state and cut to each sequence's length limit."""

    start: Tensor
    """int64 [sequences], like the next three."""
    room: Tensor
    """How many rows the sequence has left before its limit."""
    length: Tensor
    num_known: Tensor
    tokens: Tensor
    """int64 [rows]. Rows outside the host's spans keep what an earlier step left there."""
    positions: Tensor
    """int64 [rows]: the positions for the rotary embedding."""


class DecodeOutput(NamedTuple):
    """What a decode step has accepted and sampled; int64 each."""

    num_accepted: Tensor
    """[sequences]: how many of the span's rows are final: the known rows and the accepted drafts."""
    non_finite: Tensor
    """[sequences]: 1 if a row's logits held NaN or infinity."""
    tokens: Tensor
    """[rows + sequences]. Span i has one entry more than it has rows, and starts at `offset[i] + i`. The entries are
    the tokens from position `start` on, and the first `num_accepted + 1` are final."""
