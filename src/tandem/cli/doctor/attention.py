"""Times decode attention at long contexts, and compares its rate of reading with the card's bandwidth.

A step with drafts has several rows that read the same keys and values. A kernel that reads them again for each row is
fast at a short context and slow at a long one, and no other measurement of `tandem doctor` would show that.
"""

import logging
import math
from dataclasses import dataclass, field
from typing import Any

import msgspec

from tandem.contracts.attention_timing import AttentionTest, AttentionTime
from tandem.contracts.components import KernelCandidate, KernelKey
from tandem.contracts.deployment import Deployment
from tandem.contracts.pools import PoolLayout
from tandem.host.env import rank_environment
from tandem.host.isolated import IsolatedJob, run_jobs

LONG_CONTEXTS = (50 * 1024, 128 * 1024)
DRAFTS = 3
"""How many drafts the predicted step verifies and makes."""
_SHOWN_ROWS = 8
_CPU_CONTEXTS = (1024, 2048)
"""A CPU would take minutes for the long contexts."""
_TIMEOUT_SECONDS = 120.0
_LOW_SHARE = 0.4

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AttentionResult:
    """The times that were measured with one backend, and the error that ended the measurement, if any."""

    backend: str
    times: list[AttentionTime] = field(default_factory=list)
    error: str | None = None

    def seconds_per_byte(self, context: int) -> float | None:
        """Return the time to attend over one byte of cache in a step with drafts, at the nearest measured context."""
        times = [time for time in self.times if time.rows == DRAFTS + 1]
        if self.error or not times:
            return None
        nearest = min(times, key=lambda time: abs(time.context - context))
        return nearest.seconds / nearest.cache_bytes

    def describe(self, card_gigabytes_per_second: float) -> dict[str, Any]:
        """Return the report's entry. A share is None if the card's bandwidth is not known."""
        rows = []
        for time in self.times:
            rate = time.cache_bytes / time.seconds / 1e9
            share = round(rate / card_gigabytes_per_second, 3) if card_gigabytes_per_second else None
            rows.append(
                {"context": time.context, "rows": time.rows, "ms": round(time.seconds * 1000, 4)}
                | {"gigabytes_per_second": round(rate, 1), "share_of_bandwidth": share}
            )
        return {"backend": self.backend, "trouble": self.error, "times": rows}


def time_attention(deployment: Deployment, status: dict[str, Any]) -> AttentionResult:
    """Time the kernel that the first rank chose, at that rank's sizes. `status` is the started engine's status.

    A start without drafts compares the kernels on one row only. Intel's kernel may win there, and lose to Triton's in a
    server that drafts. So after such a start both are timed, and the faster one is returned.
    """
    rank = status["ranks"][0]
    backends = [rank["kernels"]["decode_attention"]]
    triton_is_disabled = str(KernelCandidate(KernelKey("decode_attention"), "triton")) in status["banned"]
    if backends == ["vllm-xpu-kernels"] and not deployment.capacity.speculates and not triton_is_disabled:
        backends.append("triton")
    results = [_time_backend(deployment, backend, in_graphs=rank["graphs"] > 0) for backend in backends]
    return min(results, key=lambda result: math.inf if result.error else result.times[-1].seconds)


def _time_backend(deployment: Deployment, backend: str, in_graphs: bool) -> AttentionResult:
    placement, config = deployment.placements[0], deployment.config
    shard, card = placement.shard, placement.card
    test = AttentionTest(
        kind=card.kind,
        backend=backend,
        in_graphs=in_graphs,
        heads=shard.heads.size,
        kv_heads=shard.kv_heads.size,
        head_dim=config.head_dim,
        gated=config.attention_gate,
        dtype=deployment.dtype,
        kv_dtype=PoolLayout(config, deployment.settings, shard, deployment.dtype).kv_dtype,
        contexts=_CPU_CONTEXTS if card.kind == "cpu" else LONG_CONTEXTS,
        rows=(DRAFTS + 1, _SHOWN_ROWS),
    )
    log.info("Timing attention on %s", card.device)
    job = IsolatedJob("tandem.probes.attention", msgspec.to_builtins(test), rank_environment(card, 0, 1))
    (result,) = run_jobs([job], _TIMEOUT_SECONDS)
    return AttentionResult(test.backend, msgspec.convert(result.reports, list[AttentionTime]), result.error)


def attention_warnings(entry: dict[str, Any]) -> list[str]:
    """Return a warning if the measurement failed, or if attention at the longest context is far from the bandwidth."""
    if entry["trouble"]:
        return [f"The timing of attention at long contexts {entry['trouble']}. Long requests may fail too."]
    longest = entry["times"][-1]
    share = longest["share_of_bandwidth"]
    if longest["context"] in LONG_CONTEXTS and share is not None and share < _LOW_SHARE:
        return [
            f"Attention with {longest['rows']} rows reaches only {share:.0%} of the card's bandwidth, so drafts gain "
            "less at long contexts. Compare speeds with a lower --num-speculative-tokens, and please report this."
        ]
    return []
