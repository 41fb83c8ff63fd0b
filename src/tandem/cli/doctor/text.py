"""Formats the report of `tandem doctor` as plain text."""

from collections.abc import Iterator
from typing import Any

import msgspec

from tandem.cli.hardware.summary import hardware_lines
from tandem.cli.shell import tandem_command
from tandem.contracts.tensor_spec import GIB
from tandem.placement.link_probe import LinkResult

_FAIL = "FAIL  "
_PATHS = {"memory": "reads its memory", "from_host": "from the host", "to_host": "to the host"}


def as_text(report: dict[str, Any]) -> str:
    """Return the report as its verdict, followed by titled sections. Empty sections are left out."""
    engine, machine = report["engine"] or {}, report["machine"]
    starts = report["formats"] or [engine]
    kernels = {operation: choice for start in starts for operation, choice in start.get("kernels", {}).items()}
    sections = {
        "Warnings": report["warnings"],
        "Launch": [tandem_command(report["launch_arguments"])],
        "Machine": [
            f"{machine['cores']} cores, {machine['memory_bytes'] / GIB:.0f} GiB of RAM",
            ", ".join(f"{name} {version}" for name, version in report["versions"].items()),
        ],
        "Environment": [f"{name}={value}" for name, value in report["environment"].items()],
        "Cards": [line for card in report["cards"] for line in _card(card)],
        "Hardware": list(hardware_lines(report["hardware"])) if report["hardware"] else [],
        "Compiler": [_check(**check) for check in report["compiler"]],
        "Links": [_link(**link) for link in report["links"]],
        "Layout": list(_layout(engine)) if engine else [],
        "Kernels": [f"{operation}: {choice}" for operation, choice in kernels.items()],
        "Self-tests": list(dict.fromkeys(_check(**check) for start in starts for check in start.get("proofs", []))),
        "Disabled after a crash or a hang": [f"{test}: {why}" for test, why in engine.get("banned", {}).items()],
        "Attention of one layer, measured": list(_attention(report["attention"])) if report["attention"] else [],
        "Measured on random weights": [_format(run) for run in report["formats"]],
        f"Predicted for {report['shape']}, not measured: one stream, a short context, drafts off": [
            _prediction(row) for row in report["predictions"]
        ],
        f"Predicted for {report['shape']}, not measured: one stream's step with MTP drafts, at long contexts": [
            _long_context(row) for row in report["predictions"] if row["with_drafts"]
        ],
    }
    blocks = ["\n  ".join([title, *lines]) for title, lines in sections.items() if lines]
    return "\n\n".join([_verdict(report, blocks), *blocks])


def _verdict(report: dict[str, Any], blocks: list[str]) -> str:
    """Return PASS or FAIL with the reason, and count what else deserves a look."""
    verdict = f"{'PASS' if report['can_serve'] else 'FAIL'}: {_conclusion(report)}"
    failed, warnings = sum(block.count(f"\n  {_FAIL}") for block in blocks), len(report["warnings"])
    if failed or warnings:
        verdict += f"\nWarnings: {warnings}. Failed checks: {failed}. They are listed below."
    return verdict


def _conclusion(report: dict[str, Any]) -> str:
    if report["shape"]:
        if report["error"]:
            return f"This machine did not pass. {report['error']}"
        narrowed = ", narrowed for the CPU," if report["cards"][0]["device"] == "cpu" else ""
        return f"Layers of {report['shape']}'s shape{narrowed} start and answer on this machine."
    if answer := report["answer"]:
        return (
            f"The model can be served. A test request of {answer['prompt_tokens']} tokens got "
            f"{answer['output_tokens']} more in {answer['seconds']:.2f} s."
        )
    return f"The model cannot be served. {report['error']}"


