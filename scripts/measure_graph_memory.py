"""Measure the VRAM that Intel's driver takes for each graph segment, with no card, and compare it with the memory plan.

Intel's real Level Zero driver and SYCL runtime run over a mock of the Linux kernel's device, which counts their
buffers. Nothing is computed. Exits with 1 when a segment takes more than the plan allows. Needs Linux on x86-64, gcc,
g++, and the Python in which Tandem is installed.

--driver is a folder into which `dpkg-deb -x` has unpacked libze-intel-gpu1, libze1, libigc2 and linux-libc-dev from a
Debian that knows Battlemage, with all their dependencies, the C library included.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from battlemage.toolchain import add_toolchain_flag, oneapi_runtime, use_intel_triton

from tandem.placement.graph_segments import SEGMENT_BYTES, SEGMENTED_LINK_LIMIT

SOURCES = Path(__file__).parent / "battlemage"
LIBRARIES = "usr/lib/x86_64-linux-gnu"
NEEDED = (f"{LIBRARIES}/libze_intel_gpu.so.1", f"{LIBRARIES}/ld-linux-x86-64.so.2", "usr/include/drm/xe_drm.h")
MIB = 2**20
TIMEOUT_SECONDS = 300


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--driver", type=Path, required=True, metavar="FOLDER", help="The unpacked driver")
    add_toolchain_flag(parser)
    options = parser.parse_args()
    for name in NEEDED:
        if not (options.driver / name).exists():
            parser.error(f"--driver {options.driver} has no {name}. --help lists the packages to unpack there.")
    return options


def write_kernel(path: Path) -> int:
    """Write the SPIR-V of Tandem's SwiGLU kernel, for the graphs to launch. Returns its work-group size."""
    import torch
    from battlemage import absent_card, launches

    compiled = []
    absent_card.compile_instead_of_launching(lambda name: True, lambda name, kernel: compiled.append(kernel))
    launches.Rank(2, torch.float16, quick=True).ops["swiglu"](launches.shaped(1, 4, launches.MLP), torch.float16)
    [kernel] = compiled
    path.write_bytes(kernel.asm["spv"])
    return kernel.metadata.num_warps * kernel.metadata.threads_per_warp


def measure(driver: Path, sycl: Path, scratch: Path) -> dict[str, int]:
    """Build the mock and the recording program in `scratch`, and return the bytes of VRAM after each stage."""
    mock, program, kernel = scratch / "mock.so", scratch / "record_graphs", scratch / "kernel.spv"
    lanes = write_kernel(kernel)
    headers = ["-idirafter", driver / "usr/include"]  # Only for the headers that this machine lacks.
    subprocess.run(["gcc", "-shared", "-fPIC", *headers, SOURCES / "mock_device.c", "-o", mock], check=True)
    flags = [
        "-std=c++17",
        "-w",
        "-I",
        sycl / "include",
        "-L",
        sycl / "lib",
        "-lsycl",
        f"-Wl,-rpath-link,{sycl / 'lib'}",
    ]
    subprocess.run(["g++", SOURCES / "record_graphs.cpp", *flags, "-o", program], check=True)

    libraries = driver / LIBRARIES
    loader = [libraries / "ld-linux-x86-64.so.2", "--library-path", f"{libraries}:{sycl / 'lib'}", "--preload", mock]
    environment = os.environ | {
        "ZE_ENABLE_ALT_DRIVERS": str(libraries / "libze_intel_gpu.so.1"),
        "ONEAPI_DEVICE_SELECTOR": "level_zero:0",
        "NEO_CACHE_PERSISTENT": "0",
        # With direct submission, the driver would wait for the card to read a ring of commands.
        "NEOReadDebugKeys": "1",
        "EnableDirectSubmission": "0",
    }
    command = [*loader, program, kernel, str(lanes), str(SEGMENTED_LINK_LIMIT)]
    output = subprocess.check_output(command, env=environment, text=True, timeout=TIMEOUT_SECONDS)
    return {stage: int(size) for stage, size in map(str.split, output.splitlines())}


def main() -> int:
    options = parse_arguments()
    use_intel_triton(options.toolchain)
    with tempfile.TemporaryDirectory() as scratch:
        stages = measure(options.driver.resolve(), oneapi_runtime(options.toolchain), Path(scratch))
    before = stages.pop("eager")
    print(f"Before any graph: {before / MIB:.1f} MiB of VRAM")
    each = {stage: (size - before) / SEGMENTED_LINK_LIMIT for stage, size in stages.items()}
    for stage, size in stages.items():
        print(
            f"{SEGMENTED_LINK_LIMIT:,} segments {stage}: {size / MIB:.1f} MiB, or {each[stage] / MIB:.3f} MiB for each"
        )
    print(f"The plan allows {SEGMENT_BYTES / MIB:.3f} MiB for each.")
    return 0 if 0 < max(each.values()) <= SEGMENT_BYTES else 1


if __name__ == "__main__":
    sys.exit(main())
