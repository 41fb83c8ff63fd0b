"""Lists the backends that offer kernels on each kind of device, in order of preference.

A backend need not offer every operation. `REFERENCE` offers all of them in plain PyTorch, and is always the last
candidate.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

import torch

from tandem.contracts import components
from tandem.kernels import fbgemm, onednn, xpu_attention
from tandem.kernels.gemm import REFERENCE_GEMM, GemmBackend
from tandem.kernels.head import Rescore
from tandem.kernels.moe import MoeBackend
from tandem.kernels.native import attention, delta, moe, sampling
from tandem.kernels.ops import DECODE_ATTENTION, LONG_DECODE_ATTENTION, PREFILL_ATTENTION, Ops
from tandem.kernels.reference.head import rescore
from tandem.kernels.reference.moe import REFERENCE_MOE
from tandem.kernels.triton.tuning import Tuning, for_intel, for_nvidia


@dataclass(frozen=True)
class Backend:
    """A named set of kernels from one source, such as Triton or oneDNN."""

    name: str
    ops: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """The kernels, by their field names in `Ops`. Each has the signature of its field."""
    gemms: Sequence[GemmBackend] = ()
    needs_host: frozenset[str] = frozenset()
    """The operations that read spans on the host. They cannot be captured, so a graph breaks around them."""
    fallback: bool = False
    """A fallback's kernel is tried only if the other backends' kernels for that operation fail."""
    reads_fp8_cache: bool = True
    needs_16_bits: frozenset[str] = frozenset()
    """The operations that are not offered for float32 activations."""
    moes: Sequence[MoeBackend] = ()
    """The kernels for the experts of a mixture-of-experts block."""
    rescore: Rescore | None = None
    """The kernel that makes the best screened logits exact."""


REFERENCE = Backend(
    "torch",
    {op.name: getattr(Ops(), op.name) for op in fields(Ops)},
    [REFERENCE_GEMM],
    DECODE_ATTENTION | PREFILL_ATTENTION | {"rope_and_cache", "recurrent_delta", "chunked_delta", "sample"},
    moes=[REFERENCE_MOE],
    rescore=rescore,
)
NATIVE = Backend(
    "native",
    {
        "rope_and_cache": attention.rope_and_cache,
        "recurrent_delta": delta.recurrent_delta,
        "route": moe.route,
        "sample": sampling.sample,
        "top_logprobs": sampling.top_logprobs,
        **dict.fromkeys(DECODE_ATTENTION, attention.decode_attention),
    },
    needs_host=DECODE_ATTENTION,
    fallback=True,
    moes=[MoeBackend("native", moe.moe, row_classes=("decode", "batched decode"))],
)
SDPA = Backend("sdpa", dict.fromkeys(PREFILL_ATTENTION, attention.prefill_attention), needs_host=PREFILL_ATTENTION)


BackendLoader = Callable[[], list[Backend]]
"""Loads one library's backends. Raises if the library is missing."""


def backend_loaders(kind: str, fp8_activations: bool, planned_bytes: int) -> dict[components.Feature, BackendLoader]:
    """Return a loader for each kernel library of this kind of device, in order of preference.

    `planned_bytes` is the memory that all ranks together plan to use.
    """
    if kind == "cpu":
        return {components.FBGEMM: lambda: [Backend("fbgemm", gemms=fbgemm.gemms(planned_bytes))]}
    loaders: dict[components.Feature, BackendLoader] = {}
    if kind == "xpu":
        loaders[components.ONEDNN] = lambda: [Backend("onednn", gemms=onednn.gemms())]
        loaders[components.TRITON_MATRIX_ENGINES] = _require_dpas
        if sys.platform == "linux":  # vllm-xpu-kernels is not built for Windows.
            loaders[components.XPU_KERNELS] = _xpu_attention
    loaders[components.TRITON] = partial(_triton, kind, fp8_activations)
    loaders[components.PYTORCH] = lambda: [SDPA, NATIVE]
    return loaders


def triton_tuning(kind: str) -> Tuning:
    """Return the Triton tile sizes for this process's card. Raises if Triton is not installed."""
    import triton

    card = getattr(torch, kind).get_device_properties(0)
    if kind == "cuda":
        return for_nvidia(card.multi_processor_count, card.major, card.shared_memory_per_block_optin)
    grf_mode_is_number = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 6)
    return for_intel(card.gpu_subslice_count, "256" if grf_mode_is_number else "large")


def triton_backends(tuning: Tuning, gemms: Sequence[GemmBackend], fp8_activations: bool = False) -> list[Backend]:
    """Return the Triton kernels with this tuning, and decode attention with each of the tuning's other tilings."""
    from tandem.kernels.triton import backend

    moes = backend.moes(tuning, fp8_activations)
    # In float32, these kernels compile for minutes, and their tiles then exceed even an H200's shared memory.
    needs_16_bits = frozenset({"prefill_attention", "chunked_delta"})
    usual = Backend(
        "triton", backend.ops(tuning), gemms, needs_16_bits=needs_16_bits, moes=moes, rescore=backend.rescore(tuning)
    )
    rivals = [
        Backend(f"triton {name}", {op: backend.ops(rival)[op] for op in LONG_DECODE_ATTENTION})
        for name, rival in tuning.attention_rivals().items()
    ]
    return [usual, *rivals]


def _triton(kind: str, fp8_activations: bool) -> list[Backend]:
    """Load the Triton backends. Intel cards also get a fallback with simpler tiles, in case the compiler fails."""
    from tandem.kernels.triton import backend

    tuning = triton_tuning(kind)
    uses_fp8_arithmetic = fp8_activations and kind == "cuda" and torch.cuda.get_device_properties(0).major == 9
    gemms = backend.gemms(tuning, uses_fp8_arithmetic)
    if kind == "cuda":
        return triton_backends(tuning, gemms, uses_fp8_arithmetic)
    plain = tuning.simplified()
    fallback = Backend(
        "plain triton",
        backend.ops(plain),
        [replace(gemm, name=f"plain {gemm.name}") for gemm in backend.gemms(plain, False)],
        fallback=True,
        moes=[replace(kernel, name=f"plain {kernel.name}") for kernel in backend.moes(plain)],
        rescore=backend.rescore(plain),
    )
    return [*triton_backends(tuning, [backend.onednn_int8(tuning), *gemms]), fallback]


def _xpu_attention() -> list[Backend]:
    xpu_attention.load()
    ops = dict.fromkeys(("decode_attention", *PREFILL_ATTENTION), xpu_attention.attend)
    return [Backend("vllm-xpu-kernels", ops, reads_fp8_cache=False)]


def _require_dpas() -> list[Backend]:
    """Raise if Intel's Triton has not found the card's matrix engines. This loader offers no backend.

    Triton learns of the matrix engines from OpenCL or ocloc. Without either, it silently compiles much slower kernels.
    """
    try:
        from triton.runtime import driver

        features = driver.active.get_current_target().arch
    except Exception:
        return []  # If Triton itself is broken, its own loader and self-tests report that.
    if not features.get("has_subgroup_matrix_multiply_accumulate", True):
        raise RuntimeError("Triton did not find them")
    return []
