"""Installs Intel's packages from PyPI into folders of their own, so that Tandem's environment stays as it is."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tandem.host.probe_cache import cache_folder

TRITON_XPU = "triton-xpu==3.3.0b1"
"""The newest on PyPI. The one that comes with PyTorch's XPU build is newer, and may generate other code."""
ONEAPI_VERSION = "2026.0.0"
"""The version of the SYCL runtime that PyTorch 2.13 uses."""


def add_toolchain_flag(parser: argparse.ArgumentParser) -> None:
    default = cache_folder() / "battlemage"
    parser.add_argument("--toolchain", type=Path, default=default, help="Where Intel's packages from PyPI are kept")


def use_intel_triton(toolchain: Path) -> None:
    """Put Intel's Triton in front of any other, for this process only: both are imported as `triton`."""
    sys.path.insert(0, str(_installed(toolchain, [TRITON_XPU], "--no-deps", "--target")))
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ["TRITON_CACHE_DIR"] = str(toolchain / "cache")


def oneapi_runtime(toolchain: Path) -> Path:
    """Return a folder whose `lib` and `include` hold Intel's SYCL runtime and its OpenCL runtime for CPUs."""
    requirements = [f"{package}=={ONEAPI_VERSION}" for package in ("intel-sycl-rt", "intel-opencl-rt")]
    return _installed(toolchain, requirements, "--ignore-installed", "--prefix")


def _installed(toolchain: Path, requirements: list[str], *pip_flags: str) -> Path:
    """Return the requirements' folder, and install them there on first use. The last flag takes that folder."""
    folder = toolchain.resolve() / f"{requirements[0].replace('==', '-')}-{sys.implementation.cache_tag}"
    if folder.exists():
        return folder
    toolchain.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=toolchain) as scratch:
        target = Path(scratch, "packages")
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", *pip_flags, target]
        if subprocess.run([*install, *requirements], stdout=sys.stderr).returncode:
            sys.exit(f"Cannot install {' and '.join(requirements)}. These scripts need Linux on x86-64.")
        target.rename(folder)
    return folder
