"""SPIR-V to a Battlemage binary with Intel's offline compiler, and what the disassembly says about it."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

DEVICE = "bmg-g31"
LARGE_REGISTERS = "-cl-intel-256-GRF-per-thread"
REBUILD_ABOVE_SPILL_BYTES = 1000
"""Triton's Intel driver builds a kernel again with 256 registers when it spills more than this."""
HOST_ACCESSES = {
    "uncached load": r"send\.ugm \(32\|.*load\.ugm\.d32\.a64\.uc\.uc",
    "uncached store": r"send\.ugm \(32\|.*store\.ugm\.d32\.a64\.uc\.uc",
    "system release fence": r"fence\.ugm\.evict\.sysrel",
    "system acquire fence": r"fence\.ugm\.invalidate\.sysacq",
}
"""What polling host memory needs, as the disassembly spells it. The inline assembly assumes 32 lanes."""


@dataclass(frozen=True)
class Binary:
    registers: int
    spill_bytes: int
    instructions: int
    dpas: int
    """Instructions for the matrix engine."""
    host_accesses: frozenset[str]
    """Which of HOST_ACCESSES it has."""


def build(ocloc: str, spirv: bytes, flags: str) -> Binary:
    """The binary that the driver would end up with on a card."""
    binary = _build_once(ocloc, spirv, flags)
    if binary.spill_bytes > REBUILD_ABOVE_SPILL_BYTES and "GRF" not in flags:
        return _build_once(ocloc, spirv, f"{flags} {LARGE_REGISTERS}".strip())
    return binary


def read_binary(kernel_info: str, assembly: str) -> Binary:
    def number(field: str) -> int:
        return max(map(int, re.findall(rf"^\s*{field}:\s*(\d+)", kernel_info, re.MULTILINE)), default=0)

    # An instruction is indented or follows a predicate in brackets; a label or a comment starts its line.
    opcodes = re.findall(r"^(?:\(.*?\))?[ \t]+([a-z]+)", assembly, re.MULTILINE)
    if not opcodes or not number("grf_count"):
        raise RuntimeError("ocloc's disassembly is not in the expected form")
    accesses = frozenset(name for name, pattern in HOST_ACCESSES.items() if re.search(pattern, assembly))
    return Binary(number("grf_count"), number("spill_size"), len(opcodes), opcodes.count("dpas"), accesses)


def _build_once(ocloc: str, spirv: bytes, flags: str) -> Binary:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "in.spv").write_bytes(spirv)
        for arguments in (
            ["compile", "-file", "in.spv", "-spirv_input", "-options", flags, "-o", "out.bin"],
            ["disasm", "-file", "out.bin", "-dump", "parts"],
        ):
            ended = subprocess.run([ocloc, *arguments, "-device", DEVICE], cwd=folder, capture_output=True, text=True)
            if ended.returncode:
                raise RuntimeError(f"ocloc {arguments[0]} failed: {(ended.stdout + ended.stderr).strip()[-500:]}")
        listings = [file for file in (folder / "parts").iterdir() if file.suffix == ".asm"]
        return read_binary(
            (folder / "parts" / ".ze_info").read_text(encoding="utf-8"),
            "\n".join(file.read_text(encoding="utf-8") for file in listings),
        )
