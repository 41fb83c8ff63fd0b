"""Collects the figures behind `/metrics`, summed over the replicas."""

from collections import Counter

from tandem.engine.core import EngineCore
from tandem.engine.interface import EngineStats


def collect_stats(cores: list[EngineCore], sleeping: bool) -> EngineStats:
    schedulers = [core.scheduler for core in cores]
    queues = [scheduler.queue for scheduler in schedulers]
    caches = [queue.cache for queue in queues]
    step_tokens: Counter[int] = Counter()
    for scheduler in schedulers:
        step_tokens.update(scheduler.step_tokens)
    return EngineStats(
        running=sum(len(queue.running) for queue in queues),
        waiting=sum(len(queue.waiting) for queue in queues),
        slots_used=sum(queue.slots_used for queue in queues),
        pages_used=sum(cache.total - cache.available for cache in caches),
        pages_cached=sum(cache.cached for cache in caches),
        pages_total=sum(cache.total for cache in caches),
        snapshots_cached=sum(len(cache.snapshots.kept) for cache in caches),
        sleeping=sleeping,
        preemptions=sum(queue.preemptions for queue in queues),
        corrupted_requests=sum(scheduler.corrupted_requests for scheduler in schedulers),
        restarts=sum(core.restarts for core in cores),
        canary_runs=sum(core.canary.runs for core in cores),
        canary_failures=sum(core.canary.failures for core in cores),
        acceptance_collapses=sum(scheduler.acceptance_collapses for scheduler in schedulers),
        step_tokens=tuple(sorted(step_tokens.items())),
    )
