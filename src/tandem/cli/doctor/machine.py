"""Checks a machine's compiler, driver and environment, without loading a model."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tandem.contracts.deployment import CheckResult, DeviceInfo

# PyTorch shows Intel's driver as 1.14.37020; the last number is also the last of its release, 26.05.37020.
_DRIVER_FAULTS = (
    (
        range(38646),
        1,
        "is older than 26.22. Under PyTorch 2.13, owners of 26.05 report silently wrong results of torch.nonzero "
        "(intel/torch-xpu-ops#4396). Upgrade to 26.22 or later",
    ),
    (
        range(37833, 37834),
        2,
        "is 26.14, which is reported to abort when several processes use the cards (intel/compute-runtime#922). "
        "Upgrade to 26.22 or later",
    ),
)
"""For each fault: the affected builds, the fewest ranks with which it occurs, and the warning."""
_ONEAPI_VARIABLES = ("ONEAPI_ROOT", "SETVARS_COMPLETED", "CMPLR_ROOT", "CCL_ROOT")
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "CPATH")


def check_compiler(kind: str, environment: Mapping[str, str]) -> list[CheckResult]:
    """Check the compiler and headers that Triton needs at run time, in the places where Triton looks for them."""
    if kind == "cpu":
        return []
    windows, path = sys.platform == "win32", environment.get("PATH", "")
    language, variable, names = ("C++", "CXX", ["clang++", "g++"]) if kind == "xpu" else ("C", "CC", ["gcc", "clang"])
    if environment.get(variable):
        names = [environment[variable]]
    elif windows:
        names = ["cl"]
    compiler = next(filter(None, (shutil.which(name, path=path) for name in names)), None)
    fix = "Install Visual Studio's C++ build tools, and use its x64 prompt" if windows else "Install build-essential"
    checks = [CheckResult(f"{language} compiler", bool(compiler), compiler or f"no {' or '.join(names)}. {fix}")]
    if compiler:
        checks.append(_check_header(compiler, "Python.h", sysconfig.get_path("include"), "Install python3-dev"))
    if compiler and kind == "xpu":
        root = environment.get("LEVEL_ZERO_V1_SDK_PATH") or environment.get("ZE_PATH", "/usr/local")
        fix = "Install the Level Zero SDK, and set LEVEL_ZERO_V1_SDK_PATH" if windows else "Install libze-dev"
        checks.append(_check_header(compiler, "level_zero/ze_api.h", os.path.join(root, "include"), fix))
    if kind == "xpu" and not windows:
        ocloc = shutil.which("ocloc", path=path)
        missing = "not found. Without it or OpenCL, Triton leaves out the matrix instructions. Install intel-ocloc"
        checks.append(CheckResult("ocloc", bool(ocloc), ocloc or missing))
    return checks


def _check_header(compiler: str, header: str, folder: str, fix: str) -> CheckResult:
    """Check that the compiler can preprocess a file that includes this header."""
    with tempfile.TemporaryDirectory(prefix="tandem-") as scratch:
        Path(scratch, "check.c").write_text(f"#include <{header}>\n", encoding="ascii")
        command = [compiler, "-E", f"-I{folder}", "check.c"]
        try:
            subprocess.run(command, cwd=scratch, stdin=subprocess.DEVNULL, capture_output=True, timeout=60, check=True)
        except (OSError, subprocess.SubprocessError):
            return CheckResult(header, False, f"the compiler cannot read it. {fix}")
    return CheckResult(header, True, "the compiler reads it")


def driver_warnings(cards: Sequence[DeviceInfo]) -> Iterator[str]:
    """Yield a warning for each Intel driver that has a reported fault."""
    for driver in dict.fromkeys(card.driver for card in cards if card.kind == "xpu"):
        if version := re.match(r"\d+\.\d+\.(\d{5,})", driver):
            for builds, ranks, fault in _DRIVER_FAULTS:
                if int(version[1]) in builds and len(cards) >= ranks:
                    yield f"Driver {driver} {fault}."


def environment_warnings(environment: Mapping[str, str]) -> Iterator[str]:
    """Yield a warning for each environment setting that is reported to crash PyTorch on Intel cards."""
    inherited = [name for name in _ONEAPI_VARIABLES if environment.get(name)]
    inherited += [name for name in _SEARCH_PATHS if re.search(r"[\\/]oneapi[\\/]", environment.get(name, ""), re.I)]
    if inherited:
        yield (
            f"This shell has a oneAPI environment ({', '.join(inherited)}). PyTorch brings its own oneAPI libraries, "
            "and a mixture of the two can crash. Use a shell in which setvars has not run."
        )
    if environment.get("SYCL_CACHE_PERSISTENT") == "1":
        yield "SYCL_CACHE_PERSISTENT=1 is reported to crash PyTorch 2.13 (sgl-project/sglang#34567). Unset it."
