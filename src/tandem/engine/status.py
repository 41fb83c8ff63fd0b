"""Shows the workers to the user: progress while they load, the start-up summary, and `/status`."""

import logging
import platform
import time
from typing import Any

import msgspec
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from tandem.contracts.deployment import Deployment, Placement
from tandem.contracts.drafter import drafter_spec
from tandem.contracts.messages import Ready
from tandem.contracts.step import PAGE_TOKENS
from tandem.contracts.tensor_spec import GIB
from tandem.engine.fallback_warnings import fallback_warnings
from tandem.engine.faults import RankStatus
from tandem.host.probe_cache import software_versions

log = logging.getLogger("tandem")

_LOG_EVERY_SECONDS = 5.0


class ReplicaLog(logging.LoggerAdapter):
    """A logger that starts each line with the replica's number, if there are several replicas."""

    def __init__(self, deployment: Deployment, replica: int) -> None:
        super().__init__(log)
        self._prefix = f"Replica {replica}: " if deployment.settings.data_parallel_size > 1 else ""

    def process(self, msg: Any, kwargs: Any) -> tuple[Any, Any]:
        return self._prefix + msg, kwargs


class LoadDisplay:
    """Shows each rank's progress during a start: as a bar on a terminal, or else as a log line every few seconds."""

    def __init__(self, deployment: Deployment, replica: int) -> None:
        console = Console(stderr=True)
        self._log = ReplicaLog(deployment, replica)
        self._names = [_name(placement) for placement in deployment.placements]
        self._logged_at = time.perf_counter()
        text = TextColumn("{task.description}", markup=False)
        self._bars = Progress(
            text, BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), console=console, transient=True
        )
        self._tasks = [self._bars.add_task(f"{name}: starting", total=None) for name in self._names]
        # Replicas start at the same time, and would draw over each other.
        self._on_terminal = console.is_terminal and deployment.settings.data_parallel_size == 1
        if self._on_terminal:
            self._bars.start()

    def show(self, ranks: list[RankStatus]) -> None:
        due = not self._on_terminal and time.perf_counter() - self._logged_at > _LOG_EVERY_SECONDS
        for name, task, status in zip(self._names, self._tasks, ranks, strict=True):
            if not (progress := status.progress):
                continue
            text = f"{name}: {'ready' if status.ready else progress.activity}"
            self._bars.update(task, description=text, completed=progress.done, total=progress.total or 1)
            if due:
                self._log.info("%s%s", text, f" ({progress.done / progress.total:.0%})" if progress.total else "")
                self._logged_at = time.perf_counter()

    def close(self) -> None:
        if self._on_terminal:
            self._bars.stop()


def log_summary(deployment: Deployment, replica: int, ready_messages: list[Ready]) -> None:
    """Log a started replica's links, layout, kernels, warnings and KV cache size."""
    log = ReplicaLog(deployment, replica)
    for link in deployment.link_measurements:
        if link.error is None:
            step = f", for a predicted step of {link.step_ms:g} ms" if link.step_ms else ""
            how = " in graphs" if link.in_graphs else ""
            log.info(
                "Link %s%s: %.0f us, %.1f GB/s%s", link.transport, how, link.latency_us, link.gigabytes_per_second, step
            )
    log.info("%s", deployment.reason)
    for placement, ready in zip(deployment.placements, ready_messages, strict=True):
        layers = placement.shard.layers
        log.info(
            "%s: layers %d-%d, %.2f GiB of weights, %.2f GiB in all, %d graphs",
            _name(placement),
            layers.start,
            layers.stop - 1,
            ready.weight_bytes / GIB,
            ready.memory_bytes / GIB,
            ready.graphs,
        )
    log.info(
        "Kernels: %s", ", ".join(f"{operation} {choice}" for operation, choice in _kernels(ready_messages).items())
    )
    for warning in fallback_warnings(check for ready in ready_messages for check in ready.checks):
        log.warning("%s", warning)
    capacity = deployment.capacity
    tokens = (capacity.pages - 1) * PAGE_TOKENS
    log.info("GPU KV cache size: %s tokens", f"{tokens:,}")
    length = capacity.max_model_len
    log.info("Maximum concurrency for %s tokens per request: %.2fx", f"{length:,}", tokens / length)


