"""Defines the interface of the kernels for a mixture-of-experts (MoE) block.

The block has two operations. `route` chooses each row's experts from the router's logits. A `MoeKernel` then runs those
experts and the shared expert, and weights their results. `reference/moe.py` defines both operations.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from tandem.kernels.gemm import RowClass
from tandem.kernels.matrix import Matrix

NO_EXPERT = -1
"""The id in every entry of a padding row."""


class Routing(NamedTuple):
    """The experts of each row, as two tensors [rows, experts per token + 1].

    The routed experts come first, best first. The last entry is the shared expert, whose id follows those of the routed
    experts. With 256 experts and 2 for each token, a row's ids may be [17, 3, 256]. A row never has an id twice.
    """

    ids: Tensor
    """int32."""
    weights: Tensor
    """float32. A padding row's weights are 0."""


@dataclass(frozen=True, eq=False)
class ExpertBank:
    """SwiGLU MLPs of one size, stacked: in each matrix, an expert's rows lie below those of the expert before it."""

    gate: Matrix
    """[experts * width, hidden], as is `up`."""
    up: Matrix
    down: Matrix
    """[experts * hidden, width]."""

    @property
    def hidden(self) -> int:
        return self.gate.inputs

    @property
    def width(self) -> int:
        return self.down.inputs

    @property
    def count(self) -> int:
        return self.gate.outputs // self.width

    @property
    def matrices(self) -> tuple[Matrix, Matrix, Matrix]:
        return self.gate, self.up, self.down


@dataclass(frozen=True, eq=False)
class Experts:
    """One layer's experts. The shared expert has a bank of its own, because its width and format may differ."""

    routed: ExpertBank
    shared: ExpertBank

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return *self.routed.matrices, *self.shared.matrices

    @property
    def layout(self) -> str:
        """Describe every matrix's format and size. Layers with the same layout share one self-test and benchmark."""
        return ", ".join(
            f"{matrix.format} {matrix.inputs} {matrix.group} {None if matrix.scales is None else matrix.scales.dtype}"
            for matrix in self.matrices
        )


MoeKernel = Callable[[Tensor, Tensor, Tensor, Experts], Tensor]
"""Takes x [rows, hidden], a `Routing`'s ids and weights, and the experts. Returns partials [splits, rows, hidden].

A padding row may hold anything, NaN included. Its result is undefined.
"""


@dataclass(frozen=True)
class MoeBackend:
    """One implementation of the experts. Except for the reference, it must not wait for the device."""

    name: str
    run: MoeKernel
    row_classes: tuple[RowClass, ...] = ("decode", "batched decode", "prefill")
    supports: Callable[[Experts], bool] = lambda experts: True
    tolerance: float = 0.0
    """The relative error that the self-test allows, on top of the rounding error of the activations' type."""

    def serves(self, experts: Experts, rows: RowClass) -> bool:
        return rows in self.row_classes and self.supports(experts)
