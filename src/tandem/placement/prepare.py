"""From settings to a Deployment: which cards, how the model is split, and what carries the sums between them."""

import logging
from dataclasses import dataclass, replace

from tandem.checkpoint.open import Checkpoint, open_checkpoint
from tandem.contracts.deployment import Deployment, DeviceInfo, LinkMeasurement, Placement, Transports
from tandem.contracts.tensor_spec import GIB
from tandem.errors import TandemError
from tandem.host.env import rank_threads
from tandem.placement import link_probe
from tandem.placement.devices import local_cards
from tandem.placement.link_choice import LinkChoice, choose_link, unprobed
from tandem.placement.memory_plan import DoesNotFit, MemoryPlan, PlannedCard, plan_memory
from tandem.placement.rank_assignment import RankAssignment, assign_ranks
from tandem.settings import EngineSettings

_ALIKE = 0.8
"""Tensor parallel loads every card alike, so by default the smallest must be this share of the largest."""
_UNLIKE = "the cards differ in size"
_FREE_MEMORY_MARGIN = GIB // 2

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Layout:
    plan: MemoryPlan
    link: LinkChoice
    reason: str
    measurements: tuple[LinkMeasurement, ...] = ()
    pipeline_step_ms: float | None = None


def prepare(settings: EngineSettings, cards: list[DeviceInfo] | None = None) -> Deployment:
    """Blocks while it downloads the model and, at a first start, probes the link. Raises TandemError.

    `cards` spares asking the driver again for what `local_cards` has returned.
    """
    devices_by_node = [cards or local_cards(settings)]
    if settings.nnodes == 1:
        assign_ranks(settings, devices_by_node)  # A wrong layout is refused before a long download.
    checkpoint = open_checkpoint(settings)
    if settings.nnodes > 1:
        from tandem.host.cluster import remote_cards

        devices_by_node += remote_cards(settings)
    ranks = assign_ranks(settings, devices_by_node)
    if ranks.layout is None:
        layout = _choose_layout(checkpoint, settings, ranks)
    else:
        layout = _follow_layout(checkpoint, settings, ranks, *ranks.layout)
    plan, link = layout.plan, layout.link
    for note in plan.notes:
        log.info("%s", note)
    return Deployment(
        settings=settings,
        folder=checkpoint.folder,
        config=checkpoint.config,
        dtype=plan.dtype,
        capacity=plan.capacity,
        placements=tuple(
            Placement(rank.shard, card, node, rank_threads(card, ranks.nodes.count(node)), rank.planned_bytes)
            for rank, card, node in zip(plan.ranks, ranks.cards, ranks.nodes, strict=True)
        ),
        link=link.link if len(plan.ranks) > 1 else "none",
        link_in_graphs=link.in_graphs,
        reason=layout.reason,
        checks=link.checks,
        transports=link.transports,
        link_measurements=layout.measurements,
        pipeline_step_ms=layout.pipeline_step_ms,
        draft_folder=checkpoint.draft_folder,
    )


def _follow_layout(
    checkpoint: Checkpoint, settings: EngineSettings, ranks: RankAssignment, tp: int, pp: int
) -> _Layout:
    plan = _plan(checkpoint, settings, ranks, tp, pp)
    if tp * pp == 1:
        return _Layout(plan, unprobed(settings, ""), f"One rank on {ranks.cards[0].device}.")
    if tp == 1:
        reason = f"Pipeline parallel over {pp} ranks as asked; stages use the host link."
        return _Layout(plan, unprobed(settings, ""), reason)
    link = _probe(checkpoint, settings, ranks, plan)
    stages = f" in each of {pp} pipeline stages" if pp > 1 else ""
    reason = f"Tensor parallel over {tp} ranks{stages} as asked, on the {link.link} link: {link.why}."
    return _Layout(plan, link, reason, link.measurements(plan.step_bytes, len(checkpoint.config.layers)))