def fixed_status(deployment: Deployment, ready_messages: list[Ready]) -> dict[str, Any]:
    """Return the part of a replica's status that changes only when its workers restart."""
    checks = dict.fromkeys([*deployment.checks, *(check for ready in ready_messages for check in ready.checks)])
    capacity = msgspec.to_builtins(deployment.capacity)
    drafter = drafter_spec(deployment.config, deployment.dtype)
    return {
        "ranks": [_rank_status(*pair) for pair in zip(deployment.placements, ready_messages, strict=False)],
        "tensor_parallel_size": deployment.tp_size,
        "pipeline_parallel_size": deployment.pp_size,
        "link": deployment.transports.link if len(deployment.placements) > 1 else "none",
        "link_in_graphs": deployment.transports.in_graphs,
        "transport": next((ready.transport for ready in ready_messages), None),
        "link_measurements": msgspec.to_builtins(deployment.link_measurements),
        "pipeline_step_ms": deployment.pipeline_step_ms,
        "reason": deployment.reason,
        "kernels": _kernels(ready_messages),
        "graphs": min((ready.graphs for ready in ready_messages), default=0),
        "proofs": [check.as_json() for check in checks],
        "capacity": capacity | {"kv_cache_tokens": (deployment.capacity.pages - 1) * PAGE_TOKENS},
        "weight_format": deployment.weight_format,
        "drafter": drafter.name if drafter else None,
        "dtype": deployment.dtype,
        "kv_cache_dtype": deployment.settings.kv_cache_dtype,
        "prefix_caching": deployment.settings.enable_prefix_caching,
        "versions": software_versions() | {"python": platform.python_version()},
    }


def merge_status(replicas: list[dict[str, Any]]) -> dict[str, Any]:
    """Merge the replicas' `fixed_status` into one status.

    The result has the ranks and checks of all replicas, with ranks numbered consecutively. The other values are those
    of the first replica.
    """
    ranks, first_rank = [], 0
    for replica, status in enumerate(replicas):
        ranks += [rank | {"rank": first_rank + rank["rank"], "replica": replica} for rank in status["ranks"]]
        first_rank += status["tensor_parallel_size"] * status["pipeline_parallel_size"]
    checks = {tuple(check.values()): check for status in replicas for check in status["proofs"]}
    return replicas[0] | {"ranks": ranks, "proofs": list(checks.values()), "data_parallel_size": len(replicas)}


def _rank_status(placement: Placement, ready: Ready) -> dict[str, Any]:
    shard, card = placement.shard, placement.card
    return {
        "rank": shard.rank,
        "node": placement.node,
        "stage": shard.stage,
        "tp_rank": shard.tp_rank,
        "pid": ready.pid,
        "device": card.device,
        "card": {"name": card.name, "memory_bytes": card.memory_bytes, "driver": card.driver},
        "layers": list(range(shard.layers.start, shard.layers.stop)),
        "mtp": shard.mtp,
        "vision": shard.vision,
        "weight_bytes": ready.weight_bytes,
        "memory_bytes": ready.memory_bytes,
        "reserved_bytes": ready.reserved_bytes,
        "planned_bytes": placement.planned_bytes,
        "kernels": ready.kernels,
        "graphs": ready.graphs,
    }


def _kernels(ready_messages: list[Ready]) -> dict[str, str]:
    """Return the kernel that serves each operation. Where ranks chose differently, all their choices are listed."""
    choices: dict[str, dict[str, None]] = {}
    for ready in ready_messages:
        for operation, choice in ready.kernels.items():
            choices.setdefault(operation, {})[choice] = None
    return {operation: " / ".join(names) for operation, names in choices.items()}


def _name(placement: Placement) -> str:
    node = f" of node {placement.node}" if placement.node else ""
    return f"Rank {placement.shard.rank} on {placement.card.device}{node}"
