import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tandem
from tandem.version import RELEASE, hash_source

PACKAGE = Path(tandem.__file__).parent


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(PACKAGE, tmp_path / "Prögram Files" / "tandem", ignore=shutil.ignore_patterns("__pycache__"))


def test_the_version_is_the_release_and_the_source_hash():
    assert tandem.__version__ == f"{RELEASE}+{hash_source(str(PACKAGE))}"
    assert re.fullmatch(r"\d+\.\d+\.\d+\+[0-9a-f]{12}", tandem.__version__)


def test_a_windows_checkout_with_stray_files_prints_the_same_version(copy):
    for file in copy.rglob("*.*"):
        file.write_bytes(file.read_bytes().replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"))
    for stray in ("errors.py.orig", ".errors.py.swp", "._errors.py", "Thumbs.db"):
        (copy / stray).write_bytes(b"\xff")
    environment = os.environ | {"PYTHONPATH": str(copy.parent)}
    printed = subprocess.check_output([sys.executable, "-m", "tandem", "--version"], env=environment, text=True)
    assert printed == f"tandem {tandem.__version__}\n"


def test_an_edit_a_rename_and_a_new_file_each_change_the_hash(copy):
    hashes = [hash_source(str(copy))]
    for name in ("kernels/triton/gemm.py", "api/static/chat.js"):
        (copy / name).write_bytes((copy / name).read_bytes() + b"\n")
        hashes.append(hash_source(str(copy)))
    (copy / "errors.py").rename(copy / "errors2.py")
    hashes.append(hash_source(str(copy)))
    (copy / "host" / "new.py").touch()
    hashes.append(hash_source(str(copy)))
    assert len(set(hashes)) == 5
