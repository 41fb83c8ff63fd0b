"""Divides a model among ranks: heads and columns within a stage, layers between stages."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from tandem.checkpoint.params import aligned_range, even_range
from tandem.checkpoint.quant_format import BLOCK
from tandem.contracts.model_config import DFlashConfig, ModelConfig
from tandem.contracts.shard import DraftShard, Range, Shard
from tandem.errors import TandemError


def whole_model(config: ModelConfig) -> Shard:
    return make_shards(config, 1, [len(config.layers)])[0]


def check_layout(config: ModelConfig, tp: int, pp: int) -> None:
    """Raises TandemError, with the numbers, if the model cannot be split this way."""
    if tp < 1 or pp < 1:
        raise TandemError(f"The tensor-parallel size ({tp}) and the pipeline-parallel size ({pp}) must be at least 1.")
    if pp > len(config.layers):
        raise TandemError(
            f"{len(config.layers)} layers cannot fill {pp} pipeline stages. Lower --pipeline-parallel-size."
        )
    if problem := _split_problem(config, tp):
        sizes = [str(size) for size in range(1, min(config.heads, 64) + 1) if not _split_problem(config, size)]
        raise TandemError(
            f"{problem} cannot be split over {tp} tensor-parallel ranks. "
            f"Use --tensor-parallel-size {', '.join(sizes)}, or --pipeline-parallel-size."
        )


def make_shards(config: ModelConfig, tp: int, layer_counts: Sequence[int]) -> tuple[Shard, ...]:
    """Return each rank's shard, for stages of `layer_counts` layers."""
    pp = len(layer_counts)
    check_layout(config, tp, pp)
    if min(layer_counts) < 1 or sum(layer_counts) != len(config.layers):
        raise TandemError(
            f"The layer partition {','.join(map(str, layer_counts))} must give every stage a layer "
            f"and add up to the model's {len(config.layers)}."
        )
    columns = [_tensor_shard(config, tp_rank, tp) for tp_rank in range(tp)]
    return tuple(
        replace(
            shard,
            stage=stage,
            stages=pp,
            layers=Range(*layers),
            mtp=config.has_mtp and stage == pp - 1,
            vision=config.vision is not None and stage == 0,
            draft=draft_shard(config.dflash, shard.tp_rank, tp) if config.dflash and stage == pp - 1 else None,
        )
        for stage, layers in enumerate(pairwise(accumulate(layer_counts, initial=0)))
        for shard in columns
    )


def draft_shard(config: DFlashConfig, tp_rank: int, tp: int) -> DraftShard:
    """Return a rank's part of a draft model. Every rank gets the whole model if its heads cannot be split `tp` ways."""
    if not _heads_split(config.kv_heads, config.heads, tp) or config.intermediate_size < tp:
        return draft_shard(config, tp_rank=0, tp=1)
    kv_heads, heads = _head_ranges(config.kv_heads, config.heads, tp_rank, tp)
    return DraftShard(heads, kv_heads, aligned_range(config.intermediate_size, tp_rank, tp), is_split=tp > 1)


def balance_stages(layer_bytes: Sequence[int], other_bytes: Sequence[int], room: Sequence[float]) -> tuple[int, ...]:
    """Layers for each stage, such that the fullest is as empty as can be.

    A stage holds its layers and `other_bytes[stage]`; how full it is, is that over `room[stage]`.
    """
    before = list(accumulate(layer_bytes, initial=0))
    # By layers placed so far: the stages' fullness, fullest first, and their layer counts.
    best: dict[int, tuple[list[float], tuple[int, ...]]] = {0: ([], ())}
    for stage, (other, space) in enumerate(zip(other_bytes, room, strict=True)):
        best = {
            stop: min(
                (
                    sorted([*loads, (before[stop] - before[start] + other) / space], reverse=True),
                    (*counts, stop - start),
                )
                for start, (loads, counts) in best.items()
                if start < stop
            )
            for stop in range(stage + 1, len(before))
        }
    return best[len(layer_bytes)][1]


def _heads_split(shared: int, followers: int, tp: int) -> bool:
    """Return whether `_head_ranges` can divide these heads among `tp` ranks."""
    return shared >= tp or (tp % shared == 0 and followers >= tp)


def _split_problem(config: ModelConfig, tp: int) -> str | None:
    if not _heads_split(config.kv_heads, config.heads, tp):
        return f"{config.heads} attention heads with {config.kv_heads} KV heads"
    if (net := config.deltanet) and not _heads_split(net.key_heads, net.value_heads, tp):
        return f"{net.value_heads} DeltaNet value heads with {net.key_heads} key heads"
    if min(config.intermediate_size, config.vocab_size) < tp:
        return f"An MLP of width {config.intermediate_size} and a vocabulary of {config.vocab_size}"
    if config.moe and 0 < config.moe.shared_intermediate_size < tp:
        return f"A shared expert of width {config.moe.shared_intermediate_size}"
    return None


def _head_ranges(shared: int, followers: int, tp_rank: int, tp: int) -> tuple[Range, Range]:
    """Cuts of the shared heads (KV, or DeltaNet keys) and of the heads that read them."""
    group = followers // shared
    if shared >= tp:
        own = even_range(shared, tp_rank, tp)
        return own, Range(own.start * group, own.stop * group)
    head, replica = divmod(tp_rank, tp // shared)
    start, stop = even_range(group, replica, tp // shared)
    return Range(head, head + 1), Range(head * group + start, head * group + stop)


def _vocab_range(vocab_size: int, tp_rank: int, tp: int) -> Range:
    rows = -(-vocab_size // tp)
    aligned = -(-rows // BLOCK) * BLOCK
    if tp > 1 and aligned * (tp - 1) < vocab_size:
        rows = aligned
    return Range(tp_rank * rows, (tp_rank + 1) * rows)


def _tensor_shard(config: ModelConfig, tp_rank: int, tp: int) -> Shard:
    kv_heads, heads = _head_ranges(config.kv_heads, config.heads, tp_rank, tp)
    key_heads = value_heads = Range(0, 0)
    if net := config.deltanet:
        key_heads, value_heads = _head_ranges(net.key_heads, net.value_heads, tp_rank, tp)
    return Shard(
        stage=0,
        stages=1,
        tp_rank=tp_rank,
        tp_size=tp,
        layers=Range(0, len(config.layers)),
        heads=heads,
        kv_heads=kv_heads,
        key_heads=key_heads,
        value_heads=value_heads,
        mlp=aligned_range(config.intermediate_size, tp_rank, tp),
        vocab=_vocab_range(config.vocab_size, tp_rank, tp),
        mtp=False,
        vision=False,
    )
