"""What each kernel compiled to, and whether that is good enough."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from battlemage.native import HOST_ACCESSES, Binary

SHARED_MEMORY_BYTES = 128 * 1024
PREFILL_SPILL_BYTES = 1024
"""A little above what prefill attention spills."""


@dataclass
class Row:
    """One kernel and variant, over all the shapes at which it is launched."""

    name: str
    decode: bool = False
    matrix: bool = False
    """It has a `tl.dot`."""
    may_spill: bool = False
    polls: bool = False
    """It waits on host memory."""
    builds: int = 0
    shared_bytes: int = 0
    asks_for_dpas: bool = True
    """Every build's SPIR-V calls the matrix engine."""
    fences_barriers: bool = True
    """Every build has a fence on global memory for each barrier in the source."""
    binaries: list[tuple[bool, Binary]] = field(default_factory=list)
    """Each with whether a decode step launches it."""
    errors: list[str] = field(default_factory=list)

    def faults(self) -> Iterator[str]:
        yield from dict.fromkeys(self.errors)
        if self.matrix and not (self.asks_for_dpas and all(binary.dpas for _, binary in self.binaries)):
            yield "a matrix kernel has no dpas"
        if not self.fences_barriers:
            yield "a barrier does not order global memory: use global_memory_barrier"
        for step, is_decode, budget in (("decode", True, 0), ("prefill", False, PREFILL_SPILL_BYTES)):
            spill = max((binary.spill_bytes for decode, binary in self.binaries if decode == is_decode), default=0)
            if spill > budget and not self.may_spill:
                yield f"a {step} kernel spills {spill} bytes"
        for access in HOST_ACCESSES if self.polls else ():
            if not all(access in binary.host_accesses for _, binary in self.binaries):
                yield f"it has no {access}"
        if self.shared_bytes > SHARED_MEMORY_BYTES:
            yield f"it needs {self.shared_bytes} bytes of shared memory, and the card has {SHARED_MEMORY_BYTES}"

    def cells(self) -> list[str]:
        def spread(figure: str) -> str:
            values = sorted({getattr(binary, figure) for _, binary in self.binaries})
            return "-" if not values else str(values[0]) if len(values) == 1 else f"{values[0]}-{values[-1]}"

        dpas = spread("dpas") if self.binaries else "yes" if self.matrix and self.asks_for_dpas else "-"
        return [
            self.name,
            "decode" if self.decode else "prefill",
            str(self.builds),
            spread("registers"),
            spread("spill_bytes"),
            spread("instructions"),
            dpas,
            "FAIL" if any(self.faults()) else "ok",
        ]


def markdown(rows: list[Row]) -> str:
    heading = ["Kernel", "Step", "Builds", "Registers", "Spill bytes", "Instructions", "dpas", "Result"]
    lines = [heading, *(row.cells() for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
