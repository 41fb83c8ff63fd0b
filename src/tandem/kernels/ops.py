"""The set of kernels that a rank computes with. Each default is the reference, which defines the operation."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from tandem.kernels.reference import attention, delta, elementwise, sampling, steps

NEEDS_HOST = frozenset({"rope_and_cache", "decode_attention", "recurrent_delta", "sample"})
"""Decode operations whose references read spans on the host, and so cannot be captured in a graph."""


@dataclass(frozen=True)
class Ops:
    sum_splits: Callable[..., Tensor] = elementwise.sum_splits
    fused_add_rms_norm: Callable[..., Tensor] = elementwise.fused_add_rms_norm
    swiglu: Callable[..., Tensor] = elementwise.swiglu
    gated_norm: Callable[..., Tensor] = elementwise.gated_norm
    rope_and_cache: Callable[..., Tensor] = attention.rope_and_cache
    decode_attention: Callable[..., Tensor] = attention.attend
    prefill_attention: Callable[..., Tensor] = attention.attend
    recurrent_delta: Callable[..., Tensor] = delta.recurrent_delta
    chunked_delta: Callable[..., Tensor] = delta.chunked_delta
    sample: Callable[..., Tensor] = sampling.sample
    prepare_decode: Callable[..., None] = steps.prepare_decode
    accept_drafts: Callable[..., None] = steps.accept_drafts
