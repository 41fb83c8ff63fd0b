"""Compile every Triton kernel for an Arc Pro B70 with no card, at Qwen3.8-27B's shapes, and print a table.

Kernels go to SPIR-V with Intel's Triton, which is installed into a folder of its own on first use, and on to a
bmg-g31 binary when ocloc is there. Nothing is executed. Exits with 1 when a kernel does not compile, a matrix kernel
has no dpas, a decode kernel spills, a prefill kernel spills more than its budget, a barrier has no fence on global
memory, or the link's kernel lacks its uncached accesses and system fences. The plain configurations may spill. Needs
Linux on x86-64, and the Python in which Tandem is installed.
"""

import argparse
import os
import re
import shutil
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from battlemage import native
from battlemage.table import Row, markdown
from battlemage.toolchain import TRITON_XPU, add_toolchain_flag, use_intel_triton


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ocloc", help="Intel's offline compiler, version 25 or later (default: the one on PATH)")
    parser.add_argument("--quick", action="store_true", help="One shape for each kernel at TP2, and no plain ones")
    parser.add_argument("--dtype", choices=["float16", "bfloat16"], default="float16")
    parser.add_argument("--only", type=re.compile, default="", metavar="PATTERN", help="Kernels whose names match")
    add_toolchain_flag(parser)
    options = parser.parse_args()
    found = shutil.which(options.ocloc or "ocloc")
    if options.ocloc and not found:
        parser.error(f"--ocloc {options.ocloc} is not a program")
    options.ocloc = found and os.path.abspath(found)
    return options


def compile_all(options: argparse.Namespace) -> list[Row]:
    import torch
    from battlemage import absent_card, launches

    rows: dict[str, Row] = {}
    builds: dict[str, Future[native.Binary] | None] = {}
    uses: list[tuple[Row, bool, str]] = []
    launched: list[tuple[str, Any]] = []
    missing = {name for name in launches.kernel_names() if options.only.search(name)}
    absent_card.compile_instead_of_launching(options.only.search, lambda *pair: launched.append(pair))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for tp, plain in [(2, False)] if options.quick else [(1, False), (2, False), (2, True)]:
            for launch in launches.Rank(tp, getattr(torch, options.dtype), options.quick or plain, plain).launches():
                launch.call()
                for name, kernel in launched:
                    missing.discard(name)
                    variant = ", ".join(filter(None, [launch.variant, "plain" * plain]))
                    title = name.removesuffix("_kernel") + (f" ({variant})" if variant else "")
                    row = rows.setdefault(title, Row(title, may_spill=plain, polls=name == "all_gather_kernel"))
                    row.decode |= launch.decode
                    if isinstance(kernel, Exception):
                        row.errors.append(f"{type(kernel).__name__}: {kernel.__cause__ or kernel}")
                        continue
                    if kernel.hash not in builds:
                        note_spirv(row, kernel)
                        flags = kernel.metadata.build_flags
                        builds[kernel.hash] = options.ocloc and pool.submit(
                            native.build, options.ocloc, kernel.asm["spv"], flags
                        )
                        print(f"TP{tp} {title}", file=sys.stderr, flush=True)
                    uses.append((row, launch.decode, kernel.hash))
                launched.clear()
    for row, decode, key in uses:
        if build := builds[key]:
            try:
                row.binaries.append((decode, build.result()))
            except RuntimeError as error:
                row.errors.append(str(error))
    left_out = [Row(name, errors=["battlemage/launches.py never launches it"]) for name in missing]
    return sorted([*(row for row in rows.values() if row.builds or row.errors), *left_out], key=lambda row: row.name)


def note_spirv(row: Row, kernel: Any) -> None:
    row.builds += 1
    row.matrix |= "tt.dot" in kernel.asm["ttir"]
    row.asks_for_dpas &= bool(re.search("matrix_mad|MatrixMultiplyAccumulate", kernel.asm["llir"]))
    row.fences_barriers &= kernel.asm["ttir"].count("gpu.barrier") <= kernel.asm["ttir"].count("lsc_fence.ugm")
    row.shared_bytes = max(row.shared_bytes, kernel.metadata.shared)


def main() -> int:
    options = parse_arguments()
    use_intel_triton(options.toolchain)
    rows = compile_all(options)
    if not rows:
        sys.exit(f"No kernel's name matches {options.only.pattern}.")
    target = f"{native.DEVICE} binaries" if options.ocloc else "SPIR-V only, since there is no ocloc"
    print(f"{TRITON_XPU}, {options.dtype}, {target}\n\n{markdown(rows)}")
    faults = [f"{row.name}: {fault}" for row in rows for fault in row.faults()]
    print("".join(f"\n{fault}" for fault in faults))
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
