"""Describes which part of a model one rank holds."""

from dataclasses import dataclass
from typing import NamedTuple


class Range(NamedTuple):
    """The half-open range [start, stop)."""

    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class DraftShard:
    """The heads and MLP columns that one rank holds of each layer of a DFlash2 draft model."""

    heads: Range
    kv_heads: Range
    mlp: Range
    is_split: bool
    """False if the rank holds whole layers, which then need no exchange."""


@dataclass(frozen=True)
class Shard:
    """The layers, heads, MLP columns and vocabulary rows that one rank holds.

    Pipeline stages divide the layers. The tensor-parallel ranks of a stage divide the rest. Ranges may differ in size
    between ranks, except for `vocab`.
    """

    stage: int
    stages: int
    tp_rank: int
    tp_size: int
    layers: Range
    heads: Range
    kv_heads: Range
    """Ranks share a KV head if there are fewer KV heads than ranks. `kv_heads.size` divides `heads.size`."""
    key_heads: Range
    """Gated DeltaNet's heads, as are `value_heads`."""
    value_heads: Range
    mlp: Range
    vocab: Range
    """Rows of the embedding and the head. The last rank's range may end beyond the vocabulary, with zero rows."""
    mtp: bool
    """This rank runs the MTP head (last stage, drafts on)."""
    vision: bool
    """This rank holds its tensor-parallel part of the vision tower (first stage, images on)."""
    draft: DraftShard | None = None
    """This rank's part of the DFlash2 draft model (last stage, with such a model)."""

    @property
    def rank(self) -> int:
        return self.stage * self.tp_size + self.tp_rank

    @property
    def is_first(self) -> bool:
        return self.stage == 0

    @property
    def is_last(self) -> bool:
        return self.stage == self.stages - 1
