"""Finds the layouts that can serve a model on some cards. `plan` and `serve` both take their verdict from here."""

from dataclasses import dataclass, replace

from tandem.checkpoint.open import Checkpoint
from tandem.contracts.deployment import DeviceInfo, Transports
from tandem.contracts.tensor_spec import GIB
from tandem.errors import TandemError
from tandem.placement import link_probe
from tandem.placement.capacity import AGENT_CONTEXT
from tandem.placement.memory_plan import DoesNotFit, MemoryPlan, PlannedCard, plan_memory
from tandem.placement.rank_assignment import RankAssignment
from tandem.settings import EngineSettings

_ALIKE = 0.8
"""Tensor parallel loads every card alike, so by default the smallest must be this share of the largest."""
_UNLIKE = "the cards differ in size"
_FREE_MEMORY_MARGIN = GIB // 2


@dataclass(frozen=True)
class Candidates:
    """At least one is there."""

    tensor: MemoryPlan | None
    pipeline: MemoryPlan | None
    against_tensor: str | None
    """Why a pipeline is better here, whatever a probe would find."""


def candidates(checkpoint: Checkpoint, settings: EngineSettings, ranks: RankAssignment) -> Candidates:
    """Plan the layouts to choose from, when the user has left the layout open. Raises TandemError if none will do."""
    count = len(ranks.cards)
    tensor, pipeline, why = None, None, _against_tensor_parallel(settings, ranks)
    try:
        tensor = None if why == _UNLIKE else plan_layout(checkpoint, settings, ranks, count, 1)
    except TandemError as error:
        if settings.link == "device":
            raise
        how = "fit" if isinstance(error, DoesNotFit) else "divide"
        why = f"the model does not {how} as {count} tensor-parallel ranks"
    try:
        pipeline = None if settings.link == "device" else plan_layout(checkpoint, settings, ranks, 1, count)
    except TandemError:
        if tensor is None:
            raise
    return Candidates(tensor, pipeline, why)


def likely_plan(checkpoint: Checkpoint, settings: EngineSettings, ranks: RankAssignment) -> tuple[MemoryPlan, str]:
    """Return what `serve` should take, as far as can be told without a probe, and why. Raises where `serve` refuses."""
    if ranks.layout:
        return plan_layout(checkpoint, settings, ranks, *ranks.layout), ""
    found = candidates(checkpoint, settings, ranks)
    if found.pipeline and found.against_tensor:
        return found.pipeline, found.against_tensor
    assert found.tensor is not None
    if found.pipeline is None:
        return found.tensor, "--link device was given" if settings.link == "device" else "a pipeline does not fit"
    return found.tensor, (
        "that is usually the faster on like cards. A plan cannot measure the links; serve does as it starts, "
        "and takes the pipeline if a step is then predicted to be shorter"
    )


def replica_advice(checkpoint: Checkpoint, settings: EngineSettings, ranks: RankAssignment) -> str | None:
    """Return the advice to run a replica on each card, if a mixture of experts would be split although it fits one.

    A step of such a model reads few bytes, so the exchanges between cards cost much of what a split saves.
    """
    count, config = len(ranks.cards), checkpoint.config
    if config.moe is None or count == 1 or settings.nnodes > 1 or settings.data_parallel_size > 1:
        return None
    if len({card.device for card in ranks.cards}) < count:
        return None
    unsplit = replace(settings, layer_partition=None)
    try:
        plans = [plan_layout(checkpoint, unsplit, RankAssignment((card,), (0,), (1, 1)), 1, 1) for card in ranks.cards]
    except DoesNotFit:
        return None
    context = min(plan.capacity.max_model_len for plan in plans)
    if context < (settings.max_model_len or min(AGENT_CONTEXT, config.max_positions)):
        return None
    return (
        f"This mixture-of-experts model fits one card, with a context of {context:,} tokens, and a step reads too few "
        f"of its weights to gain much from a split. Run a replica on each card instead: --data-parallel-size {count}."
    )


def plan_layout(
    checkpoint: Checkpoint,
    settings: EngineSettings,
    ranks: RankAssignment,
    tp: int,
    pp: int,
    link: Transports | None = None,
) -> MemoryPlan:
    """Plan a layout in the memory that other programs have left, for `link` if that has been chosen."""
    usable = [PlannedCard(card.device, _usable_bytes(card, settings)) for card in ranks.cards]
    try:
        return plan_memory(checkpoint, settings, usable, tp, pp, ranks.nodes, link)
    except DoesNotFit as error:
        for card, room in zip(ranks.cards, usable, strict=True):
            if room.memory_bytes < card.memory_bytes:
                held = (card.memory_bytes - (card.free_bytes or 0)) / GIB
                raise DoesNotFit(f"Other programs hold {held:.1f} GiB of {card.device}. {error}") from None
        raise


def _against_tensor_parallel(settings: EngineSettings, ranks: RankAssignment) -> str | None:
    """Return why a pipeline is better here, whatever a probe would find."""
    sizes = [card.memory_bytes for card in ranks.cards]
    if settings.link == "device":
        return None
    if min(sizes) < _ALIKE * max(sizes):
        return _UNLIKE
    if settings.nnodes > 1:
        return "the ranks are on several machines"
    if len({card.device for card in ranks.cards}) < len(ranks.cards) and link_probe.device_link_obstacle(ranks.cards):
        return "CPU ranks share one memory" if ranks.cards[0].kind == "cpu" else "the ranks share a card"
    return None


def _usable_bytes(card: DeviceInfo, settings: EngineSettings) -> int:
    """Return the card's size, or less, so that the share which the plan takes of it is really free."""
    if card.kind == "cpu" or card.free_bytes is None or settings.gpu_memory_utilization <= 0:
        return card.memory_bytes
    free = max(card.free_bytes - _FREE_MEMORY_MARGIN, 1)
    return min(card.memory_bytes, int(free / settings.gpu_memory_utilization))