def _format(run: dict[str, Any]) -> str:
    if run["trouble"]:
        return f"{run['format']}: {run['trouble'].splitlines()[0]}"
    graphs = "in graphs" if run["graphs"] else "without graphs"
    layers = f"{run['layers']} layers, {run['hidden_size']:,} wide"
    prefill = f"; {run['prefill_ms']:.0f} ms for {run['prefill_tokens']:,} tokens" if run.get("prefill_ms") else ""
    return f"{run['format']}: {run['step_ms']:.2f} ms a step of {layers}, {graphs}{prefill}"


def _attention(attention: dict[str, Any]) -> Iterator[str]:
    for time in attention["times"]:
        share = time["share_of_bandwidth"]
        yield (
            f"{attention['backend']}, {time['rows']} rows at {time['context'] // 1024}K: {time['ms']:.3f} ms, "
            f"{time['gigabytes_per_second']:g} GB/s" + (f", {share:.0%} of the bandwidth" if share is not None else "")
        )
    if attention["trouble"]:
        yield f"{_FAIL}the measurement {attention['trouble']}"


def _format_and_layout(row: dict[str, Any]) -> str:
    sizes = {"-tp": row["tensor_parallel_size"], "-pp": row["pipeline_parallel_size"]}
    layout = " ".join(f"{flag} {size}" for flag, size in sizes.items() if size > 1) or "one rank"
    return f"{row['format']:8}{layout:13}"


def _prediction(row: dict[str, Any]) -> str:
    if row["trouble"]:
        return _format_and_layout(row) + row["trouble"]
    room = f"with room for {row['max_model_len']:,} tokens" if row["max_model_len"] else "but it does not fit"
    prefill = f"; prefill about {rate:,g} tok/s" if (rate := row["prefill_tokens_per_second"]) else ""
    return f"{_format_and_layout(row)}about {row['tokens_per_second']:g} tok/s, {room}{prefill}"


def _long_context(row: dict[str, Any]) -> str:
    steps = []
    for step in row["with_drafts"]:
        fits = step["context"] <= (row["max_model_len"] or 0)
        steps.append(f"{step['step_ms']:.1f} ms at {step['context'] // 1024}K{'' if fits else ' (does not fit)'}")
    return f"{_format_and_layout(row)}{row['with_drafts'][0]['drafts']} drafts: {', '.join(steps)}"


def _card(card: dict[str, Any]) -> Iterator[str]:
    driver = f", driver {card['driver']}" if card["driver"] else ""
    mask = "".join(f", {name}={value}" for name, value in card["mask"].items() if value)
    yield f"{card['device']}: {card['name']}, {card['memory_bytes'] / GIB:.1f} GiB{driver}{mask}"
    rates = ", ".join(f"{_PATHS[path]} at {rate} GB/s" for path, rate in card["gigabytes_per_second"].items())
    yield f"  {rates or 'the measurement ' + str(card['trouble'])}"


def _link(link: str, name: str, **link_result: Any) -> str:
    check = msgspec.convert(link_result, LinkResult).check_result(name)
    return _check(name, check.passed, check.detail, check.remembered)


def _check(subject: str, passed: bool, detail: str, remembered: bool) -> str:
    return f"{'pass  ' if passed else _FAIL}{subject}: {detail}{' (remembered)' if remembered and passed else ''}"


def _layout(engine: dict[str, Any]) -> Iterator[str]:
    yield engine["reason"]
    for rank in engine["ranks"]:
        yield (
            f"rank {rank['rank']} on {rank['device']}: layers {rank['layers'][0]}-{rank['layers'][-1]}, "
            f"{rank['weight_bytes'] / GIB:.2f} GiB of weights, {rank['memory_bytes'] / GIB:.2f} GiB in all "
            f"({rank['planned_bytes'] / GIB:.2f} planned), {rank['graphs']} graphs"
        )
    capacity = engine["capacity"]
    yield (
        f"{engine['dtype']}, context of {capacity['max_model_len']:,} tokens, KV cache of "
        f"{capacity['kv_cache_tokens']:,}, {capacity['max_num_seqs']} sequences"
    )
