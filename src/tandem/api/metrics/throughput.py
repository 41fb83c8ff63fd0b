"""Writes the periodic log lines, among them the one that people compare with vLLM's."""

import asyncio
import logging
import time
from dataclasses import replace

from tandem.api.metrics.vllm import Totals, cache_usage
from tandem.api.refusal_log import RefusalLog
from tandem.api.request_log import RequestLog
from tandem.engine.interface import Engine, EngineStats

log = logging.getLogger(__name__)

INTERVAL_SECONDS = 10.0


def throughput_line(before: Totals, now: Totals, computed: int, stats: EngineStats, seconds: float) -> str | None:
    """Return the log line for one interval, or None if nothing happened.

    `computed` prompt tokens were prefilled in the interval.
    """
    generated = now.generated_tokens - before.generated_tokens
    if not (computed or generated or stats.running or stats.waiting):
        return None
    line = (
        f"Avg prompt throughput: {computed / seconds:.1f} tokens/s, "
        f"Avg generation throughput: {generated / seconds:.1f} tokens/s, "
        f"Running: {stats.running} reqs, Waiting: {stats.waiting} reqs, "
        f"GPU KV cache usage: {cache_usage(stats):.1%}, "
        f"Prefix cache hit rate: {now.cached_tokens / max(1, now.prompt_tokens):.1%}"
    )
    if drafted := now.draft_tokens - before.draft_tokens:
        line += f", Avg Draft acceptance rate: {(now.accepted_tokens - before.accepted_tokens) / drafted:.1%}"
    return line


async def log_periodically(engine: Engine, totals: Totals, requests: RequestLog, refusals: RefusalLog) -> None:
    while True:
        before, computed, since = replace(totals), requests.computed_tokens(), time.perf_counter()
        await asyncio.sleep(INTERVAL_SECONDS)
        computed = max(requests.computed_tokens() - computed, 0)  # a restart sets prefills back
        if line := throughput_line(before, totals, computed, engine.stats(), time.perf_counter() - since):
            log.info("%s", line)
        requests.log_long_prefills()
        refusals.end_interval()
