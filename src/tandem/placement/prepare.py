"""Turns settings into a `Deployment`: chooses the cards, the split of the model, and the link between the ranks."""

import logging
from dataclasses import dataclass, replace

from tandem.checkpoint.open import Checkpoint, open_checkpoint
from tandem.contracts.deployment import Deployment, DeviceInfo, LinkMeasurement, Placement, Transports
from tandem.host.commit_limit import commit_bytes
from tandem.host.env import rank_threads
from tandem.placement import link_probe
from tandem.placement.devices import local_cards
from tandem.placement.layouts import candidates, likely_plan, plan_layout, replica_advice
from tandem.placement.link_choice import LinkChoice, choose_link, unprobed
from tandem.placement.memory_plan import DoesNotFit, MemoryPlan
from tandem.placement.rank_assignment import RankAssignment, assign_ranks
from tandem.settings import EngineSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Layout:
    """A split of the model with its link, and the figures that explain the choice to the user."""

    plan: MemoryPlan
    link: LinkChoice
    reason: str
    measurements: tuple[LinkMeasurement, ...] = ()
    pipeline_step_ms: float | None = None


def prepare(settings: EngineSettings, cards: list[DeviceInfo] | None = None) -> Deployment:
    """Plan one replica's deployment. Raises TandemError if the model cannot be served with these settings.

    Blocks while the model downloads and, at a first start, while the link is probed. A caller that has already called
    `local_cards` can pass the result as `cards`.
    """
    devices_by_node = [cards or local_cards(settings)]
    if settings.nnodes == 1:  # A wrong layout, or a model that will not fit, is refused before a long download.
        local = assign_ranks(settings, devices_by_node)
        checkpoint = open_checkpoint(settings, lambda predicted: likely_plan(predicted, settings, local))
    else:
        from tandem.host.cluster import remote_cards

        checkpoint = open_checkpoint(settings)
        devices_by_node += remote_cards(settings)
    ranks = assign_ranks(settings, devices_by_node)
    if ranks.layout is None:
        layout = _choose_layout(checkpoint, settings, ranks)
    else:
        layout = _follow_layout(checkpoint, settings, ranks, *ranks.layout)
    plan, link = layout.plan, layout.link
    for note in plan.notes:
        log.info("%s", note)
    advice = replica_advice(checkpoint, settings, ranks)
    totals = [(rank.device, rank.total_bytes) for rank in plan.ranks]
    return Deployment(
        settings=settings,
        folder=checkpoint.folder,
        config=checkpoint.config,
        dtype=plan.dtype,
        capacity=plan.capacity,
        placements=tuple(
            Placement(
                shard=rank.shard,
                card=card,
                node=node,
                threads=rank_threads(card, ranks.nodes.count(node)),
                planned_bytes=rank.planned_bytes,
                graph_segments=rank.graph_segments,
                low_bit_head=rank.low_bit_head,
                may_screen_head=rank.may_screen_head,
            )
            for rank, card, node in zip(plan.ranks, ranks.cards, ranks.nodes, strict=True)
        ),
        reason=f"{layout.reason} {advice}" if advice else layout.reason,
        weight_format=checkpoint.weight_format,
        checks=link.checks,
        transports=link.transports,
        link_measurements=layout.measurements,
        pipeline_step_ms=layout.pipeline_step_ms,
        draft_folder=checkpoint.draft_folder,
        commit_bytes=commit_bytes(plan.host_bytes, totals) // settings.nnodes,
    )


def _follow_layout(
    checkpoint: Checkpoint, settings: EngineSettings, ranks: RankAssignment, tp: int, pp: int
) -> _Layout:
    """Plan the layout that the flags or the number of cards dictate."""
    plan = plan_layout(checkpoint, settings, ranks, tp, pp)
    if tp * pp == 1:
        return _Layout(plan, unprobed(settings, ""), f"One rank on {ranks.cards[0].device}.")
    if tp == 1:
        reason = f"Pipeline parallel over {pp} ranks as asked; stages use the host link."
        return _Layout(plan, unprobed(settings, ""), reason)
    link = _probe(checkpoint, settings, ranks, plan)
    plan = plan_layout(checkpoint, settings, ranks, tp, pp, link.transports)
    stages = f" in each of {pp} pipeline stages" if pp > 1 else ""
    reason = f"Tensor parallel over {tp} ranks{stages} as asked, on the {link.transports.link} link: {link.why}."
    return _Layout(plan, link, reason, link.measurements(plan.verification_bytes, len(checkpoint.config.layers)))


def _choose_layout(checkpoint: Checkpoint, settings: EngineSettings, ranks: RankAssignment) -> _Layout:
    """Choose between tensor parallel and a pipeline, by the predicted time of a decode step.

    Tensor parallel reads the weights on all cards at once, but makes two exchanges in every layer. So the choice
    depends on the link's latency.
    """
    count, layers = len(ranks.cards), len(checkpoint.config.layers)
    found = candidates(checkpoint, settings, ranks)
    tensor_plan, pipeline_plan = found.tensor, found.pipeline
    if pipeline_plan and found.against_tensor:
        reason = f"Pipeline parallel over {count} ranks, because {found.against_tensor}."
        return _Layout(pipeline_plan, unprobed(settings, ""), reason)

    assert tensor_plan is not None
    link = _probe(checkpoint, settings, ranks, tensor_plan)
    measurements = link.measurements(tensor_plan.verification_bytes, layers)
    as_pipeline = replace(link, transports=Transports(decode=link.transports.host, host=link.transports.host))
    try:
        tensor_plan = plan_layout(checkpoint, settings, ranks, count, 1, link.transports)
    except DoesNotFit:
        if pipeline_plan is None:
            raise
        reason = f"Pipeline parallel over {count} ranks, because tensor parallel's graphs do not fit ({link.why})."
        return _Layout(pipeline_plan, as_pipeline, reason, measurements)
    if pipeline_plan is None:
        since = "" if settings.link == "device" else ", since a pipeline does not fit,"
        reason = f"Tensor parallel over {count} ranks{since} on the {link.transports.link} link: {link.why}."
        return _Layout(tensor_plan, link, reason, measurements)
    tensor_ms = link.step_ms(tensor_plan.verification_bytes, layers, link.chosen) if link.chosen else None
    pipeline_ms = link.step_ms(pipeline_plan.verification_bytes, layers, link=None)
    figures = link.why
    if tensor_ms and pipeline_ms:
        figures = (
            f"a step is predicted at {tensor_ms:g} ms as tensor parallel and {pipeline_ms:g} as a pipeline ({figures})"
        )
        if tensor_ms <= pipeline_ms:
            reason = f"Tensor parallel over {count} cards, because {figures}."
            return _Layout(tensor_plan, link, reason, measurements, pipeline_ms)
    reason = f"Pipeline parallel over {count} ranks, because {figures}."
    return _Layout(pipeline_plan, as_pipeline, reason, measurements, pipeline_ms)


def _probe(checkpoint: Checkpoint, settings: EngineSettings, ranks: RankAssignment, plan: MemoryPlan) -> LinkChoice:
    test = link_probe.LinkTest("device", plan.shards[0].tp_size, checkpoint.config.hidden_size, plan.dtype)
    return choose_link(settings, ranks.cards, test, len(checkpoint.config.layers))
