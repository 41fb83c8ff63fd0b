"""Defines what a step asks of a drafter. `contracts/drafter.py` describes a drafter to the planner and the cache."""

from typing import NamedTuple, Protocol

from torch import Tensor

from tandem.kernels.metadata import Span, Spans
from tandem.worker.step.decode_batch import DecodeBatch


class PrefilledRows(NamedTuple):
    """What a prefill has computed, for the drafter to build its own state from."""

    host_spans: list[Span]
    spans: Spans
    embeddings: Tensor | None
    """[rows, hidden], if the drafter's spec asks for them."""
    hidden: Tensor
    taps: Tensor
    """float32 [taps, rows, hidden]."""
    padded_rows: int
    """The size of the graph that ran the rows, or 0. The drafter pads its GEMMs to this size, which warm-up has run.

    A library loads a kernel when a row count first needs it. Loading waits for the whole graph to finish, and meanwhile
    it delays the previous step's tokens.
    """


class Drafter(Protocol):
    """A small model on the last stage that guesses each sequence's next tokens. A wrong guess only costs time."""

    @property
    def allocated_bytes(self) -> int:
        """Return the memory that the drafter holds beyond the checkpoint's weights and the pools."""

    def observe(self, rows: PrefilledRows) -> None:
        """Update the drafter's state with the rows of a prefill."""

    def propose(self, batch: DecodeBatch, depth: int) -> None:
        """Update the drafter's state with the rows just accepted, and write `depth` drafts to `batch.drafts`.

        This is captured in a graph, so it must not read a tensor on the host.
        """

    def update_vocab(self, changes: list[tuple[int, int]]) -> None:
        """Replace (index, token) entries of the draft vocabulary."""
