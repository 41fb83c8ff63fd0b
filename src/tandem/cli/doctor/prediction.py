"""Predicts one stream's speed with the whole model in each layout, from a timed step of a few layers.

A step's time has three parts. The output head is read at the card's measured bandwidth. The exchanges take the link's
measured latency. The rest of the timed step belongs to the layers, and is scaled by the bytes that the layers read.

A step with drafts at a long context adds two parts: the drafter's passes, and attention at its measured rate. The
drafts' rows are taken to cost nothing in the GEMMs, which read each weight once for all rows.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tandem.checkpoint.open import open_config
from tandem.cli.doctor.attention import DRAFTS, LONG_CONTEXTS, AttentionResult
from tandem.cli.doctor.dummy_model import FormatRun
from tandem.contracts.deployment import DeviceInfo
from tandem.contracts.pools import PoolLayout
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
    draft_bytes: int = 0
    """The weights that one pass of the drafter reads."""
    draft_link_ms: float = 0.0
    kv_token_bytes: int = 0
    """The keys and values of one position that one rank holds for one layer."""
    attention_layers: int = 0


def scale_step(timed: Step, timed_ms: float, wanted: Step, gigabytes_per_second: float) -> float:
    """Return the predicted milliseconds of the `wanted` step. The card's bandwidth limits how fast layers are read."""
    layers_ms = wanted.layer_bytes * _ms_per_layer_byte(timed, timed_ms, gigabytes_per_second)
    return layers_ms + wanted.head_bytes * 1e-6 / gigabytes_per_second + wanted.link_ms


def _ms_per_layer_byte(timed: Step, timed_ms: float, gigabytes_per_second: float) -> float:
    fastest = 1e-6 / gigabytes_per_second
    return max((timed_ms - timed.link_ms - timed.head_bytes * fastest) / timed.layer_bytes, fastest)


def _with_drafts(step: Step, step_ms: float, ms_per_byte: float, attention: AttentionResult) -> list[dict[str, Any]]:
    """Return the predicted time of a step with drafts at each long context. The drafter's passes attend too."""
    drafter_ms = DRAFTS * (step.draft_bytes * ms_per_byte + step.draft_link_ms)
    rows = []
    for context in LONG_CONTEXTS:
        if seconds_per_byte := attention.seconds_per_byte(context):
            cache_bytes = (step.attention_layers + DRAFTS) * context * step.kv_token_bytes
            total_ms = step_ms + drafter_ms + cache_bytes * seconds_per_byte * 1000
            rows.append({"context": context, "drafts": DRAFTS, "step_ms": round(total_ms, 2)})
    return rows


def _prefill_rate(run: FormatRun, timed: Step, wanted: Step) -> float | None:
    """Return the whole model's predicted prefill in tok/s, in the layout that was timed."""
    if not (run.deployment and run.outcome.prefill_seconds):
        return None
    seconds = run.outcome.prefill_seconds * wanted.layer_bytes / timed.layer_bytes
    if run.deployment.pp_size == 1:
        # A prefill skips most of the last layer, which is a larger part of a few layers than of the whole model. In a
        # pipeline, the stages that skip nothing set the pace.
        few, whole = len(run.deployment.config.layers), len(open_config(run.whole_model).config.layers)
        seconds *= few / (few - 1) * (whole - 1) / whole
    return float(f"{run.prefill_tokens / seconds:.3g}")


def predict(
    run: FormatRun, gigabytes_per_second: float, link: LinkResult | None, attention: AttentionResult | None = None
) -> list[dict[str, Any]]:
    """Return one prediction for each layout. `link` is the result of the link that tensor parallel would use."""
    if not (run.deployment and run.outcome.answer):
        return []
    cards = [placement.card for placement in run.deployment.placements]
    own = (run.deployment.tp_size, run.deployment.pp_size)
    timed = _step(run.deployment.settings, cards, *own, link)
    timed_ms = run.outcome.answer["ms_per_token"]
    ms_per_byte = _ms_per_layer_byte(timed, timed_ms, gigabytes_per_second)
    rows = []
    for tp, pp in dict.fromkeys([(len(cards), 1), own, (1, len(cards)), (1, 1)]):
        row = {"format": run.format, "tensor_parallel_size": tp, "pipeline_parallel_size": pp, "timed": (tp, pp) == own}
        row |= {"step_ms": None, "tokens_per_second": None, "max_model_len": None, "trouble": None}
        row |= {"prefill_tokens_per_second": None, "with_drafts": []}
        settings = run.whole_model if (tp, pp) == own else replace(run.whole_model, layer_partition=None)
        try:
            if tp > 1 and (link is None or link.error):
                raise TandemError("no link passed its probe")
            wanted = _step(settings, cards[: tp * pp], tp, pp, link)
            ms = scale_step(timed, timed_ms, wanted, gigabytes_per_second)
            row |= {"step_ms": round(ms, 2), "tokens_per_second": float(f"{1000 / ms:.3g}")}
            if attention and wanted.draft_bytes and not settings.draft_model:  # The prediction is for MTP.
                row["with_drafts"] = _with_drafts(wanted, ms, ms_per_byte, attention)
            if row["timed"]:
                row["prefill_tokens_per_second"] = _prefill_rate(run, timed, wanted)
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
    link_ms, draft_link_ms = (pp - 1) * HANDOVER_MS, 0.0
    if tp > 1 and link and not link.error:
        link_ms += exchange_ms(link, len(config.layers))
        draft_link_ms = exchange_ms(link, layers=1)
    head_bytes = config.vocab_size * config.hidden_size * ITEM_BYTES[plan.dtype] // tp
    last = plan.ranks[-1]
    kv_dtype = PoolLayout(config, settings, last.shard, plan.dtype).kv_dtype
    return Step(
        layer_bytes=plan.step_bytes - head_bytes,
        head_bytes=head_bytes,
        link_ms=link_ms,
        draft_bytes=last.draft_bytes,
        draft_link_ms=draft_link_ms,
        kv_token_bytes=2 * last.shard.kv_heads.size * config.head_dim * ITEM_BYTES[kv_dtype],
        attention_layers=config.layers.count("attention"),
    )
