"""Makes the memory plan: the shards, the pools and the bytes on each card, before any weight is read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import psutil

from tandem.checkpoint.dflash import published_drafter
from tandem.checkpoint.open import Checkpoint, read_folder
from tandem.checkpoint.params import layer_params, outer_params
from tandem.checkpoint.sharding import balance_stages, check_layout, make_shards
from tandem.contracts.deployment import Transports
from tandem.contracts.model_config import ModelConfig, MoeConfig
from tandem.contracts.shard import Shard
from tandem.contracts.step import PAGE_TOKENS, Capacity
from tandem.contracts.tensor_spec import GIB
from tandem.errors import LOSSY_FIGURES, TandemError
from tandem.placement.capacity import SHORTEST_CONTEXT, Budget, check_context_length, choose_capacity, fits
from tandem.placement.footprint import Footprint
from tandem.settings import EngineSettings, FloatName

FRONT_END_HOST_BYTES = GIB // 2
RANK_HOST_BYTES = 2 * GIB
"""An allowance for a process that holds torch, a driver and the loader's pieces."""
_LEAST_SHARE_KEPT = 0.9
"""How much of the KV cache and of the sequences must be left, for the plan to hold the low-bit head by default."""


class Device(Protocol):
    """`runtime.deployment.DeviceInfo` is one."""

    @property
    def device(self) -> str:
        """Return the name: `xpu:1`, `cuda:0` or `cpu`. Ranks of one node that name the same device share its memory."""

    @property
    def memory_bytes(self) -> int:
        """Return the device's whole memory. For the CPU, 0 stands for this machine's RAM."""


@dataclass(frozen=True)
class PlannedCard:
    """A card that need not be here."""

    device: str
    memory_bytes: int


@dataclass(frozen=True)
class RankMemory:
    """One rank's part of the memory plan."""

    shard: Shard
    device: str
    budget_bytes: int
    """Of the whole card, which other ranks may share."""
    weight_bytes: int
    """With the copies of the output head."""
    state_bytes: int
    """Slots and snapshots."""
    kv_bytes: int
    working_bytes: int
    graph_segments: int
    """The most graph segments that the rank may hold."""
    graph_bytes: int
    """The driver's memory for those segments."""
    reserve_bytes: int
    step_bytes: int
    """Weights read by one stream's decode step, without drafts."""
    expert_bytes: int
    """The routed experts of the rank's layers. `step_bytes` counts only those that one row chooses."""
    draft_bytes: int
    """Weights read by one pass of the drafter: a draft of MTP's, or a block of DFlash2's."""
    kv_token_bytes: int
    dflash: bool
    """It holds the draft model."""
    low_bit_head: bool
    """As in `Placement`, like `may_screen_head`."""
    may_screen_head: bool

    @property
    def planned_bytes(self) -> int:
        """Return the bytes that stay allocated: the weights and the pools."""
        return self.weight_bytes + self.state_bytes + self.kv_bytes

    @property
    def total_bytes(self) -> int:
        return self.planned_bytes + self.working_bytes + self.graph_bytes + self.reserve_bytes


@dataclass(frozen=True)
class MemoryPlan:
    """The sizes of the pools, and the memory that each rank then needs."""

    dtype: FloatName
    capacity: Capacity
    ranks: tuple[RankMemory, ...]
    host_bytes: int
    """An estimate of the RAM that all processes take together."""
    notes: tuple[str, ...] = ()
    """Sentences for the log, where the plan gives less than the user may expect."""
    moe: MoeConfig | None = None

    @property
    def shards(self) -> tuple[Shard, ...]:
        return tuple(rank.shard for rank in self.ranks)

    @property
    def kv_tokens(self) -> int:
        return (self.capacity.pages - 1) * PAGE_TOKENS

    @property
    def step_bytes(self) -> int:
        """Return the bytes that are read one after another for one stream's token.

        The bandwidth divided by this is the speed limit.
        """
        return self._bytes_read(rows=1)

    @property
    def verification_bytes(self) -> int:
        """Return the bytes that one stream's step reads with all its drafts. Each draft's row touches more experts."""
        return self._bytes_read(rows=1 + self.capacity.depths[-1])

    def _bytes_read(self, rows: int) -> int:
        further_share = self.moe.touched_share(rows) - self.moe.touched_share(1) if self.moe else 0.0
        by_stage: dict[int, int] = {}
        for rank in self.ranks:
            own = rank.step_bytes + round(further_share * rank.expert_bytes)
            by_stage[rank.shard.stage] = max(by_stage.get(rank.shard.stage, 0), own)
        return sum(by_stage.values())


