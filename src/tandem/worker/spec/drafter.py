"""What the step asks of a drafter. `contracts/drafter.py` has the half that the planner and the cache see."""

from typing import NamedTuple, Protocol

from torch import Tensor

from tandem.kernels.metadata import Spans
from tandem.worker.decode_batch import DecodeBatch
from tandem.worker.pieces import Piece


class PrefilledRows(NamedTuple):
    pieces: list[Piece]
    spans: Spans
    """The same on the device."""
    embeddings: Tensor | None
    """[rows, hidden], if the drafter's spec asks for them."""
    hidden: Tensor
    taps: Tensor
    """float32 [taps, rows, hidden]."""
    padded_rows: int
    """The size of the graph that ran them, or 0. The drafter pads its GEMMs to it, so that warmup has met every size.

    A library loads a kernel when a row count first needs it. That waits for the whole graph, and meanwhile holds back
    the previous step's tokens.
    """


class Drafter(Protocol):
    """It lives on the last stage. A draft only ever saves time: nothing that a drafter does can change a result."""

    @property
    def allocated_bytes(self) -> int:
        """Beyond the checkpoint's weights and the pools."""

    def observe(self, rows: PrefilledRows) -> None:
        """Take in what a prefill has computed."""

    def propose(self, batch: DecodeBatch, depth: int) -> None:
        """Take in the rows that the step has just accepted, then write `depth` drafts to `batch.drafts`.

        This is captured in a graph, so it must not read a tensor on the host.
        """

    def update_vocab(self, changes: list[tuple[int, int]]) -> None:
        """Replace (row, token) entries of the draft vocabulary."""
