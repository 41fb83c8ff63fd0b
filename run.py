#!/usr/bin/env python3
"""Set Tandem up in .venv, with the PyTorch build for this machine, and run it.

    python run.py serve MODEL [flags]   any tandem command: serve, ovms, plan, doctor, chat, bench, soak, ...
    python run.py test                  the linters, the type checker, every test, and the kernels' build for Arc
    python run.py test PYTEST-ARGS      only the tests that the arguments pick
    python run.py setup                 only the set-up

TANDEM_TORCH=xpu|cuda|cpu overrides the choice of build, and TANDEM_VENV the environment's folder.
"""

from __future__ import annotations

import hashlib
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
TORCH = "2.13.0"
TORCH_INDEX = "https://download.pytorch.org/whl/"
INTERPRETER_PACKAGES = ["triton==3.6.0", "numpy<2.4"]
"""Run the Triton kernels on the CPU. That Triton's interpreter fails on newer NumPy."""
WINDOWS = os.name == "nt"


def say(text: str) -> None:
    print(f"run.py: {text}", file=sys.stderr, flush=True)


def output_of(*command: str) -> str:
    """What a command prints, or nothing if it is missing, fails or hangs."""
    try:
        return subprocess.run(command, capture_output=True, errors="replace", timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def has_arc_card(pci: Path = Path("/sys/bus/pci/devices")) -> bool:
    """Whether there is a discrete Intel card. An integrated GPU is not worth the several GB of the XPU build."""
    if WINDOWS or "microsoft" in platform.release().lower():  # WSL shows no PCI devices, but can ask Windows
        query = "(Get-CimInstance Win32_VideoController).Name"
        return bool(re.search(r"Arc\b.*\b[A-Z]\d\d", output_of("powershell.exe", "-NoProfile", "-Command", query)))
    for device in pci.glob("*"):
        try:
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
        except OSError:
            continue
        if vendor == "0x8086" and kind.startswith("0x03") and not device.name.startswith("0000:00:02."):
            return True
    return False


def choose_build() -> str:
    if chosen := os.environ.get("TANDEM_TORCH"):
        if chosen not in ("xpu", "cuda", "cpu"):
            sys.exit(f"run.py: TANDEM_TORCH={chosen} is not one of xpu, cuda and cpu.")
        return chosen
    if has_arc_card():
        return "xpu"
    return "cuda" if "GPU" in output_of("nvidia-smi", "-L") else "cpu"


def torch_sources(build: str, system: str = sys.platform) -> list[list[str]]:
    """Arguments for `pip install`, to try in turn. The indexes that pip is configured with always come first."""
    plain = [f"torch==={TORCH}"]  # PyPI's build: CUDA 13 on Linux, the CPU elsewhere. `===` admits no +cpu
    tag = build
    if build == "cuda":
        tag = "cu126" if re.search(r"CUDA Version: 12\.", output_of("nvidia-smi")) else "cu130"
    if tag == ("cu130" if system == "linux" else "cpu"):
        return [plain]
    tagged = f"torch=={TORCH}+{tag}"
    if build == "cpu":  # PyPI's build is several GB larger, but serves as well
        return [[tagged], [tagged, "--index-url", TORCH_INDEX + tag, "--retries", "1", "--timeout", "15"], plain]
    return [[tagged], [tagged, "--index-url", TORCH_INDEX + tag]]


class Environment:
    """A virtual environment that remembers each finished step, so that an unchanged one is skipped."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.python = str(folder / ("Scripts/python.exe" if WINDOWS else "bin/python"))
        if not Path(self.python).exists() or not (self.remembered("torch") or self.has("pip")):
            say(f"making {folder}")
            if subprocess.call([sys.executable, "-m", "venv", str(folder)]):
                sys.exit("run.py: cannot make a virtual environment. On Debian and Ubuntu, install python3-venv.")

    def remembered(self, step: str) -> str:
        record = self.folder / f"tandem-{step}.done"
        return record.read_text(encoding="utf-8") if record.exists() else ""

    def remember(self, step: str, fingerprint: str) -> None:
        (self.folder / f"tandem-{step}.done").write_text(fingerprint, encoding="utf-8")

    def has(self, module: str) -> bool:
        return "Spec" in output_of(self.python, "-c", f"import importlib.util as u; print(u.find_spec({module!r}))")

    def try_install(self, *arguments: str, hide_errors: bool = False) -> bool:
        command = [self.python, "-m", "pip", "install", "--disable-pip-version-check", *arguments]
        errors = subprocess.DEVNULL if hide_errors else None
        # Into a Windows pipe, pip prints a traceback for each line with a folder name that the code page lacks.
        variables = {"PYTHONIOENCODING": ":backslashreplace", **os.environ}
        return subprocess.call(command, stdin=subprocess.DEVNULL, stdout=sys.stderr, stderr=errors, env=variables) == 0

    def install(self, *arguments: str) -> None:
        if not self.try_install(*arguments):
            sys.exit("run.py: pip failed; its message is above. Run the command again once that is mended.")


def install_torch(environment: Environment) -> str:
    """Returns the build. A card's build is kept when no card shows, as in a container or with a driver down."""
    version, _, installed = environment.remembered("torch").partition(" ")
    build = installed if installed in ("xpu", "cuda") and not os.environ.get("TANDEM_TORCH") else choose_build()
    if (version, installed) != (TORCH, build):
        say(f"installing PyTorch {TORCH} for {build}")
        sources = torch_sources(build)
        if not any(environment.try_install(*source, hide_errors=source is not sources[-1]) for source in sources):
            sys.exit(f"run.py: cannot install PyTorch for {build}; see above. TANDEM_TORCH=cpu runs without a card.")
        environment.remember("torch", f"{TORCH} {build}")
    return build


def set_up(*, tests: bool) -> Environment:
    environment = Environment(Path(os.environ.get("TANDEM_VENV") or ROOT / ".venv").absolute())
    build = install_torch(environment)
    inputs = (ROOT / "pyproject.toml").read_bytes() + os.fsencode(f"{ROOT} {TORCH} {build} {INTERPRETER_PACKAGES}")
    fingerprint = hashlib.sha256(inputs).hexdigest()
    if environment.remembered("tests" if tests else "project") != fingerprint:
        say("installing Tandem" + (" and its test tools" if tests else ""))
        packages = [f"torch=={TORCH}"]  # so that no other package's wishes replace it
        if tests and sys.platform == "linux" and build == "cpu" and not environment.has("nvidia"):
            packages += INTERPRETER_PACKAGES
        environment.install("--editable", f"{ROOT}[test]" if tests else str(ROOT), *packages)
        if build == "xpu" and sys.platform == "linux" and not environment.try_install("-e", f"{ROOT}[xpu]", *packages):
            say("going on without Intel's optional kernels; FP8 weights will be slower")
        for step in ("project", "tests") if tests else ("project",):
            environment.remember(step, fingerprint)
    return environment


def run_tests(arguments: list[str]) -> int:
    python = set_up(tests=True).python
    steps = [["-m", "pytest", *arguments]]
    if not arguments:
        steps = [["-m", "ruff", "check", "."], ["-m", "ruff", "format", "--check", "."], ["-m", "mypy"]]
        steps.append(["-c", "from importlinter.cli import lint_imports_command as lint; lint()"])
        # Tests start hundreds of processes. Under PYTHONDONTWRITEBYTECODE, each would compile the source again.
        steps.append(["-m", "compileall", "-q", "src", "tests/support", "benchmarks"])
        steps.append(["-m", "pytest", "-n", "2", "--dist", "loadfile", "-rfEs"])
        if sys.platform == "linux" and platform.machine() == "x86_64":  # where Intel's Triton is published
            steps.append(["scripts/compile_battlemage.py", "--quick"])
    failed = []
    for step in steps:
        say(" ".join(step))
        if subprocess.call([python, *step], cwd=ROOT):
            failed.append(" ".join(step))
    say(f"failed: {'; '.join(failed)}" if failed else "all passed")
    return 1 if failed else 0


def run_tandem(arguments: list[str]) -> int:
    command = [set_up(tests=False).python, "-P", "-m", "tandem", *arguments]
    if not WINDOWS:
        os.execv(command[0], command)  # signals and the exit code are then the server's own
    signal.signal(signal.SIGINT, lambda *_: None)  # the console gives Ctrl-C to the server too
    return subprocess.call(command)


def main(arguments: list[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help"):
        print(__doc__)
        return 0 if arguments else 2
    if sys.version_info < (3, 11):  # noqa: UP036
        for name in ("python3.12", "python3.11", "python3.13"):
            if shutil.which(name):
                sys.exit(f"run.py: Tandem needs Python 3.11 or newer. Run this with {name}.")
        sys.exit(f"run.py: Tandem needs Python 3.11 or newer, and this is {platform.python_version()}.")
    if WINDOWS and sys.version_info < (3, 12, 4) and not str(ROOT).isascii():  # it reads .pth files in the code page
        sys.exit(f"run.py: this Python cannot import from {ROOT}. Use Python 3.12.4 or newer, or a path in ASCII.")
    if arguments == ["setup"]:
        say(f"ready in {set_up(tests=False).folder}")
        return 0
    return run_tests(arguments[1:]) if arguments[0] == "test" else run_tandem(arguments)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
