"""Makes memory that a request has freed go back to the system."""

import ctypes
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE_BYTES = 4 << 20


def return_large_blocks() -> None:
    """Left alone, glibc keeps blocks of up to 32 MiB in each thread's arena: gigabytes, after a few large images."""
    if sys.platform == "linux":
        for parameter in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(parameter, _LARGE_BYTES)
