"""Holds the device functions that the Triton kernels share.

PDL is NVIDIA's programmatic dependent launch. With PDL, a kernel starts while the previous kernel still runs. The new
kernel must call `pdl_wait` before it reads anything that the previous kernel writes.
"""

from typing import TypeAlias

import triton
import triton.language as tl
from torch import Tensor

Pointer: TypeAlias = tl.tensor
Value: TypeAlias = tl.tensor


@triton.jit
def pdl_launch_dependents(PDL: tl.constexpr) -> None:
    """Let the next kernel start.

    Call this after `pdl_wait`, when all earlier kernels have ended. The next kernel may then read, before its own wait,
    anything that this kernel does not write, such as spans and state. A kernel that calls this function before
    `pdl_wait` must say why that is safe.
    """
    if PDL:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def pdl_wait(PDL: tl.constexpr) -> None:
    """Wait until the previous kernel has ended, and its writes are visible."""
    if PDL:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def pdl_begin(PDL: tl.constexpr) -> None:
    """Wait for the previous kernel, then let the next kernel start."""
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)


@triton.jit
def pdl_begin_unless(alongside: Value, PDL: tl.constexpr) -> None:
    """Wait for the previous kernel, unless this GEMM runs `alongside` it. Then let the next kernel start.

    An earlier GEMM has waited for the same input. This GEMM must wait at its end, since the next waits only for it.
    """
    if alongside == 0:
        pdl_wait(PDL)
    pdl_launch_dependents(PDL)


@triton.jit
def prefetch(pointers: Pointer) -> None:
    """Start loading these addresses into the card's L2 cache. Call it before a wait, while the memory is idle."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def load_split_sum(pointers: Pointer, mask: Value, split_stride: Value, SPLITS: tl.constexpr) -> Value:
    """Load a GEMM's result as float32, by adding its partials in a fixed order."""
    acc = tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
    for split in tl.static_range(1, SPLITS):
        acc += tl.load(pointers + split * split_stride, mask=mask, other=0.0).to(tl.float32)
    return acc


@triton.jit
def load_span(slots: Pointer, starts: Pointer, lengths: Pointer, offsets: Pointer, span: Value) -> tuple:
    """Return a span's slot, start, length and row offset. The slot and offset are 64-bit, since addresses use them."""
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
    """Return DeltaNet's beta, and the log of its decay."""
    x = a + dt_bias
    small = tl.exp(-tl.abs(x))
    # log(1 + small) is imprecise when `small` is near 0. There, two terms of its Taylor series are precise enough.
    softplus = tl.maximum(x, 0.0) + tl.where(small < 1e-3, small - 0.5 * small * small, tl.log(1.0 + small))
    return sigmoid(b), -decay_rate * softplus


@triton.jit
def dot(a: Value, b: Value, acc: Value) -> Value:
    """Return acc + a @ b. Float32 operands are not rounded to TF32."""
    if a.dtype == tl.float32:
        return tl.dot(a, b, acc, input_precision="ieee")
    else:
        return tl.dot(a, b, acc)


@triton.jit
def largest(scores: Value, COUNT: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    """Return the COUNT largest scores in order, and their indices, as [BLOCK] each.

    The remaining indices lie outside `scores`.
    """
    indices, lanes = tl.arange(0, scores.shape[0]), tl.arange(0, BLOCK)
    values, places = tl.zeros((BLOCK,), tl.float32), tl.full((BLOCK,), scores.shape[0], tl.int32)
    for turn in range(COUNT):
        value, place = tl.max(scores, 0, return_indices=True)
        values, places = tl.where(lanes == turn, value, values), tl.where(lanes == turn, place, places)
        scores = tl.where(indices == place, float("-inf"), scores)
    return values, places


@triton.jit
def table_word(GRID: tl.constexpr, INDEX: tl.constexpr) -> Value:
    """Return four levels of a grid's table, from level 4 * INDEX on, as the bytes of an int32: 128 + level."""
    UNSIGNED: tl.constexpr = (GRID >> (32 * (INDEX + 1))) & 0xFFFFFFFF
    return tl.full((), (UNSIGNED ^ 0x80000000) - 0x80000000, tl.int32)


@triton.jit
def global_memory_barrier(ISA: tl.constexpr) -> None:
    """Wait until all of the program's threads have finished their earlier loads and stores of global memory.

    Intel's Triton orders only shared memory at `tl.debug_barrier`, so global memory needs a fence of its own there.
    """
    if ISA == "visa":
        tl.inline_asm_elementwise("lsc_fence.ugm.none.group", "=rw", [], tl.int32, False, 1)
    tl.debug_barrier()


def split_stride(partial: Tensor | None) -> int:
    """Return the distance between a tensor's splits, or 0 if there is only one split.

    Triton specialises a kernel on its integer arguments. A constant 0 keeps a new row count from causing a compilation.
    """
    return 0 if partial is None or partial.shape[0] == 1 else partial.stride(0)
