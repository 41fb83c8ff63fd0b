"""Sizes the pools: what the user fixed, and defaults from the memory that the weights leave."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from tandem.contracts.drafter import drafter_spec
from tandem.contracts.model_config import ModelConfig
from tandem.contracts.pools import HOST_SNAPSHOT_SHARE
from tandem.contracts.step import PAGE_TOKENS, Capacity, pages_for
from tandem.contracts.tensor_spec import GIB
from tandem.errors import TandemError
from tandem.placement.decode_shapes import decode_shapes, reduced_shapes
from tandem.placement.footprint import Footprint, draft_vocab_size
from tandem.placement.graph_segments import SEGMENTED_LINK_LIMIT
from tandem.settings import MAX_DRAFTS, EngineSettings

SHORTEST_CONTEXT = 1024
"""A default context shorter than this counts as not fitting."""
AGENT_CONTEXT = 32768
"""About the least that a coding agent works in: its instructions and tools alone take half of this."""
_FEW_SEQUENCES = 4
_CHUNK_TOKENS = {"cuda": 8192, "cpu": 512}
_CPU_POOL_BYTES = 4 * GIB
_TP_PREFILL_GRAPH_ROWS = 128
"""The largest prefill graph under tensor parallel. Larger exchanges belong on the copy engines, which a graph cannot
wait for."""
_PREFILL_GRAPH_ROWS = (32, 64, 128, 256, 384, 512, 768, 1024)
_PREFILL_GRAPH_LIMITS = {"cuda": 1024, "xpu": 256}
"""About where the card becomes slower than the host that launches its kernels, and padding would cost time."""
# Shares of the memory that is left once the weights are loaded.
_SLOT_SHARE, _CHUNK_SHARE, _SNAPSHOT_SHARE, _CHEAP_SNAPSHOT_SHARE = 0.15, 0.10, 0.10, 0.02


@dataclass(frozen=True)
class Budget:
    """One card, or one machine's RAM, and the ranks that share it."""

    device: str
    nbytes: int
    ranks: tuple[Footprint, ...]
    idle_bytes: int | None = None
    """For RAM, how much is unused now. Defaults stay well inside that."""

    @property
    def after_weights(self) -> int:
        return self.nbytes - sum(rank.weights + rank.head_copies + rank.reserve for rank in self.ranks)

    def needed(self, capacity: Capacity) -> int:
        return sum(rank.total(capacity) for rank in self.ranks)


def choose_capacity(config: ModelConfig, settings: EngineSettings, budgets: Sequence[Budget]) -> Capacity:
    """Choose the sizes of all pools.

    The result may not fit (see `fits`), and is then the least that the settings allow.
    """
    fixed_pages = _fixed_pages(settings, budgets)
    capacity = _without_pages(config, settings, budgets, _fitting_sequences(config, settings, budgets, fixed_pages))

    def for_context(length: int) -> Capacity:
        return replace(capacity, max_model_len=length, pages=(fixed_pages or pages_for(length)) + 1)

    length = settings.max_model_len
    if length is None:
        longest = min(
            config.max_positions, fixed_pages * PAGE_TOKENS if fixed_pages else _cpu_tokens(budgets, capacity)
        )
        fitting = _largest(pages_for(longest), lambda n: fits(for_context(min(n * PAGE_TOKENS, longest)), budgets))
        length = min(max(fitting * PAGE_TOKENS, SHORTEST_CONTEXT), longest)
    elif fixed_pages and fixed_pages < pages_for(length):
        raise TandemError(
            f"A KV cache of {fixed_pages * PAGE_TOKENS:,} tokens cannot hold one sequence of {length:,}. "
            "Enlarge the cache, or lower --max-model-len."
        )
    capacity = for_context(length)
    if not fixed_pages and fits(capacity, budgets):
        capacity = replace(capacity, pages=capacity.pages + _spare_pages(capacity, budgets))
    return _with_host_pools(capacity, settings, budgets)


def fits(capacity: Capacity, budgets: Sequence[Budget]) -> bool:
    return all(budget.needed(capacity) <= budget.nbytes for budget in budgets)


def check_context_length(config: ModelConfig, settings: EngineSettings) -> None:
    if (settings.max_model_len or 0) > config.max_positions and not settings.allow_long_max_model_len:
        raise TandemError(
            f"--max-model-len {settings.max_model_len:,} is more than the {config.max_positions:,} positions that the "
            "model is made for. Lower it, or extend the model with YaRN through --hf-overrides (see docs/models.md)."
        )


