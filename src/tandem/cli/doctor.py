"""`tandem doctor`: start the model as `tandem serve` would, measure the cards and links, and print a report."""

import asyncio
import contextlib
import dataclasses
import json
import logging
import os
import platform
import re
import signal
import time
from typing import Any

import msgspec
import psutil

from tandem.cli.doctor_text import as_text
from tandem.cli.launch import Launch, apply_launch, launch_parser, parse_launch
from tandem.contracts.deployment import Deployment, DeviceInfo
from tandem.contracts.request import Request
from tandem.engine.interface import Engine
from tandem.errors import TandemError
from tandem.host.env import link_variables, rank_environment
from tandem.host.isolated import IsolatedJob, run_jobs
from tandem.host.probe_cache import clear_probe_cache, software_versions
from tandem.placement import link_probe
from tandem.placement.devices import local_cards
from tandem.placement.link_choice import choose_link
from tandem.qualify.redact import ADDRESS, redact

REPORT_VERSION = 1
_PROMPT_TOKENS, _ANSWER_TOKENS = 200, 32
_ADDRESS_VARIABLE = re.compile(r"_(IP|ADDR|HOST|HOSTNAME|HOSTID|COMM_ID)(_|$)")

log = logging.getLogger(__name__)


def main(argv: list[str]) -> int:
    parser = launch_parser("tandem doctor", "Run the start-up proofs and print a report fit for a bug tracker.")
    parser.add_argument("--json", action="store_true", help="Print the report as JSON")
    parser.add_argument("--forget", action="store_true", help="Discard remembered results, and prove everything anew")
    launch = parse_launch(parser, argv)
    apply_launch(launch)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if launch.options.forget:
        clear_probe_cache()
    if launch.engine.node_rank > 0:
        from tandem.engine.remote_node import run_node

        return run_node(launch.engine)
    secrets = [secret for secret in (*launch.server.api_keys, launch.process.hf_token) if secret]
    report = redact(_examine(launch), secrets)
    print(json.dumps(report, indent=2) if launch.options.json else as_text(report))
    return 0 if report["can_serve"] else 1


def _examine(launch: Launch) -> dict[str, Any]:
    """Whatever stops the model from being served, the report still says all that could be learnt."""
    from tandem.placement.replicas import prepare_replicas

    report: dict[str, Any] = {
        "version": REPORT_VERSION,
        "can_serve": False,
        "error": None,
        "launch_arguments": list(launch.server.launch_arguments),
        "versions": software_versions() | {"python": platform.python_version()},
        "machine": {"cores": os.cpu_count(), "memory_bytes": psutil.virtual_memory().total},
        "environment": {},
        "cards": [],
        "links": [],
        "engine": None,
        "answer": None,
    }
    deployment, cards = None, []
    try:
        replicas = prepare_replicas(launch.engine)
        deployment = replicas[0]
        cards = [placement.card for replica in replicas for placement in replica.placements if placement.node == 0]
        _serve_once(replicas, report)
        report["can_serve"] = True
    except TandemError as error:
        report["error"] = str(error)
    if deployment is None:
        with contextlib.suppress(TandemError):
            cards = local_cards(launch.engine)
    # Only now, so that the model meets cards that no measurement has disturbed.
    report["cards"] = [_measure_card(card) for card in {card.device: card for card in cards}.values()]
    report["environment"] = _link_settings(cards)
    if deployment and len(linked := cards[: len(deployment.placements)]) > 1:
        report["links"] = _measure_links(deployment, linked)
    return report


def _serve_once(replicas: list[Deployment], report: dict[str, Any]) -> None:
    from tandem.engine.engine import AsyncEngine

    with contextlib.closing(AsyncEngine(*replicas)) as engine:
        try:
            engine.start()
            report["answer"] = asyncio.run(_ask(engine, replicas[0].config.vocab_size))
        finally:
            report["engine"] = engine.status()


async def _ask(engine: Engine, vocab_size: int) -> dict[str, Any]:
    """One request through prefill, decode and drafting. Token ids need no tokenizer."""
    answer = min(_ANSWER_TOKENS, engine.max_model_len // 2)
    prompt = [(7 * index + 1) % vocab_size for index in range(min(_PROMPT_TOKENS, engine.max_model_len - answer))]
    began, tokens = time.perf_counter(), 0
    async for update in engine.submit(Request(prompt, answer)):
        tokens += len(update.tokens)
        if update.finish_reason in ("error", "abort"):
            raise TandemError(f"The workers started, but a test request failed: {update.error}")
    return {"prompt_tokens": len(prompt), "output_tokens": tokens, "seconds": round(time.perf_counter() - began, 3)}


def _link_settings(cards: list[DeviceInfo]) -> dict[str, str]:
    """The user's own, and those made for them. Libraries spell addresses in ways that `redact` does not know."""
    made = rank_environment(cards[0], 0, len(cards)) if cards else {}
    variables = link_variables(made) | link_variables(os.environ)
    return {name: ADDRESS if _ADDRESS_VARIABLE.search(name) else value for name, value in variables.items()}


def _measure_card(card: DeviceInfo) -> dict[str, Any]:
    log.info("Measuring %s", card.device)
    job = IsolatedJob("tandem.probes.bandwidth", card.kind, rank_environment(card, 0, 1))
    (result,) = run_jobs([job], link_probe.TIMEOUT_SECONDS)
    return msgspec.to_builtins(card) | {
        "gigabytes_per_second": next(iter(result.reports), {}),
        "trouble": result.error,
    }


def _measure_links(deployment: Deployment, cards: list[DeviceInfo]) -> list[dict[str, Any]]:
    """Every link, whichever is in use. A start has remembered those that it probed."""
    tp = deployment.tp_size
    if tp == 1 or len(cards) % tp:
        cards, tp = cards[:2], 2
    test = link_probe.LinkTest("shm", tp, deployment.config.hidden_size, deployment.dtype)
    settings = dataclasses.replace(deployment.settings, nnodes=1)
    choice = choose_link(settings, cards, test, len(deployment.config.layers))
    test = msgspec.structs.replace(test, link=choice.transports.decode)
    return [
        {"link": "device" if test.link == "device" else "host", "name": test.subject, **msgspec.to_builtins(result)}
        for test, result in choice.probed or [(test, link_probe.run_link_test(cards, test))]
    ]