class DoesNotFit(TandemError):
    """The message gives the numbers, and what would fit."""


def default_dtype(checkpoint: Checkpoint, kind: str) -> FloatName:
    if kind == "cpu":
        return "float32"
    return "float16" if checkpoint.catalog.quantizations else checkpoint.half_type


def plan_memory(
    checkpoint: Checkpoint,
    settings: EngineSettings,
    cards: Sequence[Device],
    tp: int,
    pp: int,
    nodes: Sequence[int] | None = None,
    link: Transports | None = None,
) -> MemoryPlan:
    """Plan one layout. Raises DoesNotFit, or TandemError for a layout or setting that cannot be.

    `cards` and `nodes` are by rank. `link` decides how many graphs there are. If it is not chosen yet, the plan is for
    the best link that the settings allow.
    """
    check_layout(checkpoint.config, tp, pp)
    check_context_length(checkpoint.config, settings)
    if len(cards) != tp * pp:
        raise TandemError(f"{tp} tensor-parallel ranks in {pp} stages need {tp * pp} devices, not {len(cards)}.")
    places = list(zip(nodes or [0] * len(cards), cards, strict=True))
    budgets = _budgets(checkpoint, settings, places, tp, link or _best_link(settings))
    capacity = choose_capacity(checkpoint.config, settings, budgets)
    if settings.screen_head is None and settings.kernels == "auto" and cards[0].device != "cpu":
        budgets, capacity = _with_screening(checkpoint.config, settings, budgets, capacity)
    if not fits(capacity, budgets):
        raise DoesNotFit(_shortfall(budgets, capacity) + _advice(checkpoint, settings, places, tp, budgets))
    ranks = sorted(
        (_rank_memory(rank, budget, capacity) for budget in budgets for rank in budget.ranks),
        key=lambda rank: rank.shard.rank,
    )
    footprints = [rank for budget in budgets for rank in budget.ranks]
    host = FRONT_END_HOST_BYTES + sum(
        (rank.total(capacity) if rank.on_cpu else RANK_HOST_BYTES)
        + capacity.host_pages * rank.page
        + capacity.host_snapshots * rank.snapshot
        for rank in footprints
    )
    notes = tuple(_notes(footprints, capacity))
    return MemoryPlan(footprints[0].dtype, capacity, tuple(ranks), host, notes, checkpoint.config.moe)


_Places = Sequence[tuple[int, Device]]


def _with_screening(
    config: ModelConfig, settings: EngineSettings, budgets: list[Budget], capacity: Capacity
) -> tuple[list[Budget], Capacity]:
    """Return the plan with room for screening, or the given plan if that room would cost too much.

    Screening may take no context away, and only a small share of the KV cache and of the sequences.
    """
    screening = [
        replace(budget, ranks=tuple(replace(rank, room_for_screening=True) for rank in budget.ranks))
        for budget in budgets
    ]
    smaller = choose_capacity(config, settings, screening)
    share_kept = min(smaller.pages / capacity.pages, smaller.max_num_seqs / capacity.max_num_seqs)
    if fits(smaller, screening) and smaller.max_model_len == capacity.max_model_len and share_kept >= _LEAST_SHARE_KEPT:
        return screening, smaller
    return budgets, capacity


def _best_link(settings: EngineSettings) -> Transports:
    if settings.nnodes > 1 or settings.link in ("shm", "shm-staged", "gloo"):
        return Transports("shm")
    if settings.link == "device":
        return Transports("device", in_graphs=True)
    return Transports("shm-polling", in_graphs=True)


