"""Names the parts of a worker that start-up tests, and that the server can do without.

A component is either a feature, such as graphs, or one candidate for one kernel. These values are the keys of the
autotuner, of the start-up records and of the list of what is disabled after a crash. `str()` gives the text that people
read in the log and in `/status`. No code parses that text, so it can be reworded freely.
"""

from msgspec import Struct
from msgspec.structs import replace

GEMM = "gemm"
"""The `op` of every multiplication by a weight matrix."""
MOE = "moe"
"""The `op` of the experts of a mixture-of-experts block. Its key has the fields of a GEMM's key."""
SCREENED_HEAD = "screened_head"
"""The `op` of screening the vocabulary with a low-bit copy of the output head."""


class KernelKey(Struct, frozen=True):
    """One job for which a rank chooses a kernel: an operation, or a GEMM of one row class, format and shape."""

    op: str
    """A field name of `kernels.ops.Ops`, `GEMM`, `MOE` or `SCREENED_HEAD`."""
    row_class: str | None = None
    """A GEMM's `RowClass`."""
    format: str | None = None
    """A GEMM's weight format."""
    shape: tuple[int, int] | None = None
    """A GEMM's (outputs, inputs)."""
    draft_model: bool = False
    """True for an operation of the draft model, which has its own sizes and so its own choice."""

    def without_shape(self) -> "KernelKey":
        """Return the key that this key shares with all GEMMs of the same row class and format."""
        return replace(self, shape=None)

    def __str__(self) -> str:
        words = ["draft" if self.draft_model else None, self.row_class, self.format, self.op]
        if self.shape:
            words.append(f"[{self.shape[0]} x {self.shape[1]}]")
        return " ".join(word for word in words if word)


class KernelCandidate(Struct, frozen=True, tag=True):
    """One backend's kernel for one job, such as Triton's `swiglu`."""

    key: KernelKey
    backend: str

    def without_shape(self) -> "KernelCandidate":
        """Return the same backend's kernel for every shape. A crash at one shape disables the kernel at all shapes."""
        return replace(self, key=self.key.without_shape())

    def __str__(self) -> str:
        return f"{self.key}: {self.backend}"


class Feature(Struct, frozen=True, tag=True):
    """A component that is not a single kernel: graphs, a kernel library, or a part of a link. All are listed below."""

    name: str

    def __str__(self) -> str:
        return self.name


Component = Feature | KernelCandidate

GRAPHS = Feature("graphs")
"""Capturing and replaying graphs. Without this feature, a worker runs every step eagerly."""
PREFILL_GRAPHS = Feature("prefill graphs")

TRITON = Feature("Triton")
TRITON_MATRIX_ENGINES = Feature("the matrix engines in Triton")
XPU_KERNELS = Feature("vllm-xpu-kernels")
ONEDNN = Feature("oneDNN")
FBGEMM = Feature("FBGEMM")
PYTORCH = Feature("PyTorch")

SHARED_MEMORY = Feature("shared memory")
REGISTERED_MEMORY = Feature("registered shared memory")
POLLING_LINK = Feature("shm-polling")
