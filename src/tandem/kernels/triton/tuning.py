"""Tile sizes for each kind of card. They are fixed, so nothing is tuned while serving and sums keep their order."""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    warps: int = 4
    stages: int = 1


@dataclass(frozen=True)
class Tuning:
    processors: int
    product: Tile = Tile(64, 128, stages=4)
    """Outputs by inputs of the weight tile."""
    product_rows: tuple[int, ...] = (8, 16, 32, 64)
    """The activation tile is the smallest of these that holds the batch; a larger batch takes several."""
    product_programs: float = 2.4
    """The inputs are split until there are this many programs for each processor."""
    short_attention: Tile = Tile(32, 32, stages=5)
    """Query rows (tokens times grouped heads) by keys."""
    long_attention: Tile = Tile(128, 64, warps=8, stages=3)
    attention_splits: int = 64
    attention_run: int = 128
    """Keys are dealt to the splits in runs of this many, by position alone."""
    attention_piece: int = 0
    """Above 0, attention works on transposed tiles and sums its scores over pieces of this many dims."""
    recurrent: Tile = Tile(16, 0, warps=1)
    """Value rows of the state."""
    chunked: Tile = Tile(64, 64, stages=2)
    """Value rows of the state by tokens in a chunk."""
    score_warps: int = 4
    """For a block of logits."""
    row_warps: int = 8
    """For kernels where one program takes a whole hidden state or a whole row of logits."""
    ptx: bool = False
    """Inline PTX may be used."""
    overlap: bool = False
    """A kernel starts while its predecessor ends, and fetches weights until then (NVIDIA from Hopper on)."""
    prefetch_bytes: int = 512
    """Of each weight row, while waiting."""
    large_registers: str | None = None
    """Intel's `grf_mode` for the matrix kernels."""

    def launch(self, warps: int, stages: int = 1, matrix: bool = False) -> dict[str, Any]:
        options: dict[str, Any] = {"num_warps": warps, "num_stages": stages, "OVERLAP": self.overlap}
        if self.overlap:
            options["launch_pdl"] = True
        if matrix and self.large_registers:
            options["grf_mode"] = self.large_registers
        return options


def for_nvidia(processors: int, generation: int, shared_bytes: int) -> Tuning:
    tuning = Tuning(processors, ptx=True, overlap=generation >= 9)
    if shared_bytes < 200_000:
        return replace(tuning, long_attention=Tile(64, 32, stages=3), short_attention=Tile(32, 32, stages=3))
    return tuning


def for_intel(processors: int, large_registers: str = "256") -> Tuning:
    return Tuning(
        processors,
        product=Tile(32, 64, warps=4, stages=2),
        product_rows=(16, 32),
        product_programs=8,
        short_attention=Tile(32, 32, warps=16),
        long_attention=Tile(64, 32, warps=32),
        attention_piece=64,
        attention_splits=32,
        recurrent=Tile(16, 0, warps=4),
        chunked=Tile(64, 32, warps=8),
        score_warps=16,
        row_warps=16,
        large_registers=large_registers,
    )
