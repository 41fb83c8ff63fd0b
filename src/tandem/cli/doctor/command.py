"""Runs `tandem doctor`: starts the model as `tandem serve` would, measures the cards and links, and prints a report."""

import dataclasses
import json
import logging
import os
import platform
import signal
import tempfile
from pathlib import Path
from typing import Any

import msgspec
import psutil

from tandem.cli.doctor import machine
from tandem.cli.doctor.attention import AttentionResult, attention_warnings, time_attention
from tandem.cli.doctor.dummy_model import MODEL_NAME, FormatRun, run_formats
from tandem.cli.doctor.prediction import predict
from tandem.cli.doctor.request import Outcome, serve_once
from tandem.cli.doctor.stored import REPORT_VERSION, stored_report_as_text
from tandem.cli.doctor.system import check_opencl, commit_warnings
from tandem.cli.doctor.text import as_text
from tandem.cli.hardware.summary import hardware_warnings, read_hardware
from tandem.cli.launch import Launch, apply_launch, launch_parser, parse_launch
from tandem.cli.report.privacy import link_variables_without_addresses, without_prompts
from tandem.cli.report.run_record import RunRecord
from tandem.contracts.deployment import Deployment, DeviceInfo
from tandem.engine.fault_record import SaveFault
from tandem.errors import TandemError
from tandem.host.env import rank_environment
from tandem.host.isolated import IsolatedJob, run_jobs
from tandem.host.probe_cache import clear_probe_cache, software_versions
from tandem.placement import link_probe
from tandem.placement.devices import local_cards
from tandem.placement.link_choice import Probe, choose_link
from tandem.placement.link_probe import LinkResult
from tandem.placement.replicas import prepare_replicas
from tandem.settings import EngineSettings

_ANSWER_TOKENS = 32
_NO_CARD = (
    "PyTorch sees no card. Check the driver, the render group and PyTorch's build, as docs/intel.md describes. "
    "To check the CPU instead, pass --devices cpu."
)

log = logging.getLogger(__name__)


def main(argv: list[str]) -> int:
    parser = launch_parser(
        "tandem doctor",
        "Run the start-up self-tests and print a report for a bug tracker. "
        f"With no MODEL, check the machine on random weights of {MODEL_NAME}'s shape, and predict its speed.",
    )
    parser.usage = "%(prog)s [MODEL] [flags]"
    parser.add_argument("--json", action="store_true", help="Print the report as JSON")
    parser.add_argument("--forget", action="store_true", help="Discard remembered results, and test everything again")
    parser.add_argument("--read", metavar="FILE", help="Print a report that was saved with --json, and test nothing")
    launch = parse_launch(parser, argv, needs_model=False)
    if launch.options.read is not None:
        print(stored_report_as_text(Path(launch.options.read).expanduser()))
        return 0
    if not launch.engine.model and launch.engine.nnodes * launch.engine.data_parallel_size > 1:
        parser.error("With no model, doctor checks one replica on one machine. Leave out --nnodes and -dp")
    apply_launch(launch)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if launch.options.forget:
        clear_probe_cache()
    if launch.engine.node_rank > 0:
        from tandem.engine.remote_node import run_node

        return run_node(launch.engine)
    with (
        RunRecord(launch, _command_line(launch)) as record,
        tempfile.TemporaryDirectory(prefix="tandem-", ignore_cleanup_errors=True) as scratch,
    ):
        report = record.redactor.clean(_examine(launch, Path(scratch), record.save_fault))
        record.save_doctor_report(report)
    print(json.dumps(report, indent=2) if launch.options.json else as_text(report))
    return 0 if report["can_serve"] else 1


def _command_line(launch: Launch) -> list[str]:
    """Return the command that the report is about: `serve` with a model, and `doctor` without one."""
    arguments = without_prompts(launch.server.launch_arguments)
    return arguments if launch.engine.model else ["doctor", *arguments[1:]]


def _examine(launch: Launch, scratch: Path, save_fault: SaveFault) -> dict[str, Any]:
    """Run all checks, and return the report. If the model cannot be served, the other checks still run."""
    settings = launch.engine
    cards: list[DeviceInfo] = []
    runs: list[FormatRun] = []
    replicas: list[Deployment] = []
    try:
        cards = _required_cards(settings)
        if settings.model:
            replicas = prepare_replicas(settings)
            outcome = serve_once(replicas, _ANSWER_TOKENS, save_fault)
        else:
            runs = run_formats(settings, cards, scratch, save_fault)
            replicas, outcome = _combine_runs(runs)
    except TandemError as error:
        outcome = Outcome(str(error))
    by_replica = [[placement.card for placement in replica.placements if placement.node == 0] for replica in replicas]
    cards = [card for own in by_replica for card in own] or cards

    # The measurements come after the model has run, because a failed measurement could leave a card in a bad state.
    measured = [_measure_card(card) for card in {card.device: card for card in cards}.values()]
    links, link = _measure_links(replicas[0], by_replica[0]) if replicas and len(by_replica[0]) > 1 else ([], None)
    bandwidth = min((card["gigabytes_per_second"].get("memory", 0) for card in measured), default=0)
    compiler = machine.check_compiler(cards[0].kind, rank_environment(cards[0], 0, 1)) if cards else []
    compiler += check_opencl(cards)
    attention: AttentionResult | None = None
    warnings = _warnings(cards) + commit_warnings(settings, cards)
    if outcome.answer and outcome.status and outcome.status["ranks"]:
        attention = time_attention(replicas[0], outcome.status)
    attention_entry = attention.describe(measured[0]["gigabytes_per_second"].get("memory", 0)) if attention else None
    if attention_entry:
        warnings += attention_warnings(attention_entry)
    predictions = [row for run in runs for row in predict(run, bandwidth, link, attention)] if bandwidth else []
    hardware = read_hardware()  # Last, so that the kernel's messages cover the checks above.
    return {
        "version": REPORT_VERSION,
        "can_serve": outcome.error is None,
        "error": outcome.error,
        "launch_arguments": _command_line(launch),
        "versions": software_versions() | {"python": platform.python_version()},
        "machine": {"cores": os.cpu_count(), "memory_bytes": psutil.virtual_memory().total},
        "environment": _link_settings(cards),
        "cards": measured,
        "links": links,
        "engine": outcome.status,
        "answer": outcome.answer,
        "compiler": msgspec.to_builtins(compiler),
        "warnings": [*warnings, *hardware_warnings(hardware)],
        "shape": None if settings.model else MODEL_NAME,
        "formats": [_describe(run) for run in runs],
        "predictions": predictions,
        "attention": attention_entry,
        "hardware": hardware,
    }


