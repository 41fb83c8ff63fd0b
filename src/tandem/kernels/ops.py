"""The set of kernels that a rank computes with. Each default is the reference, which defines the operation."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from tandem.kernels.reference import attention, delta, elementwise, sampling, steps

NEEDS_HOST = frozenset({"rotate_and_store", "short_attention", "recurrent_delta", "sample"})
"""Decode operations whose references read spans on the host, and so cannot be captured in a graph."""


@dataclass(frozen=True)
class Operations:
    total: Callable[..., Tensor] = elementwise.total
    add_norm: Callable[..., Tensor] = elementwise.add_norm
    swiglu: Callable[..., Tensor] = elementwise.swiglu
    gated_norm: Callable[..., Tensor] = elementwise.gated_norm
    rotate_and_store: Callable[..., Tensor] = attention.rotate_and_store
    short_attention: Callable[..., Tensor] = attention.attend
    long_attention: Callable[..., Tensor] = attention.attend
    recurrent_delta: Callable[..., Tensor] = delta.recurrent_delta
    chunked_delta: Callable[..., Tensor] = delta.chunked_delta
    sample: Callable[..., Tensor] = sampling.sample
    open_step: Callable[..., None] = steps.open_step
    close_step: Callable[..., None] = steps.close_step