def _fitting_sequences(
    config: ModelConfig, settings: EngineSettings, budgets: Sequence[Budget], fixed_pages: int | None
) -> int:
    """Return how many sequences to serve: `--max-num-seqs`, lowered until their state leaves room for the context."""

    def holds(length: int, sequences: int) -> bool:
        capacity = _without_pages(config, settings, budgets, sequences)
        return fits(replace(capacity, max_model_len=length, pages=(fixed_pages or pages_for(length)) + 1), budgets)

    def most(ceiling: int, length: int) -> int:
        return ceiling if holds(length, ceiling) else max(_largest(ceiling, partial(holds, length)), 1)

    ceiling = settings.max_num_seqs or _default_sequences(config, settings, budgets)
    if settings.max_model_len:
        return most(ceiling, settings.max_model_len)
    few, length = min(ceiling, _FEW_SEQUENCES), min(config.max_positions, (fixed_pages or 2**30) * PAGE_TOKENS)
    if budgets[0].device == "cpu" or not holds(length, few):
        length = min(length, AGENT_CONTEXT)  # The context must shrink anyway, but only a few may take it below this.
    return max(most(ceiling, length), most(few, min(length, SHORTEST_CONTEXT)))


def _default_sequences(config: ModelConfig, settings: EngineSettings, budgets: Sequence[Budget]) -> int:
    """Return the default number of sequences.

    On cards each must have room for a long context, since state for further sequences would only take KV cache away.
    """
    length = settings.max_model_len or config.max_positions
    query_len = max(shape.max_query_len for shape in decode_shapes(1, *_draft_lengths(config, settings)))
    sequences = _affordable(budgets, _SLOT_SHARE, lambda rank: rank.slot(query_len, length))
    if budgets[0].device == "cpu":
        return min(max(sequences, _FEW_SEQUENCES), 16)
    pages = pages_for(min(length, AGENT_CONTEXT))
    agents = _affordable(budgets, 1, lambda rank: rank.slot(query_len, length) + 2 * rank.snapshot + pages * rank.page)
    return min(max(min(sequences, agents), _FEW_SEQUENCES), 64)


def _affordable(budgets: Sequence[Budget], share: float, size: Callable[[Footprint], int]) -> int:
    """Return how many things of `size` fit in `share` of the free memory on every card."""
    costs = [(budget.after_weights, sum(map(size, budget.ranks))) for budget in budgets]
    return min((max(int(share * free / cost), 0) for free, cost in costs if cost), default=2**30)


def _without_pages(
    config: ModelConfig, settings: EngineSettings, budgets: Sequence[Budget], sequences: int
) -> Capacity:
    affordable = partial(_affordable, budgets)
    kind = budgets[0].device.partition(":")[0]
    drafts = drafter_spec(config, "float32") is not None
    depths, max_copy_tokens = _draft_lengths(config, settings)
    length = settings.max_model_len or config.max_positions

    chunk = settings.max_num_batched_tokens
    if chunk is None:
        chunk = _CHUNK_TOKENS.get(kind, 2048)
        while chunk > max(512, affordable(_CHUNK_SHARE, lambda rank: rank.chunk_activations(1))):
            chunk //= 2

    needs_snapshots = config.deltanet is not None or drafts
    snapshots = settings.prefix_snapshots
    if not needs_snapshots or not settings.enable_prefix_caching:
        snapshots = 0
    elif snapshots is None:
        cheap = min(affordable(_CHEAP_SNAPSHOT_SHARE, lambda rank: rank.snapshot), 64 if kind == "cpu" else 256)
        snapshots = min(max(8, 2 * sequences, cheap), max(2, affordable(_SNAPSHOT_SHARE, lambda rank: rank.snapshot)))

    capacity = Capacity(
        max_model_len=length,
        max_num_seqs=sequences,
        max_chunk_tokens=min(chunk, sequences * length),
        slots=sequences + 1,
        pages=0,
        snapshots=snapshots,
        host_pages=0,
        host_snapshots=0,
        needs_snapshots=needs_snapshots,
        depths=depths,
        max_copy_tokens=max_copy_tokens,
        decode_shapes=decode_shapes(sequences, depths, max_copy_tokens, has_experts=config.moe is not None),
        draft_vocab_size=draft_vocab_size(config),
        prefill_graph_rows=_prefill_graph_rows(settings, budgets, min(chunk, length)),
    )
    segmented = [rank for budget in budgets for rank in budget.ranks if rank.segmented_link]
    return _with_few_graphs(capacity, segmented) if segmented else capacity


def _with_few_graphs(capacity: Capacity, ranks: Sequence[Footprint]) -> Capacity:
    """Drop decode shapes and prefill graphs, until these ranks' graphs are within the limit for a segmented link.

    The decode shapes fit even if attention breaks the graphs. The prefill graphs take what is left when it does not,
    and the smallest are kept, since padding is costly on such a link.
    """
    per_shape = max(rank.segment_counter(attention_breaks=True).decode(capacity.depths) for rank in ranks)
    most_shapes = (SEGMENTED_LINK_LIMIT - 1) // per_shape  # One segment is for the graph that commits drafts.
    shapes = reduced_shapes(capacity.max_num_seqs, capacity.depths, capacity.max_copy_tokens, most_shapes)
    capacity = replace(capacity, decode_shapes=shapes)
    counters = [rank.segment_counter(attention_breaks=False) for rank in ranks]
    while capacity.prefill_graph_rows and any(counter.total(capacity) > SEGMENTED_LINK_LIMIT for counter in counters):
        capacity = replace(capacity, prefill_graph_rows=capacity.prefill_graph_rows[:-1])
    return capacity


