"""Reconciles --devices, -tp and -pp with the cards that there are."""

from dataclasses import dataclass

from tandem.contracts.deployment import DeviceInfo
from tandem.errors import TandemError
from tandem.settings import EngineSettings


@dataclass(frozen=True)
class RankAssignment:
    """Which card each rank runs on."""

    cards: tuple[DeviceInfo, ...]
    """By rank."""
    nodes: tuple[int, ...]
    layout: tuple[int, int] | None
    """(tensor-parallel size, pipeline stages), or None when the choice is Tandem's."""


def assign_ranks(settings: EngineSettings, devices_by_node: list[list[DeviceInfo]]) -> RankAssignment:
    """Give each rank a card.

    `devices_by_node` holds each machine's cards: those that it names in --devices, else all that it found.
    """
    tp, pp = _asked_sizes(settings)
    if tp is None and pp is None:
        count = sum(map(len, devices_by_node))
        return _by_rank(devices_by_node, (1, 1) if count == 1 else None)
    ranks = (tp or 1) * (pp or 1)
    asked = " and ".join(f"{flag} {size}" for flag, size in (("-tp", tp), ("-pp", pp)) if size)
    # One CPU stands for as many ranks as are asked for.
    elastic = [len(cards) == 1 and cards[0].kind == "cpu" for cards in devices_by_node]
    if settings.devices and not elastic[0]:
        count = sum(map(len, devices_by_node))
        if count % ranks or (tp and pp and count != ranks):
            raise TandemError(
                f"{asked} {'needs' if tp and pp else 'needs a multiple of'} {ranks} devices, but --devices names "
                f"{count}. Name one for each rank; a card may be named twice."
            )
        return _by_rank(devices_by_node, (tp or count // ranks, pp or count // ranks))

    share, left_over = divmod(ranks, len(devices_by_node))
    if left_over:
        raise TandemError(f"{asked} makes {ranks} ranks, which {len(devices_by_node)} machines cannot share evenly.")
    devices_by_node = [
        cards * share if stretch else cards[:share] for cards, stretch in zip(devices_by_node, elastic, strict=True)
    ]
    for node, cards in enumerate(devices_by_node):
        if len(cards) < share:
            where = f" on node {node}" if len(devices_by_node) > 1 else ""
            shared = ",".join(cards[rank % len(cards)].device for rank in range(share))
            raise TandemError(
                f"{asked} needs {share} cards{where}, but there {'is' if len(cards) == 1 else 'are'} only "
                f"{len(cards)}. Ask for fewer ranks, or let ranks share a card with --devices {shared}."
            )
    return _by_rank(devices_by_node, (tp or 1, pp or 1))


def _asked_sizes(settings: EngineSettings) -> tuple[int | None, int | None]:
    tp, pp = settings.tensor_parallel_size, settings.pipeline_parallel_size
    if partition := settings.layer_partition:
        if pp not in (None, len(partition)):
            raise TandemError(f"The layer partition has {len(partition)} entries, but -pp is {pp}. Make them agree.")
        pp = len(partition)
    return tp, pp


def _by_rank(devices_by_node: list[list[DeviceInfo]], layout: tuple[int, int] | None) -> RankAssignment:
    cards = tuple(card for offer in devices_by_node for card in offer)
    if len(kinds := sorted({card.kind for card in cards})) > 1:
        raise TandemError(f"The machines offer {' and '.join(kinds)}. Give each --devices of the same kind.")
    return RankAssignment(cards, tuple(node for node, offer in enumerate(devices_by_node) for _ in offer), layout)
