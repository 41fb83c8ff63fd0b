"""Pieces that the kernels share.

PDL is NVIDIA's programmatic dependent launch: a kernel starts while the one before it runs, and waits where it must.
"""

from typing import TypeAlias

import triton
import triton.language as tl
from torch import Tensor

Pointer: TypeAlias = tl.tensor
Value: TypeAlias = tl.tensor


@triton.jit
def pdl_launch_dependents(PDL: tl.constexpr) -> None:
    """Let the next kernel start. Called once this one's wait is over, it means that all earlier kernels have ended.

    The next may then read whatever this kernel does not write, such as spans and state, before its own wait. A kernel
    that calls it sooner says why that is safe.
    """
    if PDL:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def pdl_wait(PDL: tl.constexpr) -> None:
    if PDL:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def pdl_begin(PDL: tl.constexpr) -> None:
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)


@triton.jit
def prefetch(pointers: Pointer) -> None:
    """Start bringing lines into the card's cache. Before a wait, it uses the time in which memory would stand idle."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def load_split_sum(pointers: Pointer, mask: Value, split_stride: Value, SPLITS: tl.constexpr) -> Value:
    """A GEMM's result: its partial sums added in order, as float32."""
    acc = tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
    for split in tl.static_range(1, SPLITS):
        acc += tl.load(pointers + split * split_stride, mask=mask, other=0.0).to(tl.float32)
    return acc


@triton.jit
def load_span(slots: Pointer, starts: Pointer, lengths: Pointer, offsets: Pointer, span: Value) -> tuple:
    """Slot and row offset stay 64-bit, since they scale into addresses."""
    start = tl.load(starts + span).to(tl.int32)
    return tl.load(slots + span), start, tl.load(lengths + span).to(tl.int32), tl.load(offsets + span)


@triton.jit
def sigmoid(x: Value) -> Value:
    return 1.0 / (1.0 + tl.exp(-x))


@triton.jit
def silu(x: Value) -> Value:
    return x / (1.0 + tl.exp(-x))


@triton.jit
def gdn_gates(b: Value, a: Value, decay_rate: Value, dt_bias: Value) -> tuple:
    """DeltaNet's beta, and the log of its decay."""
    x = a + dt_bias
    small = tl.exp(-tl.abs(x))
    # log(1 + small) loses its digits as small nears 0, where the series is exact enough.
    softplus = tl.maximum(x, 0.0) + tl.where(small < 1e-3, small - 0.5 * small * small, tl.log(1.0 + small))
    return sigmoid(b), -decay_rate * softplus


@triton.jit
def dot(a: Value, b: Value, acc: Value) -> Value:
    """total + a @ b, with no rounding of float32 operands."""
    if a.dtype == tl.float32:
        return tl.dot(a, b, acc, input_precision="ieee")
    else:
        return tl.dot(a, b, acc)


def split_stride(partial: Tensor | None) -> int:
    """0 where it is not used, so that the number of rows never causes another compilation."""
    return 0 if partial is None or partial.shape[0] == 1 else partial.stride(0)
