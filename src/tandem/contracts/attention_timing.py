"""Defines what `tandem doctor` asks of the process that times attention, and what that process reports."""

from msgspec import Struct


class AttentionTest(Struct, frozen=True, kw_only=True):
    """The kernel to time, one rank's sizes and types, and the contexts and row counts to try."""

    kind: str
    backend: str
    in_graphs: bool
    heads: int
    kv_heads: int
    head_dim: int
    gated: bool
    dtype: str
    kv_dtype: str
    contexts: tuple[int, ...]
    rows: tuple[int, ...]


class AttentionTime(Struct, frozen=True):
    """The time of one layer's attention for one sequence."""

    context: int
    rows: int
    cache_bytes: int
    """The size of the layer's keys and values. The ideal kernel reads them once, whatever the number of rows."""
    seconds: float
