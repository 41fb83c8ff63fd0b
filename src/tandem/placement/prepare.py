"""From settings to a Deployment: which cards, how the model is split, and what carries the sums between them."""

import logging
from dataclasses import dataclass, replace

import msgspec

from tandem.checkpoint.open import Checkpoint, open_checkpoint
from tandem.contracts.deployment import CheckResult, Deployment, DeviceInfo, Placement
from tandem.contracts.tensor_spec import GIB
from tandem.errors import TandemError
from tandem.host.env import rank_threads
from tandem.placement import link_probe
from tandem.placement.devices import local_cards
from tandem.placement.memory_plan import DoesNotFit, MemoryPlan, PlannedCard, plan_memory
from tandem.placement.rank_assignment import RankAssignment, assign_ranks
from tandem.settings import EngineSettings

_ALIKE = 0.8
"""Tensor parallel loads every card alike, so by default the smallest must be this share of the largest."""
_FREE_MEMORY_MARGIN = GIB // 2

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Link:
    name: str
    why: str
    in_graphs: bool = False
    checks: tuple[CheckResult, ...] = ()


def prepare(settings: EngineSettings) -> Deployment:
    """Blocks while it downloads the model and, at a first start, probes the link. Raises TandemError."""
    devices_by_node = [local_cards(settings)]
    if settings.nnodes == 1:
        assign_ranks(settings, devices_by_node)  # A wrong layout is refused before a long download.
    checkpoint = open_checkpoint(settings)
    if settings.nnodes > 1:
        from tandem.host.cluster import remote_cards

        devices_by_node += remote_cards(settings)
    ranks = assign_ranks(settings, devices_by_node)
    if ranks.layout is None:
        plan, link, reason = _choose_layout(checkpoint, settings, ranks)
    else:
        plan, link, reason = _follow_layout(checkpoint, settings, ranks, *ranks.layout)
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
        link=link.name,
        link_in_graphs=link.in_graphs,
        reason=reason,
        checks=link.checks,
    )


def _follow_layout(
    checkpoint: Checkpoint, settings: EngineSettings, ranks: RankAssignment, tp: int, pp: int
) -> tuple[MemoryPlan, _Link, str]:
    plan = _plan(checkpoint, settings, ranks, tp, pp)
    if tp * pp == 1:
        return plan, _Link("none", ""), f"One rank on {ranks.cards[0].device}."
    if tp == 1:
        return plan, _Link("host", ""), f"Pipeline parallel over {pp} ranks as asked; stages use the host link."
    link = _choose_link(checkpoint, settings, ranks, plan)
    stages = f" in each of {pp} pipeline stages" if pp > 1 else ""
    return plan, link, f"Tensor parallel over {tp} ranks{stages} as asked, on the {link.name} link: {link.why}."


def _choose_layout(
    checkpoint: Checkpoint, settings: EngineSettings, ranks: RankAssignment
) -> tuple[MemoryPlan, _Link, str]:
    """Tensor parallel is the faster, but only over the device link: it makes two exchanges in every layer."""
    count, sizes = len(ranks.cards), [card.memory_bytes for card in ranks.cards]
    tensor_plan, link = None, _Link("host", "the cards differ in size")
    if settings.link == "device" or min(sizes) >= _ALIKE * max(sizes):
        try:
            tensor_plan = _plan(checkpoint, settings, ranks, count, 1)
        except TandemError as error:
            if settings.link == "device":
                raise
            how = "fit" if isinstance(error, DoesNotFit) else "divide"
            link = _Link("host", f"the model does not {how} as {count} tensor-parallel ranks")
    if tensor_plan:
        link = _choose_link(checkpoint, settings, ranks, tensor_plan)
        if link.name == "device":
            return tensor_plan, link, f"Tensor parallel over {count} cards, because {link.why}."
    try:
        plan = _plan(checkpoint, settings, ranks, 1, count)
    except TandemError:
        if tensor_plan is None:
            raise
        reason = f"Tensor parallel over {count} ranks, since a pipeline does not fit, on the host link: {link.why}."
        return tensor_plan, link, reason
    return plan, link, f"Pipeline parallel over {count} ranks, because {link.why}."


def _choose_link(checkpoint: Checkpoint, settings: EngineSettings, ranks: RankAssignment, plan: MemoryPlan) -> _Link:
    if settings.link == "host":
        return _Link("host", "--link host was given")
    if settings.nnodes > 1:
        if settings.link == "device" and ranks.cards[0].kind != "cpu":
            return _Link("device", "--link device was given, and a link between machines is not probed")
        link = _Link("host", "the ranks are on several machines")
    elif obstacle := link_probe.device_link_obstacle(ranks.cards):
        link = _Link("host", obstacle)
    else:
        test = link_probe.LinkTest("device", plan.shards[0].tp_size, checkpoint.config.hidden_size, plan.dtype)
        link = _check_link(ranks.cards, test, graphs=not settings.enforce_eager)
    if settings.link == "device" and link.name != "device":
        raise TandemError(f"--link device cannot be honoured: {link.why}. Leave it out to use the host link.")
    return link


def _check_link(cards: tuple[DeviceInfo, ...], test: link_probe.LinkTest, graphs: bool) -> _Link:
    eager = link_probe.probe_link(cards, test).check_result("device link")
    if not eager.passed:
        return _Link("host", f"the device link failed its probe: {eager.detail}", checks=(eager,))
    link = _Link("device", "the device link is proved", checks=(eager,))
    if not graphs:
        return link
    captured = link_probe.probe_link(cards, msgspec.structs.replace(test, graphs=True)).check_result(
        "device link in graphs"
    )
    why = link.why if captured.passed else f"{link.why}, though only outside graphs"
    return replace(link, why=why, in_graphs=captured.passed, checks=(eager, captured))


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