def _required_cards(settings: EngineSettings) -> list[DeviceInfo]:
    """Return this machine's cards. Unlike `serve`, this does not fall back to the CPU: a pass there would mislead."""
    cards = local_cards(settings)
    if cards[0].kind == "cpu" and not settings.devices:
        raise TandemError(_NO_CARD)
    return cards


def _combine_runs(runs: list[FormatRun]) -> tuple[list[Deployment], Outcome]:
    """Combine the runs into one outcome. It has the status of the first format that answered, and every error."""
    started = sorted((run for run in runs if run.deployment), key=lambda run: run.outcome.answer is None)
    if not started:
        raise TandemError(f"Not even four layers of {MODEL_NAME} fit. Name a smaller model.")
    failed: dict[str, list[str]] = {}
    for run in started:
        if run.outcome.error:
            failed.setdefault(run.outcome.error, []).append(run.format)
    error = "\n".join(f"With {', '.join(names)} weights: {error}" for error, names in failed.items())
    assert started[0].deployment is not None
    return [started[0].deployment], dataclasses.replace(started[0].outcome, error=error or None)


def _describe(run: FormatRun) -> dict[str, Any]:
    """Return one format's entry in the report."""
    status, config = run.outcome.status or {}, run.deployment.config if run.deployment else None
    return {
        "format": run.format,
        "layers": len(config.layers) if config else None,
        "hidden_size": config.hidden_size if config else None,
        "trouble": run.outcome.error if config else "too little memory to try",
        "step_ms": (run.outcome.answer or {}).get("ms_per_token"),
        "prefill_tokens": run.prefill_tokens,
        "prefill_ms": round(seconds * 1000, 1) if (seconds := run.outcome.prefill_seconds) else None,
        "graphs": status.get("graphs", 0),
        "kernels": status.get("kernels", {}),
        "proofs": status.get("proofs", []),
    }


def _warnings(cards: list[DeviceInfo]) -> list[str]:
    """Return warnings about the driver and the shell's environment."""
    kind = cards[0].kind if cards else None
    warnings = list(machine.driver_warnings(cards))
    if kind != "cuda":
        warnings += machine.environment_warnings(os.environ)
    return warnings


def _link_settings(cards: list[DeviceInfo]) -> dict[str, str]:
    """Return the link's environment variables, both the user's and those that Tandem sets."""
    made = rank_environment(cards[0], 0, len(cards)) if cards else {}
    return link_variables_without_addresses({**made, **os.environ})


def _measure_card(card: DeviceInfo) -> dict[str, Any]:
    """Measure a card's bandwidth in a separate process, so that a crash does not end the report."""
    log.info("Measuring %s", card.device)
    job = IsolatedJob("tandem.probes.bandwidth", card.kind, rank_environment(card, 0, 1))
    (result,) = run_jobs([job], link_probe.TIMEOUT_SECONDS)
    return msgspec.to_builtins(card) | {
        "gigabytes_per_second": next(iter(result.reports), {}),
        "trouble": result.error,
    }


def _measure_links(deployment: Deployment, cards: list[DeviceInfo]) -> tuple[list[dict[str, Any]], LinkResult | None]:
    """Return the report's entry for each link, and the result of the link that tensor parallel would use.

    A link that start-up has already probed is read from the start-up records.
    """
    tp = deployment.tp_size
    if tp == 1 or len(cards) % tp:
        cards, tp = cards[:2], 2
    test = link_probe.LinkTest("shm", tp, deployment.config.hidden_size, deployment.dtype)
    settings = dataclasses.replace(deployment.settings, nnodes=1)
    choice = choose_link(settings, cards, test, len(deployment.config.layers))
    test = msgspec.structs.replace(test, link=choice.transports.decode)
    probed = choice.probes or [Probe(test, link_probe.run_link_test(cards, test))]
    rows = [
        {"link": "device" if test.link == "device" else "host", "name": test.subject, **msgspec.to_builtins(result)}
        for test, result in probed
    ]
    return rows, choice.chosen if choice.probes else probed[0][1]
