"""Makes a rank on an NVIDIA card start as an Intel card's would, or with some of its kernels broken."""

from dataclasses import replace
from functools import partial

import torch

from tandem.contracts.components import TRITON
from tandem.device.accelerator import Accelerator
from tandem.kernels import backends
from tandem.kernels.gemm import Gemm, GemmBackend
from tandem.kernels.triton import backend, gemm
from tandem.kernels.triton.tuning import for_intel


def use_intel_profile() -> None:
    """Use Intel's tiles, kernel benchmarks and graph renewal, with no PDL and no PTX outside the link's fences.

    A Triton GEMM stands in for oneDNN. Like oneDNN, it takes one launch, fuses nothing and gives a 16-bit result.
    """
    nvidia = backends.triton_tuning

    def tuning(kind: str):
        return replace(for_intel(nvidia(kind).num_sms), isa="ptx", large_registers=None)

    def library(matrix, x):
        out = x.new_empty((1, len(x), matrix.outputs))
        gemm.launch(replace(nvidia("cuda"), pdl=False), matrix, x, out, swiglu=False, alongside=False)
        return out

    def loaders(kind: str, *_: object) -> dict:
        bind = lambda matrix, _: Gemm(partial(library, matrix)) if matrix.format != "dense" else None  # noqa: E731
        ours, plain = tuning(kind), tuning(kind).simplified()
        offers = [
            backends.Backend("library", gemms=[GemmBackend("library", bind, prefill=False)]),
            *backends.triton_backends(ours, backend.gemms(ours, False)),
            backends.Backend("plain triton", backend.ops(plain), fallback=True),
        ]
        return {TRITON: lambda: [*offers, backends.SDPA, backends.NATIVE]}

    backends.triton_tuning, backends.backend_loaders = tuning, loaders
    Accelerator.skips_timing, Accelerator.replays_before_renewal = False, 1000
    Accelerator.new_graph = lambda self: torch.cuda.CUDAGraph(keep_graph=True)


def break_kernels(*names: str) -> None:
    """Make these operations' Triton kernels raise, as they would if they did not compile."""
    working = backend.ops
    backend.ops = lambda tuning: working(tuning) | dict.fromkeys(names, _broken)


def break_moe_kernels() -> None:
    """Make the Triton kernels of a mixture-of-experts block raise, so that the PyTorch fallback serves."""
    working = backend.moes
    backend.moes = lambda *arguments: [replace(kernel, run=_broken) for kernel in working(*arguments)]
    break_kernels("route")


def _broken(*_: object) -> None:
    raise RuntimeError("broken on purpose")


def remove_triton() -> None:
    """Make the Triton backend fail to load, as it would if Triton were not installed."""

    def missing(*_: object) -> None:
        raise ImportError("removed on purpose")

    backends._triton = missing
