"""Predicts one stream's speed with the whole model in each layout, from a timed step of a few layers.

A step's time has three parts. The output head is read at the card's measured bandwidth. The exchanges take the link's
measured latency. The rest of the timed step belongs to the layers, and is scaled by the bytes that the layers read.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tandem.checkpoint.open import open_config
from tandem.cli.doctor.dummy_model import FormatRun
from tandem.contracts.deployment import DeviceInfo
from tandem.contracts.tensor_spec import GIB, ITEM_BYTES
from tandem.errors import TandemError
from tandem.placement.link_choice import HANDOVER_MS, exchange_ms
from tandem.placement.link_probe import LinkResult
from tandem.placement.memory_plan import DoesNotFit, PlannedCard, plan_memory
from tandem.settings import EngineSettings

_AMPLE_BYTES = 1024 * GIB


@dataclass(frozen=True)
class Step:
    """The work of one decode step: the bytes that are read, and the time spent on the link. These do not overlap."""

    layer_bytes: int
    head_bytes: int
    link_ms: float


def scale_step(timed: Step, timed_ms: float, wanted: Step, gigabytes_per_second: float) -> float:
    """Return the predicted milliseconds of the `wanted` step. The card's bandwidth limits how fast layers are read."""
    fastest = 1e-6 / gigabytes_per_second
    per_byte = max((timed_ms - timed.link_ms - timed.head_bytes * fastest) / timed.layer_bytes, fastest)
    return wanted.layer_bytes * per_byte + wanted.head_bytes * fastest + wanted.link_ms


def predict(run: FormatRun, gigabytes_per_second: float, link: LinkResult | None) -> list[dict[str, Any]]:
    """Return one prediction for each layout. `link` is the result of the link that tensor parallel would use."""
    if not (run.deployment and run.outcome.answer):
        return []
    cards = [placement.card for placement in run.deployment.placements]
    own = (run.deployment.tp_size, run.deployment.pp_size)
    timed = _step(run.deployment.settings, cards, *own, link)
    rows = []
    for tp, pp in dict.fromkeys([(len(cards), 1), own, (1, len(cards)), (1, 1)]):
        row = {"format": run.format, "tensor_parallel_size": tp, "pipeline_parallel_size": pp, "timed": (tp, pp) == own}
        row |= {"step_ms": None, "tokens_per_second": None, "max_model_len": None, "trouble": None}
        settings = run.whole_model if (tp, pp) == own else replace(run.whole_model, layer_partition=None)
        try:
            if tp > 1 and (link is None or link.error):
                raise TandemError("no link passed its probe")
            wanted = _step(settings, cards[: tp * pp], tp, pp, link)
            ms = scale_step(timed, run.outcome.answer["ms_per_token"], wanted, gigabytes_per_second)
            row |= {"step_ms": round(ms, 2), "tokens_per_second": float(f"{1000 / ms:.3g}")}
            with contextlib.suppress(DoesNotFit):
                plan = plan_memory(open_config(settings), settings, cards[: tp * pp], tp, pp)
                row["max_model_len"] = plan.capacity.max_model_len
        except TandemError as error:
            row["trouble"] = str(error)
        rows.append(row)
    return rows


def _step(settings: EngineSettings, cards: Sequence[DeviceInfo], tp: int, pp: int, link: LinkResult | None) -> Step:
    """Return the work of one step in this layout, even if the model does not fit the cards' memory."""
    checkpoint = open_config(settings)
    config = checkpoint.config
    plan = plan_memory(checkpoint, settings, [PlannedCard(card.device, _AMPLE_BYTES) for card in cards], tp, pp)
    link_ms = (pp - 1) * HANDOVER_MS
    if tp > 1 and link and not link.error:
        link_ms += exchange_ms(link, len(config.layers))
    head_bytes = config.vocab_size * config.hidden_size * ITEM_BYTES[plan.dtype] // tp
    return Step(plan.step_bytes - head_bytes, head_bytes, link_ms)
