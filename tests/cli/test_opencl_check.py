"""`tandem doctor`'s OpenCL check, against a stand-in for the OpenCL loader."""

import os
import shutil
import subprocess
import sys

import pytest

from tandem.cli.doctor.system import check_opencl
from tandem.contracts.deployment import DeviceInfo

LOADER = """
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
int clGetPlatformIDs(unsigned most, char **platforms, unsigned *count) {
    if (!getenv("VENDOR")) return -1001;
    platforms[0] = getenv("VENDOR");
    *count = 1;
    return 0;
}
int clGetPlatformInfo(char *platform, unsigned name, size_t size, char *value, size_t *length) {
    if (name == 0x0903) strncpy(value, platform, size);
    return 0;
}
int clGetDeviceIDs(char *platform, uint64_t type, unsigned most, void *devices, unsigned *count) {
    if (type != 4 || strstr(platform, "CPU")) return -1;
    *count = 1;
    return 0;
}
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="builds a Linux library with gcc")
def test_only_an_intel_gpu_passes(tmp_path, monkeypatch):
    build = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libOpenCL.so.1"]
    subprocess.run(build, input=LOADER, text=True, check=True)
    (tmp_path / "torch.py").touch()
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("TANDEM_CACHE_DIR", str(tmp_path))
    cards = [DeviceInfo("xpu:0", "B70", 2**35)]
    (missing,) = check_opencl(cards)
    assert not missing.passed and "lists no Intel GPU" in missing.detail and "intel-opencl-icd" in missing.detail
    for vendor, passed in (("Intel(R) Corporation", True), ("Intel(R) CPU runtime", False), ("NVIDIA", False)):
        monkeypatch.setenv("VENDOR", vendor)
        assert check_opencl(cards)[0].passed is passed
