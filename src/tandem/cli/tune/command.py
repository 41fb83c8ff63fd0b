"""Reads the flags of `tandem tune`, runs the search, and writes the config and the report."""

import argparse
import asyncio
import contextlib
import signal
import time
from pathlib import Path
from typing import Any

from tandem import __version__
from tandem.checkpoint.open import open_checkpoint
from tandem.cli.flags import qualify as qualify_flags
from tandem.cli.flags.parser import Given
from tandem.cli.launch import Launch, apply_launch, launch_parser, parse_launch
from tandem.cli.main import UsageError
from tandem.cli.qualify_commands import COULD_NOT_RUN, FAULT_FOUND, PASSED, say, show_report
from tandem.cli.tune.config import check_replaceable, write_config
from tandem.cli.tune.progress import load_progress
from tandem.cli.tune.report import TuneResult, tune_document
from tandem.cli.tune.search import Search, SearchPlan
from tandem.cli.tune.server import running_server
from tandem.cli.tune.setups import Setups
from tandem.cli.tune.traffic import TrafficOptions
from tandem.cli.tune.trials import best
from tandem.contracts.deployment import DeviceInfo
from tandem.errors import TandemError
from tandem.placement.devices import local_cards
from tandem.qualify.prompt_file import read_prompts
from tandem.qualify.quality.record import RECORD_NAME, load_record
from tandem.qualify.quality.texts import Text, default_texts, read_texts
from tandem.qualify.reports import formats
from tandem.qualify.reports.publish import publish

_STOP_SECONDS = 8.0
"""The end of the duration is kept for stopping the last server and writing the report."""
_SHORTEST_DEFAULT_TIMEOUT = 120.0


def main(argv: list[str]) -> int:
    began = time.perf_counter()
    parser = launch_parser("tandem tune", "Find the fastest split, link and drafts, and write them as a config.")
    qualify_flags.add_tune_options(parser)
    launch = parse_launch(parser, argv)
    options = launch.options
    _check(launch)
    apply_launch(launch)
    out = options.out.expanduser()
    check_replaceable(out)
    folder = out.with_name(f"{out.name}.tune")
    traffic = _traffic_options(options)
    texts = read_texts(options.files) if options.files else default_texts()
    cards = local_cards(launch.engine)
    setups = Setups(launch_parser("tandem serve", ""), launch, cards)
    progress = load_progress(folder, _conditions(setups, launch, cards, traffic))
    if options.files:
        _check_same_texts(folder, texts)
    _check_any_fits(setups)
    download_began = time.perf_counter()
    open_checkpoint(launch.engine)
    began += time.perf_counter() - download_began
    formats.make_folder(folder)

    plan = SearchPlan(
        folder=folder,
        duration=options.duration,
        deadline=began + options.duration - _STOP_SECONDS,
        timeout=options.timeout or max(options.duration / 3, _SHORTEST_DEFAULT_TIMEOUT),
        traffic=traffic,
        quality_texts=texts if options.lossy else None,
    )
    search = Search(setups, plan, progress, running_server, say)
    interrupted = False
    try:
        asyncio.run(_until_signal(search))
    except (KeyboardInterrupt, asyncio.CancelledError):
        interrupted = True

    names = [f"{card.device} ({card.name})" for card in cards]
    result = TuneResult(launch.engine.model, names, progress.traffic, search.trials, search.finished)
    chosen = best(search.trials)
    if chosen:
        write_config(out, _without_exposure(setups.given | chosen.setup, launch))
    show_report(publish(folder, "tune", result, tune_document, launch.server.api_keys))
    print(f"Reports and logs: {folder}")
    if chosen:
        print(f"Wrote {out}. Give it to `tandem serve --config`.")
        return COULD_NOT_RUN if interrupted else PASSED
    return FAULT_FOUND if search.finished else COULD_NOT_RUN


async def _until_signal(search: Search) -> None:
    task = asyncio.create_task(search.run())
    with contextlib.suppress(NotImplementedError, RuntimeError):  # Windows, or not the main thread.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    await task


def _check(launch: Launch) -> None:
    options = launch.options
    if launch.engine.nnodes > 1:
        raise UsageError("tandem tune works on one machine. Leave out --nnodes.")
    if options.duration <= _STOP_SECONDS:
        raise UsageError(f"--duration is {options.duration:g} seconds, too short to start a server. Try 30m.")
    if options.files and not options.lossy:
        raise UsageError("--files is the text on which lossy set-ups are scored. Add --lossy, or use --prompts.")
    if options.prompts and (options.prompt_tokens or options.turn_tokens):
        raise UsageError("--prompts replaces the generated prompts. Leave out --prompt-tokens and --turn-tokens.")


def _traffic_options(options: argparse.Namespace) -> TrafficOptions:
    own = read_prompts(options.prompts) if options.prompts else None
    return TrafficOptions(options.agents, own, options.prompt_tokens, options.turn_tokens, options.output_tokens)


def _check_same_texts(folder: Path, texts: list[Text]) -> None:
    if not (folder / RECORD_NAME).exists():
        return
    for source in load_record(folder).corpus.sources:
        if not any(text.content.startswith(source.text) for text in texts):
            raise TandemError(f"{folder} holds a search that was scored on other --files. Choose another --out.")


def _check_any_fits(setups: Setups) -> None:
    """Refuse a model that no split can hold, before its weights are downloaded."""
    errors = []
    for setup in setups.first():
        try:
            setups.fit(setup)
            return
        except TandemError as error:
            errors.append(error)
    raise errors[0]


def _conditions(setups: Setups, launch: Launch, cards: list[DeviceInfo], traffic: TrafficOptions) -> dict[str, Any]:
    """Return all that must be unchanged for a stored trial to be compared with a new one."""
    return setups.given | {
        "--draft-model": launch.engine.draft_model,
        "--agents": traffic.agents,
        "--prompts": traffic.own.digest if traffic.own else None,
        "--prompt-tokens": traffic.system_tokens,
        "--turn-tokens": traffic.turn_tokens,
        "--output-tokens": traffic.output_tokens,
        "the cards and their driver": [f"{card.device} {card.name} {card.driver}" for card in cards],
        "Tandem's version": __version__,
    }


def _without_exposure(flags: Given, launch: Launch) -> Given:
    """Leave --host out if a key was given. The config holds no key, and must not open the server without one."""
    if not launch.server.api_keys:
        return flags
    say("The config holds no key, and so no --host either. Give --api-key and --host to tandem serve.")
    return {name: value for name, value in flags.items() if name not in ("--host", "--protect-metrics")}
