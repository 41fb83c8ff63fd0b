"""One rank's part of a model."""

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
class Shard:
    """Rank `stage * tp_size + tp_rank`. Cuts may differ in size between ranks, except for `vocab`."""

    stage: int
    stages: int
    tp_rank: int
    tp_size: int
    layers: Range
    heads: Range
    kv_heads: Range
    """Several ranks hold the same head when there are fewer than ranks. `heads.size` is a multiple of its size."""
    key_heads: Range
    value_heads: Range
    mlp: Range
    vocab: Range
    """Rows of the embedding and the head. The last rank's cut may pass the vocabulary; those rows are zero."""
    mtp: bool
    """This rank runs the MTP head (last stage, drafts on)."""
    vision: bool
    """This rank holds its tensor-parallel part of the vision tower (first stage, images on)."""

    @property
    def rank(self) -> int:
        return self.stage * self.tp_size + self.tp_rank

    @property
    def is_first(self) -> bool:
        return self.stage == 0

    @property
    def is_last(self) -> bool:
        return self.stage == self.stages - 1
