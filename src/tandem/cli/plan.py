"""`tandem plan`: what `tandem serve` would put on each card, from the model's config alone."""

import json
from typing import Any

from tandem.checkpoint.open import open_config
from tandem.cli.flags import plan as plan_flags
from tandem.cli.launch import apply_launch, launch_parser, parse_launch
from tandem.cli.main import UsageError
from tandem.contracts.deployment import DeviceInfo
from tandem.contracts.tensor_spec import GIB
from tandem.errors import TandemError
from tandem.placement.devices import accelerator_kind, local_cards
from tandem.placement.memory_plan import MemoryPlan, RankMemory, plan_memory
from tandem.placement.rank_assignment import assign_ranks
from tandem.settings import EngineSettings

REPORT_VERSION = 1

_COLUMNS = {
    "weights": "weight_bytes",
    "state": "state_bytes",
    "KV": "kv_bytes",
    "working": "working_bytes",
    "total": "total_bytes",
    "allowed": "budget_bytes",
}


def main(argv: list[str]) -> int:
    parser = launch_parser("tandem plan", "Show how a model would fit. No weights are read, and no card is needed.")
    parser.add_flags("Plan", plan_flags.FLAGS)
    launch = parse_launch(parser, argv)
    apply_launch(launch)
    options, settings = launch.other, launch.engine
    cards = _imagined_cards(settings, options) if "card_memory" in options else local_cards(settings)
    bandwidth = options.get("bandwidth", None if cards[0].kind == "cpu" else plan_flags.B70_BANDWIDTH)
    ranks = assign_ranks(settings, [cards] * settings.nnodes)
    checkpoint = open_config(settings)

    count = len(ranks.cards)
    plans, refusals = [], []
    for tp, pp in [ranks.layout] if ranks.layout else [(count, 1), (1, count)]:
        try:
            plans.append(_describe(plan_memory(checkpoint, settings, ranks.cards, tp, pp, ranks.nodes), bandwidth))
        except TandemError as error:
            refusals.append(f"{_layout_name(tp, pp)}: {error}")

    report = {"version": REPORT_VERSION, "model": settings.model, "weight_format": checkpoint.weight_format}
    report |= {"fits": bool(plans), "bandwidth_gb_s": bandwidth, "layouts": plans, "refusals": refusals}
    if options.get("json"):
        print(json.dumps(report, indent=2))
    elif plans:
        print(_as_text(report))
    if not plans:
        raise TandemError("\n".join(refusals))
    return 0


def _imagined_cards(settings: EngineSettings, options: dict[str, Any]) -> list[DeviceInfo]:
    sizes = options["card_memory"]
    kind = options.get("card_kind") or ("xpu" if settings.devices else accelerator_kind()) or "xpu"
    devices = settings.devices or [f"{kind}:{index}" for index in range(len(sizes))]
    distinct = list(dict.fromkeys(devices))
    if len(sizes) not in (1, len(distinct)):
        raise UsageError(f"--card-memory gives {len(sizes)} sizes, but --devices names {len(distinct)} cards.")
    return [DeviceInfo(device, "", sizes[distinct.index(device) % len(sizes)]) for device in devices]


def _describe(plan: MemoryPlan, bandwidth: float | None) -> dict[str, Any]:
    shard = plan.shards[0]
    return {
        "tensor_parallel_size": shard.tp_size,
        "pipeline_parallel_size": shard.stages,
        "dtype": plan.dtype,
        "ranks": [_describe_rank(rank) for rank in plan.ranks],
        "kv_cache_tokens": plan.kv_tokens,
        "max_model_len": plan.capacity.max_model_len,
        "max_num_seqs": plan.capacity.max_num_seqs,
        "host_bytes": plan.host_bytes,
        "step_bytes": plan.step_bytes,
        "limit_tokens_per_second": bandwidth and bandwidth * 1e9 / plan.step_bytes,
        "notes": list(plan.notes),
    }


def _describe_rank(rank: RankMemory) -> dict[str, Any]:
    sizes = {name: getattr(rank, name) for name in (*_COLUMNS.values(), "planned_bytes", "kv_token_bytes")}
    sizes["working_bytes"] += rank.reserve_bytes
    place = {"rank": rank.shard.rank, "device": rank.device, "layers": list(range(*rank.shard.layers))}
    return place | {"mtp": rank.shard.mtp, "dflash": rank.dflash, "vision": rank.shard.vision} | sizes


def _layout_name(tp: int, pp: int) -> str:
    names = [f"{kind} parallel over {size}" for kind, size in (("tensor", tp), ("pipeline", pp)) if size > 1]
    return (", ".join(names) or "one rank").capitalize()


def _as_text(report: dict[str, Any]) -> str:
    layouts = report["layouts"]
    lines = [f"{report['model']}: {report['weight_format']} weights, {layouts[0]['dtype']} arithmetic. Sizes in GiB."]
    if len(layouts) > 1:
        lines.append(
            "With no -tp or -pp, serve takes the first layout if the cards are alike and their link is proved."
        )
    for layout in layouts:
        lines += ["", _layout_name(layout["tensor_parallel_size"], layout["pipeline_parallel_size"])]
        lines.append(f"  {'device':8}{'layers':20}" + "".join(f"{title:>9}" for title in _COLUMNS))
        for rank in layout["ranks"]:
            held = f"{rank['layers'][0]}-{rank['layers'][-1]}" + " +vision" * rank["vision"] + " +MTP" * rank["mtp"]
            held += " +DFlash2" * rank["dflash"]
            sizes = "".join(f"{rank[name] / GIB:9.2f}" for name in _COLUMNS.values())
            lines.append(f"  {rank['device']:8}{held:20}{sizes}")
        lines.append(
            f"  KV cache: {layout['kv_cache_tokens']:,} tokens, for up to {layout['max_num_seqs']} sequences "
            f"of at most {layout['max_model_len']:,} tokens"
        )
        lines.append(f"  Host RAM: about {layout['host_bytes'] / GIB:.1f} GiB")
        if limit := layout["limit_tokens_per_second"]:
            lines.append(
                f"  Speed limit: {limit:.1f} tok/s for one stream without drafts "
                f"({layout['step_bytes'] / 1e9:.2f} GB read for each token at {report['bandwidth_gb_s']:g} GB/s)"
            )
        lines += [f"  {note}" for note in layout["notes"]]
    return "\n".join(lines + [f"\n{refusal}" for refusal in report["refusals"]])