def _budgets(
    checkpoint: Checkpoint, settings: EngineSettings, places: _Places, tp: int, link: Transports | None
) -> list[Budget]:
    config, pp = checkpoint.config, len(places) // tp
    kind = places[0][1].device.partition(":")[0]
    dtype = settings.dtype or default_dtype(checkpoint, kind)
    keys = [(node, card.device) for node, card in places]

    def footprints(layer_counts: Sequence[int]) -> list[Footprint]:
        shards = make_shards(config, tp, layer_counts)
        return [
            Footprint(
                checkpoint,
                settings,
                shard,
                dtype,
                on_cpu=device == "cpu",
                link=link if tp > 1 else None,
                room_for_screening=bool(settings.screen_head),
            )
            for shard, (_, device) in zip(shards, keys, strict=True)
        ]

    def budget(card: Device) -> int:
        if card.device == "cpu":
            return (card.memory_bytes or psutil.virtual_memory().total) // settings.data_parallel_size
        return int(card.memory_bytes * settings.gpu_memory_utilization)

    counts = settings.layer_partition
    if counts is None:
        leaders = footprints([len(config.layers) - pp + 1] + [1] * (pp - 1))[::tp]
        first = leaders[0]
        layer_bytes = [
            first.param_bytes(layer_params(config, first.shard, f"layers.{index}", layer))
            for index, layer in enumerate(config.layers)
        ]
        others = [
            rank.param_bytes(outer_params(config, rank.shard)) + sum(rank.draft_model.values()) + rank.head_copies
            for rank in leaders
        ]
        room = [max(budget(card), 1) / keys.count(key) for key, (_, card) in zip(keys, places, strict=True)]
        counts = balance_stages(layer_bytes, others, [min(room[stage * tp :][:tp]) for stage in range(pp)])
    elif len(counts) != pp:
        raise TandemError(f"The layer partition has {len(counts)} entries, but there are {pp} pipeline stages.")
    ranks = footprints(counts)
    return [
        Budget(
            card.device,
            budget(card),
            tuple(rank for rank, own in zip(ranks, keys, strict=True) if own == key),
            psutil.virtual_memory().available // settings.data_parallel_size if card.device == "cpu" else None,
        )
        for key, (_, card) in dict(zip(keys, places, strict=True)).items()
    ]


def _rank_memory(rank: Footprint, budget: Budget, capacity: Capacity) -> RankMemory:
    return RankMemory(
        shard=rank.shard,
        device=budget.device,
        budget_bytes=budget.nbytes,
        weight_bytes=rank.weights + rank.head_copies,
        state_bytes=rank.state(capacity),
        kv_bytes=rank.kv(capacity),
        working_bytes=rank.working(capacity),
        graph_segments=rank.graph_segments(capacity),
        graph_bytes=rank.graphs(capacity),
        reserve_bytes=rank.reserve,
        step_bytes=rank.step_bytes,
        expert_bytes=rank.expert_bytes,
        draft_bytes=rank.draft_bytes,
        kv_token_bytes=rank.page // PAGE_TOKENS,
        dflash=bool(rank.draft_model),
        low_bit_head=bool(rank.low_bit_head),
        may_screen_head=rank.may_screen_head,
    )


def _notes(ranks: Sequence[Footprint], capacity: Capacity) -> Iterator[str]:
    checkpoint, settings = ranks[0].checkpoint, ranks[0].settings
    config, catalog = checkpoint.config, checkpoint.catalog
    if checkpoint.incomplete:
        yield f"This cannot be served until its files are whole: {checkpoint.incomplete}"
    yield from catalog.notes
    if settings.num_speculative_tokens and not (config.has_mtp or config.dflash):
        yield "This checkpoint has no MTP head, so --num-speculative-tokens has no effect."
    if settings.draft_model and not config.dflash:
        yield "--num-speculative-tokens is 0, so the draft model is not loaded."
    if settings.screen_head and not any(rank.may_screen_head for rank in ranks):
        yield "This model's output head is quantised already, so --screen-head has no effect."
    if config.has_mtp and (drafter := published_drafter(settings.model)):
        yield f"Drafting with the MTP head. Others report more accepted drafts with --draft-model {drafter}."
    if capacity.max_num_seqs < (settings.max_num_seqs or 0):
        yield (
            f"--max-num-seqs {settings.max_num_seqs} is lowered to {capacity.max_num_seqs}, to leave room for the KV "
            "cache. Further requests wait their turn; a lower --max-model-len admits more."
        )
    if settings.max_model_len is None and capacity.max_model_len < config.max_positions:
        yield f"The KV cache limits the context to {capacity.max_model_len:,} of {config.max_positions:,} tokens."
    if moe := config.moe:
        held = sum(rank.expert_bytes for rank in ranks) / GIB
        yield (
            f"Of {held:.1f} GiB of experts, a step reads about {moe.touched_share(1):.0%} for one row, "
            f"{moe.touched_share(4):.0%} for 4 and {moe.touched_share(32):.0%} for 32. Each stream and draft is a row."
        )
    widened = {
        part.name
        for rank in ranks
        for param in rank.params.values()
        if param.role in ("projection", "table")
        for quant, parts in catalog.runs(param)
        for part in parts
        if catalog.formats[part.name].quantization and not quant.quantization
    }
    if widened:
        yield f"{len(widened)} matrices are held unpacked, since their edges fall inside a quantisation block."


