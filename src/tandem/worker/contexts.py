"""Builds the `LayerContext` of a rank's model and of its draft model.

This module lists the operations that each model uses, and their sizes on this rank. Only those are tested and timed.
"""

from dataclasses import replace
from functools import partial

import torch

from tandem.contracts.deployment import Deployment
from tandem.contracts.drafter import dflash_dtype
from tandem.contracts.pools import PoolLayout
from tandem.contracts.shard import Shard
from tandem.device.parallel import ParallelGroups
from tandem.kernels.selftest.ops import Shapes
from tandem.model.context import LayerContext
from tandem.worker.kernel_selection import KernelSelector

_DFLASH_OPS = (
    "sum_splits", "fused_add_rms_norm", "swiglu", "rope_and_cache", "window_attention",
    "dynamic_conv", "top_k", "select_drafts",
)  # fmt: skip


def model_context(
    deployment: Deployment, shard: Shard, selector: KernelSelector, groups: ParallelGroups
) -> LayerContext:
    """Choose the kernels for this rank's part of the model, and return the context for its layers."""
    shapes = rank_shapes(deployment, shard)
    ops = selector.select_ops(shapes, model_ops(deployment, shard))
    return LayerContext(
        config=deployment.config,
        shard=shard,
        dtype=shapes.dtype,
        ops=ops,
        select_gemm=partial(selector.select_gemm, shapes.dtype),
        groups=groups,
        select_moe=partial(selector.select_moe, shapes),
    )


def draft_context(deployment: Deployment, model: LayerContext, selector: KernelSelector) -> LayerContext | None:
    """Return the context for the DFlash2 draft model, or None if this rank does not run one."""
    if deployment.config.dflash is None or not model.shard.is_last:
        return None
    shapes = dflash_shapes(deployment, model.shard)
    return replace(
        model,
        config=replace(deployment.config, norm_eps=deployment.config.dflash.norm_eps),
        dtype=shapes.dtype,
        ops=selector.select_ops(shapes, _DFLASH_OPS, draft_model=True),
        select_gemm=partial(selector.select_gemm, shapes.dtype),
    )


def model_ops(deployment: Deployment, shard: Shard) -> list[str]:
    """Return the names of the operations that this rank's part of the model uses."""
    used = ["fused_add_rms_norm", "swiglu", "rope_and_cache", "prepare_decode"]
    used += ["decode_attention", "prefill_attention", "split_prefill_attention"]
    if deployment.config.deltanet:
        used += ["gated_norm", "recurrent_delta", "chunked_delta"]
    if deployment.config.moe:
        used.remove("swiglu")  # The experts' kernel applies SwiGLU itself.
        used += ["route"]
    if shard.tp_size > 1:
        used += ["sum_splits"]
    if shard.is_last:
        used += ["sample", "top_logprobs", "accept_drafts"]
    if shard.is_last and deployment.config.has_mtp:
        used += ["mtp_attention"]
    return used


def rank_shapes(deployment: Deployment, shard: Shard) -> Shapes:
    """Return the sizes and types at which this rank's kernels are tested."""
    config, deltanet = deployment.config, deployment.config.deltanet
    return Shapes(
        hidden=config.hidden_size,
        mlp=shard.mlp.size,
        vocab=config.vocab_size,
        heads=shard.heads.size,
        kv_heads=shard.kv_heads.size,
        head_dim=config.head_dim,
        rotating_pairs=len(config.rope.inverse_frequencies),
        gated=config.attention_gate,
        normed=config.family != "llama",
        key_heads=shard.key_heads.size,
        value_heads=shard.value_heads.size,
        key_dim=deltanet.key_dim if deltanet else 0,
        value_dim=deltanet.value_dim if deltanet else 0,
        conv_width=deltanet.conv_width if deltanet else 0,
        dtype=getattr(torch, deployment.dtype),
        kv_dtype=getattr(torch, PoolLayout(config, deployment.settings, shard, deployment.dtype).kv_dtype),
        state_dtype=getattr(torch, deployment.settings.state_dtype),
        query_lens=_query_lens(deployment),
        moe=config.moe,
    )


def dflash_shapes(deployment: Deployment, shard: Shard) -> Shapes:
    """Return the sizes and types at which the draft model's kernels are tested."""
    config, dtype = deployment.config.dflash, getattr(torch, dflash_dtype(deployment.dtype))
    assert config is not None and shard.draft is not None
    return replace(
        rank_shapes(deployment, shard),
        mlp=shard.draft.mlp.size,
        vocab=shard.vocab.size,
        heads=shard.draft.heads.size,
        kv_heads=shard.draft.kv_heads.size,
        head_dim=config.head_dim,
        rotating_pairs=len(config.rope.inverse_frequencies),
        gated=False,
        normed=True,
        dtype=dtype,
        kv_dtype=dtype,
        dflash=config,
    )


def _query_lens(deployment: Deployment) -> tuple[int, ...]:
    """Return the span lengths by which kernels choose their tiles: each decode shape's longest and its mean."""
    lengths = set()
    for shape in deployment.capacity.decode_shapes:
        lengths |= {shape.max_query_len, min(-(-shape.rows // shape.sequences), shape.max_query_len)}
    return tuple(sorted(lengths))
