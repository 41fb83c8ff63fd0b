"""Cuts the devices into one subset for each data-parallel replica, and prepares a Deployment on each subset."""

import logging
from dataclasses import replace

import msgspec

from tandem.contracts.deployment import Deployment, DeviceInfo
from tandem.contracts.tensor_spec import GIB
from tandem.errors import TandemError
from tandem.host.commit_limit import check_commit_limit
from tandem.host.env import rank_threads
from tandem.placement.devices import local_cards
from tandem.placement.memory_plan import DoesNotFit
from tandem.placement.prepare import prepare
from tandem.settings import EngineSettings

_FREE_MEMORY_MARGIN = GIB // 2

log = logging.getLogger(__name__)


def prepare_replicas(settings: EngineSettings) -> list[Deployment]:
    """Return a deployment for each replica. Blocks as `prepare` does, and raises TandemError."""
    deployments = _prepare_each(settings)
    if warning := check_commit_limit(sum(deployment.commit_bytes for deployment in deployments)):
        log.warning("%s", warning)
    return deployments


def _prepare_each(settings: EngineSettings) -> list[Deployment]:
    replicas = settings.data_parallel_size
    if replicas == 1:
        return [prepare(settings)]
    members = replica_settings(settings, local_cards(settings))
    deployments = []
    for own, _ in members:
        try:
            deployments.append(prepare(own))
        except DoesNotFit as error:
            raise DoesNotFit(f"With -dp {replicas}, each replica holds the whole model. {error}") from None
    return [_share_cores(deployment, sum(len(cards) for _, cards in members)) for deployment in deployments]


def replica_settings(
    settings: EngineSettings, cards: list[DeviceInfo]
) -> list[tuple[EngineSettings, list[DeviceInfo]]]:
    """Return each replica's own settings and devices."""
    if settings.nnodes > 1:
        raise TandemError("Replicas share one machine. Leave out -dp or --nnodes, or run a server on each machine.")
    subsets = split_devices(settings, cards)
    everything = [card for subset in subsets for card in subset]

    def own(subset: list[DeviceInfo]) -> EngineSettings:
        return replace(
            settings,
            devices=tuple(card.device for card in subset),
            gpu_memory_utilization=min(_memory_share(card, subset, everything, settings) for card in subset),
            host_cache_gb=settings.host_cache_gb / settings.data_parallel_size,
        )

    return [(own(subset), subset) for subset in subsets]


def split_devices(settings: EngineSettings, cards: list[DeviceInfo]) -> list[list[DeviceInfo]]:
    """Neighbouring devices form a replica. `cards` are those of --devices, else all that the machine has."""
    replicas, tp = settings.data_parallel_size, settings.tensor_parallel_size
    pp = settings.pipeline_parallel_size or len(settings.layer_partition or ())
    ranks = (tp or 1) * (pp or 1)
    needed = replicas * ranks
    asked = " and ".join(f"{flag} {size}" for flag, size in (("-dp", replicas), ("-tp", tp), ("-pp", pp)) if size)
    if len(cards) == 1 and cards[0].kind == "cpu":
        cards = cards * needed
    elif settings.devices and (len(cards) != needed if tp and pp else len(cards) % needed):
        raise TandemError(
            f"{asked} needs {'' if tp and pp else 'a multiple of '}{needed} devices, but --devices names {len(cards)}. "
            "Name one for each rank of each replica; a card may be named twice."
        )
    elif len(cards) < needed:
        shared = ",".join(cards[rank * len(cards) // needed].device for rank in range(needed))
        raise TandemError(
            f"{asked} needs {needed} cards, but this machine has {len(cards)}. "
            f"Ask for fewer replicas, or let ranks share a card with --devices {shared}."
        )
    size = ranks if (tp or pp) and not settings.devices else len(cards) // replicas
    return [cards[index * size :][:size] for index in range(replicas)]


def _memory_share(
    card: DeviceInfo, subset: list[DeviceInfo], everything: list[DeviceInfo], settings: EngineSettings
) -> float:
    """Replicas on one card divide it by their ranks. The memory plan itself divides the CPU's memory."""
    share, utilization = subset.count(card) / everything.count(card), settings.gpu_memory_utilization
    if card.kind == "cpu" or share == 1:
        return utilization
    if card.free_bytes is not None:
        utilization = min(utilization, (card.free_bytes - _FREE_MEMORY_MARGIN) / card.memory_bytes)
    return max(utilization * share, 0.001)


def _share_cores(deployment: Deployment, local_ranks: int) -> Deployment:
    placements = tuple(
        msgspec.structs.replace(one, threads=rank_threads(one.card, local_ranks)) for one in deployment.placements
    )
    return msgspec.structs.replace(deployment, placements=placements)
