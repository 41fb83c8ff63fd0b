"""Run the decode kernels on a CPU as Intel's Triton compiles them for an Arc Pro B70, and compare with the references.

Each kernel takes its start-up self-test, at the sizes of one of Qwen3.8-27B's two tensor-parallel ranks. Its SPIR-V
runs on Intel's OpenCL runtime for CPUs. That runtime and Intel's Triton are installed into folders of their own on
first use. Exits with 1 when a kernel is wrong or does not build. Needs Linux on x86-64, and the Python in which Tandem
is installed.
"""

import argparse
import os
import re
import sys
import time

from battlemage.opencl import CpuDevice
from battlemage.toolchain import add_toolchain_flag, oneapi_runtime, use_intel_triton


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", type=re.compile, default="", metavar="PATTERN", help="Self-tests whose names match")
    parser.add_argument("--plain", action="store_true", help="The fallback configurations")
    add_toolchain_flag(parser)
    return parser.parse_args()


def main() -> int:
    options = parse_arguments()
    use_intel_triton(options.toolchain)
    os.environ["TRITON_DISABLE_LINE_INFO"] = "1"  # The body that the matrix instruction gets has no line numbers.
    device = CpuDevice(oneapi_runtime(options.toolchain))

    from battlemage import launches, on_cpu, self_tests

    from tandem.kernels.selftest.compare import describe

    launched = on_cpu.launch_on_cpu(device)
    tests = {name: test for name, test in self_tests.decode_tests(options.plain) if options.only.search(name)}
    if not tests:
        sys.exit(f"No self-test's name matches {options.only.pattern}.")
    failures = 0
    for name, test in tests.items():
        print(f"{name:40}", end="", flush=True)
        began = time.perf_counter()
        try:
            result = f"ok, {test()}"
        except Exception as error:
            result = f"FAILED: {describe(error)}"
            failures += 1
        print(f"{result} ({time.perf_counter() - began:.0f} s)", flush=True)
    print(f"\n{len(tests) - failures} of {len(tests)} passed.")
    print(f"Kernels that were not run: {', '.join(sorted(launches.kernel_names() - launched))}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
