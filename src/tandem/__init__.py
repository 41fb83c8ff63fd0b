"""Tandem: an inference server for hybrid DeltaNet and attention models across several GPUs."""

from tandem.version import RELEASE, source_hash

__version__: str
"""The release and the source hash, as in `0.3.0+1a2b3c4d5e6f`."""


def __getattr__(name: str) -> str:
    """Compute `__version__` at its first use, so that a process that never needs the version reads no files."""
    if name != "__version__":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return f"{RELEASE}+{source_hash()}"
