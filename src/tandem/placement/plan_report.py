"""Builds the report of `tandem plan`: the layouts that fit, the one that `serve` takes, and what flags change."""

import contextlib
from dataclasses import dataclass, replace
from typing import Any

from tandem.checkpoint.open import Checkpoint, open_config
from tandem.contracts.deployment import DeviceInfo
from tandem.errors import TandemError
from tandem.placement.layouts import likely_plan, replica_advice
from tandem.placement.memory_plan import DoesNotFit, MemoryPlan, RankMemory
from tandem.placement.rank_assignment import RankAssignment, assign_ranks
from tandem.placement.replicas import replica_settings
from tandem.settings import EngineSettings

REPORT_VERSION = 1
_SIZES = ("weight", "state", "kv", "working", "graph", "total", "budget", "planned", "kv_token")

Report = dict[str, Any]
_Replicas = list[tuple[EngineSettings, RankAssignment]]


def plan_report(settings: EngineSettings, cards: list[DeviceInfo], bandwidth: float | None) -> Report:
    """Plan every layout on one machine's `cards`.

    `bandwidth` is each card's in GB/s. `fits` is false where `serve` would refuse.
    """
    asked = _replicas(settings, cards)
    checkpoint = open_config(settings)
    planner = _Planner(checkpoint, bandwidth, settings.max_model_len or checkpoint.config.max_positions)
    ranks = asked[0][1]
    count = len(ranks.cards)
    layouts, refusals = [], []
    for tp, pp in [ranks.layout] if ranks.layout else [(count, 1), (1, count)]:
        try:
            layouts.append(planner.describe([(own, replace(held, layout=(tp, pp))) for own, held in asked]))
        except TandemError as error:
            refusals.append(f"{_layout_name(tp, pp, len(asked))}: {error}")
    if ranks.layout is None and len(asked) == 1 and cards[0].kind != "cpu":
        with contextlib.suppress(TandemError):
            layouts.append(planner.describe(_replicas(replace(settings, data_parallel_size=count), cards)))

    choice = None
    if layouts:
        with contextlib.suppress(TandemError):  # Its cause is among the refusals.
            (plan, reason), *_ = [likely_plan(checkpoint, *replica) for replica in asked]
            choice = _sizes(plan, len(asked)) | {"reason": reason}
    report = {"version": REPORT_VERSION, "model": settings.model, "weight_format": checkpoint.weight_format}
    verdict = {"fits": choice is not None, "serve": choice, "advice": replica_advice(checkpoint, settings, ranks)}
    return report | verdict | {"bandwidth_gb_s": bandwidth, "layouts": layouts, "refusals": refusals}


def _replicas(settings: EngineSettings, cards: list[DeviceInfo]) -> _Replicas:
    members = replica_settings(settings, cards) if settings.data_parallel_size > 1 else [(settings, cards)]
    return [(own, assign_ranks(own, [subset] * own.nnodes)) for own, subset in members]


@dataclass(frozen=True)
class _Planner:
    """Describes layouts of one checkpoint for the report."""

    checkpoint: Checkpoint
    bandwidth: float | None
    full_context: int

    def plans(self, replicas: _Replicas, **changes: Any) -> list[MemoryPlan]:
        return [likely_plan(self.checkpoint, replace(own, **changes), ranks)[0] for own, ranks in replicas]

    def describe(self, replicas: _Replicas) -> Report:
        plans = self.plans(replicas)
        first = plans[0]
        return {
            **_sizes(first, len(plans)),
            "dtype": first.dtype,
            "ranks": [_describe_rank(rank, index) for index, plan in enumerate(plans) for rank in plan.ranks],
            **self._pool(plans),
            "alternatives": self._alternatives(replicas, self._pool(plans)),
            "on_segmented_link": self._on_segmented_link(replicas, first),
            "host_bytes": sum(plan.host_bytes for plan in plans),
            "step_bytes": first.step_bytes,
            "verification_bytes": first.verification_bytes,
            "expert_bytes": sum(rank.expert_bytes for rank in first.ranks),
            "limit_tokens_per_second": self.bandwidth and self.bandwidth * 1e9 / first.step_bytes,
            "notes": list(dict.fromkeys(note for plan in plans for note in plan.notes)),
        }

    def _on_segmented_link(self, replicas: _Replicas, plan: MemoryPlan) -> Report | None:
        """Return what the plan becomes if `serve` finds only a segmented link, or None if the plan stays the same."""
        if plan.shards[0].tp_size == 1:
            return None
        try:
            plans = self.plans(replicas, link="shm")
        except DoesNotFit:
            return {"fits": False}
        if plans[0].ranks[0].graph_bytes == plan.ranks[0].graph_bytes:
            return None
        return {"fits": True, "graph_bytes": max(rank.graph_bytes for rank in plans[0].ranks)} | self._pool(plans)

    def _alternatives(self, replicas: _Replicas, pool: Report) -> list[Report]:
        """Return the changes that would make the KV cache larger."""
        fewer = 4 if pool["max_num_seqs"] > 4 else 1
        changes: dict[str, Report] = {
            "--kv-cache-dtype fp8": {"kv_cache_dtype": "fp8"},
            f"--max-num-seqs {fewer}": {"max_num_seqs": fewer},
        }
        others = [{"flags": flags} | self._pool(self.plans(replicas, **change)) for flags, change in changes.items()]
        return [other for other in others if other["kv_cache_tokens"] > pool["kv_cache_tokens"]]

    def _pool(self, plans: list[MemoryPlan]) -> Report:
        """Describe the KV cache of the replica that has the smallest."""
        plan = min(plans, key=lambda plan: plan.kv_tokens)
        return {
            "kv_cache_tokens": plan.kv_tokens,
            "full_contexts": plan.kv_tokens / self.full_context,
            "max_model_len": plan.capacity.max_model_len,
            "max_num_seqs": plan.capacity.max_num_seqs,
        }


def _sizes(plan: MemoryPlan, dp: int) -> Report:
    tp, pp = plan.shards[0].tp_size, plan.shards[0].stages
    sizes = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp, "data_parallel_size": dp}
    return {"name": _layout_name(tp, pp, dp), **sizes}


def _describe_rank(rank: RankMemory, replica: int) -> Report:
    sizes = {f"{name}_bytes": getattr(rank, f"{name}_bytes") for name in _SIZES}
    sizes["working_bytes"] += rank.graph_bytes + rank.reserve_bytes
    shard = rank.shard
    place = {"replica": replica, "rank": shard.rank, "device": rank.device, "layers": list(range(*shard.layers))}
    return (
        place
        | {"mtp": shard.mtp, "dflash": rank.dflash, "screens_head": rank.may_screen_head, "vision": shard.vision}
        | sizes
    )


def _layout_name(tp: int, pp: int, dp: int) -> str:
    names = [f"data parallel over {dp} (-dp {dp})"] if dp > 1 else []
    names += [f"{kind} parallel over {size}" for kind, size in (("tensor", tp), ("pipeline", pp)) if size > 1]
    return (", ".join(names) or "one rank").capitalize()