def _shortfall(budgets: Sequence[Budget], capacity: Capacity) -> str:
    budget = max(budgets, key=lambda budget: budget.needed(capacity) - budget.nbytes)
    ranks = [_rank_memory(rank, budget, capacity) for rank in budget.ranks]
    items = {
        "weights": sum(rank.weight_bytes for rank in ranks),
        "state for one sequence": sum(rank.state_bytes for rank in ranks),
        f"KV cache for {(capacity.pages - 1) * PAGE_TOKENS:,} tokens": sum(rank.kv_bytes for rank in ranks),
        "working memory": sum(rank.working_bytes + rank.reserve_bytes for rank in ranks),
        "graphs": sum(rank.graph_bytes for rank in ranks),
    }
    listing = ", ".join(f"{what} {size / GIB:.2f}" for what, size in items.items())
    return (
        f"The model does not fit: {budget.device} needs {budget.needed(capacity) / GIB:.2f} GiB ({listing}) "
        f"and may use {budget.nbytes / GIB:.2f} GiB."
    )


def _advice(
    checkpoint: Checkpoint,
    settings: EngineSettings,
    places: _Places,
    tp: int,
    budgets: Sequence[Budget],
) -> str:
    """Plans again with one thing changed at a time, and names the changes that work."""
    on_cpu, link = budgets[0].device == "cpu", budgets[0].ranks[0].link

    def attempt(changed: EngineSettings, places: _Places = places, tp: int = tp) -> Capacity | None:
        try:
            opened = checkpoint
            if (changed.quantization, changed.language_model_only) != (
                settings.quantization,
                settings.language_model_only,
            ):
                opened = read_folder(Path(checkpoint.folder), changed, with_tensors=bool(checkpoint.catalog.stored))
                opened = opened.with_draft(checkpoint.draft)
            budgets = _budgets(opened, changed, places, tp, link)
            capacity = choose_capacity(opened.config, changed, budgets)
        except TandemError:
            return None
        return capacity if fits(capacity, budgets) else None

    options = []
    if (settings.kv_cache_tokens or settings.kv_cache_gb) and (
        found := attempt(replace(settings, kv_cache_tokens=None, kv_cache_gb=None))
    ):
        options.append(f"--kv-cache-tokens {(found.pages - 1) * PAGE_TOKENS}")
    if settings.max_model_len and (found := attempt(replace(settings, max_model_len=None))):
        options.append(f"--max-model-len {found.max_model_len}")
    changes = {
        "--kv-cache-dtype fp8": replace(settings, kv_cache_dtype="fp8"),
        "--max-num-batched-tokens 1024": replace(settings, max_num_batched_tokens=1024),
        "--language-model-only": replace(settings, language_model_only=True),
        "--gpu-memory-utilization 0.95": replace(settings, gpu_memory_utilization=0.95),
    }
    if on_cpu:
        changes["--dtype bfloat16"] = replace(settings, dtype="bfloat16")
    if checkpoint.draft:
        changes["--draft-quantization int4"] = replace(settings, draft_quantization="int4")
    changes["--quantization fp8"] = replace(settings, quantization="fp8")
    changes["--quantization int4"] = replace(settings, quantization="int4")
    options += [change for change, changed in changes.items() if attempt(changed)]
    if not options and settings.max_model_len:
        shorter = replace(settings, max_model_len=None, kv_cache_tokens=None, kv_cache_gb=None)
        if found := attempt(shorter):
            options.append(f"--max-model-len {found.max_model_len} with no size given for the KV cache")
    if not on_cpu:
        kind, size = budgets[0].device.partition(":")[0], min(card.memory_bytes for _, card in places)
        for count in range(len(budgets) + 1, 9):
            more = [(0, PlannedCard(f"{kind}:{index}", size)) for index in range(count)]
            if attempt(replace(settings, layer_partition=None), more, 1):
                options.append(f"{count} cards of {size / GIB:.0f} GiB")
                break
    if not options:
        return f" No single change makes room for even {SHORTEST_CONTEXT:,} tokens of context. Serve a smaller model."
    advice = f" It would fit with any one of: {'; '.join(options)}."
    if any(option.startswith(("--quantization", "--kv-cache-dtype", "--dtype")) for option in options):
        advice += f" Smaller formats lose some quality: see {LOSSY_FIGURES}."
    return advice