def _choose_layout(checkpoint: Checkpoint, settings: EngineSettings, ranks: RankAssignment) -> _Layout:
    """Tensor parallel reads the weights on all cards at once, but makes two exchanges in every layer."""
    count, layers = len(ranks.cards), len(checkpoint.config.layers)
    tensor_plan, pipeline_plan, why = None, None, _against_tensor_parallel(settings, ranks)
    try:
        tensor_plan = None if why == _UNLIKE else _plan(checkpoint, settings, ranks, count, 1)
    except TandemError as error:
        if settings.link == "device":
            raise
        how = "fit" if isinstance(error, DoesNotFit) else "divide"
        why = f"the model does not {how} as {count} tensor-parallel ranks"
    try:
        pipeline_plan = None if settings.link == "device" else _plan(checkpoint, settings, ranks, 1, count)
    except TandemError:
        if tensor_plan is None:
            raise
    if pipeline_plan and why:
        return _Layout(pipeline_plan, unprobed(settings, ""), f"Pipeline parallel over {count} ranks, because {why}.")

    assert tensor_plan is not None
    link = _probe(checkpoint, settings, ranks, tensor_plan)
    measurements = link.measurements(tensor_plan.step_bytes, layers)
    if pipeline_plan is None:
        since = "" if settings.link == "device" else ", since a pipeline does not fit,"
        reason = f"Tensor parallel over {count} ranks{since} on the {link.link} link: {link.why}."
        return _Layout(tensor_plan, link, reason, measurements)
    tensor_ms = link.chosen and link.step_ms(tensor_plan.step_bytes, layers, link.chosen)
    pipeline_ms = link.step_ms(pipeline_plan.step_bytes, layers, None)
    figures = link.why
    if tensor_ms and pipeline_ms:
        figures = (
            f"a step is predicted at {tensor_ms:g} ms as tensor parallel and {pipeline_ms:g} as a pipeline ({figures})"
        )
        if tensor_ms <= pipeline_ms:
            reason = f"Tensor parallel over {count} cards, because {figures}."
            return _Layout(tensor_plan, link, reason, measurements, pipeline_ms)
    link = replace(link, transports=Transports(link.transports.host, link.transports.host), in_graphs=False)
    return _Layout(
        pipeline_plan, link, f"Pipeline parallel over {count} ranks, because {figures}.", measurements, pipeline_ms
    )


def _against_tensor_parallel(settings: EngineSettings, ranks: RankAssignment) -> str | None:
    """Why a pipeline is better here, whatever a probe would find."""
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


def _probe(checkpoint: Checkpoint, settings: EngineSettings, ranks: RankAssignment, plan: MemoryPlan) -> LinkChoice:
    test = link_probe.LinkTest("device", plan.shards[0].tp_size, checkpoint.config.hidden_size, plan.dtype)
    return choose_link(settings, ranks.cards, test, len(checkpoint.config.layers))


def _plan(checkpoint: Checkpoint, settings: EngineSettings, ranks: RankAssignment, tp: int, pp: int) -> MemoryPlan:
    usable = [PlannedCard(card.device, _usable_bytes(card, settings)) for card in ranks.cards]
    try:
        return plan_memory(checkpoint, settings, usable, tp, pp, ranks.nodes)
    except DoesNotFit as error:
        for card, room in zip(ranks.cards, usable, strict=True):
            if room.memory_bytes < card.memory_bytes:
                held = (card.memory_bytes - (card.free_bytes or 0)) / GIB
                raise DoesNotFit(f"Other programs hold {held:.1f} GiB of {card.device}. {error}") from None
        raise


def _usable_bytes(card: DeviceInfo, settings: EngineSettings) -> int:
    """The card's size, or less, so that the share which the plan takes of it is really free."""
    if card.kind == "cpu" or card.free_bytes is None or settings.gpu_memory_utilization <= 0:
        return card.memory_bytes
    free = max(card.free_bytes - _FREE_MEMORY_MARGIN, 1)
    return min(card.memory_bytes, int(free / settings.gpu_memory_utilization))