def _prefill_graph_rows(settings: EngineSettings, budgets: Sequence[Budget], longest: int) -> tuple[int, ...]:
    most = 0 if settings.enforce_eager else _PREFILL_GRAPH_LIMITS.get(budgets[0].device.partition(":")[0], 0)
    if budgets[0].ranks[0].shard.tp_size > 1:
        most = min(most, _TP_PREFILL_GRAPH_ROWS)
    return tuple(rows for rows in _PREFILL_GRAPH_ROWS if rows <= min(most, longest))


def _draft_lengths(config: ModelConfig, settings: EngineSettings) -> tuple[tuple[int, ...], int]:
    """Return the drafter's depths, and the longest draft copied from the context."""
    drafts, fixed = drafter_spec(config, "float32") is not None, settings.num_speculative_tokens
    copied = settings.max_copy_tokens
    if copied is None:
        copied = MAX_DRAFTS if drafts and fixed is None else 0
    return _depths(config, fixed) if drafts else (0,), copied


def _depths(config: ModelConfig, fixed: int | None) -> tuple[int, ...]:
    if config.dflash is None:
        return (0, 1, 3) if fixed is None else (fixed,)
    deepest = config.dflash.block_size - 1
    if fixed is not None and fixed > deepest:
        raise TandemError(
            f"--num-speculative-tokens is {fixed}, but the draft model proposes {deepest} tokens at most. "
            "Lower it, or leave it out."
        )
    return tuple(sorted({0, min(3, deepest), deepest})) if fixed is None else (fixed,)


def _fixed_pages(settings: EngineSettings, budgets: Sequence[Budget]) -> int | None:
    """Return the number of KV pages that the user set by flag, or None. The count excludes the canary's page."""
    if settings.kv_cache_tokens is not None:
        return pages_for(settings.kv_cache_tokens)
    page = max(rank.page for budget in budgets for rank in budget.ranks)
    if settings.kv_cache_gb is None or not page:
        return None
    if settings.kv_cache_gb * GIB < page:
        raise TandemError(
            f"A KV cache of {settings.kv_cache_gb} GiB is less than one page, {page:,} bytes. Enlarge it."
        )
    return int(settings.kv_cache_gb * GIB // page)


def _cpu_tokens(budgets: Sequence[Budget], capacity: Capacity) -> int:
    """Return the default size of the KV cache in tokens, where ranks share RAM with everything else.

    On cards the result is huge.
    """
    tokens = 2**40
    for budget in budgets:
        if budget.idle_bytes is not None and (page := sum(rank.page for rank in budget.ranks)):
            taken = sum(rank.weights + rank.head_copies + rank.state(capacity) for rank in budget.ranks)
            pool = min(_CPU_POOL_BYTES, (budget.idle_bytes - taken) // 2)
            tokens = min(tokens, max(pool // page * PAGE_TOKENS, 8 * SHORTEST_CONTEXT))
    return tokens


def _spare_pages(capacity: Capacity, budgets: Sequence[Budget]) -> int:
    """Return how many pages to add to a pool that holds one sequence."""
    pages = [(budget, sum(rank.page for rank in budget.ranks)) for budget in budgets]
    limits = [(budget.nbytes - budget.needed(capacity)) // page for budget, page in pages if page]
    if not limits or any(budget.idle_bytes is not None for budget in budgets):
        useful = 2 * capacity.max_num_seqs * pages_for(capacity.max_model_len)
        limits.append(min(max(useful, 1024), pages_for(_cpu_tokens(budgets, capacity))) + 1 - capacity.pages)
    return max(min(limits), 0)


def _with_host_pools(capacity: Capacity, settings: EngineSettings, budgets: Sequence[Budget]) -> Capacity:
    room = int(settings.host_cache_gb * GIB) if settings.enable_prefix_caching else 0
    ranks = [rank for budget in budgets for rank in budget.ranks]
    page, snapshot = sum(rank.page for rank in ranks), sum(rank.snapshot for rank in ranks)
    snapshots = 0
    if capacity.snapshots and snapshot:
        snapshots = max(int(room * HOST_SNAPSHOT_SHARE) // snapshot, int(room >= snapshot + page))
        snapshots = min(snapshots, max(room // max(page, 1), 1))  # Tiny snapshots need not outnumber the pages.
    pages = (room - snapshots * snapshot) // page if page else capacity.pages * bool(room)
    return replace(capacity, host_pages=pages, host_snapshots=snapshots)


def _largest(most: int, holds: Callable[[int], bool]) -> int:
    """Return the largest of 1 to `most` for which `holds` is true, or 0.

    `holds` must be true for every smaller number too.
    """
    return bisect_left(range(1, most + 1), True, key=lambda n: not holds(n))
