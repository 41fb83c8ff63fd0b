"""Runs `tandem plan`, which shows what `tandem serve` would put on each card, from the model's config alone."""

import json
import logging
import math
from collections.abc import Iterator
from typing import Any

from tandem.cli.flags import plan as plan_flags
from tandem.cli.launch import apply_launch, launch_parser, parse_launch
from tandem.cli.main import UsageError
from tandem.cli.plan_commit import add_commit_limit
from tandem.contracts.deployment import DeviceInfo
from tandem.contracts.tensor_spec import GIB
from tandem.errors import LOSSY_FIGURES, TandemError
from tandem.placement.devices import accelerator_kind, local_cards
from tandem.placement.plan_report import plan_report
from tandem.settings import EngineSettings

_COLUMNS = {
    "weights": "weight_bytes",
    "state": "state_bytes",
    "KV": "kv_bytes",
    "working": "working_bytes",
    "total": "total_bytes",
    "allowed": "budget_bytes",
}

log = logging.getLogger(__name__)


def main(argv: list[str]) -> int:
    parser = launch_parser("tandem plan", "Show how a model would fit. No weights are read, and no card is needed.")
    parser.add_flags("Plan", plan_flags.FLAGS)
    launch = parse_launch(parser, argv)
    apply_launch(launch)
    options, settings = launch.other, launch.engine
    cards = _imagined_cards(settings, options) if "card_memory" in options else local_cards(settings)
    if cards[0].kind == "cpu" and not settings.devices and "card_memory" not in options:
        log.warning(
            "No card was found, so this plan is for the CPU. "
            "To plan for cards, give their sizes in GiB, as in --card-memory 32,32 for two B70s."
        )
    bandwidth = options.get("bandwidth", None if cards[0].kind == "cpu" else plan_flags.B70_BANDWIDTH)
    report = plan_report(settings, cards, bandwidth)
    add_commit_limit(report, settings.nnodes, real_cards="card_memory" not in options)
    if options.get("json"):
        print(json.dumps(report, indent=2))
    elif report["layouts"]:
        print(_as_text(report))
    if not report["fits"]:
        raise TandemError("\n".join(report["refusals"]))
    return 0


def _imagined_cards(settings: EngineSettings, options: dict[str, Any]) -> list[DeviceInfo]:
    sizes = options["card_memory"]
    kind = options.get("card_kind") or ("xpu" if settings.devices else accelerator_kind()) or "xpu"
    devices = settings.devices or [f"{kind}:{index}" for index in range(len(sizes))]
    distinct = list(dict.fromkeys(devices))
    if len(sizes) not in (1, len(distinct)):
        raise UsageError(f"--card-memory gives {len(sizes)} sizes, but --devices names {len(distinct)} cards.")
    return [DeviceInfo(device, "", sizes[distinct.index(device) % len(sizes)]) for device in devices]


def _as_text(report: dict[str, Any]) -> str:
    layouts = report["layouts"]
    lines = [f"{report['model']}: {report['weight_format']} weights, {layouts[0]['dtype']} arithmetic. Sizes in GiB."]
    if (choice := report["serve"]) and choice["reason"]:
        lines.append(f"With no -tp or -pp, serve should take {choice['name'].lower()}, because {choice['reason']}.")
    if report["advice"]:
        lines.append(report["advice"])
    common = [note for note in layouts[0]["notes"] if all(note in layout["notes"] for layout in layouts)]
    for layout in layouts:
        own = [
            *_layout_lines(layout, report["bandwidth_gb_s"]),
            *(note for note in layout["notes"] if note not in common),
        ]
        lines += ["", layout["name"], *(f"  {line}" for line in own)]
    lines += ["", *common] if common else []
    return "\n".join(lines + [f"\n{refusal}" for refusal in report["refusals"] if report["fits"]])


def _layout_lines(layout: dict[str, Any], bandwidth: float | None) -> Iterator[str]:
    yield f"{'device':8}{'layers':23}" + "".join(f"{title:>9}" for title in _COLUMNS)
    for rank in layout["ranks"]:
        held = f"{rank['layers'][0]}-{rank['layers'][-1]}"
        held += " +vision" * rank["vision"] + " +MTP" * rank["mtp"] + " +DFlash2" * rank["dflash"]
        yield f"{rank['device']:8}{held:23}" + "".join(f"{rank[name] / GIB:9.2f}" for name in _COLUMNS.values())
    each = " of each replica" if layout["data_parallel_size"] > 1 else ""
    yield f"KV cache{each}: {_pool_text(layout)}"
    for other in layout["alternatives"]:
        yield f"  with {other['flags']}: {_pool_text(other)}"
        if "--kv-cache-dtype" in other["flags"]:
            yield f"    That loses some quality: see {LOSSY_FIGURES}"
    yield from _graph_lines(layout)
    yield f"Host RAM: about {layout['host_bytes'] / GIB:.1f} GiB"
    if layout["commit_bytes"]:
        yield f"  on Windows, about {layout['commit_bytes'] / GIB:.0f} GiB of RAM plus page file, since VRAM counts too"
    if limit := layout["limit_tokens_per_second"]:
        yield (
            f"Speed limit: {limit:.1f} tok/s for one stream without drafts "
            f"({layout['step_bytes'] / 1e9:.2f} GB read for each token at {bandwidth:g} GB/s)"
        )
    if layout["verification_bytes"] > layout["step_bytes"]:
        yield f"A step with drafts touches more experts, and reads {layout['verification_bytes'] / 1e9:.2f} GB"


def _graph_lines(layout: dict[str, Any]) -> Iterator[str]:
    if most := max(rank["graph_bytes"] for rank in layout["ranks"]):
        yield f"Graphs: up to {most / GIB:.2f} GiB of each rank's working memory"
    if segmented := layout["on_segmented_link"]:
        outcome = "the model does not fit"
        if segmented["fits"]:
            outcome = f"{segmented['graph_bytes'] / GIB:.2f} GiB, and a KV cache of {_pool_text(segmented)}"
        yield f"  if the link cuts graphs into segments, as shm does: {outcome}"


def _pool_text(pool: dict[str, Any]) -> str:
    contexts = math.floor(pool["full_contexts"] * 10) / 10  # 1.96 contexts are not two.
    sequences = pool["max_num_seqs"]
    return (
        f"{pool['kv_cache_tokens']:,} tokens, or {contexts:.1f} full contexts, "
        f"for up to {sequences} sequence{'s' * (sequences > 1)} of at most {pool['max_model_len']:,} tokens"
    )
