"""Gathers through host memory that every card has mapped: writes, raises a flag, polls the other flags, and reads.

Program p owns blocks p, p + PROGRAMS, ... of every part, and has a flag and a counter of its own, so programs never
wait for each other. Counters live on the card, which lets a graph replay the kernel. Two slots take turns.

On Battlemage, volatile loads and system-scope atomics still read the card's cache. Only the instructions below do not.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tandem.kernels.triton.common import Pointer, Value, pdl_begin
from tandem.kernels.triton.tuning import Tuning

PROGRAMS, BLOCK = 32, 512
"""Few enough programs to be resident at once on any card, which waiting for a peer's requires."""
WORD_COUNTS = (1, 2, 16)
"""One length for each build of the kernel. Triton compiles a length of 1, and multiples of 16, apart from the rest."""
_LINE = 32
"""Words in a flag. All hold the same value, so that a sub-group reads and writes it with one access."""


class PollingBuffers(NamedTuple):
    """int32. All but `state` lie in shared host memory."""

    rank: int
    flags: Tensor
    """[ranks, PROGRAMS, line]: the last exchange that each program has published."""
    errors: Tensor
    """[ranks, line]: not zero once a rank has timed out."""
    slots: Tensor
    """[2, ranks, words]."""
    state: Tensor
    """[exchanges done | timed out, PROGRAMS], on the card."""

    @classmethod
    def over(cls, words: Tensor, rank: int, ranks: int, device: torch.device) -> "PollingBuffers":
        sizes = [ranks * PROGRAMS * _LINE, ranks * _LINE]
        flags, errors, slots = words.split([*sizes, len(words) - sum(sizes)])
        state = torch.zeros((2, PROGRAMS), dtype=torch.int32, device=device)
        return cls(rank, flags.view(ranks, PROGRAMS, _LINE), errors.view(ranks, _LINE), slots.view(2, ranks, -1), state)


def buffer_words(ranks: int, part_words: int) -> int:
    """Return the size of the shared buffers in words.

    `part_words` is a multiple of BLOCK, since accesses to host memory are not masked.
    """
    return ranks * ((PROGRAMS + 1) * _LINE + 2 * part_words)


@triton.jit
def _load(pointers: Pointer, ISA: tl.constexpr) -> Value:
    if ISA == "visa":
        load: tl.constexpr = "lsc_load.ugm.uc.uc (M1, 32) $0:d32 flat[$1]:a64"
        return tl.inline_asm_elementwise(load, "=rw,rw", [pointers.to(tl.int64)], tl.int32, False, 1)
    else:
        return tl.load(pointers, volatile=True)


@triton.jit
def _store(pointers: Pointer, values: Value, ISA: tl.constexpr) -> None:
    if ISA == "visa":
        store: tl.constexpr = "lsc_store.ugm.uc.uc (M1, 32) flat[$1]:a64 $2:d32"
        tl.inline_asm_elementwise(store, "=rw,rw,rw", [pointers.to(tl.int64), values], tl.int32, False, 1)
    else:
        tl.store(pointers, values)


@triton.jit
def _fence(RELEASE: tl.constexpr, ISA: tl.constexpr) -> None:
    if ISA == "ptx" and RELEASE:  # NVIDIA's volatile loads of host memory pass every cache, and need no fence
        tl.inline_asm_elementwise("fence.acq_rel.sys; // $0", "=r", [], tl.int32, False, 1)
    elif ISA == "visa":
        fence: tl.constexpr = "lsc_fence.ugm.evict.sysrel" if RELEASE else "lsc_fence.ugm.invalidate.sysacq"
        tl.inline_asm_elementwise(fence, "=rw", [], tl.int32, False, 1)


@triton.jit(do_not_specialize=["rank", "max_polls"])
def all_gather_kernel(
    x: Pointer, out: Pointer, flags: Pointer, errors: Pointer, slots: Pointer, state: Pointer,
    words: Value, part_words: Value, rank: Value, max_polls: Value,
    RANKS: tl.constexpr, PROGRAMS: tl.constexpr, BLOCK: tl.constexpr, LINE: tl.constexpr, THREADS: tl.constexpr,
    ISA: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_begin(PDL)
    program, block, line = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, THREADS) % LINE
    count, failed = tl.load(state + program) + 1, tl.load(state + PROGRAMS + program)
    slot = slots + (count & 1) * RANKS * part_words
    # After a timeout nothing more is written: the late peer may yet read what is there.
    if failed == 0:
        for first in range(program * BLOCK, words, PROGRAMS * BLOCK):
            own = tl.load(x + first + block, mask=first + block < words, other=0)
            _store(slot + rank * part_words + first + block, own, ISA)
            tl.store(out + rank * words + first + block, own, mask=first + block < words)
        _fence(True, ISA)
        tl.debug_barrier()
        _store(flags + (rank * PROGRAMS + program) * LINE + line, count + 0 * line, ISA)
        if ISA == "visa":
            _fence(True, ISA)
        polls, failed = 0, failed + 1
        while (failed != 0) & (polls < max_polls):
            if ISA == "visa":
                _fence(False, ISA)
            lead = 0 * line
            for other in tl.static_range(1, RANKS):
                flag = _load(flags + ((rank + other) % RANKS * PROGRAMS + program) * LINE + line, ISA)
                lead = tl.minimum(lead, flag - count)  # a difference, since counters wrap
            polls, failed = polls + 1, (tl.min(lead) < 0).to(tl.int32)
        _fence(False, ISA)
        tl.store(state + program, count)
    if failed == 0:
        for first in range(program * BLOCK, words, PROGRAMS * BLOCK):
            for other in tl.static_range(1, RANKS):
                peer = (rank + other) % RANKS
                theirs = _load(slot + peer * part_words + first + block, ISA)
                tl.store(out + peer * words + first + block, theirs, mask=first + block < words)
    else:
        tl.store(state + PROGRAMS + program, 1)
        _store(errors + rank * LINE + line, 1 + 0 * line, ISA)
        _fence(True, ISA)
        for first in range(program * BLOCK, words, PROGRAMS * BLOCK):
            for part in tl.static_range(RANKS):  # all ones is NaN in every float type
                tl.store(out + part * words + first + block, -1, mask=first + block < words)


def all_gather(tuning: Tuning, x: Tensor, buffers: PollingBuffers, max_polls: int) -> Tensor:
    """Gather int32 [words] from all ranks as [ranks, words].

    A timeout sets `buffers.errors`, and gives NaN in this and every later call.
    """
    _, ranks, part_words = buffers.slots.shape
    if x.data_ptr() % 16:  # Triton would compile the kernel again for such an address.
        x = x.clone()
    out = x.new_empty((ranks, len(x)))
    # Intel's instructions move one word for each thread, and neighbouring threads must take neighbouring words.
    warps = BLOCK // 32 if tuning.isa == "visa" else 4
    all_gather_kernel[(min(PROGRAMS, triton.cdiv(len(x), BLOCK)),)](
        x, out, buffers.flags, buffers.errors, buffers.slots, buffers.state, len(x), part_words, buffers.rank,
        max_polls, ranks, PROGRAMS, BLOCK, _LINE, 32 * warps, tuning.isa, **tuning.launch(warps),
    )  # fmt: skip
    return out
