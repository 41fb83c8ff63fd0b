"""`tandem doctor`: start the model as `tandem serve` would, measure the cards and links, and print a report."""

import contextlib
import dataclasses
import json
import logging
import os
import platform
import re
import signal
import tempfile
from pathlib import Path
from typing import Any

import msgspec
import psutil

from tandem.cli.doctor import machine
from tandem.cli.doctor.dummy_model import MODEL_NAME, FormatRun, run_formats
from tandem.cli.doctor.prediction import predict
from tandem.cli.doctor.request import Outcome, serve_once
from tandem.cli.doctor.text import as_text
from tandem.cli.launch import Launch, apply_launch, launch_parser, parse_launch
from tandem.contracts.deployment import Deployment, DeviceInfo
from tandem.errors import TandemError
from tandem.host.env import link_variables, rank_environment
from tandem.host.isolated import IsolatedJob, run_jobs
from tandem.host.probe_cache import clear_probe_cache, software_versions
from tandem.placement import link_probe
from tandem.placement.devices import local_cards
from tandem.placement.link_choice import Probe, choose_link
from tandem.placement.link_probe import LinkResult
from tandem.placement.replicas import prepare_replicas
from tandem.qualify.reports.redact import ADDRESS, redact
from tandem.settings import EngineSettings

REPORT_VERSION = 1
_ANSWER_TOKENS = 32
_ADDRESS_VARIABLE = re.compile(r"_(IP|ADDR|HOST|HOSTNAME|HOSTID|COMM_ID)(_|$)")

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
    launch = parse_launch(parser, argv, needs_model=False)
    if not launch.engine.model and launch.engine.nnodes * launch.engine.data_parallel_size > 1:
        parser.error("With no model, doctor checks one replica on one machine. Leave out --nnodes and -dp")
    apply_launch(launch)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if launch.options.forget:
        clear_probe_cache()
    if launch.engine.node_rank > 0:
        from tandem.engine.remote_node import run_node

        return run_node(launch.engine)
    secrets = [secret for secret in (*launch.server.api_keys, launch.process.hf_token) if secret]
    with tempfile.TemporaryDirectory(prefix="tandem-", ignore_cleanup_errors=True) as scratch:
        report = redact(_examine(launch, Path(scratch)), secrets)
    print(json.dumps(report, indent=2) if launch.options.json else as_text(report))
    return 0 if report["can_serve"] else 1


def _examine(launch: Launch, scratch: Path) -> dict[str, Any]:
    """Run all checks, and return the report. If the model cannot be served, the other checks still run."""
    settings, arguments = launch.engine, launch.server.launch_arguments
    cards: list[DeviceInfo] = []
    runs: list[FormatRun] = []
    replicas: list[Deployment] = []
    try:
        if settings.model:
            replicas = prepare_replicas(settings)
            outcome = serve_once(replicas, _ANSWER_TOKENS)
        else:
            cards = local_cards(settings)
            runs = run_formats(settings, cards, scratch)
            replicas, outcome = _combine_runs(runs)
    except TandemError as error:
        outcome = Outcome(str(error))
    by_replica = [[placement.card for placement in replica.placements if placement.node == 0] for replica in replicas]
    with contextlib.suppress(TandemError):
        cards = [card for own in by_replica for card in own] or cards or local_cards(settings)

    # The measurements come after the model has run, because a failed measurement could leave a card in a bad state.
    measured = [_measure_card(card) for card in {card.device: card for card in cards}.values()]
    links, link = _measure_links(replicas[0], by_replica[0]) if replicas and len(by_replica[0]) > 1 else ([], None)
    bandwidth = min((card["gigabytes_per_second"].get("memory", 0) for card in measured), default=0)
    compiler = machine.check_compiler(cards[0].kind, rank_environment(cards[0], 0, 1)) if cards else []
    predictions = [row for run in runs for row in predict(run, bandwidth, link)] if bandwidth else []
    return {
        "version": REPORT_VERSION,
        "can_serve": outcome.error is None,
        "error": outcome.error,
        "launch_arguments": list(arguments) if settings.model else ["doctor", *arguments[1:]],
        "versions": software_versions() | {"python": platform.python_version()},
        "machine": {"cores": os.cpu_count(), "memory_bytes": psutil.virtual_memory().total},
        "environment": _link_settings(cards),
        "cards": measured,
        "links": links,
        "engine": outcome.status,
        "answer": outcome.answer,
        "compiler": msgspec.to_builtins(compiler),
        "warnings": _warnings(settings, cards),
        "shape": None if settings.model else MODEL_NAME,
        "formats": [_describe(run) for run in runs],
        "predictions": predictions,
    }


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
        "graphs": status.get("graphs", 0),
        "kernels": status.get("kernels", {}),
        "proofs": status.get("proofs", []),
    }


def _warnings(settings: EngineSettings, cards: list[DeviceInfo]) -> list[str]:
    """Return warnings about the driver and the shell's environment."""
    kind = cards[0].kind if cards else None
    warnings = list(machine.driver_warnings(cards))
    if kind != "cuda":
        warnings += machine.environment_warnings(os.environ)
    if kind == "cpu" and not settings.devices:
        warnings.append("PyTorch sees no card, so this is a report on the CPU. If there is one, see docs/intel.md.")
    return warnings


def _link_settings(cards: list[DeviceInfo]) -> dict[str, str]:
    """Return the link's environment variables, both the user's and those that Tandem sets.

    Variables that hold addresses are hidden here, because libraries write addresses in forms that `redact` does not
    recognise.
    """
    made = rank_environment(cards[0], 0, len(cards)) if cards else {}
    variables = link_variables(made) | link_variables(os.environ)
    return {name: ADDRESS if _ADDRESS_VARIABLE.search(name) else value for name, value in variables.items()}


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
