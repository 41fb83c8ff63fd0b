"""Tells the owner, once, when conversations are computed again because they do not fit in the cache."""

import math

from tandem.contracts.deployment import Deployment
from tandem.contracts.pools import HOST_SNAPSHOT_SHARE, PoolLayout
from tandem.contracts.step import PAGE_TOKENS
from tandem.contracts.tensor_spec import GIB

WARN_AT_TOKENS = 50_000
"""The warning comes once this many tokens have been computed again. Two B70s need about 20 s for them."""
_GROWTH = 1.25
"""The advised size leaves this much room for the conversations to grow."""


def recomputation_warning(deployment: Deployment, recomputed_tokens: int, active_tokens: int) -> str:
    """Return the warning, with the size of host cache that would hold `active_tokens` of conversations."""
    capacity, settings = deployment.capacity, deployment.settings
    pools = [PoolLayout(deployment.config, settings, rank.shard, deployment.dtype) for rank in deployment.placements]
    page_bytes = sum(spec.nbytes for pool in pools for spec in pool.page().values())
    missing_pages = max(_GROWTH * active_tokens / PAGE_TOKENS - capacity.pages, 0)
    page_share = 1 - HOST_SNAPSHOT_SHARE if capacity.snapshots else 1
    gigabytes = max(math.ceil(missing_pages * page_bytes / page_share / GIB), math.floor(settings.host_cache_gb) + 4)
    return (
        f"{recomputed_tokens:,} tokens of earlier turns were computed again, because their state had been evicted. "
        f"The active conversations have {active_tokens:,} tokens, and the cards hold "
        f"{(capacity.pages - 1) * PAGE_TOKENS:,}. To keep the rest in RAM, start with --host-cache-gb {gigabytes}."
    )
