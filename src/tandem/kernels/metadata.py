"""The bundles of tensors that kernels take.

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
    slot: int
    start: int
    length: int
    offset: int
    num_verified: int

    @property
    def rows(self) -> slice:
        return slice(self.offset, self.offset + self.length)


@dataclass(frozen=True)
class Spans:
    """Runs of consecutive positions, one for each sequence; int64 [sequences] each.

    Rows outside every span are padding: kernels neither write state for them nor define their output.
    """

    slot: Tensor
    start: Tensor
    """Position of the first row."""
    length: Tensor
    offset: Tensor
    """Index of the first row in the batch."""
    num_verified: Tensor
    """Leading rows that are certain. The rest are drafts, which must not reach the recurrent state yet."""
    width: int
    """No span is longer."""
    is_decode: bool
    """This, never a shape, picks the recurrent delta rule, split attention and the skinny GEMM."""
    _derived: dict[Callable[..., Any], Any] = field(default_factory=dict, init=False, compare=False, repr=False)

    def derive(self, compute: Callable[..., T], *arguments: object) -> T:
        """`compute(self, *arguments)`, worked out by the first layer that asks and shared by the rest."""
        if compute not in self._derived:
            self._derived[compute] = compute(self, *arguments)
        return self._derived[compute]

    def forget(self) -> None:
        """Call when the tensors' contents have changed."""
        self._derived.clear()

    @property
    def on_host(self) -> list[Span]:
        """It waits for the device, so whatever reads it cannot be captured in a graph."""
        return self.derive(_download)


def _download(spans: Spans) -> list[Span]:
    columns = torch.stack((spans.slot, spans.start, spans.length, spans.offset, spans.num_verified), dim=1)
    return [Span(*row) for row in columns.tolist()]


@dataclass(frozen=True)
class PagedKV:
    """One attention layer's cache."""

    pages: Tensor
    """[pages, 2, kv_heads, page tokens, head_dim]: keys, then values."""
    page_table: Tensor
    """int32 [slots, most pages]."""
    first_key: int = 0
    """1 for the MTP head, which has no entry at position 0."""
    window: int = 0
    """Above 0, attention is not causal: a row sees its whole span, and the keys fewer than this many positions back."""


@dataclass(frozen=True)
class AttentionHeads:
    heads: int
    gated: bool
    q_norm: Tensor | None
    k_norm: Tensor | None
    eps: float


@dataclass(frozen=True)
class GdnState:
    """One DeltaNet layer's small weights and its memory."""

    conv: Tensor
    """float32 [taps, channels]."""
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
    """Each slot's settings."""

    floats: Tensor
    integers: Tensor
    """FIRST_STOP is the first position that may hold a stop token. HAS_PENALTIES is 0 when no logit needs changing."""
    token_counts: Tensor
    """int32 [slots, vocab]."""
    bias: Tensor
    """float32 [slots, vocab]."""


@dataclass(frozen=True)
class SamplingRows:
    """Row i of a span picks the token for position start + i + 1. Spans lie `width` rows apart."""

    spans: Spans
    tokens: Tensor | None = None
    """int64 [sequences, width]: the spans' inputs, whose drafts count toward penalties."""
    masks: Tensor | None = None
    """int32 [rows, ceil(vocab / 32)]."""
    masked: Tensor | None = None
    """int64 [rows]: which rows have a mask."""
    columns: Tensor | None = None
    """int64 [logits' width]: the token of each column, or -1, when the logits cover only a draft vocabulary."""


class Candidates(NamedTuple):
    """[rows, count] each, best first."""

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
    """What images have taken off the position of later text."""
    next_tokens: Tensor
    """[slots, widest step]: the token at `position`, then the drafts."""


DEVICE_FED = -1


class DecodeInput(NamedTuple):
    """What the host asks of a decode step; int64 [sequences] each, as in `Spans`."""

    slot: Tensor
    start: Tensor
    """DEVICE_FED takes the position and the tokens from the slot state, which the host has not seen yet."""
    length: Tensor
    num_verified: Tensor
    tokens: Tensor
    """[sequences, width]."""


class DecodeMetadata(NamedTuple):
    """The inputs, completed from the slot state and cut to each sequence's limit."""

    start: Tensor
    room: Tensor
    """Rows left before the limit."""
    length: Tensor
    num_verified: Tensor
    tokens: Tensor
    positions: Tensor
    """[sequences, width], for the rotation."""
